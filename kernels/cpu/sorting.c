/* Sorts the assignments by expert, and permutes token rows into that order and back. It is a
 * counting sort: each thread builds a histogram of its assignments, a prefix sum turns the
 * histograms into offsets, and each thread then computes its permuted indices. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

#include <string.h>

/* histogram (E) = the assignments of the tokens [first, end) to each expert. */
INLINE void count_assignments(int32_t *histogram, const Routing *routing, int64_t first,
                              int64_t end) {
    const int32_t *expert_indices = routing->expert_indices.data;
    int64_t k = routing->expert_indices.cols;
    memset(histogram, 0, (size_t)routing->scores.cols * sizeof *histogram);
    for (int64_t assignment = first * k; assignment < end * k; assignment++)
        if (expert_indices[assignment] >= 0)
            histogram[expert_indices[assignment]]++;
}

INLINE void histogram_range(const Routing *routing, ThreadRange range) {
    count_assignments(range.scratch, routing, range.first, range.end);
}
DEFINE_LOOP(histogram_loop, histogram_range);

static void convert_histograms_to_offsets(Device *device, Tensor offsets, int thread_count) {
    int32_t *starts = offsets.data, next = 0;
    for (int64_t expert = 0; expert + 1 < offsets.rows; expert++) {
        starts[expert] = next;
        for (int thread = 0; thread < thread_count; thread++) {
            int32_t *histogram = get_thread_scratch(device, thread), count = histogram[expert];
            histogram[expert] = next;
            next += count;
        }
    }
    starts[offsets.rows - 1] = next;
}

INLINE void permutation_range(const Routing *routing, ThreadRange range) {
    int32_t *next_indices = range.scratch;
    int64_t k = routing->expert_indices.cols;
    for (int64_t token = range.first; token < range.end; token++) {
        const float *scores = get_row_address(routing->scores, token);
        const int32_t *expert_indices = get_row_address(routing->expert_indices, token);
        int32_t *permuted_indices = get_row_address(routing->permuted_indices, token);
        float *weights = get_row_address(routing->weights, token), total = 0;
        for (int64_t assignment = 0; assignment < k; assignment++) {
            int32_t expert = expert_indices[assignment];
            permuted_indices[assignment] = expert < 0 ? -1 : next_indices[expert]++;
            weights[assignment] = expert < 0 ? 0 : scores[expert];
            total += weights[assignment];
        }
        for (int64_t assignment = 0; routing->renormalize && assignment < k; assignment++)
            weights[assignment] /= total + SCORE_EPSILON;
    }
}
DEFINE_LOOP(permutation_loop, permutation_range);

/* The first token that is in sequence `sequence` or a later one, or is padding. */
INLINE int64_t find_sequence_start(Tensor sequence_indices, int64_t sequence) {
    int64_t low = 0, high = sequence_indices.rows;
    while (low < high) {
        int64_t middle = (low + high) / 2, found = ((const int32_t *)sequence_indices.data)[middle];
        if (found >= 0 && found < sequence)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

typedef struct {
    Routing routing;
    Tensor counts;
} SequenceCountArgs;

INLINE void sequence_counts_range(const SequenceCountArgs *args, ThreadRange range) {
    int32_t *histogram = range.scratch;
    Tensor sequence_indices = args->routing.sequence_indices;
    for (int64_t sequence = range.first; sequence < range.end; sequence++) {
        count_assignments(histogram, &args->routing,
                          find_sequence_start(sequence_indices, sequence),
                          find_sequence_start(sequence_indices, sequence + 1));
        float *counts = get_row_address(args->counts, sequence);
        for (int64_t expert = 0; expert < args->counts.cols; expert++)
            counts[expert] = (float)histogram[expert];
    }
}
DEFINE_LOOP(sequence_counts_loop, sequence_counts_range);

void cpu_sort_assignments(Device *device, Routing routing, Tensor offsets, Tensor counts) {
    LoopCost token_cost = get_row_loop_cost(routing.weights);
    run_parallel_for(device, histogram_loop, &routing, token_cost);
    convert_histograms_to_offsets(device, offsets, count_loop_threads(device, token_cost));
    run_parallel_for(device, permutation_loop, &routing, token_cost);
    LoopCost sequence_cost = {counts.rows, get_element_count(routing.expert_indices) / counts.rows,
                              FP32};
    run_parallel_for(device, sequence_counts_loop, &(SequenceCountArgs){routing, counts},
                     sequence_cost);
}

typedef struct {
    Tensor tokens, sorted, permuted_indices;
    const float *weights;
} PermuteArgs;

/* Permutes or unpermutes the rows of the range's tokens. */
INLINE void permute_rows(const PermuteArgs *args, ThreadRange range, bool is_forward) {
    const int32_t *permuted_indices = args->permuted_indices.data;
    int64_t k = args->permuted_indices.cols, width = args->tokens.cols;
    for (int64_t assignment = range.first * k; assignment < range.end * k; assignment++) {
        if (permuted_indices[assignment] < 0)
            continue;
        void *token = get_row_address(args->tokens, assignment / k),
             *sorted = get_row_address(args->sorted, permuted_indices[assignment]);
        float weight = args->weights ? args->weights[assignment] : 1;
#pragma omp simd
        for (int64_t i = 0; i < width; i++)
            if (is_forward)
                store_float(sorted, range.type, i, weight * load_float(token, range.type, i));
            else
                ((float *)token)[i] += weight * load_float(sorted, range.type, i);
    }
}

INLINE void permute_range(const PermuteArgs *args, ThreadRange range) {
    permute_rows(args, range, true);
}
DEFINE_LOOP(permute_loop, permute_range);

INLINE void unpermute_range(const PermuteArgs *args, ThreadRange range) {
    permute_rows(args, range, false);
}
DEFINE_LOOP(unpermute_loop, unpermute_range);

static void run_permutation(Device *device, Loop loop, PermuteArgs args) {
    LoopCost loop_cost = {args.permuted_indices.rows, args.permuted_indices.cols * args.sorted.cols,
                          args.sorted.type};
    run_parallel_for(device, loop, &args, loop_cost);
}

void cpu_permute_tokens(Device *device, Tensor sorted, Tensor x, Tensor permuted_indices,
                        Tensor weights) {
    run_permutation(device, permute_loop, (PermuteArgs){x, sorted, permuted_indices, weights.data});
}

void cpu_unpermute_tokens(Device *device, Tensor out, Tensor sorted, Tensor permuted_indices,
                          Tensor weights) {
    run_permutation(device, unpermute_loop,
                    (PermuteArgs){out, sorted, permuted_indices, weights.data});
}

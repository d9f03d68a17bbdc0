/* Sorts the token-expert assignments by expert, and permutes and unpermutes the tokens. It is a
 * counting sort without atomics. The assignments are split into equal chunks, and an assignment's
 * permuted index is the sum of three counts: the assignments to lower experts, those to its expert
 * in earlier chunks, and those to its expert earlier in its chunk. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

struct SortChunks {
    Tensor expert_indices; /* of all the tokens, as one row */
    int64_t length;        /* in assignments, of each but the last */
    /* (E, chunk count + 1) int32: each expert's count per chunk, and later their exclusive scan. */
    Tensor histograms;

    /* -1 for padding, and past the end. */
    __device__ int get_expert(int64_t assignment) const {
        return assignment < expert_indices.cols
                   ? get_element<int32_t>(expert_indices, 0, assignment)
                   : -1;
    }

    __device__ int count_assignments_before(int64_t end, int expert) const {
        int count = get_element<int32_t>(histograms, expert, end / length);
        for (int64_t assignment = end - end % length; assignment < end; assignment++)
            count += get_expert(assignment) == expert;
        return count;
    }
};

/* A block of one warp processes a chunk. ranks = for each assignment, the count of earlier ones to
 * the same expert in its chunk. */
__global__ void histogram_kernel(int32_t *ranks, SortChunks chunks) {
    auto *histogram = reinterpret_cast<int32_t *>(get_shared_memory());
    int lane = get_lane_index();
    for (int expert = lane; expert < chunks.histograms.rows; expert += WARP)
        histogram[expert] = 0;
    __syncwarp();
    for (int64_t i = lane; i < chunks.length; i += WARP) {
        int64_t assignment = blockIdx.x * chunks.length + i;
        int expert = chunks.get_expert(assignment);
        unsigned match_mask = __match_any_sync(ALL_LANES, expert),
                 earlier_lanes = match_mask & ((1U << lane) - 1);
        if (expert >= 0)
            ranks[assignment] = histogram[expert] + __popc(earlier_lanes);
        __syncwarp();
        if (expert >= 0 && earlier_lanes == 0)
            histogram[expert] += __popc(match_mask);
        __syncwarp();
    }
    for (int expert = lane; expert < chunks.histograms.rows; expert += WARP)
        get_element<int32_t>(chunks.histograms, expert, blockIdx.x) = histogram[expert];
}

/* A warp replaces each count in its row with the sum of those before it. The last one is not read,
 * so it becomes the total, which is also written to `totals` if there are any. */
__global__ void scan_kernel(Tensor counts, int32_t *totals) {
    int64_t row = get_global_thread_index() / WARP, last = counts.cols - 1;
    if (row >= counts.rows)
        return;
    int lane = get_lane_index(), total = 0;
    for (int64_t col = lane; col - lane <= last; col += WARP) {
        int count = col < last ? get_element<int32_t>(counts, row, col) : 0, inclusive_sum = count;
        for (int distance = 1; distance < WARP; distance *= 2) {
            int earlier = __shfl_sync(ALL_LANES, inclusive_sum, max(lane - distance, 0));
            inclusive_sum += lane >= distance ? earlier : 0;
        }
        if (col <= last)
            get_element<int32_t>(counts, row, col) = total + inclusive_sum - count;
        total += __shfl_sync(ALL_LANES, inclusive_sum, WARP - 1);
    }
    if (totals && lane == 0)
        totals[row] = total;
}

/* One thread per assignment. On entry, its permuted index holds its rank within its chunk. */
__global__ void compute_permutation_kernel(Routing routing, SortChunks chunks, Tensor offsets) {
    int64_t k = routing.expert_indices.cols;
    for_thread_vector<VectorFormat<float, 1>>(
        routing.sequence_indices.rows, k, [&](auto, int64_t token, int64_t assignment) {
            const int32_t *expert_indices = &get_element<int32_t>(routing.expert_indices, token);
            int32_t &permuted_index =
                        get_element<int32_t>(routing.permuted_indices, token, assignment),
                    expert = expert_indices[assignment];
            float &weight = get_element<float>(routing.weights, token, assignment);
            if (expert < 0) {
                permuted_index = -1;
                weight = 0;
                return;
            }
            permuted_index += get_element<int32_t>(offsets, expert) +
                              get_element<int32_t>(chunks.histograms, expert,
                                                   (token * k + assignment) / chunks.length);
            float total = 0;
            for (int other = 0; routing.renormalize && other < k; other++)
                total += get_element<float>(routing.scores, token, expert_indices[other]);
            weight = get_element<float>(routing.scores, token, expert) /
                     (routing.renormalize ? total + SCORE_EPSILON : 1);
        });
}

/* The first token that is in `row` or a later one, or is padding. */
__device__ int64_t find_sequence_start(Tensor rows, int64_t row) {
    return find_lower_bound(rows.rows, [&](int64_t token) {
        int64_t sequence = get_element<int32_t>(rows, token);
        return sequence < 0 || sequence >= row;
    });
}

__global__ void sequence_counts_kernel(Tensor counts, Routing routing, SortChunks chunks) {
    for_thread_vector<VectorFormat<float, 1>>(
        counts.rows, counts.cols, [&](auto, int64_t row, int64_t expert) {
            auto count_before = [&](int64_t sequence) {
                int64_t assignment = find_sequence_start(routing.sequence_indices, sequence) *
                                     routing.expert_indices.cols;
                return chunks.count_assignments_before(assignment, static_cast<int>(expert));
            };
            get_element<float>(counts, row, expert) =
                static_cast<float>(count_before(row + 1) - count_before(row));
        });
}

struct TokenAssignments {
    Tensor permuted_indices, weights;

    /* Calls function(permuted_index, weight) for each of a token's assignments. */
    template <class Function> __device__ void for_each(int64_t token, Function function) const {
        for (int64_t assignment = 0; assignment < permuted_indices.cols; assignment++) {
            int permuted_index = get_element<int32_t>(permuted_indices, token, assignment);
            if (permuted_index >= 0)
                function(permuted_index,
                         weights.data ? get_element<float>(weights, token, assignment) : 1);
        }
    }
};

template <class F>
__global__ void permute_kernel(Tensor sorted, Tensor x, TokenAssignments assignments) {
    for_thread_vector<F>(x.rows, x.cols, [&](auto format, int64_t token, int64_t col) {
        auto vector = format.load(x, token, col);
        assignments.for_each(token, [&](int permuted_index, float weight) {
            format.store(sorted, permuted_index, col, vector * weight);
        });
    });
}

template <class F>
__global__ void unpermute_kernel(Tensor out, Tensor sorted, TokenAssignments assignments) {
    for_thread_vector<F>(out.rows, out.cols, [&](auto format, int64_t token, int64_t col) {
        auto total = format.fp32().load(out, token, col);
        assignments.for_each(token, [&](int permuted_index, float weight) {
            total = total + format.load(sorted, permuted_index, col) * weight;
        });
        format.fp32().store(out, token, col, total);
    });
}

SortChunks make_sort_chunks(const Device *device, Routing routing) {
    constexpr int64_t MIN_CHUNK_LENGTH = 256, MAX_CHUNK_COUNT = 4096;
    int64_t assignments = get_element_count(routing.expert_indices);
    int64_t length =
        round_up(max64(ceil_div(assignments, MAX_CHUNK_COUNT), MIN_CHUNK_LENGTH), WARP);
    Tensor histograms = make_tensor_view(device->workspace, INT32, routing.scores.cols,
                                         ceil_div(assignments, length) + 1);
    REQUIRE(get_tensor_bytes(histograms) <= device->workspace_bytes);
    return {flatten_to_row(routing.expert_indices), length, histograms};
}

} // namespace

void cuda_sort_assignments(Device *device, Routing routing, Tensor offsets, Tensor counts) {
    SortChunks chunks = make_sort_chunks(device, routing);
    int64_t experts = routing.scores.cols;
    launch(device, histogram_kernel, cast_to_int(chunks.histograms.cols - 1), WARP,
           experts * sizeof(int32_t), static_cast<int32_t *>(routing.permuted_indices.data),
           chunks);
    launch_per_item<WARP>(device, scan_kernel, experts, chunks.histograms,
                          static_cast<int32_t *>(offsets.data));
    launch_per_item<WARP>(device, scan_kernel, 1, flatten_to_row(offsets), nullptr);
    launch_per_item<1>(device, compute_permutation_kernel, chunks.expert_indices.cols, routing,
                       chunks, offsets);
    launch_per_item<1>(device, sequence_counts_kernel, get_element_count(counts), counts, routing,
                       chunks);
}

void cuda_permute_tokens(Device *device, Tensor sorted, Tensor x, Tensor permuted_indices,
                         Tensor weights) {
    visit_format({sorted, x}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, permute_kernel<F>, x.rows, x.cols, sorted, x,
                             TokenAssignments{permuted_indices, weights});
    });
}

void cuda_unpermute_tokens(Device *device, Tensor out, Tensor sorted, Tensor permuted_indices,
                           Tensor weights) {
    visit_format({sorted, out}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, unpermute_kernel<F>, out.rows, out.cols, out, sorted,
                             TokenAssignments{permuted_indices, weights});
    });
}

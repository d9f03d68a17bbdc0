/* Cross entropy over a vocabulary that may be split among ranks. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

#include <math.h>
#include <string.h>

/* A row of the `statistics` tensor. */
typedef struct {
    float log_sum_exp, target_logit;
} Statistics;

typedef struct {
    CrossEntropyParams logits;
    Statistics *statistics;
    int64_t shard_count;
    float *losses;
    float scale;
} LossArgs;

/* The column of a token's target, or -1 if it is not among these logits. */
INLINE int64_t get_target_column(const CrossEntropyParams *logits, int64_t token) {
    int64_t col = ((const int32_t *)logits->targets.data)[token] - logits->first_id;
    return col >= 0 && col < logits->logits.cols ? col : -1;
}

INLINE float compute_log_sum_exp(const void *values, DType type, int64_t count) {
    float max_value = -INFINITY;
#pragma omp simd reduction(max : max_value)
    for (int64_t i = 0; i < count; i++) {
        float value = load_float(values, type, i);
        max_value = value > max_value ? value : max_value;
    }
    /* Only short chunks are summed in fp32, where a large term would absorb small ones. */
    constexpr int CHUNK_SIZE = 1024;
    double total = 0;
    for (int64_t first = 0; first < count; first += CHUNK_SIZE) {
        int64_t end = min64(first + CHUNK_SIZE, count);
        float chunk_sum = 0;
#pragma omp simd reduction(+ : chunk_sum)
        for (int64_t i = first; i < end; i++)
            chunk_sum += compute_exp(load_float(values, type, i) - max_value);
        total += chunk_sum;
    }
    return max_value + logf((float)total);
}

INLINE void statistics_range(const LossArgs *args, ThreadRange range) {
    for (int64_t token = range.first; token < range.end; token++) {
        const void *logits = get_row_address(args->logits.logits, token);
        int64_t target = get_target_column(&args->logits, token);
        args->statistics[token] = (Statistics){
            .log_sum_exp = compute_log_sum_exp(logits, range.type, args->logits.logits.cols),
            .target_logit = target < 0 ? 0 : load_float(logits, range.type, target),
        };
    }
}
DEFINE_LOOP(statistics_loop, statistics_range);

void cpu_compute_logit_statistics(Device *device, Tensor statistics, CrossEntropyParams logits) {
    LossArgs args = {.logits = logits, .statistics = statistics.data};
    run_parallel_for(device, statistics_loop, &args, get_row_loop_cost(logits.logits));
}

static Statistics merge_shard_statistics(const LossArgs *args, int64_t token) {
    Statistics merged = args->statistics[token];
    for (int64_t index = 1; index < args->shard_count; index++) {
        Statistics shard = args->statistics[index * args->logits.logits.rows + token];
        float difference = fabsf(merged.log_sum_exp - shard.log_sum_exp);
        merged.log_sum_exp =
            fmaxf(merged.log_sum_exp, shard.log_sum_exp) + log1pf(expf(-difference));
        merged.target_logit += shard.target_logit;
    }
    return merged;
}

INLINE void cross_entropy_range(const LossArgs *args, ThreadRange range) {
    int64_t id_count = args->logits.logits.cols;
    float scale = args->scale;
    for (int64_t token = range.first; token < range.end; token++) {
        void *logits = get_row_address(args->logits.logits, token);
        if (((const int32_t *)args->logits.targets.data)[token] < 0) {
            args->losses[token] = 0;
            if (scale != 0)
                memset(logits, 0, (size_t)(id_count * get_dtype_bytes(range.type)));
            continue;
        }
        Statistics merged = merge_shard_statistics(args, token);
        float shift = merged.log_sum_exp, loss = shift - merged.target_logit;
        args->losses[token] = loss;
        if (scale == 0)
            continue;
#pragma omp simd
        for (int64_t i = 0; i < id_count; i++)
            store_float(logits, range.type, i,
                        scale * compute_exp(load_float(logits, range.type, i) - shift));
        int64_t target = get_target_column(&args->logits, token);
        if (target >= 0)
            store_float(logits, range.type, target, scale * expm1f(-loss));
    }
}
DEFINE_LOOP(cross_entropy_loop, cross_entropy_range);

void cpu_compute_cross_entropy(Device *device, Tensor losses, CrossEntropyParams logits,
                               Tensor statistics, float scale) {
    LossArgs args = {
        .logits = logits,
        .statistics = statistics.data,
        .shard_count = statistics.rows / losses.rows,
        .losses = losses.data,
        .scale = scale,
    };
    run_parallel_for(device, cross_entropy_loop, &args, get_row_loop_cost(logits.logits));
}

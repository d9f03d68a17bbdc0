/* Sums over a tensor, and dot products over each head of a row. */
#include "kernels/cpu/scalar_math.h"

typedef struct {
    const float *x;
    bool squares;
} SumArgs;

/* Writes the range's partial sum to the start of its scratch memory. */
INLINE void sum_range(const SumArgs *args, ThreadRange range) {
    const float *x = args->x;
    double total = 0;
    if (args->squares) {
#pragma omp simd reduction(+ : total)
        for (int64_t i = range.first; i < range.end; i++)
            total += (double)x[i] * x[i];
    } else {
#pragma omp simd reduction(+ : total)
        for (int64_t i = range.first; i < range.end; i++)
            total += x[i];
    }
    *(double *)range.scratch = total;
}
DEFINE_LOOP(sum_loop, sum_range);

void cpu_reduce_sum(Device *device, Tensor total, Tensor x, bool squares) {
    LoopCost loop_cost = get_element_loop_cost(x);
    run_parallel_for(device, sum_loop, &(SumArgs){x.data, squares}, loop_cost);
    for (int thread = 0; thread < count_loop_threads(device, loop_cost); thread++)
        *(double *)total.data += *(const double *)get_thread_scratch(device, thread);
}

typedef struct {
    Tensor result, dout, out;
} RowwiseDotArgs;

INLINE void rowwise_dot_range(const RowwiseDotArgs *args, ThreadRange range) {
    int64_t head_count = args->result.cols, head_dim = args->out.cols / head_count;
    for (int64_t row = range.first; row < range.end; row++) {
        float *result = get_row_address(args->result, row);
        for (int64_t head = 0; head < head_count; head++)
            result[head] = compute_dot(get_element_address(args->dout, row, head * head_dim),
                                       get_element_address(args->out, row, head * head_dim),
                                       range.type, head_dim);
    }
}
DEFINE_LOOP(rowwise_dot_loop, rowwise_dot_range);

void cpu_compute_rowwise_dot(Device *device, Tensor result, Tensor dout, Tensor out) {
    run_parallel_for(device, rowwise_dot_loop, &(RowwiseDotArgs){result, dout, out},
                     get_row_loop_cost(out));
}

/* RMSNorm, and column sums such as its weight gradient. One loop serves rows and heads: it
 * normalises each group of weight.rows columns. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

#include <math.h>
#include <string.h>

/* One thread's partial column sums, in fp64 because the token count is large. */
INLINE double *clear_column_sums(ThreadRange range, int64_t cols) {
    REQUIRE(cols * (int64_t)sizeof(double) <= SCRATCH_BYTES);
    return memset(range.scratch, 0, (size_t)cols * sizeof(double));
}

static void add_column_sums(Device *device, Tensor total, LoopCost loop_cost) {
    for (int thread = 0; thread < count_loop_threads(device, loop_cost); thread++) {
        const double *partial_sums = get_thread_scratch(device, thread);
        for (int64_t i = 0; i < total.rows; i++)
            ((float *)total.data)[i] += (float)partial_sums[i];
    }
}

INLINE void sum_rows_range(const Tensor *x, ThreadRange range) {
    int64_t cols = x->cols;
    double *sums = clear_column_sums(range, cols);
    for (int64_t row = range.first; row < range.end; row++) {
        const void *values = get_row_address(*x, row);
#pragma omp simd
        for (int64_t i = 0; i < cols; i++)
            sums[i] += load_float(values, range.type, i);
    }
}
DEFINE_LOOP(sum_rows_loop, sum_rows_range);

void cpu_sum_rows(Device *device, Tensor total, Tensor x) {
    run_parallel_for(device, sum_rows_loop, &x, get_row_loop_cost(x));
    add_column_sums(device, total, get_row_loop_cost(x));
}

INLINE float compute_inverse_rms(const void *x, DType type, const RmsNormParams *norm) {
    int64_t dim = norm->weight.rows;
    return 1 / sqrtf(compute_dot(x, x, type, dim) / (float)dim + norm->epsilon);
}

INLINE void normalize_row(void *normed, const void *x, DType type, const RmsNormParams *norm) {
    int64_t dim = norm->weight.rows;
    const float *weight = norm->weight.data;
    float scale = compute_inverse_rms(x, type, norm);
#pragma omp simd
    for (int64_t i = 0; i < dim; i++)
        store_float(normed, type, i, load_float(x, type, i) * scale * weight[i]);
}

typedef struct {
    RmsNormParams norm;
    Tensor normed, residual, delta;
} NormForwardArgs;

INLINE void norm_forward_range(const NormForwardArgs *args, ThreadRange range) {
    int64_t cols = args->normed.cols;
    for (int64_t row = range.first; row < range.end; row++) {
        void *x = get_row_address(args->norm.x, row);
        if (args->residual.data) {
            const void *residual = get_row_address(args->residual, row);
            const float *delta = get_row_address(args->delta, row);
#pragma omp simd
            for (int64_t i = 0; i < cols; i++)
                store_float(x, range.type, i, load_float(residual, range.type, i) + delta[i]);
        } else if (args->delta.data) {
            convert_values(x, range.type, get_row_address(args->delta, row), FP32, cols);
        }
        for (int64_t col = 0; col < cols; col += args->norm.weight.rows)
            normalize_row(get_element_address(args->normed, row, col),
                          get_element_address(args->norm.x, row, col), range.type, &args->norm);
    }
}
DEFINE_LOOP(norm_forward_loop, norm_forward_range);

void cpu_rmsnorm_forward(Device *device, Tensor normed, RmsNormParams norm, Tensor residual,
                         Tensor delta) {
    NormForwardArgs args = {norm, normed, residual, delta};
    run_parallel_for(device, norm_forward_loop, &args, get_row_loop_cost(normed));
}

void cpu_head_norm_forward(Device *device, Tensor normed, RmsNormParams norm) {
    cpu_rmsnorm_forward(device, normed, norm, (Tensor){}, (Tensor){});
}

/* For heads there is no dnormed: dx enters as that gradient, and is overwritten. */
typedef struct {
    RmsNormParams norm;
    Tensor dx, dnormed;
} NormBackwardArgs;

INLINE void normalize_row_backward(float *dx, double *dweight, const float *dnormed, const void *x,
                                   DType type, const RmsNormParams *norm, bool accumulate) {
    int64_t dim = norm->weight.rows;
    const float *weight = norm->weight.data;
    float scale = compute_inverse_rms(x, type, norm), projection = 0;
#pragma omp simd reduction(+ : projection)
    for (int64_t i = 0; i < dim; i++)
        projection += dnormed[i] * weight[i] * load_float(x, type, i);
    float mean_projection = projection * scale / (float)dim;
#pragma omp simd
    for (int64_t i = 0; i < dim; i++) {
        float x_hat = load_float(x, type, i) * scale;
        dweight[i] += dnormed[i] * x_hat;
        dx[i] =
            (accumulate ? dx[i] : 0) + scale * (dnormed[i] * weight[i] - x_hat * mean_projection);
    }
}

INLINE void norm_backward_range(const NormBackwardArgs *args, ThreadRange range) {
    const RmsNormParams *norm = &args->norm;
    double *dweight = clear_column_sums(range, norm->weight.rows);
    for (int64_t row = range.first; row < range.end; row++)
        for (int64_t col = 0; col < args->dx.cols; col += norm->weight.rows) {
            const void *x = get_element_address(norm->x, row, col);
            float *dx = get_element_address(args->dx, row, col);
            if (args->dnormed.data)
                normalize_row_backward(dx, dweight, get_element_address(args->dnormed, row, col), x,
                                       range.type, norm, true);
            else
                normalize_row_backward(dx, dweight, dx, x, range.type, norm, false);
            if (norm->rounded_dx.data)
                convert_values(get_element_address(norm->rounded_dx, row, col), range.type, dx,
                               FP32, norm->weight.rows);
        }
}
DEFINE_LOOP(norm_backward_loop, norm_backward_range);

void cpu_rmsnorm_backward(Device *device, Tensor dx, Tensor dweight, Tensor dnormed,
                          RmsNormParams norm) {
    run_parallel_for(device, norm_backward_loop, &(NormBackwardArgs){norm, dx, dnormed},
                     get_row_loop_cost(norm.x));
    add_column_sums(device, dweight, get_row_loop_cost(norm.x));
}

void cpu_head_norm_backward(Device *device, Tensor dx, Tensor dweight, RmsNormParams norm) {
    cpu_rmsnorm_backward(device, dx, dweight, (Tensor){}, norm);
}

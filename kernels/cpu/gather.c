/* Gather, scatter and embedding kernels. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

#include <string.h>

typedef struct {
    Tensor out, in;
    const int32_t *indices;
    const int32_t *order; /* only for the embedding's gradient */
    int64_t first_id;     /* only for the embedding */
} GatherArgs;

INLINE void add_row(float *out, const float *in, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] += in[i];
}

INLINE void gather_range(const GatherArgs *args, ThreadRange range) {
    size_t bytes = (size_t)(args->in.cols * get_dtype_bytes(range.type));
    for (int64_t row = range.first; row < range.end; row++)
        memcpy(get_row_address(args->out, row), get_row_address(args->in, args->indices[row]),
               bytes);
}
DEFINE_LOOP(gather_loop, gather_range);

void cpu_gather_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    GatherArgs args = {.out = out, .in = in, .indices = indices.data};
    run_parallel_for(device, gather_loop, &args, get_row_loop_cost(out));
}

INLINE void scatter_range(const GatherArgs *args, ThreadRange range) {
    for (int64_t row = range.first; row < range.end; row++)
        add_row(get_row_address(args->out, args->indices[row]), get_row_address(args->in, row),
                args->in.cols);
}
DEFINE_LOOP(scatter_loop, scatter_range);

void cpu_scatter_add_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    GatherArgs args = {.out = out, .in = in, .indices = indices.data};
    run_parallel_for(device, scatter_loop, &args, get_row_loop_cost(in));
}

INLINE void embedding_forward_range(const GatherArgs *args, ThreadRange range) {
    int64_t dim = args->out.cols;
    for (int64_t token = range.first; token < range.end; token++) {
        int64_t row = args->indices[token] - args->first_id;
        if (row >= 0 && row < args->in.rows)
            convert_values(get_row_address(args->out, token), FP32, get_row_address(args->in, row),
                           range.type, dim);
        else
            memset(get_row_address(args->out, token), 0, (size_t)dim * sizeof(float));
    }
}
DEFINE_LOOP(embedding_forward_loop, embedding_forward_range);

void cpu_embedding_forward(Device *device, Tensor out, Tensor table, Tensor ids, int64_t first_id) {
    GatherArgs args = {.out = out, .in = table, .indices = ids.data, .first_id = first_id};
    run_parallel_for(device, embedding_forward_loop, &args,
                     (LoopCost){out.rows, out.cols, table.type});
}

/* The first index of args->order, from `index` on, at which a new id starts. */
INLINE int64_t find_id_boundary(const GatherArgs *args, int64_t index) {
    while (index > 0 && index < args->in.rows &&
           args->indices[args->order[index]] == args->indices[args->order[index - 1]])
        index++;
    return index;
}

/* All tokens with one id go to one thread, so no two threads add to a row. */
INLINE void embedding_backward_range(const GatherArgs *args, ThreadRange range) {
    int64_t end = find_id_boundary(args, range.end);
    for (int64_t index = find_id_boundary(args, range.first); index < end; index++) {
        int64_t token = args->order[index];
        int64_t row = args->indices[token] - args->first_id;
        if (row >= 0 && row < args->out.rows)
            add_row(get_row_address(args->out, row), get_row_address(args->in, token),
                    args->in.cols);
    }
}
DEFINE_LOOP(embedding_backward_loop, embedding_backward_range);

void cpu_embedding_backward(Device *device, Tensor dtable, Tensor dout, Tensor ids, Tensor order,
                            int64_t first_id) {
    GatherArgs args = {
        .out = dtable, .in = dout, .indices = ids.data, .order = order.data, .first_id = first_id};
    run_parallel_for(device, embedding_backward_loop, &args, get_row_loop_cost(dout));
}

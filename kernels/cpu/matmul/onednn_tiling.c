/* Partitions a GEMM's result into tiles, and has oneDNN compute each on one thread. No reduction
 * crosses threads, and a tile's operands fit in the workspace if they must be copied. */
#include "base/heartbeat.h"
#include "kernels/cpu/matmul/onednn.h"
#include "kernels/cpu/scalar_math.h"

constexpr int PANEL_SIZE = 512;
constexpr int PANEL_K = 256;
constexpr int AMX_K = 32;

/* fp32 copies of a tile's operands and result, with padded rows. */
typedef struct {
    float a[PANEL_SIZE * (PANEL_K + LINE_WORDS)], b[PANEL_SIZE * (PANEL_K + LINE_WORDS)];
    float c[PANEL_SIZE * (PANEL_SIZE + LINE_WORDS)];
} Panels;
static_assert(sizeof(Panels) <= SCRATCH_BYTES, "the panels must fit in a thread's scratch memory");

typedef struct {
    Partition tiles;
    bool has_bf16_hardware;
} Tiling;

/* Whether the operands are first copied into panels. bf16 may have to be widened. A transposed `a`
 * is read down its columns, which halves oneDNN's speed when its stride is a power of two, as a
 * model's usually are. */
static bool needs_panels(Gemm gemm) { return gemm.a.type == BF16 || gemm.transpose_a; }

/* Rows are an odd number of cache lines apart, so that a column spreads over the whole cache. */
static Tensor make_panel_tensor(float *panel, Tensor tensor) {
    return (Tensor){panel, FP32, tensor.rows, tensor.cols,
                    round_up(tensor.cols, LINE_WORDS) | LINE_WORDS};
}

INLINE Tensor convert_rows(Tensor to, DType to_type, Tensor from, DType from_type) {
    for (int64_t row = 0; row < to.rows; row++)
        convert_values(get_row_address(to, row), to_type, get_row_address(from, row), from_type,
                       to.cols);
    return to;
}

INLINE void multiply_through_panels(Gemm tile, DType type, Panels *panels) {
    int64_t k = get_gemm_k(tile), step_count = ceil_div(k, PANEL_K);
    for (int64_t step = 0; step < step_count; step++) {
        Gemm part = slice_gemm(tile, (Range){0, tile.c.rows}, (Range){0, tile.c.cols},
                               partition_range_in_units(k, LINE_WORDS, step_count, step));
        part.a = convert_rows(make_panel_tensor(panels->a, part.a), FP32, part.a, type);
        part.b = convert_rows(make_panel_tensor(panels->b, part.b), FP32, part.b, type);
        part.accumulate |= step > 0;
        onednn_multiply_fp32(part);
    }
}

/* Multiplies as much of k in bf16 as possible, and returns the remaining GEMM to accumulate. On
 * AMX, some oneDNN versions read past a k that is not a multiple of AMX_K, and a NaN there corrupts
 * the result. */
static Gemm multiply_in_hardware(Gemm tile) {
    Range rows = {0, tile.c.rows}, cols = {0, tile.c.cols};
    int64_t k = get_gemm_k(tile), aligned_k = k - k % AMX_K;
    if (aligned_k == 0 ||
        !onednn_multiply_bf16(slice_gemm(tile, rows, cols, (Range){0, aligned_k})))
        return tile;
    tile.accumulate = true;
    return slice_gemm(tile, rows, cols, (Range){aligned_k, k - aligned_k});
}

INLINE void multiply_bf16(Gemm tile, Panels *panels, bool has_bf16_hardware) {
    Tensor c = tile.c;
    if (c.type == BF16)
        tile.c = make_panel_tensor(panels->c, c);
    multiply_through_panels(has_bf16_hardware ? multiply_in_hardware(tile) : tile, BF16, panels);
    if (c.type == BF16)
        convert_rows(c, BF16, tile.c, FP32);
}

INLINE void gemm_range(const Tiling *tiling, ThreadRange range) {
    for (int64_t index = range.first; index < range.end; index++) {
        Gemm tile = get_partition_part(&tiling->tiles, index);
        if (get_element_count(tile.c) == 0)
            continue;
        record_heartbeat();
        if (range.type == BF16)
            multiply_bf16(tile, range.scratch, tiling->has_bf16_hardware);
        else if (needs_panels(tile))
            multiply_through_panels(tile, FP32, range.scratch);
        else
            onednn_multiply_fp32(tile);
    }
}
DEFINE_LOOP(gemm_loop, gemm_range);

void run_onednn_gemm(Device *device, Partition partition) {
    Tensor c = partition.gemm.c;
    if (needs_panels(partition.gemm)) {
        partition.grid_rows *= ceil_div(c.rows, partition.grid_rows * PANEL_SIZE);
        partition.grid_cols *= ceil_div(c.cols, partition.grid_cols * PANEL_SIZE);
    }
    Tiling tiling = {partition, ((const Cpu *)device->state)->isa == ISA_AVX512_BF16};
    run_parallel_for(device, gemm_loop, &tiling, get_partition_loop_cost(&partition));
}

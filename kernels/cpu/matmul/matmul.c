/* Selects a GEMM implementation, and partitions the GEMM among the threads.
 *
 * With AVX-512 it uses avx512.c or avx512_bf16.c, which instantiate gemm_template.h. Everything
 * else uses onednn_tiling.c. */
#include "kernels/cpu/matmul/matmul.h"

#include "kernels/cpu/cpu.h"

/* The multiply-adds that take as long as one element of another loop. */
constexpr int FMAS_PER_COST_UNIT = 16;
/* The multiply-adds that take as long as fetching and packing one element. */
constexpr int PACKING_COST = 32;

static Tensor slice_operand(Tensor tensor, bool transposed, Range rows, Range cols) {
    Range row_range = transposed ? cols : rows, col_range = transposed ? rows : cols;
    return slice_columns(slice_rows(tensor, row_range.first, row_range.count), col_range.first,
                         col_range.count);
}

Gemm slice_gemm(Gemm gemm, Range rows, Range cols, Range k_range) {
    gemm.c = slice_operand(gemm.c, false, rows, cols);
    gemm.a = slice_operand(gemm.a, gemm.transpose_a, rows, k_range);
    gemm.b = slice_operand(gemm.b, gemm.transpose_b, k_range, cols);
    return gemm;
}

Gemm get_partition_part(const Partition *p, int64_t index) {
    Tensor c = p->gemm.c;
    return slice_gemm(
        p->gemm, partition_range_in_units(c.rows, p->row_unit, p->grid_rows, index / p->grid_cols),
        partition_range_in_units(c.cols, p->col_unit, p->grid_cols, index % p->grid_cols),
        (Range){0, get_gemm_k(p->gemm)});
}

LoopCost get_partition_loop_cost(const Partition *partition) {
    Gemm gemm = partition->gemm;
    int64_t part_count = partition->grid_rows * partition->grid_cols;
    int64_t cost = get_element_count(gemm.c) * ceil_div(get_gemm_k(gemm), FMAS_PER_COST_UNIT);
    return (LoopCost){part_count, ceil_div(cost, part_count), gemm.a.type};
}

/* The estimated time of the largest part for one step in k, in multiply-adds. */
static int64_t estimate_part_cost(Partition p) {
    int64_t rows = round_up(ceil_div(p.gemm.c.rows, p.grid_rows), p.row_unit);
    int64_t cols = round_up(ceil_div(p.gemm.c.cols, p.grid_cols), p.col_unit);
    return rows * cols + PACKING_COST * (cols + (p.gemm.transpose_a ? rows : rows / 4));
}

/* One part for each thread, in the grid that is estimated to be fastest. */
static Partition partition_among_threads(const Device *device, Gemm gemm, int64_t row_unit,
                                         int64_t col_unit) {
    Partition best = {gemm, get_element_count(gemm.c), 1, row_unit, col_unit};
    int thread_count = count_loop_threads(device, get_partition_loop_cost(&best));
    best.grid_rows = thread_count;
    for (int grid_cols = 2; grid_cols <= thread_count; grid_cols++) {
        Partition other = {gemm, thread_count / grid_cols, grid_cols, row_unit, col_unit};
        if (thread_count % grid_cols == 0 && estimate_part_cost(other) < estimate_part_cost(best))
            best = other;
    }
    return best;
}

/* Null where oneDNN is as fast or is required: below AVX-512, with AMX, for bf16 without hardware
 * support, and where a row of `a` has an odd number of bf16 elements. */
static const GemmIsaKernel *select_isa_kernel(const Cpu *cpu, Gemm gemm) {
#ifdef __x86_64__
    if (gemm.a.type == FP32)
        return cpu->isa >= ISA_AVX512 ? &gemm_avx512 : nullptr;
    if (cpu->isa == ISA_AVX512_BF16 && !cpu->has_amx && (gemm.transpose_a || gemm.a.cols % 2 == 0))
        return &gemm_avx512_bf16;
#else
    (void)cpu, (void)gemm;
#endif
    return nullptr;
}

void cpu_gemm(Device *device, Gemm gemm) {
    const GemmIsaKernel *kernel = select_isa_kernel(device->state, gemm);
    if (!kernel) {
        run_onednn_gemm(device, partition_among_threads(device, gemm, LINE_WORDS, LINE_WORDS));
        return;
    }
    Partition partition =
        partition_among_threads(device, gemm, kernel->tile_rows, kernel->tile_cols);
    run_parallel_for(device, (Loop){kernel->multiply, kernel->multiply, kernel->multiply},
                     &partition, get_partition_loop_cost(&partition));
}

void cpu_grouped_gemm(Device *device, Gemm gemm, Tensor offsets) {
    const int32_t *starts = offsets.data;
    int64_t group_count = offsets.rows - 1;
    for (int64_t group = 0; group < group_count; group++) {
        Range rows = {starts[group], starts[group + 1] - starts[group]};
        if (rows.count != 0)
            cpu_gemm(device, get_group_gemm(gemm, group_count, group, rows));
    }
}

/* A warp-specialised GEMM with one stage, d (64, N) += a (64, K) b (K, N), and its faults. */
#include "kernels/cuda/sm90/ptx_wgmma.cuh"
#include "tests/emulator/faults/hopper.cuh"

#include <bit>

namespace {

constexpr int M = 64, TILE_K = 64, TILE_COUNT = 3, K = TILE_COUNT * TILE_K;
constexpr uint32_t A_TILE = 0, B_TILE = 8192, D_TILE = B_TILE + 32768;
constexpr uint32_t FULL = D_TILE + 65536, EMPTY = FULL + 8, STAGED = FULL + 16;

enum Fault {
    NONE,
    MISSING_FULL_WAIT,
    LATE_FULL_WAIT,
    MISSING_EMPTY_WAIT,
    WRONG_PARITY,
    EARLY_RELEASE,
    TOO_FEW_BYTES_EXPECTED,
    TOO_MANY_BYTES_EXPECTED,
    WRONG_SWIZZLE,
    MISALIGNED_DESCRIPTOR,
    DESCRIPTOR_OUT_OF_BOUNDS,
    DIVERGENT_DESCRIPTOR,
    WARP_SKIPS_WGMMA,
    LANE_SKIPS_COMMIT,
    MISSING_WGMMA_FENCE,
    MISSING_WGMMA_COMMIT,
    ACCUMULATOR_READ_IN_FLIGHT,
    ACCUMULATOR_WRITTEN_IN_FLIGHT,
    FRAGMENT_WRITTEN_IN_FLIGHT,
    OPERAND_WRITTEN_IN_FLIGHT,
    MISSING_PROXY_FENCE,
    MISSING_STAGING_WAIT,
    MISSING_SOURCE_WAIT,
    SOURCE_WRITTEN_IN_FLIGHT,
};

struct GemmParams {
    CUtensorMap a, b, d;
    uint32_t swizzle_bytes; /* 16 for none */
    bool is_a_in_registers;
    Fault fault;
};

/* A tile is stored as panels, each swizzle_bytes of its contiguous dimension. */
__device__ MatrixDescriptor make_descriptor(uint32_t tile, Major major, uint32_t mn_count,
                                            uint32_t span, uint32_t step) {
    uint32_t panel_bytes = (major == K_MAJOR ? mn_count : TILE_K) * span;
    uint32_t offset =
        major == K_MAJOR ? 32 * step / span * panel_bytes + 32 * step % span : 16 * step * span;
    uint32_t leading = panel_bytes, stride = 8 * span;
    if (major == MN_MAJOR && span == 16)
        std::swap(leading, stride);
    uint32_t mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
    return {(tile + offset) >> 4 | leading >> 4 << 16, stride >> 4 | mode << 30};
}

__device__ int3 get_tile_start(Major major, int tile, uint32_t span) {
    return major == K_MAJOR ? int3{0, 0, tile * 128 / static_cast<int>(span)}
                            : int3{0, tile * TILE_K, 0};
}

template <Major A_MAJOR, Major B_MAJOR, int N> __device__ void run_producer(const GemmParams &p) {
    int surplus =
        p.fault == TOO_FEW_BYTES_EXPECTED ? -16 : 16 * (p.fault == TOO_MANY_BYTES_EXPECTED);
    for (int tile = 0; tile < TILE_COUNT; tile++) {
        mbarrier_wait(EMPTY, p.fault == MISSING_EMPTY_WAIT ? 1 : ~tile & 1, TRAP_ON_TIMEOUT);
        mbarrier_arrive_expect(FULL, (M + N) * TILE_K * 2 + surplus);
        tma_load(A_TILE, &p.a, get_tile_start(A_MAJOR, tile, p.swizzle_bytes), FULL);
        tma_load(B_TILE, &p.b, get_tile_start(B_MAJOR, tile, p.swizzle_bytes), FULL);
    }
    if (p.fault != MISSING_STAGING_WAIT)
        mbarrier_wait(STAGED, 0, TRAP_ON_TIMEOUT);
    tma_reduce_add(&p.d, {0, 0, 0}, D_TILE);
    tma_commit();
    if (p.fault == SOURCE_WRITTEN_IN_FLIGHT)
        store_shared(D_TILE, 0);
    p.fault == MISSING_SOURCE_WAIT ? tma_wait_source_read<1>() : tma_wait_source_read<0>();
}

template <Major A_MAJOR, Major B_MAJOR, int N>
__device__ void start_tile(const GemmParams &p, float (&d)[N / 2], uint32_t (&a)[4][4], int tile) {
    if (p.fault != MISSING_WGMMA_FENCE || tile == 0)
        wgmma_fence();
    for (int step = 0; step < TILE_K / 16; step++) {
        MatrixDescriptor b = make_descriptor(B_TILE, B_MAJOR, N, p.swizzle_bytes, step);
        b.high ^= p.fault == WRONG_SWIZZLE ? 1U << 30 : 0;
        b.low += p.fault == MISALIGNED_DESCRIPTOR ? 128 >> 4
                 : p.fault == DESCRIPTOR_OUT_OF_BOUNDS
                     ? 0x2000
                     : p.fault == DIVERGENT_DESCRIPTOR && get_warp_index() == 6;
        if (p.fault == WARP_SKIPS_WGMMA && get_warp_index() == 5 && tile == TILE_COUNT - 1)
            continue;
        if (p.is_a_in_registers)
            wgmma<B_MAJOR>(d, a[step], b, tile + step > 0);
        else
            wgmma<A_MAJOR, B_MAJOR>(d, make_descriptor(A_TILE, A_MAJOR, M, p.swizzle_bytes, step),
                                    b, tile + step > 0);
    }
    if (p.fault == MISSING_WGMMA_COMMIT || (p.fault == LANE_SKIPS_COMMIT && get_lane_index() == 9))
        return;
    wgmma_commit();
}

template <Major A_MAJOR, Major B_MAJOR, int N> __device__ void run_consumer(const GemmParams &p) {
    float d[N / 2] = {}, early_copy = 0;
    uint32_t a[4][4] = {};
    int lane = get_lane_index(), warp_row = get_warp_index() % 4 * 16;
    for (int tile = 0; tile < TILE_COUNT; tile++) {
        if (p.fault != MISSING_FULL_WAIT && p.fault != LATE_FULL_WAIT)
            mbarrier_wait(FULL, (tile + (p.fault == WRONG_PARITY)) & 1, TRAP_ON_TIMEOUT);
        for (int step = 0, row = warp_row + lane % 16; p.is_a_in_registers && step < 4; step++)
            ldmatrix_x4(a[step], A_TILE + row * 128 + ((2 * step + lane / 16) ^ row % 8) * 16);
        start_tile<A_MAJOR, B_MAJOR, N>(p, d, a, tile);
        early_copy = d[3];
        if (p.fault == LATE_FULL_WAIT)
            mbarrier_wait(FULL, tile & 1, TRAP_ON_TIMEOUT);
        if (p.fault == ACCUMULATOR_WRITTEN_IN_FLIGHT)
            d[5] *= 2;
        if (p.fault == FRAGMENT_WRITTEN_IN_FLIGHT)
            a[2][1] ^= 1;
        if (p.fault == OPERAND_WRITTEN_IN_FLIGHT)
            store_shared(B_TILE + 256, 0);
        if (p.fault != EARLY_RELEASE)
            wgmma_wait<0>();
        if (lane == 0)
            mbarrier_arrive(EMPTY);
        wgmma_wait<0>();
    }
    if (p.fault == ACCUMULATOR_READ_IN_FLIGHT)
        d[3] = early_copy;
    for (int i = 0; i < N / 2; i += 2) {
        int row = warp_row + i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2;
        store_shared_float2(D_TILE + (row * N + column) * 4, {d[i], d[i + 1]});
    }
    if (p.fault != MISSING_PROXY_FENCE || lane != 7)
        fence_async_shared();
    mbarrier_arrive(STAGED);
}

template <Major A_MAJOR, Major B_MAJOR, int N>
__global__ void gemm_kernel(const __grid_constant__ GemmParams p) {
    if (threadIdx.x == 0) {
        mbarrier_init(FULL, 1);
        mbarrier_init(EMPTY, 4);
        mbarrier_init(STAGED, WARPGROUP);
    }
    __syncthreads();
    if (threadIdx.x == 0)
        run_producer<A_MAJOR, B_MAJOR, N>(p);
    else if (threadIdx.x >= WARPGROUP)
        run_consumer<A_MAJOR, B_MAJOR, N>(p);
}

/* Small integers, so that every sum is exact. */
int get_element(int operand, int mn, int k) {
    return static_cast<int>((operand * 7919U + mn * 131U + k) * 2654435761U >> 28) - 8;
}

/* Fills `storage` with the operand in bf16. Dimension 2 of the map counts panels. */
CUtensorMap upload_operand(const Buffer &storage, int operand, Major major, uint32_t mn_count,
                           uint32_t span) {
    std::vector<bf16> values(mn_count * K);
    for (uint32_t mn = 0; mn < mn_count; mn++)
        for (uint32_t k = 0; k < K; k++)
            values[major == K_MAJOR ? mn * K + k : k * mn_count + mn] = get_element(operand, mn, k);
    device_write(storage.device, storage.tensor, values.data());
    bool is_k_major = major == K_MAJOR;
    uint32_t row_bytes = 2 * (is_k_major ? K : mn_count);
    return encode_map({.type = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                       .data = storage.data,
                       .sizes = {span / 2, is_k_major ? mn_count : K, row_bytes / span},
                       .byte_strides = {row_bytes, span},
                       .box_sizes = {span / 2, is_k_major ? mn_count : TILE_K,
                                     2 * (is_k_major ? TILE_K : mn_count) / span},
                       .swizzle = static_cast<CUtensorMapSwizzle>(std::countr_zero(span / 16))});
}

template <Major A_MAJOR, Major B_MAJOR, int N>
bool run_gemm(Device *device, uint32_t span, bool is_a_in_registers, Fault planted_fault) {
    Buffer a(device, M * K / 2), b(device, N * K / 2), d(device, M * N);
    GemmParams params = {.a = upload_operand(a, 0, A_MAJOR, M, span),
                         .b = upload_operand(b, 1, B_MAJOR, N, span),
                         .d = encode_map({CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                          d.data,
                                          {N, M, 1},
                                          {4 * N, 4 * N},
                                          {N, M, 1},
                                          CU_TENSOR_MAP_SWIZZLE_NONE}),
                         .swizzle_bytes = span,
                         .is_a_in_registers = is_a_in_registers,
                         .fault = planted_fault};
    launch(device, gemm_kernel<A_MAJOR, B_MAJOR, N>, 1, 2 * WARPGROUP, STAGED + 8, params);
    return d.matches([](int index) {
        int sum = index;
        for (int k = 0; k < K; k++)
            sum += get_element(0, index / N, k) * get_element(1, index % N, k);
        return sum;
    });
}

template <Fault FAULT> bool run_with_fault(Device *device, bool inject_fault) {
    return run_gemm<K_MAJOR, K_MAJOR, 64>(device, 128, FAULT == FRAGMENT_WRITTEN_IN_FLIGHT,
                                          inject_fault ? FAULT : NONE);
}

bool run_all_layouts(Device *device, bool) {
    bool is_right = run_gemm<K_MAJOR, MN_MAJOR, 128>(device, 128, true, NONE);
    for (uint32_t span = 16; span <= 128; span *= 2)
        is_right = is_right && run_gemm<K_MAJOR, K_MAJOR, 64>(device, span, false, NONE) &&
                   run_gemm<K_MAJOR, MN_MAJOR, 128>(device, span, false, NONE) &&
                   run_gemm<MN_MAJOR, K_MAJOR, 192>(device, span, false, NONE) &&
                   run_gemm<MN_MAJOR, MN_MAJOR, 256>(device, span, false, NONE);
    return is_right;
}

} // namespace

Programs make_hopper_pipeline_programs() {
    return {
        {"wgmma_layouts", run_all_layouts},
        {"missing_full_wait", run_with_fault<MISSING_FULL_WAIT>},
        {"late_full_wait", run_with_fault<LATE_FULL_WAIT>},
        {"missing_empty_wait", run_with_fault<MISSING_EMPTY_WAIT>},
        {"wrong_parity", run_with_fault<WRONG_PARITY>},
        {"early_release", run_with_fault<EARLY_RELEASE>},
        {"too_few_bytes_expected", run_with_fault<TOO_FEW_BYTES_EXPECTED>},
        {"too_many_bytes_expected", run_with_fault<TOO_MANY_BYTES_EXPECTED>},
        {"wrong_swizzle", run_with_fault<WRONG_SWIZZLE>},
        {"misaligned_descriptor", run_with_fault<MISALIGNED_DESCRIPTOR>},
        {"descriptor_out_of_bounds", run_with_fault<DESCRIPTOR_OUT_OF_BOUNDS>},
        {"divergent_descriptor", run_with_fault<DIVERGENT_DESCRIPTOR>},
        {"warp_skips_wgmma", run_with_fault<WARP_SKIPS_WGMMA>},
        {"lane_skips_commit", run_with_fault<LANE_SKIPS_COMMIT>},
        {"missing_wgmma_fence", run_with_fault<MISSING_WGMMA_FENCE>},
        {"missing_wgmma_commit", run_with_fault<MISSING_WGMMA_COMMIT>},
        {"accumulator_read_in_flight", run_with_fault<ACCUMULATOR_READ_IN_FLIGHT>},
        {"accumulator_written_in_flight", run_with_fault<ACCUMULATOR_WRITTEN_IN_FLIGHT>},
        {"fragment_written_in_flight", run_with_fault<FRAGMENT_WRITTEN_IN_FLIGHT>},
        {"operand_written_in_flight", run_with_fault<OPERAND_WRITTEN_IN_FLIGHT>},
        {"missing_proxy_fence", run_with_fault<MISSING_PROXY_FENCE>},
        {"missing_staging_wait", run_with_fault<MISSING_STAGING_WAIT>},
        {"missing_source_wait", run_with_fault<MISSING_SOURCE_WAIT>},
        {"source_written_in_flight", run_with_fault<SOURCE_WRITTEN_IN_FLIGHT>},
    };
}

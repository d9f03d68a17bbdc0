/* Tensor maps, TMA boxes that cross a tensor's edges, stmatrix, and their faults. */
#include "tests/emulator/faults/hopper.cuh"

namespace {

constexpr int ROWS = 12, COLUMNS = 40, TENSOR_COLUMNS = 38;
constexpr int BOX_ROWS = 8, BOX_COLUMNS = 32, BOX_BYTES = BOX_ROWS * BOX_COLUMNS * 4;
constexpr uint32_t BARRIER = 2 * BOX_BYTES;

struct CopyParams {
    MapArguments arguments;
    int3 load_start = {16, -2, 0}, store_start = {12, 6, 0};
    uint32_t address = 0;
    bool is_encoded = true, waits_for_load = true, waits_for_reader = true;
};

/* Thread 0 copies a box within the tensor. Warp 1 writes the box out, undoing the swizzle. */
__global__ void copy_box_kernel(const __grid_constant__ CUtensorMap map, CopyParams p, float *box) {
    if (threadIdx.x == 0) {
        mbarrier_init(BARRIER, 1);
        mbarrier_arrive_expect(BARRIER, BOX_BYTES);
        tma_load(p.address, &map, p.load_start, BARRIER);
    }
    __syncthreads();
    if (!p.waits_for_load)
        return;
    mbarrier_wait(BARRIER, 0, TRAP_ON_TIMEOUT);
    for (int row = 0, lane = get_lane_index(); get_warp_index() == 1 && row < BOX_ROWS; row++)
        box[row * BOX_COLUMNS + lane] =
            std::bit_cast<float>(load_shared_int(row * 128 + (lane / 4 ^ row) * 16 + lane % 4 * 4));
    if (p.waits_for_reader)
        __syncthreads();
    if (threadIdx.x == 0) {
        tma_store(&map, p.store_start, p.address);
        tma_commit();
        tma_wait_complete<0>();
        mbarrier_arrive_expect(BARRIER, BOX_BYTES);
        tma_load(p.address, &map, {0, ROWS, 0}, BARRIER);
        mbarrier_wait(BARRIER, 1, TRAP_ON_TIMEOUT);
    }
}

int get_loaded_element(int row, int column) {
    bool is_inside = row >= 2 && column + 16 < TENSOR_COLUMNS;
    return is_inside ? (row - 2) * COLUMNS + column + 16 : 0;
}

template <auto INJECT_FAULT> bool copy_box(Device *device, bool inject_fault) {
    Buffer tensor(device, ROWS * COLUMNS), box(device, BOX_ROWS * BOX_COLUMNS);
    CopyParams params = {.arguments = {.type = CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                       .data = tensor.data,
                                       .sizes = {TENSOR_COLUMNS, ROWS, 1},
                                       .byte_strides = {4 * COLUMNS, 4 * COLUMNS},
                                       .box_sizes = {BOX_COLUMNS, BOX_ROWS, 1},
                                       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B}};
    if (inject_fault)
        INJECT_FAULT(params);
    CUtensorMap map = params.is_encoded ? encode_map(params.arguments) : CUtensorMap{};
    launch(device, copy_box_kernel, 1, 2 * WARP, BARRIER + 8, map, params, box.data);
    return box.matches([](int i) {
        return get_loaded_element(i / BOX_COLUMNS, i % BOX_COLUMNS);
    }) && tensor.matches([](int i) {
        int row = i / COLUMNS, column = i % COLUMNS;
        bool is_stored = row >= 6 && column >= 12 && column < TENSOR_COLUMNS;
        return is_stored ? get_loaded_element(row - 6, column - 12) : i;
    });
}

/* Each stmatrix is the inverse of its ldmatrix. The faulty one is not transposed. */
__global__ void stmatrix_kernel(float *mismatches, bool inject_fault) {
    uint32_t lane = threadIdx.x, stored[4], loaded[4], transposed[4];
    for (uint32_t i = 0; i < 4; i++)
        stored[i] = (8 * lane + 2 * i) * 0x10001 + 0x10000;
    stmatrix_x4(16 * lane, stored);
    inject_fault ? stmatrix_x4(512 + 16 * lane, stored)
                 : stmatrix_x4_trans(512 + 16 * lane, stored);
    ldmatrix_x4(loaded, 16 * lane);
    ldmatrix_x4_trans(transposed, 512 + 16 * lane);
    bool differs =
        memcmp(loaded, stored, sizeof stored) || memcmp(transposed, stored, sizeof stored);
    mismatches[lane] = static_cast<float>(__any_sync(ALL_LANES, differs));
}

bool run_stmatrix(Device *device, bool inject_fault) {
    Buffer mismatches(device, WARP);
    launch(device, stmatrix_kernel, 1, WARP, 1024, mismatches.data, inject_fault);
    return mismatches.matches([](int) { return 0; });
}

} // namespace

#define COPY_BOX_WITH(change) copy_box<[](CopyParams &p) { change; }>

Programs make_hopper_box_programs() {
    return {
        {"misaligned_tensor",
         COPY_BOX_WITH(p.arguments.data = static_cast<char *>(p.arguments.data) + 8)},
        {"empty_tensor", COPY_BOX_WITH(p.arguments.sizes[1] = 0)},
        {"misaligned_stride", COPY_BOX_WITH(p.arguments.byte_strides[0] += 8)},
        {"box_too_tall", COPY_BOX_WITH(p.arguments.box_sizes[1] = 257)},
        {"box_of_partial_chunks", COPY_BOX_WITH(p.arguments.box_sizes[0] = 30)},
        {"box_wider_than_swizzle", COPY_BOX_WITH(p.arguments.box_sizes[0] = 36)},
        {"tensor_past_allocation", COPY_BOX_WITH(p.arguments.sizes[1]++)},
        {"map_not_encoded", COPY_BOX_WITH(p.is_encoded = false)},
        {"misaligned_box_address", COPY_BOX_WITH(p.address = 64)},
        {"box_off_swizzle_pattern", COPY_BOX_WITH(p.address = 128)},
        {"box_past_shared_memory", COPY_BOX_WITH(p.address = BARRIER)},
        {"misaligned_box_start", COPY_BOX_WITH(p.load_start.x++)},
        {"negative_store_start", COPY_BOX_WITH(p.store_start.y = -1)},
        {"load_in_flight_at_exit", COPY_BOX_WITH(p.waits_for_load = false)},
        {"load_over_unordered_read", COPY_BOX_WITH(p.waits_for_reader = false)},
        {"stmatrix_not_transposed", run_stmatrix},
    };
}

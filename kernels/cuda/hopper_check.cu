/* The start-up check of each Hopper kernel against the portable one, on a small packed case. */
#include "kernels/cuda/attention_comparison.cuh"

#include <utility>

namespace {

/* Two heads share their keys. The documents make the kernels order additions to all three
 * gradients, share a tile, mask both ends of one, and handle fully masked queries. */
struct AttentionCheck {
    static constexpr int64_t TOKEN_COUNT = 320;
    AttentionComparison comparison;
    int64_t head_dim;

    void allocate_buffers(Arena *arena) {
        comparison.allocate_buffers(arena, {TOKEN_COUNT, 2, 1, head_dim, BF16});
        comparison.attention.tiles = arena_allocate_tensor(
            arena, MEMORY_SCRATCH, INT32, get_tile_capacity(TOKEN_COUNT), TILE_WORD_COUNT);
    }

    void set_mask(Intervals *key_ranges) {
        add_document(key_ranges, 21, 21, true);
        add_document(key_ranges, 1, 1, true);
        add_document(key_ranges, 3, 0, false);
        add_document(key_ranges, 9, 12, false);
        add_document(key_ranges, 197, 277, true);
        comparison.set_intervals(key_ranges);
        Tensor tiles = comparison.attention.tiles;
        std::vector<int32_t> words(get_element_count(tiles));
        comparison.attention.tile_counts =
            plan_attention_tiles(make_tensor_view(words.data(), INT32, tiles.rows, tiles.cols),
                                 key_ranges->data(), TOKEN_COUNT);
        device_write(comparison.device, tiles, words.data());
        comparison.attention.host_key_ranges = nullptr; /* so that cuDNN is not used */
    }

    const char *find_mismatch() {
        const auto sides = {AttentionComparison::PORTABLE, AttentionComparison::CANDIDATE};
        Intervals key_ranges;
        set_mask(&key_ranges);
        comparison.randomize_inputs();
        for (auto side : sides)
            comparison.run(side);
        if (const char *mismatch = comparison.find_mismatch())
            return mismatch;
        for (auto side : sides)
            comparison.run_single_block_forward(side);
        return comparison.find_mismatch();
    }
};

/* Ragged groups, one of them empty, sizes that are not multiples of a tile's, and more k tiles than
 * the pipeline has stages. */
struct GemmCheck {
    static constexpr int32_t OFFSETS[] = {0, 139, 139, 160};
    static constexpr int64_t GROUP_COUNT = 3, ROW_COUNT = OFFSETS[GROUP_COUNT], IN = 392, OUT = 72;
    enum Result { Y, DX, DWEIGHT, RESULT_COUNT };
    Device *device;
    Tensor offsets, x, dy, weight, rounded_y, scratch, actual[RESULT_COUNT], expected[RESULT_COUNT];

    void allocate_buffers(Arena *arena) {
        auto allocate = [&](DType type, int64_t rows, int64_t cols) {
            return arena_allocate_tensor(arena, MEMORY_SCRATCH, type, rows, cols);
        };
        offsets = allocate(INT32, GROUP_COUNT + 1, 1);
        x = allocate(BF16, ROW_COUNT, IN);
        dy = allocate(BF16, ROW_COUNT, OUT);
        weight = allocate(BF16, GROUP_COUNT * OUT, IN);
        rounded_y = allocate(BF16, ROW_COUNT, OUT);
        scratch = allocate(FP64, 2, 1);
        for (Tensor *results : {actual, expected}) {
            results[Y] = allocate(FP32, ROW_COUNT, OUT);
            results[DX] = allocate(FP32, ROW_COUNT, IN);
            results[DWEIGHT] = allocate(FP32, weight.rows, IN);
        }
    }

    void run(const Tensor *results, bool uses_hopper) const {
        get_gpu(device)->is_hopper_kernel_enabled[HOPPER_GROUPED_GEMM] = uses_hopper;
        fill_tensor(device, rounded_y, NAN);
        fill_tensor(device, results[DX], NAN);
        fill_tensor(device, results[DWEIGHT], 1);
        grouped_gemm_forward(device, rounded_y, x, weight, offsets);
        copy_tensor(device, results[Y], rounded_y);
        grouped_gemm_backward_input(device, results[DX], dy, weight, offsets);
        grouped_gemm_backward_weight(device, results[DWEIGHT], dy, x, offsets);
    }

    const char *find_mismatch() const {
        const char *const NAMES[RESULT_COUNT] = {"output", "input gradient", "weight gradient"};
        constexpr float TOLERANCES[RESULT_COUNT] = {1e-2F, 1e-4F, 1e-4F};
        device_write(device, offsets, OFFSETS);
        fill_random(device, x, 1, 1);
        fill_random(device, dy, 2, 1);
        fill_random(device, weight, 3, 1);
        run(expected, false);
        run(actual, true);
        for (int i = 0; i < RESULT_COUNT; i++)
            if (!are_rows_close(device, actual[i], expected[i], TOLERANCES[i], scratch))
                return NAMES[i];
        return nullptr;
    }
};

/* Meanwhile a wait that times out sets a flag instead of trapping, so the CUDA context survives.
 * With two blocks, each takes several work items, and one waits for the other. */
template <class Check> char *find_error(Device *device, Check check) {
    Tensor flag = {};
    int32_t has_timed_out = 0;
    const char *mismatch = nullptr;
    int64_t missing_bytes = run_with_temporary_memory(
        device,
        [&](Arena *arena) {
            flag = arena_allocate_tensor(arena, MEMORY_SCRATCH, INT32, 1, 1);
            check.allocate_buffers(arena);
        },
        [&] {
            device_write(device, flag, &has_timed_out);
            get_gpu(device)->timeout_flag = static_cast<int *>(flag.data);
            const int block_limit = std::exchange(device->block_limit, 2);
            mismatch = check.find_mismatch();
            device->block_limit = block_limit;
            get_gpu(device)->timeout_flag = nullptr;
            device_read(device, &has_timed_out, flag);
        });
    if (missing_bytes > 0)
        return format_string("checking them needs %s of free GPU memory",
                             format_bytes(missing_bytes).text);
    if (int status = std::exchange(get_gpu(device)->tensor_map_status, 0))
        return format_string("cuTensorMapEncodeTiled returned %d", status);
    if (has_timed_out)
        return duplicate_string("a wait inside one of them timed out");
    return mismatch ? format_string("their %s disagrees with the portable kernel's", mismatch)
                    : nullptr;
}

} // namespace

char *gpu_enable_hopper_kernel(Device *device, HopperKernel kernel) {
    REQUIRE(device->is_hopper);
    error_set_operation("the check of the Hopper kernels, which run.hopper_kernels: false avoids");
    bool &is_enabled = get_gpu(device)->is_hopper_kernel_enabled[kernel];
    is_enabled = true;
    AttentionCheck attention = {};
    attention.comparison.device = device;
    attention.head_dim = kernel == HOPPER_ATTENTION_64 ? 64 : 128;
    GemmCheck gemm = {};
    gemm.device = device;
    char *error =
        kernel == HOPPER_GROUPED_GEMM ? find_error(device, gemm) : find_error(device, attention);
    is_enabled = !error;
    error_set_operation("start-up");
    return error;
}

/* The launch of a persistent kernel, and the order of attention's work items. */
#pragma once

#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/tuning.cuh"

/* A wait lasts at most as long as a few work items, which is under a second on any row. Time also
 * passes while another process has the GPU. */
constexpr uint32_t TRAINING_TIMEOUT_MILLISECONDS = 60000, CHECK_TIMEOUT_MILLISECONDS = 2000;

inline WaitTimeout get_wait_timeout(const Device *device) {
    int *flag = get_gpu(device)->timeout_flag;
    return {flag, flag ? CHECK_TIMEOUT_MILLISECONDS : TRAINING_TIMEOUT_MILLISECONDS};
}

/* Returns `count` zeroed counters, at the start of the workspace. */
inline int *reset_counters(Device *device, int64_t count) {
    int64_t byte_count = count * static_cast<int64_t>(sizeof(int));
    REQUIRE(byte_count <= device->workspace_bytes);
    select_gpu(device);
    CUDA_CHECK(cudaMemsetAsync(device->workspace, 0, byte_count, to_cuda_stream(device->compute)));
    return static_cast<int *>(device->workspace);
}

template <class Params>
void launch_persistent(Device *device, void (*kernel)(Params), int64_t item_count, int shared_bytes,
                       const Params &params) {
    if (get_gpu(device)->tensor_map_status != CUDA_SUCCESS)
        return;
    int block_limit =
        device->block_limit ? device->block_limit : get_gpu(device)->multiprocessor_count;
    launch(device, kernel, cast_to_int(min64(item_count, block_limit)), SM90_THREAD_COUNT,
           shared_bytes, params);
}

/* How many heads can run together, if each streams tile_count tiles of tile_bytes through the L2
 * cache. */
__device__ __forceinline__ int count_cached_heads(int tile_count, int tile_bytes) {
    return max(1, L2_BUDGET_BYTES / tile_bytes / tile_count);
}

struct TileAndHead {
    int tile, head;
};

/* Decodes item `index` of a segment, which has one for each of its tiles and each head. Heads go in
 * sections of section_heads, and a section goes through the tiles in list order. */
__device__ __forceinline__ TileAndHead decode_item(uint32_t index, TileRange segment, int heads,
                                                   int section_heads) {
    uint32_t first_head = index / segment.count / section_heads * section_heads;
    uint32_t head_count = min(uint32_t(section_heads), heads - first_head);
    index -= first_head * segment.count;
    return {int(segment.first + index / head_count), int(first_head + index % head_count)};
}

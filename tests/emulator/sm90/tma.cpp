/* TMA loads, stores and reductions of one box. Each completes as late as the PTX ISA allows. */
#include "tests/emulator/include/kernels/cuda/sm90/ptx.cuh"
#include "tests/emulator/memory.h"
#include "tests/emulator/operands.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/sm90/layouts.h"
#include "tests/emulator/sm90/mbarrier.h"
#include "tests/emulator/sm90/tensor_map.h"

#include <algorithm>
#include <map>

using namespace emulator;

namespace {

constexpr uint32_t CHUNK_BYTES = 16;
constexpr float WRONG_REDUCTION_FACTOR = 1.25F;

struct Transfer {
    TensorMap map;
    int64_t start[TENSOR_RANK];
    uint32_t address;
    LineRange lines;

    /* The coordinates of the box that are inside the tensor. */
    int64_t get_first(int dimension) const { return std::max<int64_t>(start[dimension], 0); }
    int64_t get_end(int dimension) const {
        return std::min(start[dimension] + map.box_sizes[dimension], map.sizes[dimension]);
    }

    /* Calls visit(global bytes, offset in the swizzled box, byte count) for each chunk that is
     * inside the tensor. The count is below CHUNK_BYTES only at the end of dimension 0. */
    template <class Visit> void for_each_chunk(Visit visit) const {
        const int64_t *strides = map.byte_strides;
        int64_t first_byte = get_first(0) * strides[0], end_byte = get_end(0) * strides[0];
        auto swizzle_bytes = static_cast<uint32_t>(map.swizzle_bytes);
        for (int64_t z = get_first(2); z < get_end(2); z++)
            for (int64_t y = get_first(1); y < get_end(1); y++) {
                int64_t row = (z - start[2]) * map.box_sizes[1] + y - start[1];
                int64_t row_address = address + row * map.get_row_bytes() - start[0] * strides[0];
                char *global_row = map.data + z * strides[2] + y * strides[1];
                for (int64_t byte = first_byte; byte < end_byte; byte += CHUNK_BYTES) {
                    uint32_t offset =
                        swizzle_address(static_cast<uint32_t>(row_address + byte), swizzle_bytes) -
                        address;
                    if (end_byte - byte >= CHUNK_BYTES)
                        visit(global_row + byte, offset, CHUNK_BYTES);
                    else
                        visit(global_row + byte, offset, static_cast<size_t>(end_byte - byte));
                }
            }
    }
};

struct Store {
    Transfer transfer;
    SourceLocation location;
    bool is_reduction;
    int64_t group;
    std::vector<char> source; /* empty until it is read */
};

struct StoreQueue {
    std::vector<Store> stores;
    int64_t open_group;
};

void write_global(const Store &store) {
    float factor = has_injected_fault(HopperFault::WRONG_REDUCTION) ? WRONG_REDUCTION_FACTOR : 1;
    store.transfer.for_each_chunk([&](char *global, uint32_t offset, size_t byte_count) {
        float sums[4] = {}, terms[4];
        memcpy(terms, &store.source[offset], sizeof terms);
        if (store.is_reduction) {
            memcpy(sums, global, byte_count);
            for (int i = 0; i < 4; i++)
                terms[i] = add_flushing_to_zero(sums[i], factor * terms[i]);
        }
        memcpy(global, terms, byte_count);
    });
}

struct StoreQueues : BlockState {
    std::map<int, StoreQueue> by_thread;

    StoreQueues() { require_hopper(); }

    void on_block_finished() override {
        for (const auto &[thread, queue] : by_thread)
            for (const Store &store : queue.stores) {
                if (store.source.empty())
                    report_fatal_error(
                        "the block ends before the TMA store at %s:%d has read its source",
                        store.location.file, store.location.line);
                write_global(store);
            }
    }
};

StoreQueue &get_store_queue() { return get_block_state<StoreQueues>().by_thread[thread_in_block]; }

[[noreturn]] void fail_transfer(Origin origin, const char *problem) {
    report_fatal_error("%s at %s:%d: %s", origin.instruction, origin.location.file,
                       origin.location.line, problem);
}

Transfer make_transfer(const CUtensorMap *map, int3 start, uint32_t address, Origin origin) {
    Transfer transfer = {decode_tensor_map(map, origin), {start.x, start.y, start.z}, address, {}};
    transfer.lines = make_line_range(address, transfer.map.get_box_bytes(), origin);
    if (address % LINE_BYTES)
        fail_transfer(origin, "the shared address is not a multiple of 128");
    if (start.x * transfer.map.byte_strides[0] % CHUNK_BYTES)
        fail_transfer(origin, "start.x is not a multiple of 16 bytes");
    if (transfer.map.swizzle_bytes > CHUNK_BYTES && transfer.map.get_box_bytes() % LINE_BYTES)
        fail_transfer(origin, "a swizzled box that is not a multiple of 128 bytes is not modelled");
    int64_t first_byte = 0, last_byte = transfer.map.byte_strides[0] - 1;
    for (int i = 0; i < TENSOR_RANK; i++) {
        if (transfer.get_first(i) >= transfer.get_end(i))
            return transfer;
        first_byte += transfer.get_first(i) * transfer.map.byte_strides[i];
        last_byte += (transfer.get_end(i) - 1) * transfer.map.byte_strides[i];
    }
    require_device_memory(transfer.map.data + first_byte, last_byte + 1 - first_byte, "a TMA box");
    return transfer;
}

void start_store(const CUtensorMap *map, int3 start, uint32_t address, bool is_reduction,
                 Origin origin) {
    StoreQueue &queue = get_store_queue();
    if (start.x < 0 || start.y < 0 || start.z < 0)
        fail_transfer(origin, "a start coordinate is negative");
    Transfer transfer = make_transfer(map, start, address, origin);
    if (is_reduction && transfer.map.type != CU_TENSOR_MAP_DATA_TYPE_FLOAT32)
        fail_transfer(origin, "a reduction of a type other than fp32 is not modelled");
    get_race_detector().begin_async_read(transfer.lines, origin);
    queue.stores.push_back({transfer, origin.location, is_reduction, queue.open_group, {}});
}

} // namespace

void tma_load(uint32_t address, const CUtensorMap *map, int3 start, uint32_t barrier,
              SourceLocation location) {
    Origin origin = {"tma_load", location};
    RaceDetector &detector = get_race_detector();
    Transfer transfer = make_transfer(map, start, address, origin);
    uint32_t box_bytes = transfer.map.get_box_bytes();
    char *box = shared_base + address;
    auto complete = [=] {
        memset(box, 0, box_bytes);
        transfer.for_each_chunk([&](const char *global, uint32_t offset, size_t byte_count) {
            memcpy(box + offset, global, byte_count);
        });
    };
    Event completion = add_transaction(barrier, static_cast<int>(box_bytes), complete, origin);
    detector.record_tma_load(transfer.lines, completion, origin);
    memset(box, POISON, box_bytes);
}

void tma_store(const CUtensorMap *map, int3 start, uint32_t address, SourceLocation location) {
    start_store(map, start, address, false, {"tma_store", location});
}

void tma_reduce_add(const CUtensorMap *map, int3 start, uint32_t address, SourceLocation location) {
    start_store(map, start, address, true, {"tma_reduce_add", location});
}

void tma_commit() { get_store_queue().open_group++; }

void emulator::wait_for_tma_source_read(int pending_count, SourceLocation location) {
    StoreQueue &queue = get_store_queue();
    yield_to_other_warps({"tma_wait_source_read", location});
    for (Store &store : queue.stores)
        if (store.group < queue.open_group - pending_count && store.source.empty()) {
            const char *box = shared_base + store.transfer.address;
            store.source.assign(box, box + store.transfer.map.get_box_bytes());
            get_race_detector().end_async_read(store.transfer.lines);
        }
}

/* Stores of one thread are not ordered with each other, so EMULATOR_REVERSE reverses them. */
void emulator::wait_for_tma_completion(int pending_count, SourceLocation location) {
    wait_for_tma_source_read(pending_count, location);
    yield_to_other_blocks(location);
    StoreQueue &queue = get_store_queue();
    auto end = std::ranges::find_if(queue.stores, [&](const Store &store) {
        return store.group >= queue.open_group - pending_count;
    });
    if (get_settings().reverse)
        std::reverse(queue.stores.begin(), end);
    std::for_each(queue.stores.begin(), end, write_global);
    queue.stores.erase(queue.stores.begin(), end);
}

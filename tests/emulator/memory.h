/* Device and pinned memory. An allocation is initialized to NaN and ends at a guard page, and the
 * host cannot access device memory. Callers hold the runtime's lock. */
#pragma once

#include <cstddef>

namespace emulator {

/* All ones: NaN in every floating-point type, and -1 as an index. */
constexpr int POISON = 0xff;

enum class Space { PAGEABLE, PINNED, DEVICE, SHARED };

/* 256-byte aligned. Returns null when out of memory. */
char *allocate(Space space, size_t bytes);

/* False unless `memory` came from allocate, in that space. */
bool release(Space space, void *memory);

size_t get_free_device_bytes();

/* A range that starts in an allocation must end in it. `description` names it in the error. */
Space get_memory_space(const void *memory, size_t bytes, const char *description);
void require_device_memory(const void *memory, size_t bytes, const char *description);

inline bool ranges_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return a < static_cast<const char *>(b) + b_bytes && b < static_cast<const char *>(a) + a_bytes;
}

/* Detects out-of-bounds writes that are too close to the allocation to reach a guard page. */
void check_redzones();

/* For its lifetime, the calling thread acts as the GPU and may access device memory. */
struct DeviceAccess {
    DeviceAccess();
    ~DeviceAccess();
    DeviceAccess(const DeviceAccess &) = delete;
};

} // namespace emulator

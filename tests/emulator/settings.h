/* The emulator's settings, from the environment variables that README.md describes. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

struct GpuModel {
    const char *key, *name;
    int major, minor, multiprocessor_count;
    int shared_bytes; /* the maximum that a block can opt in to */
    int clock_khz;
};

/* A fault injected into the cuDNN mock. */
enum class CudnnFault {
    NONE,
    OLD_VERSION,
    NO_START,
    NO_ENGINE,
    NO_PLAN,
    LARGE_WORKSPACE,
    NO_RUN,
    LATER_NO_RUN,
    SLOW,
    WRONG_MASK,
    WRONG_LSE,
    WRONG_DK,
    NAN_IN_DQ,
    WRONG_WHEN_FULL
};

/* A fault injected into the models of sm_90a's instructions. */
enum class HopperFault { NONE, WRONG_WGMMA, WRONG_REDUCTION, LOST_LOAD, REJECTED_MAP };

struct Settings {
    GpuModel gpu_model;
    std::vector<int> visible_gpus;         /* the node's GPU behind each CUDA ordinal */
    size_t memory_bytes, max_pinned_bytes; /* in total, and per allocation */
    bool reverse;
    size_t last_stream;
    bool protection_keys;
    const char *bank_report, *call_log; /* or null */
    CudnnFault cudnn_fault;
    HopperFault hopper_fault;
    double nccl_timeout_seconds;
    int64_t nccl_error_at, nccl_stall_at, query_blocks_at;
};

const Settings &get_settings();

inline bool has_injected_fault(CudnnFault fault) { return get_settings().cudnn_fault == fault; }
inline bool has_injected_fault(HopperFault fault) { return get_settings().hopper_fault == fault; }

} // namespace emulator

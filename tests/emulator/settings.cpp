#include "tests/emulator/settings.h"

#include "tests/emulator/report.h"

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <cstring>

namespace emulator {
namespace {

constexpr GpuModel GPU_MODELS[] = {
    {"h100", "Emulated H100", 9, 0, 132, 227 << 10, 1980000},
    {"a100", "Emulated A100", 8, 0, 108, 163 << 10, 1410000},
    {"l40", "Emulated L40", 8, 9, 142, 99 << 10, 2490000},
    {"t4", "Emulated T4", 7, 5, 40, 64 << 10, 1590000},
};

constexpr int MAX_MULTIPROCESSORS = 1024;

constexpr const char *CUDNN_FAULT_NAMES[] = {
    "none",         "old",  "no_start",   "no_engine", "no_plan",  "greedy",    "no_run",
    "later_no_run", "slow", "wrong_mask", "wrong_lse", "wrong_dk", "nan_in_dq", "wrong_when_full"};
constexpr const char *HOPPER_FAULT_NAMES[] = {"none", "wrong_wgmma", "wrong_reduction", "lost_load",
                                              "rejected_map"};

int64_t read_integer_variable(const char *variable, int64_t default_value) {
    const char *text = getenv(variable);
    if (!text)
        return default_value;
    char *end;
    int64_t value = strtoll(text, &end, 10);
    if (end == text || *end || value < 0)
        report_fatal_error("%s is \"%s\", and must be a non-negative integer", variable, text);
    return value;
}

GpuModel find_gpu_model() {
    const char *key = getenv("EMULATOR_CARD");
    for (const GpuModel &gpu_model : GPU_MODELS)
        if (!key || !strcmp(key, gpu_model.key))
            return gpu_model;
    report_fatal_error("EMULATOR_CARD is \"%s\", and must be h100, a100, l40 or t4", key);
}

GpuModel configure_gpu_model() {
    GpuModel configured = find_gpu_model();
    int64_t count =
        read_integer_variable("EMULATOR_MULTIPROCESSORS", configured.multiprocessor_count);
    if (count < 1 || count > MAX_MULTIPROCESSORS)
        report_fatal_error("EMULATOR_MULTIPROCESSORS is %" PRId64 ", and must be from 1 to %d",
                           count, MAX_MULTIPROCESSORS);
    configured.multiprocessor_count = static_cast<int>(count);
    return configured;
}

/* `names` are those of Choice's enumerators, in order. The first is the default. */
template <class Choice, size_t COUNT>
Choice parse_choice(const char *variable, const char *const (&names)[COUNT]) {
    const char *name = getenv(variable);
    for (size_t i = 0; i < COUNT; i++)
        if (!name || !strcmp(name, names[i]))
            return static_cast<Choice>(i);
    report_fatal_error("%s is \"%s\", which README.md does not list", variable, name);
}

/* As in CUDA, the list ends at its first entry that is not a GPU, and a duplicate invalidates the
 * whole list. */
std::vector<int> parse_visible_gpus(int64_t gpu_count) {
    std::vector<int> visible;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !list && gpu < gpu_count; gpu++)
        visible.push_back(gpu);
    while (list) {
        char *end;
        long gpu = strtol(list, &end, 10);
        if (end == list || gpu < 0 || gpu >= gpu_count)
            break;
        if (std::count(visible.begin(), visible.end(), gpu))
            return {};
        visible.push_back(static_cast<int>(gpu));
        list = *end == ',' ? end + 1 : nullptr;
    }
    return visible;
}

} // namespace

const Settings &get_settings() {
    /* Never destroyed, like all of the emulator's state: threads may outlive main. */
    static const Settings &settings = *new Settings{
        .gpu_model = configure_gpu_model(),
        .visible_gpus = parse_visible_gpus(read_integer_variable("EMULATOR_GPUS", 64)),
        .memory_bytes = static_cast<size_t>(read_integer_variable("EMULATOR_MEMORY_MIB", 2048))
                        << 20,
        .max_pinned_bytes =
            static_cast<size_t>(read_integer_variable("EMULATOR_PINNED_KIB", INT32_MAX)) << 10,
        .reverse = read_integer_variable("EMULATOR_REVERSE", 0) != 0,
        .last_stream = static_cast<size_t>(read_integer_variable("EMULATOR_LAST_STREAM", 0)),
        .protection_keys = read_integer_variable("EMULATOR_PROTECTION_KEYS", 1) != 0,
        .bank_report = getenv("EMULATOR_BANK_REPORT"),
        .call_log = getenv("EMULATOR_CALL_LOG"),
        .cudnn_fault = parse_choice<CudnnFault>("EMULATOR_CUDNN_FLAW", CUDNN_FAULT_NAMES),
        .hopper_fault = parse_choice<HopperFault>("EMULATOR_HOPPER_FLAW", HOPPER_FAULT_NAMES),
        .nccl_timeout_seconds =
            static_cast<double>(read_integer_variable("EMULATOR_NCCL_TIMEOUT", 100)),
        .nccl_error_at = read_integer_variable("EMULATOR_NCCL_ERROR_AT", 0),
        .nccl_stall_at = read_integer_variable("EMULATOR_NCCL_STALL_AT", 0),
        .query_blocks_at = read_integer_variable("EMULATOR_QUERY_BLOCKS_AT", 0),
    };
    return settings;
}

} // namespace emulator

#include "engine/job_size.h"

#include "base/strings.h"
#include "checkpoints/format.h"
#include "model/flops.h"

#include <inttypes.h>
#include <math.h>

/* Up to this count engine_plan is fast, and the later out-of-memory error has exact sizes. */
constexpr int MAX_FAST_PLAN_TENSOR_COUNT = 1 << 16;

int64_t get_free_host_bytes(Device *device, const World *world) {
    if (device->has_host_memory)
        return device_get_free_bytes(device);
    Device *host = device_open((DeviceRequest){.kind = DEVICE_CPU,
                                               .thread_count = 1,
                                               .local_rank = world->local_rank,
                                               .local_rank_count = world->local_size});
    int64_t bytes = device_get_free_bytes(host);
    device_close(host);
    return bytes;
}

/* Matrices dominate both the tensor count and the memory of a large model. */
static int count_matrix_states(const Config *config) {
    return count_optimizer_states(&config->optimizer, &(Parameter){.dimensions = 2});
}

void check_tensor_count(const Config *config) {
    const ModelConfig *shape = &config->model.shape;
    /* A checkpoint stores each weight and its optimizer states. */
    int max_count = MAX_TENSORS / (1 + count_matrix_states(config));
    int64_t count = estimate_tensor_count(shape);
    if (count > max_count)
        raise_input_error("model.layers (%" PRId64 ") and model.moe.experts (%" PRId64
                          ") give %" PRId64
                          " tensors or more, and a model may have at most %d: lower one of them",
                          shape->layer_count, shape->moe.expert_count, count, max_count);
}

void check_batch_host_bytes(const Config *config, const Device *device, int rank_count,
                            int64_t host_bytes) {
    int64_t batch_bytes = estimate_batch_host_bytes(config, device, rank_count);
    if (batch_bytes > host_bytes)
        raise_input_error(
            "out of host memory: with train.rows %" PRId64 " and data.seq_len %" PRId64
            ", a rank needs %s for a step's micro-batches, and has %s. Lower train.rows, or "
            "use more data-parallel ranks",
            config->train.rows, config->data.seq_len, format_bytes(batch_bytes).text,
            format_bytes(host_bytes).text);
}

void check_state_bytes(const Config *config, int64_t free_bytes, int rank_count, bool is_training) {
    /* In fp32: the weights, and in training also their gradients and optimizer states. */
    double element_bytes =
        (is_training ? 2 + count_matrix_states(config) : 1) * (double)get_dtype_bytes(FP32);
    double state_bytes = element_bytes * count_matrix_elements(&config->model.shape) / rank_count;
    if (state_bytes > (double)free_bytes)
        raise_input_error(
            "out of memory: a rank needs at least %s for weights and their state, and its "
            "device has %s free. Use more ranks, or lower model.layers or model.moe.experts",
            format_bytes((int64_t)fmin(state_bytes, 0x1p62)).text, format_bytes(free_bytes).text);
}

void check_job_size(const Config *config, Device *device, const World *world, bool is_training) {
    const ModelConfig *shape = &config->model.shape;
    if (estimate_tensor_count(shape) > MAX_FAST_PLAN_TENSOR_COUNT)
        check_state_bytes(config, device_get_free_bytes(device), world->size, is_training);
    check_tensor_count(config);
    check_batch_host_bytes(config, device, world->size, get_free_host_bytes(device, world));
}

#include "engine/kernel_choice.h"

#include "base/strings.h"
#include "parallel/tensor_parallel.h"

#include <stdlib.h>
#include <string.h>

/* Returns on rank 0 the lowest rank's non-null `message`, with that rank's number. Otherwise, and
 * on other ranks, null. */
static char *gather_first_message(World *world, const char *message) {
    char *local_message = message ? format_string("Rank %d %s", world->rank, message) : nullptr;
    int64_t byte_count = 0;
    char *messages = world_gather(
        world, local_message, local_message ? (int64_t)strlen(local_message) + 1 : 0, &byte_count);
    char *first_message = messages && byte_count > 0 ? duplicate_string(messages) : nullptr;
    free(messages);
    free(local_message);
    return first_message;
}

/* Ranks may share a GPU. When this returns, all have released the memory of their checks. */
static int count_ranks(World *world, bool is_counted) {
    double count = is_counted;
    world_sum(world, &count, 1);
    return (int)count;
}

typedef struct {
    const char *name;
    HopperKernel kernel;
    const char *unsupported_reason; /* null if the run can use it */
} HopperCandidate;

/* Returns whether this rank uses `candidate`. Collective. */
static bool choose_hopper_kernel(const Engine *engine, HopperCandidate candidate, char **lines) {
    const bool is_hopper = engine->device->is_hopper;
    const bool is_checked = is_hopper && !candidate.unsupported_reason;
    char *check_failure =
        is_checked ? gpu_enable_hopper_kernel(engine->device, candidate.kernel) : nullptr;
    const char *reason = check_failure ? check_failure : candidate.unsupported_reason;
    if (is_hopper && reason)
        append_string(lines, "no Hopper kernels for %s, because %s\n", candidate.name, reason);
    else if (is_hopper)
        append_string(lines,
                      "%s: Hopper kernels (wgmma, TMA), which agree with the portable ones\n",
                      candidate.name);

    int failure_count = count_ranks(engine->world, check_failure);
    char *message = check_failure ? format_string("found that %s", check_failure) : nullptr;
    char *first_message = gather_first_message(engine->world, message);
    if (first_message)
        warn("the Hopper kernels for %s failed their start-up check on %d of %d ranks, which use "
             "slower kernels. %s",
             candidate.name, failure_count, engine->world->size, first_message);
    free(first_message);
    free(message);
    free(check_failure);
    return is_hopper && !reason;
}

/* Ranks may select different kernels: the results are correct, but all wait for the slower one.
 * Collective. */
static void choose_cudnn(const Engine *engine, bool uses_hopper_attention, char **lines) {
    World *world = engine->world;
    const bool uses_cudnn =
        !uses_hopper_attention &&
        gpu_choose_attention(engine->device, engine_get_attention_shape(engine), engine->cudnn);
    const char *choice = gpu_get_attention_choice(engine->device);
    if (choice)
        append_string(lines, "attention: %s\n", choice);

    int cudnn_rank_count = count_ranks(world, uses_cudnn);
    if (cudnn_rank_count == 0 || cudnn_rank_count == world->size)
        return;
    char *message = choice && !uses_cudnn ? format_string("has %s", choice) : nullptr;
    char *first_message = gather_first_message(world, message);
    if (first_message)
        warn("only %d of %d ranks selected cuDNN's attention, and will wait for the others. %s",
             cudnn_rank_count, world->size, first_message);
    free(first_message);
    free(message);
}

static const char *get_hopper_gemm_unsupported_reason(const Model *model) {
    const ModelConfig *shape = &model->options.config;
    if (model->options.type != BF16)
        return "train.precision is not bf16";
    if (shape->dim % 8 != 0 ||
        get_local_columns(model->tensor_group, shape->moe.ffn_dim).count % 8 != 0)
        return "model.dim or this rank's part of model.moe.ffn_dim is not a multiple of 8";
    return nullptr;
}

char *choose_gpu_kernels(const Engine *engine, bool allows_hopper) {
    if (engine->device->kind != DEVICE_CUDA)
        return nullptr;
    const char *disabled_reason = allows_hopper ? nullptr : "run.hopper_kernels is false";
    const AttentionShape shape = engine_get_attention_shape(engine);
    char *lines = nullptr;
    HopperCandidate attention = {"attention", get_hopper_attention_kernel(shape.head_dim),
                                 disabled_reason ? disabled_reason
                                                 : get_hopper_attention_unsupported_reason(shape)};
    choose_cudnn(engine, choose_hopper_kernel(engine, attention, &lines), &lines);
    HopperCandidate experts = {"experts", HOPPER_GROUPED_GEMM,
                               disabled_reason ? disabled_reason
                                               : get_hopper_gemm_unsupported_reason(engine->model)};
    if (engine->model->options.config.moe.expert_count > 0)
        choose_hopper_kernel(engine, experts, &lines);
    return lines;
}

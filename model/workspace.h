/* The resources that all of a rank's layers share: scratch buffers, RoPE tables, and the state of
 * context and expert parallelism. All functions are local.
 *
 * Shapes in this directory: n is the rank's token count in a micro-batch, local_n is n / tp, and A
 * is the activation type. Head, FFN column and token id counts are those after tensor parallelism.
 */
#pragma once

#include "model/activations.h"
#include "model/balance.h"
#include "model/options.h"
#include "parallel/context/context_parallel.h"
#include "parallel/expert_parallel.h"

typedef struct {
    const RopeConfig *config;
    int64_t head_dim;
    Tensor frequencies; /* (1, head_dim / 2) fp64 */
    Tensor cos_sin;     /* (n, head_dim) fp32, for the current micro-batch */
} RopeTable;

typedef struct {
    Device *device;
    const ProcessGroup *groups, *tensor_group;
    const ModelOptions *options;
    int64_t chunk_token_count; /* tokens that the FFN and the LM head process at a time */
    ActivationTable activations;

    /* (n, dim) A: a pre-norm's output on all tokens. A sublayer may declare a buffer of the same
     * name, and use it until it evaluates its input. */
    Activation gathered_input;
    /* (n, dim) fp32: this rank's addend of a result that is reduced over the tensor axis. */
    Tensor partial_sum;
    /* (n, dim) A: the residual stream's gradient on all tokens. Absent in fp32 without tp. */
    Tensor gathered_gradient;

    RopeTable *rope_tables;
    ContextParallel *contexts;
    int rope_table_count, context_count;

    bool has_local_experts;
    TokenDispatcher dispatcher;
    LoadBalancer balancer;
} Workspace;

constexpr char GATHERED_INPUT_NAME[] = "gathered_input";

/* `depth_count` is the layer count of the rank's longest stage. `options` must outlive it. */
Workspace workspace_create(Device *device, const ProcessGroup groups[AXIS_COUNT],
                           const ModelOptions *options, int64_t depth_count);
void workspace_free(Workspace *workspace);

/* Return an index into `rope_tables` or `contexts`. Equal arguments share one entry. */
int declare_rope_table(Workspace *workspace, const RopeConfig *config, int64_t head_dim);
int declare_context(Workspace *workspace, int64_t head_count, int64_t kv_head_count,
                    int64_t head_dim);

/* After all declarations. */
void workspace_allocate_buffers(Workspace *workspace, Arena *arena);
void upload_rope_frequencies(const Workspace *workspace);

/* Every table's cos_sin =, from positions (n, 1) int32. */
void update_rope_tables(const Workspace *workspace, Tensor positions);

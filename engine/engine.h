/* One rank's state in a job: its mesh coordinates, its model shard, its pipeline schedules and all
 * of its device memory. */
#pragma once

#include "kernels/gpu.h"
#include "model/stage.h"
#include "optimizer/optimizer.h"
#include "options/config.h"
#include "parallel/pipeline.h"

/* Rows of Engine.totals: fp64 sums on the device, downloaded together once per step. */
enum { TOTAL_LOSS, TOTAL_SQUARES, TOTAL_COUNT };

typedef struct {
    Device *device;
    Mesh mesh;
    Coordinates coordinates;
    ProcessGroup groups[AXIS_COUNT];
    Model *model;
    Optimizer optimizer;
    CudnnPolicy cudnn;

    int micro_batch_count;                 /* per data-parallel rank and step */
    PipelineSchedule training, evaluation; /* `training` is empty in an evaluation-only job */
    MicroBatchState *slots;
    int slot_count;
    int current_micro_batch; /* of the running pass; the planner's simulated kernels read it */
    Tensor *gradients;       /* (local tokens, dim) fp32: the schedule's gradient buffers */
    Tensor totals;
    Arena arena;
    int64_t batch_host_bytes; /* estimate_batch_host_bytes */

    World *world; /* these four are set by engine_connect */
    Transport *transport;
    int64_t peak_bytes;   /* maximum over ranks */
    char *kernel_choices; /* summary lines for the GPU kernels; null on the CPU */
} Engine;

/* Builds the schedules and the model, and counts their memory in `arena` without allocating it.
 * Reads only the kind, deterministic, chunk_tokens and workspace_bytes of `device`. Local, for any
 * rank of any mesh. */
Engine *engine_plan(const Config *config, Device *device, int rank, int rank_count,
                    bool is_training);

/* Returns the host memory for a rank's micro-batches, schedules and sequence sampling, all of which
 * grow with train.rows. Constant time. Local. */
int64_t estimate_batch_host_bytes(const Config *config, const Device *device, int rank_count);

/* Allocates from `block` the tensors that engine_plan counted. Used by engine_start and the
 * planner. */
void engine_bind_memory(Engine *engine, char *block);

/* A zeroed WeightSource selects random initialization. */
typedef struct {
    const char *directory;
    bool is_hugging_face; /* `directory` is a Hugging Face model, not a checkpoint */
    bool loads_optimizer;
} WeightSource;

/* Opens the transport, allocates memory, and loads or initializes the weights. Collective. */
void engine_start(Engine *engine, World *world, const Config *config, WeightSource source);

/* The two phases of engine_start, for a caller that can fall back to an older checkpoint.
 * engine_set_weights returns this rank's corruption error or null, and may be called repeatedly. */
void engine_connect(Engine *engine, World *world, const Config *config);
char *engine_set_weights(Engine *engine, const Config *config, WeightSource source);

void engine_free(Engine *engine);

/* Returns the pinned host memory for offloaded activations. */
int64_t engine_get_offloaded_bytes(const Engine *engine);

/* Whether this rank counts its tokens' losses: the last stage, with tp coordinate 0. */
bool engine_computes_loss(const Engine *engine);

/* Returns the largest shape of an attention kernel call. */
AttentionShape engine_get_attention_shape(const Engine *engine);

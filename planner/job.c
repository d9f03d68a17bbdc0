#include "planner/job.h"

#include "checkpoints/checkpoint.h"
#include "engine/job_size.h"
#include "kernels/gpu.h"
#include "model/flops.h"
#include "options/mesh_choice.h"

#include <math.h>

Mesh job_get_mesh(const PlanJob *job) {
    return choose_mesh(&job->config.parallel, job->config.model.shape, job->rank_count);
}

DType job_get_dtype(const PlanJob *job) {
    return job->config.train.precision == PRECISION_BF16 ? BF16 : FP32;
}

int64_t job_count_micro_batches(const PlanJob *job) {
    return ceil_div(job->config.train.rows, job->config.train.micro_rows * job_get_mesh(job).dp);
}

int job_count_ranks_per_node(const PlanJob *job) {
    return (int)fmin(job->rank_count, job->hardware->ranks_per_node);
}

static int get_thread_count(const PlanJob *job) {
    int64_t cores_per_rank =
        max64(1, (int64_t)job->hardware->cores / job_count_ranks_per_node(job));
    return cast_to_int(job->config.run.threads > 0 ? job->config.run.threads : cores_per_rank);
}

double job_count_compute_units(const PlanJob *job) {
    if (job->hardware->kind == DEVICE_CUDA)
        return 1;
    return fmin(get_thread_count(job), job->hardware->cores / job_count_ranks_per_node(job));
}

PlanJob job_create(const Config *config, const Hardware *hardware, int rank_count) {
    PlanJob job = {*config, hardware, rank_count, make_planning_gpu(config->run.deterministic)};
    if (hardware->kind == DEVICE_CPU) {
        Device *cpu = device_open(
            (DeviceRequest){.kind = DEVICE_CPU, .thread_count = get_thread_count(&job)});
        job.device = (Device){.kind = DEVICE_CPU,
                              .chunk_tokens = cpu->chunk_tokens,
                              .workspace_bytes = cpu->workspace_bytes};
        device_close(cpu);
    }
    return job;
}

int get_stage_first_rank(Mesh mesh, int stage) {
    return mesh_get_rank(mesh, (Coordinates){.pp = stage});
}

static int64_t get_rank_host_bytes(const PlanJob *job) {
    return (int64_t)(job->hardware->host_memory_gib * 0x1p30) / job_count_ranks_per_node(job);
}

static int64_t get_rank_device_bytes(const PlanJob *job) {
    const Hardware *hardware = job->hardware;
    if (hardware->kind != DEVICE_CUDA)
        return get_rank_host_bytes(job);
    double reserved_bytes = fmax(hardware->reserved_gib * 0x1p30, GPU_RESERVED_BYTES);
    return max64(0, (int64_t)(hardware->memory_gib * 0x1p30 - reserved_bytes));
}

void job_check_size(const PlanJob *job) {
    /* Below these limits planning is fast, and the plan itself reports a job that does not fit. */
    constexpr int MAX_QUICK_MICRO_BATCH_COUNT = 1 << 16;
    constexpr int MAX_QUICK_TENSOR_COUNT = 1 << 18;
    const Config *config = &job->config;
    check_tensor_count(config);
    if (estimate_tensor_count(&config->model.shape) > MAX_QUICK_TENSOR_COUNT)
        check_state_bytes(config, get_rank_device_bytes(job), job->rank_count, true);
    if (is_mesh_valid(&config->parallel, config->model.shape, job->rank_count) &&
        job_count_micro_batches(job) > MAX_QUICK_MICRO_BATCH_COUNT)
        check_batch_host_bytes(config, &job->device, job->rank_count, get_rank_host_bytes(job));
}

static void compare_with_hardware(MemoryFootprint *footprint, const PlanJob *job) {
    int64_t host_bytes = get_rank_host_bytes(job);
    bool is_gpu = job->hardware->kind == DEVICE_CUDA;
    footprint->available_bytes = get_rank_device_bytes(job);
    footprint->available_host_bytes =
        is_gpu ? host_bytes : max64(0, host_bytes - footprint->arena.used_bytes);
    /* checkpoint_bytes is excluded: without that memory, a job saves synchronously. */
    footprint->fits =
        footprint->arena.used_bytes <= footprint->available_bytes &&
        footprint->offloaded_bytes + footprint->batch_bytes <= footprint->available_host_bytes;
}

MemoryFootprint job_compute_footprint(const PlanJob *job, bool stop_early) {
    Mesh mesh = job_get_mesh(job);
    MemoryFootprint footprint = {.fits = true};
    for (int stage = 0; stage < mesh.pp && (footprint.fits || !stop_early); stage++) {
        Device device = job->device;
        int rank = get_stage_first_rank(mesh, stage);
        Engine *engine = engine_plan(&job->config, &device, rank, job->rank_count, true);
        const ParameterTable *table = &engine->model->weights.table;
        if (engine->arena.used_bytes > footprint.arena.used_bytes) {
            footprint.rank = rank;
            footprint.arena = engine->arena;
        }
        footprint.offloaded_bytes =
            max64(footprint.offloaded_bytes, engine_get_offloaded_bytes(engine));
        footprint.batch_bytes = engine->batch_host_bytes;
        if (job->config.checkpoint.save)
            footprint.checkpoint_bytes =
                max64(footprint.checkpoint_bytes, get_checkpoint_host_bytes(table));
        footprint.parameter_count = parameter_table_count_elements(table);
        footprint.batch = engine->model->options.batch;
        engine_free(engine);
        compare_with_hardware(&footprint, job);
    }
    return footprint;
}

double estimate_engine_search_cost(const PlanJob *job) {
    const ModelConfig *shape = &job->config.model.shape;
    const ParallelConfig *parallel = &job->config.parallel;
    int64_t tensor_count =
        10 * shape->layer_count + 3 * count_moe_layers(shape) * shape->moe.expert_count;
    double pass_count = (double)(job_count_micro_batches(job) + 4 * parallel->pp) *
                        (double)(parallel->pp * parallel->virtual_stages);
    return 1000 + 8 * (double)tensor_count + pass_count + job->rank_count / 10.0;
}

double estimate_micro_batch_search_cost(const PlanJob *job) {
    const Config *config = &job->config;
    const ModelConfig *shape = &config->model.shape;
    Mesh mesh = job_get_mesh(job);
    int64_t tokens = config->train.micro_rows * config->data.seq_len / mesh.cp;
    int64_t chunk_count = tokens / job->device.chunk_tokens;
    int64_t routing_cost = mesh.ep > 1 ? shape->moe.expert_count * (20 + mesh.ep) : 0;
    return (double)shape->layer_count *
           (double)(200 + 20 * mesh.cp + 12 * chunk_count + routing_cost);
}

/* Training steps on synthetic sequences, checked on each rank. */
#include "base/heap.h"
#include "base/random.h"
#include "engine/step.h"
#include "optimizer/gradient_clipping.h"
#include "tests/ranks/checks.h"

#include <math.h>
#include <string.h>

/* Each data-parallel rank computes gradients on one sequence: a document of `length` tokens. */
static StepResult compute_synthetic_gradients(Engine *engine, int64_t length) {
    ModelOptions options = engine->model->options;
    REQUIRE(engine->micro_batch_count == 1 && options.batch.sequence_count == 1);
    PackedSequence sequence = packed_sequence_create(options.batch.seq_len);
    for (int64_t i = 0; i < length; i++) {
        uint64_t bits = random_bits((uint64_t)engine->coordinates.dp, (uint64_t)i);
        sequence.tokens[i] = (int32_t)(bits % (uint64_t)options.config.vocab_size);
        sequence.targets[i] = (int32_t)((bits >> 32) % (uint64_t)options.config.vocab_size);
    }
    sequence.length = length;
    sequence.segment_count = 1;
    sequence.segment_lengths[0] = cast_to_int(length);
    Batch batch = batch_create(engine->device, options.batch);
    batch_build(&batch, &sequence);
    BatchCounts counts = count_step_tokens(engine, &batch);
    REQUIRE(counts.targets == length * engine->mesh.dp);
    StepResult result = compute_step_gradients(engine, &batch, counts);
    batch_free(engine->device, &batch);
    packed_sequence_free(&sequence);
    return result;
}

/* Returns the index in the unsharded tensor of element i of this rank's shard. */
static int64_t get_unsharded_index(const Parameter *shard, int64_t i) {
    Range cols = shard->local_cols;
    return (shard->shard_rows.first + i / cols.count) * shard->cols + cols.first + i % cols.count;
}

/* A single-rank step, which every process computes independently. */
typedef struct {
    World world;
    Engine *engine;
    int64_t length;
    StepResult result;
} Reference;

static void compute_reference(Reference *reference, Job job, int64_t length) {
    *reference = (Reference){.world = {.size = 1, .local_size = 1}, .length = length};
    job.world = &reference->world;
    ParallelConfig *parallel = &job.config.parallel;
    parallel->tp = parallel->cp = parallel->pp = parallel->ep = parallel->ulysses_ranks = 1;
    reference->engine = start_engine(&job);
    reference->result = compute_synthetic_gradients(reference->engine, length);
}

static bool is_close(double value, double expected) {
    return fabs(value - expected) <= 1e-5 * expected;
}

static bool is_gradient_close(const Parameter *shard, const Parameter *unsharded, double min_norm) {
    const float *actual = shard->gradient.data, *expected = unsharded->gradient.data;
    double error = 0, norm = 0;
    for (int64_t i = 0; i < get_element_count(shard->gradient); i++)
        error += pow(actual[i] - expected[get_unsharded_index(shard, i)], 2);
    for (int64_t i = 0; i < get_element_count(unsharded->gradient); i++)
        norm += pow(expected[i], 2);
    return sqrt(error) <= 1e-5 * fmax(sqrt(norm), min_norm);
}

/* Returns the name of the first result that differs from the reference, or null. */
static const char *find_mismatch(const Job *job, const Reference *reference) {
    Engine *engine = start_engine(job);
    StepResult actual = compute_synthetic_gradients(engine, reference->length),
               expected = reference->result;
    const char *mismatch = !is_close(actual.loss, expected.loss)             ? "the loss"
                           : !is_close(actual.grad_norm, expected.grad_norm) ? "the norm"
                                                                             : nullptr;
    const ParameterTable *table = &reference->engine->model->weights.table;
    /* With one token the query and key gradients are zero except for rounding, so their tolerance
     * uses the scale of the other tensors, of which there are about ten. */
    double min_norm = (reference->length == 1 ? 0.1 : 1e-3) * expected.grad_norm;
    for (int i = 0; !mismatch && i < table->parameter_count; i++)
        if (!is_gradient_close(&engine->model->weights.table.parameters[i], &table->parameters[i],
                               min_norm))
            mismatch = table->parameters[i].name;
    engine_free(engine);
    return mismatch;
}

/* Each length up to seq_len, without and with padding. */
void check_lengths(Job job) {
    int64_t max_length = job.config.data.seq_len;
    for (int64_t length = 1; length <= max_length; length++) {
        Reference reference;
        job.config.data.seq_len = length;
        compute_reference(&reference, job, length);
        for (int is_padded = 0; is_padded < 2; is_padded++) {
            job.config.data.seq_len = is_padded ? max_length : length;
            const char *mismatch = find_mismatch(&job, &reference);
            if (mismatch)
                raise_runtime_error("%s differs for length %d and data.seq_len %d", mismatch,
                                    cast_to_int(length), cast_to_int(job.config.data.seq_len));
        }
        engine_free(reference.engine);
    }
}

void check_chunks(Job job) {
    Reference reference;
    REQUIRE(job.device->chunk_tokens >= job.config.data.seq_len);
    compute_reference(&reference, job, job.config.data.seq_len);
    const int chunk_sizes[] = {1, 8, 37};
    for (int i = 0; i < COUNT_OF(chunk_sizes); i++) {
        job.device->chunk_tokens = chunk_sizes[i];
        const char *mismatch = find_mismatch(&job, &reference);
        if (mismatch)
            raise_runtime_error("%s differs for chunk_tokens %d", mismatch, chunk_sizes[i]);
    }
    engine_free(reference.engine);
}

/* Fills every replica of the gradient of parameter `name` uniformly, so that its norm is `norm`. */
static void set_gradient_norm(const Engine *engine, const char *name, double norm) {
    const ParameterTable *table = &engine->model->weights.table;
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        float value = (float)(norm / sqrt((double)(parameter->rows * parameter->cols)));
        if (strcmp(parameter->name, name) == 0)
            fill_tensor(engine->device, parameter->gradient, value);
    }
}

void check_norm(Job job) {
    Engine *engine = start_engine(&job);
    fsdp_zero_gradients(&engine->model->fsdp);
    set_gradient_norm(engine, "model.layers.0.input_layernorm.weight", 3);
    set_gradient_norm(engine, "model.layers.1.mlp.experts.3.down_proj.weight", 4);
    set_gradient_norm(engine, "model.embed_tokens.weight", 12);
    fill_tensor(job.device, engine->totals, 0);
    accumulate_squared_gradients(job.device, slice_rows(engine->totals, TOTAL_SQUARES, 1),
                                 engine->model->fsdp.table);
    double totals[TOTAL_COUNT];
    device_read(job.device, totals, engine->totals);
    world_sum(job.world, totals, TOTAL_COUNT);
    REQUIRE(is_close(sqrt(totals[TOTAL_SQUARES]), 13));
    engine_free(engine);
}

/* Returns the number of replicas of each element across the ranks. */
static double check_replicas_equal(World *world, const Parameter *shard) {
    int count = cast_to_int(shard->rows * shard->cols);
    double *max_values = NEW(double, count),
           stored_count = (double)get_element_count(shard->master);
    const float *local_values = shard->master.data;
    for (int i = 0; i < count; i++)
        max_values[i] = -INFINITY;
    for (int64_t i = 0; i < get_element_count(shard->master); i++)
        max_values[get_unsharded_index(shard, i)] = local_values[i];
    world_max(world, max_values, count);
    for (int64_t i = 0; i < get_element_count(shard->master); i++)
        if (local_values[i] != max_values[get_unsharded_index(shard, i)])
            raise_runtime_error("the replicas of %s differ", shard->name);
    free(max_values);
    world_sum(world, &stored_count, 1);
    return stored_count / count;
}

void check_copies(Job job) {
    Engine *engine = start_engine(&job);
    const OptimizerConfig *optimizer = &job.config.optimizer;
    for (int64_t step = 1; step <= 3; step++) {
        StepResult result = compute_synthetic_gradients(engine, job.config.data.seq_len - step);
        REQUIRE(result.grad_norm > optimizer->clip);
        run_optimizer_step(engine, (OptimizerStep){optimizer->lr, result.grad_norm, step});
    }
    const ParameterTable *table = &engine->model->weights.table;
    double max_replica_count = 0;
    for (int i = 0; i < table->parameter_count; i++)
        max_replica_count =
            fmax(max_replica_count, check_replicas_equal(job.world, &table->parameters[i]));
    REQUIRE(max_replica_count > 1);
    engine_free(engine);
}

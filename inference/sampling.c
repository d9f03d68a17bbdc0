#include "inference/sampling.h"

#include "base/random.h"
#include "data/tokenizer_record.h"
#include "model/stage.h"

#include <math.h>
#include <string.h>

/* Drops the oldest token if the window already has seq_len tokens. */
static void append_token(TokenSampler *sampler, int32_t token) {
    PackedSequence *window = &sampler->window;
    if (window->length == sampler->engine->model->options.batch.seq_len)
        memmove(window->tokens, window->tokens + 1,
                (size_t)--window->length * sizeof *window->tokens);
    window->tokens[window->length++] = token;
    window->segment_count = 1;
    window->segment_lengths[0] = cast_to_int(window->length);
}

/* `logits` = those at the window's last position. */
static void compute_next_logits(float logits[BYTES_VOCAB], TokenSampler *sampler) {
    Engine *engine = sampler->engine;
    Model *model = engine->model;
    MicroBatchState *state = &engine->slots[0];
    batch_build(&sampler->batch, &sampler->window);
    batch_upload(engine->device, &state->batch, &sampler->batch);
    stage_forward(model, model->stages[0], state, false, nullptr);
    UnitWeights weights = {.values =
                               fsdp_unshard_unit(&model->fsdp, get_lm_head_unit(model), nullptr)};
    Tensor device_logits =
        lm_head_compute_logits(&model->lm_head, weights, state->output, sampler->window.length - 1);
    device_read(engine->device, logits, slice_columns(device_logits, 0, BYTES_VOCAB));
}

/* The Gumbel-max trick: the argmax of `logits` plus `temperature` x Gumbel noise is a sample from
 * softmax(logits / temperature). BYTES_BEGIN is excluded. */
static int32_t sample_from_logits(const float logits[BYTES_VOCAB], double temperature,
                                  uint64_t key) {
    int32_t best_id = 0;
    double best_score = -INFINITY;
    for (int32_t id = 0; id < BYTES_VOCAB; id++) {
        double score = logits[id] - temperature * log(-log(random_uniform(key, (uint64_t)id)));
        if (id != BYTES_BEGIN && score > best_score) {
            best_id = id;
            best_score = score;
        }
    }
    return best_id;
}

TokenSampler token_sampler_create(Engine *engine, const char *prompt, double temperature,
                                  uint64_t seed) {
    BatchShape shape = engine->model->options.batch;
    TokenSampler sampler = {.engine = engine,
                            .window = packed_sequence_create(shape.seq_len),
                            .batch = batch_create(engine->device, shape),
                            .temperature = temperature,
                            .random_key = random_key(seed, "sample")};
    append_token(&sampler, BYTES_BEGIN);
    for (const char *byte = prompt; *byte; byte++)
        append_token(&sampler, (unsigned char)*byte);
    return sampler;
}

int32_t sample_next_token(TokenSampler *sampler) {
    float logits[BYTES_VOCAB];
    compute_next_logits(logits, sampler);
    uint64_t key = random_bits(sampler->random_key, sampler->sampled_count++);
    int32_t token = sample_from_logits(logits, sampler->temperature, key);
    append_token(sampler, token);
    return token;
}

void token_sampler_free(TokenSampler *sampler) {
    packed_sequence_free(&sampler->window);
    batch_free(sampler->engine->device, &sampler->batch);
}

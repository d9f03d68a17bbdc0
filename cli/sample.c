/* `longship sample`: continues a prompt with a small model that was trained on bytes. */
#include "cli/commands.h"
#include "engine/rank_device.h"
#include "inference/sampling.h"
#include "options/resolve.h"
#include "train/start/checkpoint_source.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void require_byte_level_weights(const CheckpointSource *model, const char *name) {
    if (!model->checkpoint)
        raise_input_error(
            "no weights to sample: %s defines only a shape; pass the model's directory", name);
    const char *tokenizer = model->config.data.tokenizer;
    if (!is_bytes_tokenizer(tokenizer) || model->config.model.shape.vocab_size < BYTES_VOCAB)
        raise_input_error(
            "%s: sample needs a model trained on text as bytes, and this one's tokenizer is "
            "%s: %sgenerate with transformers",
            model->checkpoint, tokenizer ? tokenizer : "not stated",
            model->is_hugging_face ? "" : "use `longship export`, and ");
}

/* Returns a config for the model on one rank, with one sequence of at most `max_length` tokens. */
static Config make_sampling_config(const CheckpointSource *model, int64_t max_length) {
    Config config = config_parse("", model->checkpoint);
    config_adopt_model(&config, &model->config, model->checkpoint);
    int64_t context_length =
        model->is_hugging_face ? config.model.max_length : model->config.data.seq_len;
    config.data.seq_len = min64(context_length ? context_length : INT32_MAX, max_length);
    config.train.precision = PRECISION_FP32;
    config_resolve(&config, (DatasetSummary){});
    return config;
}

/* An undertrained model emits arbitrary bytes, so control characters are masked on a terminal. */
static void print_byte(int32_t byte) {
    bool is_control = (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f;
    putchar(is_control && isatty(STDOUT_FILENO) ? '?' : byte);
    fflush(stdout);
}

static void print_generated_text(Engine *engine, const Arguments *arguments) {
    TokenSampler sampler = token_sampler_create(engine, arguments->prompt, arguments->temperature,
                                                (uint64_t)arguments->seed);
    fputs(arguments->prompt, stdout);
    for (int64_t i = 0; i < arguments->max_token_count; i++) {
        int32_t token = sample_next_token(&sampler);
        if (token == BYTES_END)
            break;
        print_byte(token);
    }
    putchar('\n');
    token_sampler_free(&sampler);
}

int run_sample_command(World *world, const Arguments *arguments) {
    if (world->size > 1)
        raise_input_error("sample runs on one rank: start it without mpirun");
    CheckpointSource model = open_checkpoint_source(world, arguments->path, false);
    require_byte_level_weights(&model, arguments->path);
    int64_t max_length =
        1 + (int64_t)strlen(arguments->prompt) + min64(arguments->max_token_count, INT_MAX);
    Config config = make_sampling_config(&model, max_length);
    Device *device = open_rank_device(world, &config);
    Engine *engine = engine_plan(&config, device, 0, 1, false);
    engine_start(
        engine, world, &config,
        (WeightSource){.directory = model.checkpoint, .is_hugging_face = model.is_hugging_face});
    print_generated_text(engine, arguments);
    engine_free(engine);
    device_close(device);
    config_free(&config);
    checkpoint_source_free(&model);
    return 0;
}

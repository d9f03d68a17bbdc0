/* `longship eval`: a checkpoint's loss on every target of the validation data. */
#include "base/escape.h"
#include "base/strings.h"
#include "checkpoints/discovery.h"
#include "cli/commands.h"
#include "engine/job_size.h"
#include "engine/rank_device.h"
#include "inference/validation.h"
#include "io/files.h"
#include "io/json_build.h"
#include "options/data_files.h"
#include "options/mesh_choice.h"
#include "options/options.h"
#include "train/run/console.h"
#include "train/run/summary.h"
#include "train/start/corpus.h"
#include "train/start/initial_state.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static Range get_bin_positions(int bin, int64_t seq_len) {
    return intersect_ranges(get_position_bin(bin), (Range){0, seq_len});
}

static json_t *build_losses_json(const Losses *result, int64_t seq_len) {
    json_t *bins = json_array(), *object = json_object();
    for (int bin = 0; bin < POSITION_BIN_COUNT; bin++) {
        MeanLoss mean = result->by_position[bin];
        if (mean.targets == 0)
            continue;
        Range positions = get_bin_positions(bin, seq_len);
        json_t *entry = json_object();
        json_put(entry, "first", json_integer(positions.first));
        json_put(entry, "last", json_integer(positions.first + positions.count - 1));
        json_put(entry, "loss", json_make_number(mean.loss));
        json_put(entry, "targets", json_integer(mean.targets));
        json_push(bins, entry);
    }
    json_put(object, "loss", json_make_number(result->all.loss));
    json_put(object, "targets", json_integer(result->all.targets));
    json_put(object, "by_position", bins);
    return object;
}

static void print_json(const ValidationResult *result, const InitialState *initial_state,
                       int64_t seq_len) {
    json_t *object = build_losses_json(&result->total, seq_len);
    json_put(object, "checkpoint", json_make_string(initial_state->checkpoint));
    json_put(object, "step", json_integer(initial_state->state.step));
    if (result->named_count > 0) {
        json_t *sets = json_object();
        for (int i = 0; i < result->named_count; i++)
            json_put(sets, result->named[i].name, build_losses_json(&result->named[i], seq_len));
        json_put(object, "sets", sets);
    }
    json_print(object);
}

static void print_table(const Losses *result, int64_t seq_len) {
    printf("loss %.4f over %" PRId64 " targets\n\n%19s %8s %12s\n", result->all.loss,
           result->all.targets, "positions", "loss", "targets");
    for (int bin = 0; bin < POSITION_BIN_COUNT; bin++) {
        MeanLoss mean = result->by_position[bin];
        Range positions = get_bin_positions(bin, seq_len);
        if (mean.targets > 0)
            printf("%8" PRId64 " - %8" PRId64 " %8.4f %12" PRId64 "\n", positions.first,
                   positions.first + positions.count - 1, mean.loss, mean.targets);
    }
}

/* `name` is the weights' name as the user typed it, since a hub model's directory is a long cache
 * path. */
static void print_heading(const InitialState *initial_state, const char *name,
                          const Config *config) {
    char *rope = describe_rope(config);
    if (initial_state->is_hugging_face)
        printf("%s\n%s\n", escape_string(name).text, rope);
    else
        printf("%s (step %" PRId64 ")\n%s\n", escape_string(initial_state->checkpoint).text,
               initial_state->state.step, rope);
    fflush(stdout);
    free(rope);
}

static void print_data_selection(FILE *stream, const DataSources *sources, const Config *config) {
    char *lines = describe_data_selection(sources, config);
    fputs(lines, stream);
    free(lines);
}

static void print_tables(const ValidationResult *result, int64_t seq_len) {
    print_table(&result->total, seq_len);
    for (int i = 0; i < result->named_count; i++) {
        printf("\n%s: ", escape_string(result->named[i].name).text);
        print_table(&result->named[i], seq_len);
    }
}

static bool is_overridden(const Arguments *arguments, const char *key) {
    return do_overrides_set_key(arguments->overrides, arguments->override_count, key);
}

/* Returns the run directory if the CONFIG operand `name` is one, else null. The caller frees it. */
static char *resolve_run_directory_operand(const char *name) {
    char *path = find_config_file(name, name, nullptr);
    bool is_directory = get_path_kind(path, ".") == PATH_DIRECTORY;
    char *run_directory = is_directory ? find_run_directory(path) : nullptr;
    if (is_directory && !run_directory && is_checkpoint_path(path))
        raise_input_error(
            "%s is a checkpoint with no config.yaml: pass a config or a run directory, with "
            "--checkpoint %s",
            path, path);
    free(path);
    return run_directory;
}

/* `run_directory` may be null. It replaces run.dir, which is stale if the directory has moved. */
static Config load_config(const Arguments *arguments, const char *run_directory) {
    char *path = run_directory ? format_string("%s/config.yaml", run_directory)
                               : duplicate_string(arguments->path);
    Config config = config_load(path, arguments->overrides, arguments->override_count);
    if (run_directory && !is_overridden(arguments, "run.dir")) {
        free(config.run.dir);
        config.run.dir = duplicate_string(run_directory);
    }
    free(path);
    return config;
}

/* Keeps the mesh stored in a run directory only if it is valid for `rank_count`, or overridden. */
static void reset_mesh_if_invalid(Config *config, const Arguments *arguments, int rank_count) {
    for (const Option *option = OPTIONS; option->key; option++)
        if (is_option_in_section(option, "parallel") && is_overridden(arguments, option->key))
            return;
    if (is_mesh_valid(&config->parallel, config->model.shape, rank_count))
        return;
    warn("the run's mesh does not fit %d rank%s, so eval uses data parallelism only; set "
         "`parallel` keys for another mesh",
         rank_count, rank_count == 1 ? "" : "s");
    reset_mesh_to_data_parallel(&config->parallel);
}

static void warn_about_unused_arguments(const Arguments *arguments, const Config *config,
                                        const char *run_directory) {
    if (is_overridden(arguments, "data.valid_rows"))
        warn("data.valid_rows limits only validation during training: eval measures every target");
    if (arguments->checkpoint || !(run_directory || is_overridden(arguments, "run.dir")))
        return;
    char *newest_checkpoint = find_newest_checkpoint(config->run.dir);
    if (!newest_checkpoint)
        warn("%s has no checkpoint, so this measures model.from, %s", config->run.dir,
             config->model.from);
    free(newest_checkpoint);
}

int run_eval_command(World *world, const Arguments *arguments) {
    char *run_directory = resolve_run_directory_operand(arguments->path);
    Config config = load_config(arguments, run_directory);
    Device *device = open_rank_device(world, &config);
    DataSources sources = {};
    InitialState initial_state = resolve_evaluation_state(
        world, &config, &sources, arguments->checkpoint, device->has_fast_bf16);
    if (world->rank == 0)
        warn_about_unused_arguments(arguments, &config, run_directory);
    if (run_directory)
        reset_mesh_if_invalid(&config, arguments, world->size);
    check_job_size(&config, device, world, false);
    Engine *engine = engine_plan(&config, device, world->rank, world->size, false);
    engine_start(engine, world, &config, get_weight_source(&initial_state));
    BatchPrefetcher *prefetcher = prefetcher_open(engine, nullptr, true);

    if (world->rank == 0 && !arguments->json)
        print_heading(&initial_state,
                      arguments->checkpoint ? arguments->checkpoint : config.model.from, &config);
    if (world->rank == 0)
        print_data_selection(arguments->json ? stderr : stdout, &sources, &config);
    RowCounter counter;
    ValidationResult result = run_validation(engine, prefetcher, sources.valid, sources.valid_count,
                                             0, row_counter_start(&counter, world, &sources));
    row_counter_end(&counter);
    if (world->rank == 0 && arguments->json)
        print_json(&result, &initial_state, config.data.seq_len);
    else if (world->rank == 0)
        print_tables(&result, config.data.seq_len);

    free(result.named);
    prefetcher_close(prefetcher);
    engine_free(engine);
    initial_state_free(&initial_state);
    sources_close(&sources);
    device_close(device);
    config_free(&config);
    free(run_directory);
    return 0;
}

/* `longship plan`: a job's memory, traffic and time, with no device, no launcher and no weights. */
#include "cli/commands.h"
#include "io/json_build.h"
#include "options/mesh_choice.h"
#include "options/resolve.h"
#include "planner/plan_json.h"
#include "train/start/corpus.h"
#include "train/start/tokenizer.h"

#include <inttypes.h>

constexpr int MAX_PLANNED_RANKS = 1 << 20;

/* Resolves `config` as a new run would, and opens its data. Unlike a run, a plan needs no
 * data.train, and the run in model.from need not have finished. `inherited_step_count` = the steps
 * that train.carry inherits from model.from. */
static DataSources resolve_plan_config(World *world, Config *config, const Hardware *hardware,
                                       int64_t *inherited_step_count) {
    config_require_keys(config, (const char *const[]){"data.seq_len", nullptr});
    if (config->model.from) {
        CheckpointSource source = open_checkpoint_source(world, config->model.from, false);
        if (source.checkpoint)
            config_adopt_model(config, &source.config, source.checkpoint);
        else
            config_inherit_model(config, &source.config);
        config_check_extension(config, &source.config);
        *inherited_step_count = config->train.carry & CARRY_STEP ? source.info.state.step : 0;
        checkpoint_source_free(&source);
    }
    config_resolve_precision(config, PRECISION_BF16, hardware->bf16_tflops > hardware->fp32_tflops);
    DataSources sources =
        config->data.train.count ? sources_open(world, config, true, 0) : (DataSources){};
    config_resolve(config, sources.count ? sources_get_summary(&sources) : (DatasetSummary){});
    if (sources.count) {
        check_data_tokenizer(config, &sources);
        open_loaders_for_plan(&sources, world, config);
    }
    return sources;
}

static int choose_rank_count(const Arguments *arguments, const World *world, const Config *config) {
    int64_t rank_count = arguments->rank_count;
    if (rank_count == 0)
        rank_count = world->size > 1 ? world->size : get_min_rank_count(&config->parallel);
    if (rank_count > MAX_PLANNED_RANKS)
        raise_input_error("a plan is for at most %d ranks, not %" PRId64, MAX_PLANNED_RANKS,
                          rank_count);
    return (int)rank_count;
}

/* Returns the epoch count of each source in data.train; an empty list if `step_count` is 0. */
static json_t *build_epochs_json(const DataSources *sources, const Config *config,
                                 int64_t step_count) {
    json_t *list = json_array();
    for (int i = 0; step_count > 0 && i < sources->train_count; i++) {
        double epochs = config->train.epochs
                            ? (double)config->train.epochs
                            : sources_estimate_epochs(sources, i, config, step_count);
        json_push(list, json_make_number(epochs));
    }
    return list;
}

int run_plan_command(World *world, const Arguments *arguments) {
    if (world->rank != 0)
        return 0;
    World single_rank_world = {.size = 1, .local_size = 1};
    Config config = config_load(arguments->path, arguments->overrides, arguments->override_count);
    int rank_count = choose_rank_count(arguments, world, &config);
    Hardware hardware = hardware_load(arguments->hardware, &config);
    int64_t inherited_step_count = 0;
    DataSources sources =
        resolve_plan_config(&single_rank_world, &config, &hardware, &inherited_step_count);
    if (!arguments->search)
        check_mesh(&config.parallel, config.model.shape, rank_count, "--ranks");
    int64_t step_count = max64(0, config.train.steps - inherited_step_count);
    if (config.train.epochs && sources.train)
        step_count = sources_count_remaining_steps(&sources, &config);

    PlanJob job = job_create(&config, &hardware, rank_count);
    job_check_size(&job);
    StepSample sample = step_sample_create(&config, sources.train);
    json_t *report =
        (arguments->search ? build_search_json : build_plan_json)(&job, &sample, step_count);
    json_put(report, "epochs", build_epochs_json(&sources, &config, step_count));
    if (arguments->json) {
        json_print(report);
    } else {
        print_plan_report(report);
        json_decref(report);
    }

    step_sample_free(&sample);
    sources_close(&sources);
    hardware_free(&hardware);
    config_free(&config);
    return 0;
}

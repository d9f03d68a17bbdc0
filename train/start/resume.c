#include "train/start/resume.h"

#include "base/strings.h"
#include "optimizer/lr_schedule.h"
#include "options/options.h"
#include "options/resolve.h"
#include "options/text_parse.h"
#include "train/start/corpus.h"
#include "train/start/data_files.h"

#include <inttypes.h>
#include <string.h>

void resume_inherit_config(Config *config, const CheckpointSource *resumed) {
    const Config *stored = &resumed->config;
    /* A resume keeps the stored precision, even on hardware without fast bf16. */
    config_resolve_precision(config, stored->train.precision, true);
    const Option *renormalize = option_find("model.moe.renormalize");
    if (stored->model.shape.moe.top_k == 1 && !is_option_given(renormalize, config))
        option_copy(renormalize, config, stored);
    if (!resumed->checkpoint)
        return;
    if (config->model.from || stored->model.from)
        config_inherit_model(config, stored);
    if (!config->model.shape.vocab_size)
        config->model.shape.vocab_size = stored->model.shape.vocab_size;
    if (!config->model.max_length)
        config->model.max_length = stored->model.max_length;
    if (!config->data.tokenizer)
        config->data.tokenizer = duplicate_string(stored->data.tokenizer);
}

bool is_change_allowed(const Config *config, const Option *option) {
    for (int i = 0; i < config->run.allow_changes.count; i++)
        if (is_option_in_section(option, config->run.allow_changes.items[i]))
            return true;
    return false;
}

/* Whether `other` skips every step up to `completed_steps` that `config` skips. */
static bool are_skipped_steps_included(const Config *config, const Config *other,
                                       int64_t completed_steps) {
    IntegerList steps = config->data.skip_steps;
    for (int i = 0; i < steps.count; i++)
        if (steps.items[i] <= completed_steps && !is_step_skipped(other, steps.items[i]))
            return false;
    return true;
}

/* Counts the leading completed steps whose learning rate is unchanged under a schedule of
 * `total_steps`. */
static int64_t count_steps_with_same_rates(const CheckpointSource *resumed, int64_t total_steps) {
    const OptimizerConfig *optimizer = &resumed->config.optimizer;
    for (int64_t step = 1; step <= resumed->info.state.step; step++)
        if (compute_learning_rate(optimizer, step, resumed->info.total_steps) !=
            compute_learning_rate(optimizer, step, total_steps))
            return step - 1;
    return resumed->info.state.step;
}

static bool has_same_learning_rates(const CheckpointSource *resumed, int64_t total_steps) {
    return count_steps_with_same_rates(resumed, total_steps) == resumed->info.state.step;
}

/* Without a checkpoint the run restarts, and so does read model.from. */
static bool is_model_from_ignored(const Config *config, const CheckpointSource *resumed) {
    return resumed->checkpoint &&
           !is_option_equal(option_find("model.from"), config, &resumed->config);
}

/* Returns why the change to a RESUME_IF_HARMLESS option prevents a resume, or null. */
static const char *get_conflict_reason(const Option *option, const Config *config,
                                       const CheckpointSource *resumed) {
    const Config *stored = &resumed->config;
    int64_t completed_steps = resumed->info.state.step;
    if (is_option_in_section(option, "train.steps")) {
        /* A switch to or from train.epochs is checked under that key. */
        bool is_harmless = !config->train.steps || !stored->train.steps ||
                           has_same_learning_rates(resumed, config->train.steps);
        return is_harmless ? nullptr : "the learning rates so far would differ";
    }
    if (is_option_in_section(option, "data.skip_steps")) {
        bool is_harmless = are_skipped_steps_included(config, stored, completed_steps) &&
                           are_skipped_steps_included(stored, config, completed_steps);
        return is_harmless ? nullptr : "only steps after the checkpoint's may change; see --rewind";
    }
    if (is_option_in_section(option, "data.tokenizer"))
        return nullptr; /* a label: resolve_run_tokenizer compares the content */
    if (is_option_in_section(option, "model.max_length"))
        return is_option_given(option, config) ? "it is kept in checkpoints" : nullptr;
    if (is_option_in_section(option, "data.overlong"))
        return stored->data.overlong == OVERLONG_ERROR ? nullptr
                                                       : "other pairs would be trained on";
    REQUIRE(is_option_in_section(option, "data.valid") ||
            is_option_in_section(option, "data.valid_fraction"));
    bool is_harmless = get_held_out_fraction(config) == get_held_out_fraction(stored);
    return is_harmless ? nullptr : "other documents would be held out of training";
}

/* The config changes that prevent a resume. Zeroed if there are none. */
typedef struct {
    char *changes, *keys;         /* comma-separated, for the error message */
    const Option *numeric_option; /* a changed numeric option to suggest in run.dir */
    bool changes_shapes;
} ResumeConflict;

static ResumeConflict find_resume_conflict(const Config *config, const CheckpointSource *resumed) {
    ResumeConflict conflict = {};
    for (const Option *option = OPTIONS; option->key; option++) {
        bool changes_shapes = option->resume == RESUME_NEVER && resumed->checkpoint;
        if (option->resume == RESUME_FREELY || is_option_equal(option, config, &resumed->config) ||
            (!changes_shapes && is_change_allowed(config, option)))
            continue;
        const char *reason = changes_shapes ? "the tensors would not fit" : nullptr;
        if (option->resume == RESUME_IF_HARMLESS) {
            reason = get_conflict_reason(option, config, resumed);
            if (!reason)
                continue;
        }
        append_option_change(&conflict.changes, option, &resumed->config, config);
        if (reason)
            append_string(&conflict.changes, " (%s)", reason);
        append_string(&conflict.keys, "%s%s", conflict.keys ? "," : "", option->key);
        /* run.dir is expanded before unset keys are derived, so only an explicit key can be
         * used. */
        if ((option->type == OPTION_INTEGER || option->type == OPTION_NUMBER) &&
            is_option_given(option, config))
            conflict.numeric_option = option;
        conflict.changes_shapes |= changes_shapes;
    }
    return conflict;
}

/* Returns "its own run.dir, such as ...", for an error message. */
static char *format_run_directory_advice(const Config *config, const CheckpointSource *resumed,
                                         ResumeConflict conflict) {
    char *text = duplicate_string("its own run.dir");
    if (conflict.numeric_option)
        append_string(&text, ", such as 'run.dir=%s-{%s}'", config->run.dir,
                      conflict.numeric_option->key);
    if (resumed->info.is_finished && !conflict.changes_shapes)
        append_string(&text, " (with model.from=%s it starts from that run's weights)",
                      config->run.dir);
    return text;
}

/* An override replaces run.allow_changes, so the advice repeats its current items. */
static char *format_allow_changes_advice(const Config *config, ResumeConflict conflict) {
    char *text = format_string("add to the command: 'run.allow_changes=[%s", conflict.keys);
    for (int i = 0; i < config->run.allow_changes.count; i++)
        append_string(&text, ",%s", config->run.allow_changes.items[i]);
    append_string(&text, "]'");
    return text;
}

[[noreturn]] static void reject_longer_schedule(const Config *config,
                                                const CheckpointSource *resumed,
                                                ResumeConflict conflict) {
    char *text = format_string(
        "to train %s for longer, %s, as %s. The rate then jumps up to the longer schedule's",
        config->run.dir, format_allow_changes_advice(config, conflict), conflict.changes);
    int64_t decay_start_step = count_steps_with_same_rates(resumed, config->train.steps);
    if (resumed->config.optimizer.schedule == SCHEDULE_WSD && decay_start_step > 0)
        append_string(&text,
                      "; to avoid that, --rewind to a checkpoint of step %" PRId64
                      " or earlier instead",
                      decay_start_step);
    raise_input_error("%s. Or give this job %s", text,
                      format_run_directory_advice(config, resumed, conflict));
}

[[noreturn]] static void reject_resume(const Config *config, const CheckpointSource *resumed,
                                       ResumeConflict conflict) {
    if (strcmp(conflict.keys, "train.steps") == 0 &&
        config->train.steps > resumed->info.total_steps)
        reject_longer_schedule(config, resumed, conflict);
    char *text =
        format_string("%s holds another experiment: %s", config->run.dir, conflict.changes);
    if (is_model_from_ignored(config, resumed) &&
        !is_change_allowed(config, option_find("model.from")))
        raise_input_error("%s. A resume does not read model.from, so starting from %s needs a new "
                          "run.dir. Or to resume that run, restore model.from",
                          text, config->model.from ? "it" : "new weights");
    append_string(&text, ". Give this one %s",
                  format_run_directory_advice(config, resumed, conflict));
    if (conflict.changes_shapes)
        raise_input_error("%s", text);
    raise_input_error("%s. Or to resume that run, %s", text,
                      format_allow_changes_advice(config, conflict));
}

static void warn_if_rate_jumps(const Config *config, const CheckpointSource *resumed) {
    int64_t completed_steps = resumed->info.state.step;
    if (completed_steps > 0 && config->train.steps > completed_steps &&
        resumed->config.train.steps && !has_same_learning_rates(resumed, config->train.steps))
        warn("with the new train.steps, the learning rate goes from %.3g to %.3g at step %" PRId64,
             compute_learning_rate(&resumed->config.optimizer, completed_steps,
                                   resumed->info.total_steps),
             compute_learning_rate(&config->optimizer, completed_steps + 1, config->train.steps),
             completed_steps + 1);
}

void resume_check_config(const Config *config, const CheckpointSource *resumed) {
    ResumeConflict conflict = find_resume_conflict(config, resumed);
    if (conflict.changes)
        reject_resume(config, resumed, conflict);
    if (resumed->checkpoint)
        config_check_router_bias(config, &resumed->config, resumed->checkpoint);
    if (config->train.steps && config->train.steps < resumed->info.state.step)
        raise_input_error("train.steps is %" PRId64 ", but %s is already at step %" PRId64
                          "; raise it, or go back with --rewind",
                          config->train.steps, config->run.dir, resumed->info.state.step);
    if (config->train.steps != resumed->config.train.steps)
        warn_if_rate_jumps(config, resumed);
    if (config->model.from && is_model_from_ignored(config, resumed))
        warn("model.from is not read, as the run resumes from %s: starting from %s needs a new "
             "run.dir",
             resumed->checkpoint, config->model.from);
}

[[noreturn]] static void reject_changed_data(const CheckpointSource *resumed, const char *changes) {
    raise_input_error(
        "the documents in data.train have changed since %s was saved%s%s. Restore them, "
        "give this experiment its own run.dir, or put data.train in run.allow_changes",
        resumed->checkpoint, changes ? ": " : "", changes ? changes : "");
}

bool resume_data_loaders(DataSources *sources, World *world, const Config *config,
                         const CheckpointSource *resumed) {
    bool is_allowed = is_change_allowed(config, option_find("data.train"));
    char *changes = find_corpus_changes(&resumed->corpus, &sources->record);
    if (changes && !is_allowed)
        reject_changed_data(resumed, changes);
    free(changes);
    open_loaders(sources, world, config, resumed, JOB_RESUME);
    int restarted_count = sources->train_count - sources->continued_count;
    /* A checkpoint without a file list is checked by its source fingerprints alone. */
    if (restarted_count > 0 && !is_allowed && !resumed->corpus.files && world->rank == 0)
        reject_changed_data(resumed, nullptr);
    if (restarted_count > 0)
        warn("after the allowed changes, %d of the %d sources of data.train have other documents "
             "than the checkpoint's, so an epoch of each starts from its first row",
             restarted_count, sources->train_count);
    return loader_compute_fingerprint(sources->train) == resumed->info.state.data_fingerprint;
}

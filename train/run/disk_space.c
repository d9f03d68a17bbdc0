#include "train/run/disk_space.h"

#include "base/strings.h"
#include "io/files.h"
#include "train/run/run_directory.h"
#include "train/run/saving.h"

#include <inttypes.h>
#include <math.h>

/* The multiples of `divisor` in (first, last]; none for a divisor of 0. */
static int64_t count_multiples(int64_t divisor, int64_t first, int64_t last) {
    return divisor > 0 && last > first ? last / divisor - first / divisor : 0;
}

static int64_t compute_gcd(int64_t a, int64_t b) { return b == 0 ? a : compute_gcd(b, a % b); }

/* The peak count of checkpoints on disk without timed saves, less those that are there now. */
static int64_t count_added_checkpoints(const Run *run, int64_t prunable_count) {
    const Config *config = run->config;
    int64_t every = config->checkpoint.every, keep = config->checkpoint.keep;
    int64_t keep_every = config->checkpoint.keep_every;
    int64_t first = run->state.step, last = max64(first + 1, run->initial_state->total_steps);
    if (config->run.stop_at > 0)
        last = min64(last, config->run.stop_at);
    int64_t save_count = count_multiples(every, first, last - 1) + 1;
    /* Checkpoints with keep_forever add to the newest `keep` once they are older than those. */
    int64_t keep_forever_count = 0;
    if (every > 0 && keep_every > 0)
        keep_forever_count = count_multiples(every / compute_gcd(every, keep_every) * keep_every,
                                             first, ((last - 1) / every - keep) * every);
    return min64(save_count, max64(0, keep + 1 + keep_forever_count - prunable_count));
}

/* On rank 0. */
static DiskBudget check_capacity(const Run *run, int64_t checkpoint_bytes) {
    const Config *config = run->config;
    int64_t capacity_bytes = get_checkpoint_capacity_bytes(config->run.dir);
    int64_t prunable_count = count_prunable_checkpoints(config->run.dir, run->state.step);
    double gradient_bytes = config->run.dump_gradients ? (double)checkpoint_bytes / 3 : 0;
    double max_count = ((double)capacity_bytes - gradient_bytes) / (double)checkpoint_bytes;

    int64_t count = count_added_checkpoints(run, prunable_count);
    if ((double)count > max_count)
        raise_input_error(
            "not enough disk space: run.dir %s has %s free, and the job needs %s, for %" PRId64
            " checkpoint%s of %s at a time%s. Free some space or choose another run.dir%s",
            config->run.dir, format_bytes(capacity_bytes).text,
            format_bytes(
                (int64_t)fmin((double)count * (double)checkpoint_bytes + gradient_bytes, 0x1p62))
                .text,
            count, count == 1 ? "" : "s", format_bytes(checkpoint_bytes).text,
            gradient_bytes > 0 ? " and the gradients" : "",
            count > 1 ? ", or keep fewer with checkpoint.keep and checkpoint.keep_every" : "");
    return (DiskBudget){.checkpoint_bytes = checkpoint_bytes,
                        .max_checkpoint_count =
                            (int64_t)max_count +
                            count_checkpoints(config->run.dir, run->state.step)};
}

void check_disk_space(Run *run) {
    if (!run->config->checkpoint.save || !has_remaining_steps(run->initial_state, run->config))
        return;
    CheckpointInfo info = make_checkpoint_info(run);
    CheckpointSize size =
        estimate_checkpoint_size(run->world, &info, &run->engine->model->weights.table);
    int64_t limit_bytes = get_file_size_limit();
    if (size.max_file_bytes > limit_bytes)
        raise_input_error(
            "a checkpoint's largest file needs %s, and the limit on file size is %s: raise "
            "`ulimit -f`",
            format_bytes(size.max_file_bytes).text, format_bytes(limit_bytes).text);
    if (run->world->rank == 0)
        run->disk_budget = check_capacity(run, size.total_bytes);
}

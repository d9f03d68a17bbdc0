/* Prints a plan's JSON object as a text report. */
#include "base/escape.h"
#include "base/strings.h"
#include "planner/plan_json.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define INDENT "         "

static const json_t *get_member(const json_t *object, const char *key) {
    return json_object_get(object, key);
}

/* Returns 0 if the member is null or absent. */
static double get_number(const json_t *object, const char *key) {
    return json_number_value(get_member(object, key));
}

static const char *get_string(const json_t *object, const char *key) {
    return json_string_value(get_member(object, key));
}

static FormattedBytes format_bytes_member(const json_t *object, const char *key) {
    return format_bytes((int64_t)fmin(get_number(object, key), 0x1p62));
}

static const char *get_plural_suffix(double count) { return count == 1 ? "" : "s"; }

typedef struct {
    char text[32];
} FormattedNumber;

static FormattedNumber format_duration(double seconds) {
    static const struct {
        const char *name;
        double seconds, min_value;
    } compute_units[] = {
        {"days", 86400, 2}, {"hours", 3600, 2}, {"min", 60, 5}, {"s", 1, 1}, {"ms", 1e-3, 0}};
    int unit = 0;
    while (unit + 1 < COUNT_OF(compute_units) &&
           seconds < compute_units[unit].min_value * compute_units[unit].seconds)
        unit++;
    FormattedNumber result;
    double value = seconds / compute_units[unit].seconds;
    snprintf(result.text, sizeof result.text, value < 999 ? "%.3g %s" : "%.0f %s", value,
             compute_units[unit].name);
    return result;
}

static FormattedNumber format_quantity(double value) {
    static const char *const compute_units[] = {"", "k", "M", "B", "T"};
    int unit = 0;
    for (; value >= 1000 && unit + 1 < COUNT_OF(compute_units); unit++)
        value /= 1000;
    FormattedNumber result;
    snprintf(result.text, sizeof result.text, "%.4g%s", value, compute_units[unit]);
    return result;
}

static void print_job(const json_t *plan) {
    double ranks = get_number(plan, "ranks"), nodes = get_number(plan, "nodes");
    double sampled = get_number(get_member(plan, "sampled"), "steps"),
           rows = get_number(plan, "rows");
    printf("hardware %s: %.0f rank%s on %.0f node%s, in %s\n",
           escape_string(get_string(plan, "hardware")).text, ranks, get_plural_suffix(ranks), nodes,
           get_plural_suffix(nodes), get_string(plan, "precision"));
    printf("step     %.0f row%s of %.0f: %s tokens, %.3g FLOP\n", rows, get_plural_suffix(rows),
           get_number(plan, "seq_len"), format_quantity(get_number(plan, "tokens")).text,
           get_number(plan, "model_flops"));
    if (sampled > 0)
        printf(INDENT "sampled from the documents of the first %.0f step%s\n", sampled,
               get_plural_suffix(sampled));
    else
        printf(INDENT "there is no data.train, so each row is taken as one document\n");
}

static void print_advice(const json_t *plan) {
    const json_t *alternative = get_member(plan, "would_fit");
    if (json_is_null(alternative)) {
        printf(INDENT
               "No mesh was found that fits: shorten data.seq_len, or use a larger device.\n");
        if (strcmp(get_string(plan, "hardware"), "cpu") == 0)
            printf(INDENT
                   "That is on this machine's CPU. For GPUs, add --hardware h100 or the like.\n");
        return;
    }
    bool needs_more_ranks = get_number(alternative, "ranks") > get_number(plan, "ranks");
    printf(INDENT "It would fit, in %s a rank, on %s%.0f ranks with:\n" INDENT "  %s\n",
           format_bytes_member(alternative, "peak_bytes").text, needs_more_ranks ? "" : "the same ",
           get_number(alternative, "ranks"),
           *get_string(alternative, "overrides") ? get_string(alternative, "overrides")
                                                 : "no other change");
}

static void print_memory(const json_t *plan) {
    const json_t *memory = get_member(plan, "memory"), *kinds = get_member(memory, "by_kind");
    bool fits = json_is_true(get_member(plan, "fits"));
    printf("\nmemory   %s: the busiest rank (%.0f) needs %s, and has %s\n",
           fits ? "fits" : "this job does not fit", get_number(memory, "rank"),
           format_bytes_member(plan, "peak_bytes").text,
           format_bytes_member(memory, "room_bytes").text);
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        if (get_number(kinds, get_memory_kind_name(kind)) > 0)
            printf(INDENT "  %-13s %10s\n", get_memory_kind_name(kind),
                   format_bytes_member(kinds, get_memory_kind_name(kind)).text);
    printf(INDENT "host memory: %s of micro-batches, %s offloaded and %s for a checkpoint's copy, "
                  "of %s a rank\n",
           format_bytes_member(memory, "batch_bytes").text,
           format_bytes_member(memory, "offload_bytes").text,
           format_bytes_member(memory, "checkpoint_bytes").text,
           format_bytes_member(memory, "host_room_bytes").text);
    if (!fits)
        print_advice(plan);
    else if (get_number(memory, "batch_bytes") + get_number(memory, "offload_bytes") +
                 get_number(memory, "checkpoint_bytes") >
             get_number(memory, "host_room_bytes"))
        printf(INDENT "Host memory is insufficient for that copy, so saves will be synchronous.\n");
}

static void print_context_parallel(const json_t *cp) {
    bool has_ring = !json_is_null(get_member(cp, "hides"));
    printf(
        "\ncontext  if nothing were skipped, a rank would receive %s in a layer's forward pass\n",
        format_bytes_member(cp, "full_exchange_bytes").text);
    printf(INDENT "at peak rates that takes %s, and the pass computes for %s\n",
           format_duration(get_number(cp, "full_exchange_seconds")).text,
           format_duration(get_number(cp, "layer_forward_seconds")).text);
    if (has_ring) {
        printf(
            INDENT
            "on these rows %.0f%% of the keys move, and the busiest rank attends %.2f x the mean\n",
            100 * get_number(cp, "traffic"), get_number(cp, "imbalance"));
        printf(INDENT "the exchange is %shidden behind attention: waits add %.1f%%\n",
               json_is_true(get_member(cp, "hides")) ? "" : "not ",
               100 * get_number(cp, "waiting"));
        printf(INDENT "with no mask, hiding it needs %.0f tokens on each rank; this job has %.0f\n",
               get_number(cp, "hides_from_tokens"), get_number(cp, "tokens_per_rank"));
    }
    double break_even_ranks = get_number(cp, "ulysses_break_even_ranks");
    double max_ranks_without_copies = get_number(cp, "ulysses_copies_past_ranks");
    if (break_even_ranks < max_ranks_without_copies)
        printf(INDENT "Ulysses moves less than a ring where cp is above %.3g\n", break_even_ranks);
    else
        printf(INDENT "Ulysses would move less than a ring above cp %.3g, but above %.0f it copies "
                      "KV heads\n",
               break_even_ranks, max_ranks_without_copies);
}

static void print_time(const json_t *plan) {
    const json_t *seconds = get_member(plan, "seconds"), *links = get_member(plan, "links");
    double step = get_number(plan, "step_seconds");
    printf("\nestimate %s a step: %s tokens/s, %.1f%% of peak (MFU)\n", format_duration(step).text,
           format_quantity(get_number(plan, "tokens_per_second")).text,
           100 * get_number(plan, "utilisation"));
    const char *name = nullptr;
    const json_t *value = nullptr;
    json_object_foreach ((json_t *)seconds, name, value) {
        double part_seconds = json_number_value(value);
        if (part_seconds == 0 && !get_member(links, name))
            continue;
        printf(INDENT "  %-13s %10s %5.1f%%", name, format_duration(part_seconds).text,
               100 * part_seconds / step);
        if (get_member(links, name))
            printf("  waiting; a rank receives %s a step %s",
                   format_bytes_member(get_member(plan, "received_bytes"), name).text,
                   strcmp(get_string(links, name), "node") == 0 ? "inside its node"
                                                                : "over the network");
        printf("\n");
    }
}

static void print_run(const json_t *plan) {
    constexpr int CHECKPOINT_BYTES_PER_PARAMETER = 12; /* the weight and two moments, in fp32 */
    double steps = get_number(plan, "steps");
    printf("\nrun      ");
    if (steps > 0)
        printf("%.0f step%s: %s tokens in %s; ", steps, get_plural_suffix(steps),
               format_quantity(steps * get_number(plan, "tokens")).text,
               format_duration(get_number(plan, "run_seconds")).text);
    printf("a checkpoint takes about %s\n",
           format_bytes(CHECKPOINT_BYTES_PER_PARAMETER * (int64_t)get_number(plan, "parameters"))
               .text);
    const json_t *epochs = get_member(plan, "epochs");
    size_t source_count = json_array_size(epochs);
    for (size_t i = 0; i < source_count; i++)
        printf("%s%.3g", i ? ", " : INDENT "about ", json_number_value(json_array_get(epochs, i)));
    if (source_count > 0)
        printf(" epochs of data.train%s\n", source_count > 1 ? "'s sources" : "");
}

static void print_caveats(const json_t *plan) {
    const json_t *sampled = get_member(plan, "sampled"), *mesh = get_member(plan, "mesh");
    printf("\nMemory is counted exactly. Times are estimates from the hardware's description%s.\n",
           strcmp(get_string(plan, "device"), "cuda") == 0 ? ", not measured on a GPU" : "");
    double steps = get_number(sampled, "steps");
    if (steps > 0 && steps < get_number(plan, "steps"))
        printf(
            "Later steps have other documents: another train.seed shows how much that matters.\n");
    if (json_is_false(get_member(sampled, "every_rank")))
        printf("Bytes are those of the slowest rank of each pipeline stage.\n");
    if (json_is_false(get_member(sampled, "every_layout")))
        printf("Only some rows were partitioned; they represent others with similar work.\n");
    if (get_number(sampled, "micro_batches") < get_number(mesh, "micro_batches"))
        printf("The step is extrapolated from %.0f micro-batches.\n",
               get_number(sampled, "micro_batches"));
    if (get_number(mesh, "ep") > 1)
        printf("Routing is assumed to be uniform.\n");
}

static void print_plan(const json_t *plan) {
    const json_t *mesh = get_member(plan, "mesh");
    printf("model    %s parameters; each token is multiplied by %s weights\n",
           format_quantity(get_number(plan, "parameters")).text,
           format_quantity(get_number(plan, "active_weights")).text);
    print_job(plan);
    printf("mesh     tp %.0f x cp %.0f x pp %.0f x dp %.0f, ep %.0f; %.0f micro-batch%s\n",
           get_number(mesh, "tp"), get_number(mesh, "cp"), get_number(mesh, "pp"),
           get_number(mesh, "dp"), get_number(mesh, "ep"), get_number(mesh, "micro_batches"),
           get_number(mesh, "micro_batches") == 1 ? "" : "es");
    if (get_number(mesh, "empty_rows") > 0)
        printf(INDENT "%.0f of its %.0f rows are empty: make train.rows a multiple of dp x "
                      "micro_rows\n",
               get_number(mesh, "empty_rows"),
               get_number(mesh, "empty_rows") + get_number(plan, "rows"));
    print_memory(plan);
    if (get_number(mesh, "cp") > 1)
        print_context_parallel(get_member(plan, "cp"));
    print_time(plan);
    print_run(plan);
}

static void print_search(const json_t *plan) {
    const json_t *candidates = get_member(plan, "candidates"),
                 *sampled = get_member(plan, "sampled");
    print_job(plan);
    printf("search   tried %.0f of %.0f meshes, and timed %.0f settings that fit\n",
           get_number(sampled, "meshes_tried"), get_number(sampled, "meshes"),
           get_number(sampled, "candidates"));
    if (json_array_size(candidates) == 0) {
        printf(INDENT "This job does not fit on any of them.\n");
        print_advice(plan);
        return;
    }
    printf("\n%10s %7s %10s %4s %4s %4s %5s  %s\n", "step", "MFU", "memory", "tp", "cp", "pp", "dp",
           "overrides");
    for (size_t i = 0; i < json_array_size(candidates); i++) {
        const json_t *row = json_array_get(candidates, i), *mesh = get_member(row, "mesh");
        printf("%10s %6.1f%% %10s %4.0f %4.0f %4.0f %5.0f  %s\n",
               format_duration(get_number(row, "step_seconds")).text,
               100 * get_number(row, "utilisation"), format_bytes_member(row, "peak_bytes").text,
               get_number(mesh, "tp"), get_number(mesh, "cp"), get_number(mesh, "pp"),
               get_number(mesh, "dp"),
               *get_string(row, "overrides") ? get_string(row, "overrides") : "(as it is)");
    }
}

void print_plan_report(const json_t *plan) {
    (get_member(plan, "candidates") ? print_search : print_plan)(plan);
    print_caveats(plan);
}

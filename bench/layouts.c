/* Compares the context-parallel layouts on a dataset's rows, without training.
 *
 *   build/bench/layouts DATA SEQ_LEN RANKS fit|split [--runs]
 *
 * Its columns are
 *   imbalance  the busiest rank's attended pairs, divided by the mean
 *   traffic    the key rows sent, divided by those of a full exchange
 *   time       the ring's modelled time, divided by that of the mean rank's attention
 *   waits      what waiting for other ranks adds to that time
 *   planning   the longest that one rank took to plan a row, measured
 *
 * --runs is for scripts/draw_layouts.py. */
#include "base/heap.h"
#include "data/loader.h"
#include "parallel/context/batch.h"
#include "parallel/context/ring_schedule.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static const char USAGE[] =
    "usage: layouts DATA SEQ_LEN RANKS fit|split [--runs]\n"
    "Prints each layout's metrics over one epoch. With --runs, prints the first row's segment\n"
    "lengths, and for each layout its imbalance, its traffic and its runs as RANK:TOKENS.";

/* Llama 3.1 8B's heads. */
static CostModel make_llama_cost_model(void) { return make_cost_model(32, 8, BF16, false); }

typedef struct {
    double tokens, pairs, max_rank_pairs, sent_keys, time, time_without_waits, max_planning_seconds;
} LayoutTotals;

static void add_layout(LayoutTotals *sums, TokenPartition layout, int64_t tokens) {
    AttentionLoadTotals totals = load_matrix_sum(layout.load);
    RingSchedule schedule = make_ring_schedule(make_llama_cost_model(), layout.load);
    sums->tokens += (double)tokens;
    sums->pairs += (double)totals.pairs;
    sums->max_rank_pairs += (double)totals.max_rank_pairs;
    sums->sent_keys += (double)totals.sent_keys;
    sums->time += schedule.modeled_time.time;
    sums->time_without_waits += schedule.modeled_time.time_without_waits;
    free(schedule.sources);
}

static double compute_imbalance(LayoutTotals sums, int rank_count) {
    return sums.max_rank_pairs * rank_count / sums.pairs;
}

static double compute_traffic(LayoutTotals sums, int rank_count) {
    return sums.sent_keys / sums.tokens / (rank_count - 1);
}

static void print_runs(LayoutTotals sums, TokenPartition layout, int64_t tokens) {
    int rank_count = layout.load.rank_count;
    printf("%s %.2f %.2f", get_layout_name(layout.kind), compute_imbalance(sums, rank_count),
           compute_traffic(sums, rank_count));
    for (int64_t first = 0, end = 0; first < tokens; first = end) {
        while (end < tokens && layout.token_ranks[end] == layout.token_ranks[first])
            end++;
        printf(" %d:%lld", layout.token_ranks[first], (long long)(end - first));
    }
    printf("\n");
}

static void measure_sequence(LayoutTotals *sums, Batch *batch, const PackedSequence *sequence,
                             bool prints_runs) {
    BatchShape shape = batch->shape;
    SequenceMask mask = mask_create(sequence, shape.mask);
    TokenPartition layout = partition_tokens(shape.layout, &mask, shape.ring_size, shape.cost);
    add_layout(sums, layout, sequence->length);
    if (prints_runs)
        print_runs(*sums, layout, sequence->length);
    layout_free(&layout);
    mask_free(&mask);

    clock_t start_clock = clock();
    batch_build(batch, sequence);
    sums->max_planning_seconds =
        fmax(sums->max_planning_seconds, (double)(clock() - start_clock) / CLOCKS_PER_SEC);
}

static void measure_layout(Device *device, Loader *loader, PackedSequence *sequence,
                           BatchShape shape, bool prints_runs) {
    Batch batch = batch_create(device, shape);
    LayoutTotals sums = {};
    loader_seek(loader, (LoaderState){});
    while (!(prints_runs && sums.tokens > 0) && loader_read_next(loader, sequence))
        measure_sequence(&sums, &batch, sequence, prints_runs);
    if (!prints_runs)
        printf("%-10s %9.3f %7.3f %6.3f %5.1f%% %6.1f ms\n", get_layout_name(shape.layout),
               compute_imbalance(sums, shape.ring_size), compute_traffic(sums, shape.ring_size),
               sums.time * shape.ring_size / sums.pairs,
               100 * (sums.time / sums.time_without_waits - 1), 1e3 * sums.max_planning_seconds);
    batch_free(device, &batch);
}

int main(int argc, char **argv) {
    bool prints_runs = argc == 6 && strcmp(argv[5], "--runs") == 0;
    if (argc != 5 && !prints_runs)
        raise_input_error("%s", USAGE);
    int64_t seq_len = strtoll(argv[2], nullptr, 10), rank_count = strtoll(argv[3], nullptr, 10);
    bool uses_best_fit = strcmp(argv[4], "fit") == 0;
    if (seq_len < 1 || seq_len > INT32_MAX || rank_count < 2 || rank_count > 1024 ||
        (!uses_best_fit && strcmp(argv[4], "split") != 0))
        raise_input_error("%s", USAGE);

    Device *device =
        device_open((DeviceRequest){.kind = DEVICE_CPU, .thread_count = 1, .local_rank_count = 1});
    Dataset *dataset = dataset_open("DATA", &argv[1], 1);
    dataset_set_vocab_size(dataset, INT32_MAX);
    Loader *loader =
        loader_open(dataset, (LoaderOptions){.seq_len = seq_len,
                                             .packing = uses_best_fit ? PACKING_FIT : PACKING_SPLIT,
                                             .shuffle = true,
                                             .epoch_count = 1});
    PackedSequence sequence = packed_sequence_create(seq_len);
    Mesh mesh = {.tp = 1, .cp = (int)rank_count, .pp = 1, .dp = 1, .ulysses = 1};
    BatchShape shape = make_batch_shape(mesh, 0,
                                        (BatchShape){.sequence_count = 1,
                                                     .seq_len = seq_len,
                                                     .mask.documents = true,
                                                     .cost = make_llama_cost_model()});
    if (prints_runs) {
        loader_read_next(loader, &sequence);
        printf("segments");
        for (int64_t i = 0; i < sequence.segment_count; i++)
            printf(" %d", sequence.segment_lengths[i]);
    }
    puts(prints_runs ? "" : "layout     imbalance traffic   time  waits  planning");
    for (int kind = prints_runs ? LAYOUT_CONTIGUOUS : LAYOUT_AUTO; kind <= LAYOUT_BALANCED;
         kind++) {
        shape.layout = (LayoutKind)kind;
        measure_layout(device, loader, &sequence, shape, prints_runs);
    }
    packed_sequence_free(&sequence);
    loader_close(loader);
    dataset_close(dataset);
    device_close(device);
    return 0;
}

#include "engine/prefetcher.h"

#include "base/heap.h"
#include "io/hdf5_lock.h"
#include "parallel/micro_batches.h"

BatchPrefetcher *prefetcher_open(const Engine *engine, Loader *loader, bool document_mask) {
    BatchShape shape = engine->model->options.batch;
    shape.mask.documents = document_mask;
    BatchPrefetcher *prefetcher = NEW(BatchPrefetcher, 1);
    *prefetcher = (BatchPrefetcher){
        .engine = engine, .loader = loader, .sequences = NEW(PackedSequence, shape.sequence_count)};
    for (int64_t i = 0; i < shape.sequence_count; i++)
        prefetcher->sequences[i] = packed_sequence_create(shape.seq_len);
    for (StepBatches *buffer = prefetcher->buffers; buffer < prefetcher->buffers + 2; buffer++) {
        buffer->batches = NEW(Batch, engine->micro_batch_count);
        for (int i = 0; i < engine->micro_batch_count; i++)
            buffer->batches[i] = batch_create(engine->device, shape);
    }
    return prefetcher;
}

void prefetcher_close(BatchPrefetcher *prefetcher) {
    const Engine *engine = prefetcher->engine;
    prefetcher_wait(prefetcher);
    for (StepBatches *buffer = prefetcher->buffers; buffer < prefetcher->buffers + 2; buffer++) {
        for (int i = 0; i < engine->micro_batch_count; i++)
            batch_free(engine->device, &buffer->batches[i]);
        free(buffer->batches);
    }
    for (int64_t i = 0; i < engine->model->options.batch.sequence_count; i++)
        packed_sequence_free(&prefetcher->sequences[i]);
    free(prefetcher->sequences);
    free(prefetcher);
}

int64_t count_attention_pairs(SequenceSegments sequence, MaskRule mask) {
    int64_t length = 0, pair_count = 0;
    for (int64_t i = 0; i < sequence.count; i++) {
        length += sequence.segments[i].count;
        pair_count += count_document_pairs(sequence.segments[i].count, mask.window);
    }
    return mask.documents ? pair_count : count_document_pairs(length, mask.window);
}

/* Another thread may be writing a checkpoint through HDF5. */
static void read_under_lock(PackedSequence *sequence, SequenceSegments segments) {
    hdf5_lock();
    read_sequence(sequence, segments);
    hdf5_unlock();
}

static void fill_batches(BatchPrefetcher *prefetcher, StepBatches *buffer) {
    const Engine *engine = prefetcher->engine;
    Batch *batches = buffer->batches;
    BatchShape shape = batches->shape;
    int64_t micro_batch_count = (int64_t)engine->micro_batch_count * engine->mesh.dp;
    REQUIRE(prefetcher->requested_count <= micro_batch_count * shape.sequence_count);
    SequenceSegments *sampled = NEW(SequenceSegments, micro_batch_count * shape.sequence_count);
    int64_t *pair_counts = NEW(int64_t, micro_batch_count * shape.sequence_count);
    buffer->sequence_count = 0;
    for (int64_t i = 0; i < prefetcher->requested_count; i++) {
        sampled[i] = loader_sample_sequence(prefetcher->loader);
        buffer->sequence_count += sampled[i].count > 0;
        pair_counts[i] = count_attention_pairs(sampled[i], shape.mask);
    }
    int64_t *assignment =
        assign_micro_batches(pair_counts, micro_batch_count, shape.sequence_count);
    for (int64_t micro_batch = 0; micro_batch < engine->micro_batch_count; micro_batch++) {
        const int64_t *local_indices =
            assignment +
            (micro_batch * engine->mesh.dp + engine->coordinates.dp) * shape.sequence_count;
        for (int64_t i = 0; i < shape.sequence_count; i++)
            read_under_lock(&prefetcher->sequences[i], sampled[local_indices[i]]);
        batch_build(&batches[micro_batch], prefetcher->sequences);
    }
    for (int64_t i = 0; i < prefetcher->requested_count; i++)
        free(sampled[i].segments);
    free(sampled);
    free(pair_counts);
    free(assignment);
}

static void fill_buffer(void *context) {
    BatchPrefetcher *prefetcher = context;
    StepBatches *buffer = &prefetcher->buffers[prefetcher->buffer_index];
    if (prefetcher->mode == PREFETCH_FIRST)
        loader_seek(prefetcher->loader, (LoaderState){});
    if (prefetcher->mode == PREFETCH_SKIP)
        for (int64_t i = 0; i < prefetcher->requested_count; i++)
            loader_read_next(prefetcher->loader, nullptr);
    else
        fill_batches(prefetcher, buffer);
    buffer->loader_state = loader_get_state(prefetcher->loader);
    buffer->is_last = loader_is_done(prefetcher->loader);
}

static void *run_prefetch_thread(void *context) {
    BatchPrefetcher *prefetcher = context;
    error_try(&prefetcher->buffers[prefetcher->buffer_index].error, fill_buffer, prefetcher);
    return nullptr;
}

void prefetcher_start(BatchPrefetcher *prefetcher, int64_t sequence_count, PrefetchMode mode) {
    REQUIRE(!prefetcher->is_running);
    prefetcher->buffer_index ^= 1;
    prefetcher->requested_count = sequence_count;
    prefetcher->mode = mode;
    prefetcher->is_running =
        pthread_create(&prefetcher->thread, nullptr, run_prefetch_thread, prefetcher) == 0;
    if (!prefetcher->is_running)
        run_prefetch_thread(prefetcher);
}

StepBatches *prefetcher_wait(BatchPrefetcher *prefetcher) {
    if (prefetcher->is_running)
        pthread_join(prefetcher->thread, nullptr);
    prefetcher->is_running = false;
    return &prefetcher->buffers[prefetcher->buffer_index];
}

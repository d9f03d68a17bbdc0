/* The input is the records of an index. They are stored with a valid integrity header beside a
 * valid rank file, so that longship's reader is fuzzed and HDF5's is not. The same input is also
 * passed as a file to check_integrity_header. */
#include "tests/fuzz/harness.h"

#include "checkpoints/index.h"

#include <unistd.h>

#define CHECKPOINT_DIRECTORY "step"

constexpr int ROWS = 4;
constexpr int COLS = 3;
constexpr int TENSOR_COUNT = 3;
constexpr int SHARD_COUNT = 6;
constexpr int SOURCE_COUNT = 2;
constexpr int TEXT_BYTES = 8;

typedef struct {
    uint8_t tensor_count, shard_count, checksum_count, source_count, trained_count, consumed_count,
        unused[2];
    int64_t step, last_update_step, non_finite_step_count;
    SourceState sources[SOURCE_COUNT];
    ConsumedRange consumed[3];
    char config[TEXT_BYTES], data_files[TEXT_BYTES];
    ShardRecord shards[SHARD_COUNT];
    uint64_t checksums[TENSOR_COUNT];
    StoredTensor tensors[TENSOR_COUNT];
} IndexRecords;

typedef struct {
    float values[3][ROWS * COLS]; /* the weight, m and v */
    Parameter parameter;
    ParameterTable table;
    Device *device;
} Model;

static void model_open(Model *model, TensorRegion region) {
    *model = (Model){.device = device_open((DeviceRequest){DEVICE_CPU, 1, 0, 1, true})};
    Tensor states[COUNT_OF(model->values)];
    for (int i = 0; i < COUNT_OF(states); i++)
        states[i] = make_tensor_view(model->values[i], FP32, region.rows.count, region.cols.count);
    model->parameter = (Parameter){.name = "matrix",
                                   .dimensions = 2,
                                   .rows = ROWS,
                                   .cols = COLS,
                                   .shard_rows = region.rows,
                                   .local_cols = region.cols,
                                   .is_local = true,
                                   .trainable = true,
                                   .is_primary = true,
                                   .master = states[0],
                                   .states = {{"m", states[1]}, {"v", states[2]}},
                                   .state_count = 2};
    model->table = (ParameterTable){.parameters = &model->parameter, .parameter_count = 1};
}

static void make_seeds(void) {
    Model model;
    model_open(&model, (TensorRegion){{0, ROWS}, {0, COLS}});
    checkpoint_save(&(World){.size = 1}, model.device, CHECKPOINT_DIRECTORY,
                    &(CheckpointInfo){.config = "a"}, &model.table, nullptr);
    device_close(model.device);

    IndexRecords records = {TENSOR_COUNT - 1, TENSOR_COUNT - 1, TENSOR_COUNT - 1, .step = 7,
                            .config = "run: {}"};
    CheckpointIndex index = index_open(CHECKPOINT_DIRECTORY);
    for (int i = 0; i < TENSOR_COUNT; i++) {
        ShardRecord *shard = index_read_shards(&index, &index.tensors[i]);
        uint64_t *checksum = index_read_checksums(&index, shard);
        records.tensors[i] = index.tensors[i];
        records.shards[i] = *shard;
        records.checksums[i] = *checksum;
        free(shard);
        free(checksum);
    }
    index_close(&index);
    add_seed((Input){(const char *)&records, sizeof records});

    /* A mixture, and a tensor of two shards. */
    records.source_count = records.sources[0].fingerprint = records.sources[1].fingerprint = 1;
    records.consumed[0].pairs.count = records.consumed_count = records.trained_count = 1;
    records.tensors[0].shards = (Range){TENSOR_COUNT, 2};
    records.tensors[0].rows = 2 * (int64_t)ROWS;
    records.tensors[0].name[0] = 'n';
    records.shards[TENSOR_COUNT] = records.shards[TENSOR_COUNT + 1] = records.shards[0];
    records.shards[TENSOR_COUNT + 1].region.rows.first = ROWS;
    records.shard_count = SHARD_COUNT - 1;
    add_seed((Input){(const char *)&records, sizeof records});
}

static void store_records(IndexRecords *records) {
    records->config[TEXT_BYTES - 1] = records->data_files[TEXT_BYTES - 1] = '\0';
    CorpusRecord corpus = {
        .files = records->data_files,
        .trained = {.hashes = records->checksums, .count = records->trained_count % TENSOR_COUNT},
        .consumed = records->consumed,
        .consumed_count = records->consumed_count % COUNT_OF(records->consumed)};
    CheckpointInfo info = {
        .state = {.step = records->step,
                  .last_update_step = records->last_update_step,
                  .loader_state.count = 1 + records->source_count % SOURCE_COUNT},
        .non_finite_step_count = records->non_finite_step_count,
        .config = records->config[0] ? records->config : "a",
        .provenance.corpus = &corpus};
    memcpy(info.state.loader_state.sources, records->sources, sizeof records->sources);
    unlink(CHECKPOINT_DIRECTORY "/" INDEX_FILE);
    Hdf5File file = hdf5_file_create(CHECKPOINT_DIRECTORY, INDEX_FILE, 0);
    index_write_lists(&file, &info,
                      &(Manifest){records->tensors, records->shards, records->checksums,
                                  1 + records->tensor_count % TENSOR_COUNT,
                                  1 + records->shard_count % SHARD_COUNT,
                                  1 + records->checksum_count % TENSOR_COUNT});
    OutputFile output = hdf5_file_finish(&file);
    write_integrity_header(&output, nullptr, 0);
    output_file_close(&output);
}

/* load_checkpoint requires the stored shapes to match the model's. */
static void load_if_shapes_match(void) {
    int64_t count = 0;
    TensorShape *shapes = checkpoint_read_shapes(CHECKPOINT_DIRECTORY, &count);
    bool has_matching_shapes = count > 0 && shapes[0].rows == ROWS;
    free(shapes);
    if (!has_matching_shapes)
        return;
    Model model;
    model_open(&model, (TensorRegion){{1, 2}, {1, 2}});
    free(load_checkpoint(model.device, CHECKPOINT_DIRECTORY, &model.table, true));
    device_close(model.device);
}

static void run_input(Input input) {
    write_file("integrity-header", input);
    check_integrity_header("integrity-header");

    IndexRecords records = {};
    memcpy(&records, input.data, (size_t)min64(input.bytes, sizeof records));
    store_records(&records);
    CheckpointInfo info = checkpoint_read_info(CHECKPOINT_DIRECTORY);
    checkpoint_info_free(&info);
    CorpusRecord corpus = checkpoint_read_corpus(CHECKPOINT_DIRECTORY, true);
    corpus_record_free(&corpus);
    free(checkpoint_verify(CHECKPOINT_DIRECTORY, 0, 1, true));
    load_if_shapes_match();
}

/* A rejected input leaves HDF5's files open. */
static void recover(void) { REQUIRE(H5close() >= 0); }

const Target TARGET = {.make_seeds = make_seeds,
                       .run = run_input,
                       .recover = recover,
                       .dictionary =
                           (const char *const[]){"longship", "../", "/", ".", "model/", nullptr},
                       .mutation_count = 300};

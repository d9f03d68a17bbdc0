/* One rank saves a matrix and a vector, and loads the shards that other meshes would request. An
 * argument names one of the slow tests. */
#include "base/heap.h"
#include "base/random.h"
#include "base/strings.h"
#include "checkpoints/checksum.h"
#include "checkpoints/index.h"
#include "io/files.h"

#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

typedef struct {
    World world;
    Device *device;
    char parent[32], *directory;
    int64_t rows, cols;
} SavedCheckpoint;

static const CheckpointInfo INFO = {
    .state = {.step = 7,
              .update_count = 5,
              .last_update_step = 4,
              .token_count = INT64_C(1) << 40,
              .loader_state = {2, {{{2, 3, 4}, 5, UINT64_MAX}, {{6, 7, 8}, 9, 10}}},
              .data_fingerprint = UINT64_MAX - 1},
    .total_steps = 9,
    .non_finite_step_count = 2,
    .keep_forever = true,
    .config = "run: {dir: \"väg\"}\n",
};

constexpr int STATE_COUNT = 3; /* the weight, m and v */

static Tensor get_state(const Parameter *parameter, int state) {
    return state == 0 ? parameter->master : parameter->states[state - 1].shard;
}

static float get_expected_value(int state, int64_t row, int64_t col) {
    return (float)(random_bits(state, (uint64_t)(row << 24 | col)) >> 40);
}

static Tensor allocate_region(Device *device, TensorRegion region) {
    void *data =
        device_allocate(device, max64(1, count_region_elements(region)) * get_dtype_bytes(FP32));
    assert_non_null(data);
    return make_tensor_view(data, FP32, region.rows.count, region.cols.count);
}

static Parameter parameter_create(Device *device, int64_t rows, int64_t cols, TensorRegion region) {
    Parameter parameter = {
        .dimensions = cols == 1 ? 1 : 2,
        .rows = rows,
        .cols = cols,
        .shard_rows = region.rows,
        .local_cols = region.cols,
        .is_local = true,
        .trainable = true,
        .is_primary = true,
        .master = allocate_region(device, region),
        .states = {{"m", allocate_region(device, region)}, {"v", allocate_region(device, region)}},
        .state_count = 2};
    snprintf(parameter.name, NAME_BYTES, "%s", cols == 1 ? "vector" : "matrix");
    return parameter;
}

static void parameter_free(Device *device, Parameter *parameter) {
    for (int state = 0; state < STATE_COUNT; state++)
        device_release(device, get_state(parameter, state).data);
}

static void fill_parameter(Device *device, const Parameter *parameter, int state) {
    float *values = NEW(float, parameter->cols);
    for (int64_t row = 0; row < parameter->rows; row++) {
        for (int64_t col = 0; col < parameter->cols; col++)
            values[col] = get_expected_value(state, row, col);
        device_write(device, slice_rows(get_state(parameter, state), row, 1), values);
    }
    free(values);
}

static int64_t count_mismatches(Device *device, const Parameter *parameter, int state) {
    TensorRegion region = get_parameter_region(parameter);
    float *values = NEW(float, region.cols.count);
    int64_t mismatch_count = 0;
    for (int64_t row = 0; row < region.rows.count; row++) {
        device_read(device, values, slice_rows(get_state(parameter, state), row, 1));
        for (int64_t col = 0; col < region.cols.count; col++)
            mismatch_count += values[col] != get_expected_value(state, region.rows.first + row,
                                                                region.cols.first + col);
    }
    free(values);
    return mismatch_count;
}

static SavedCheckpoint save_test_checkpoint(int64_t rows, int64_t cols) {
    SavedCheckpoint saved = {.world = {.size = 1, .local_size = 1},
                             .device = device_open((DeviceRequest){DEVICE_CPU, 1, 0, 1, true}),
                             .parent = "checkpoint-test-XXXXXX",
                             .rows = rows,
                             .cols = cols};
    assert_non_null(mkdtemp(saved.parent));
    saved.directory = format_string("%s/step", saved.parent);
    Parameter parameters[] = {
        parameter_create(saved.device, rows, cols, (TensorRegion){{0, rows}, {0, cols}}),
        parameter_create(saved.device, rows, 1, (TensorRegion){{0, rows}, {0, 1}})};
    for (int i = 0; i < COUNT_OF(parameters); i++)
        for (int state = 0; state < STATE_COUNT; state++)
            fill_parameter(saved.device, &parameters[i], state);
    ParameterTable table = {.parameters = parameters, .parameter_count = COUNT_OF(parameters)};
    checkpoint_save(&saved.world, saved.device, saved.directory, &INFO, &table, nullptr);
    for (int i = 0; i < COUNT_OF(parameters); i++)
        parameter_free(saved.device, &parameters[i]);
    return saved;
}

static void saved_checkpoint_free(SavedCheckpoint *saved) {
    remove_directory(saved->directory);
    assert_int_equal(rmdir(saved->parent), 0);
    device_close(saved->device);
    free(saved->directory);
}

/* Checks the matrix, or the vector if `cols` is 1. */
static bool is_region_restored(const SavedCheckpoint *saved, int64_t cols, TensorRegion region) {
    Parameter parameter = parameter_create(saved->device, saved->rows, cols, region);
    ParameterTable table = {.parameters = &parameter, .parameter_count = 1};
    char *corruption_error = load_checkpoint(saved->device, saved->directory, &table, true);
    if (corruption_error)
        reject_corrupt_checkpoint(corruption_error);
    int64_t mismatch_count = 0;
    for (int state = 0; state < STATE_COUNT; state++)
        mismatch_count += count_mismatches(saved->device, &parameter, state);
    parameter_free(saved->device, &parameter);
    return mismatch_count == 0;
}

static bool is_info_restored(const SavedCheckpoint *saved) {
    CheckpointInfo info = checkpoint_read_info(saved->directory);
    bool is_equal = memcmp(&info.state, &INFO.state, sizeof(TrainState)) == 0 &&
                    info.total_steps == INFO.total_steps && info.is_finished == INFO.is_finished &&
                    info.non_finite_step_count == INFO.non_finite_step_count &&
                    info.keep_forever == INFO.keep_forever && strcmp(info.config, INFO.config) == 0;
    checkpoint_info_free(&info);
    return is_equal;
}

static bool is_checkpoint_restored(const SavedCheckpoint *saved) {
    return is_info_restored(saved) &&
           is_region_restored(saved, saved->cols,
                              (TensorRegion){{0, saved->rows}, {0, saved->cols}}) &&
           is_region_restored(saved, 1, (TensorRegion){{0, saved->rows}, {0, 1}});
}

typedef struct {
    int status; /* 0 if the values match, EXIT_INPUT_ERROR if the load was rejected */
    char message[1024];
} LoadResult;

/* An input error ends the process, so the load runs in a child. */
static LoadResult load_in_child_process(const SavedCheckpoint *saved) {
    int pipe_descriptors[2], status = 0;
    assert_int_equal(pipe(pipe_descriptors), 0);
    assert_int_equal(fflush(nullptr), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        alarm(60);
        _exit(dup2(pipe_descriptors[1], STDERR_FILENO) >= 0 && is_checkpoint_restored(saved)
                  ? 0
                  : EXIT_RUNTIME_ERROR);
    }
    LoadResult result = {};
    assert_int_equal(close(pipe_descriptors[1]), 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(read(pipe_descriptors[0], result.message, sizeof result.message - 1) >= 0);
    assert_int_equal(close(pipe_descriptors[0]), 0);
    result.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    return result;
}

/* The matrix spans two write chunks, and ends inside a block. */
static void load_restores_any_region(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint(4301, 1001);
    assert_true(is_checkpoint_restored(&saved));
    for (uint64_t i = 0; i < 20; i++) {
        int64_t row_part_count = 1 + (int64_t)(random_bits(1, i) % 200),
                col_part_count = 1 + (int64_t)i % 4;
        Range rows = partition_range(saved.rows, row_part_count,
                                     (int64_t)(random_bits(2, i) >> 1) % row_part_count);
        Range cols = partition_range(saved.cols, col_part_count,
                                     (int64_t)(random_bits(3, i) >> 1) % col_part_count);
        assert_true(is_region_restored(&saved, saved.cols, (TensorRegion){rows, cols}));
        assert_true(is_region_restored(&saved, 1, (TensorRegion){rows, {0, 1}}));
    }
    assert_true(
        is_region_restored(&saved, saved.cols, (TensorRegion){{saved.rows, 0}, {0, saved.cols}}));
    saved_checkpoint_free(&saved);
}

static void load_rejects_shape_mismatch(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint(5, 3);
    saved.cols = 4;
    LoadResult result = load_in_child_process(&saved);
    assert_int_equal(result.status, EXIT_INPUT_ERROR);
    assert_non_null(strstr(result.message, "model/matrix has the shape (5, 3) there, but (5, 4)"));
    saved_checkpoint_free(&saved);
}

/* Rewrites the matrix as a job with one rank for each element would save it. */
static void rewrite_as_single_element_shards(const SavedCheckpoint *saved, bool has_gap) {
    int64_t rank_count = saved->rows * saved->cols;
    Parameter matrix = {.name = "matrix",
                        .dimensions = 2,
                        .rows = saved->rows,
                        .cols = saved->cols,
                        .states = {{.name = "m"}, {.name = "v"}},
                        .state_count = 2};
    StateList states = list_states(&(ParameterTable){.parameters = &matrix, .parameter_count = 1},
                                   SELECT_WEIGHTS_AND_OPTIMIZER);
    StoredTensor tensors[STATE_COUNT];
    ShardRecord *shards = NEW(ShardRecord, COUNT_OF(tensors) * rank_count);
    uint64_t *checksums = NEW(uint64_t, COUNT_OF(tensors) * rank_count);
    remove_directory(saved->directory);
    make_directory(saved->directory);
    for (int64_t rank = 0; rank < rank_count; rank++) {
        Hdf5File file = hdf5_file_create(saved->directory, make_rank_file_name(rank).text, 0);
        hid_t space = create_dataspace(&file, 2, 1, 1);
        for (int state = 0; state < STATE_COUNT; state++) {
            int64_t row = rank / saved->cols, col = rank % saved->cols,
                    index = state * rank_count + rank;
            float value = get_expected_value(state, row, col);
            tensors[state] = make_stored_tensor(&states.entries[state]);
            tensors[state].shards = (Range){state * rank_count, rank_count - has_gap};
            shards[index] = (ShardRecord){state, rank, {{row, 1}, {col, 1}}, 1, index};
            checksums[index] = compute_checksum(&value, sizeof value);
            hid_t dataset =
                hdf5_dataset_create(&file, tensors[state].name, H5T_IEEE_F32LE, space, H5P_DEFAULT);
            hdf5_dataset_write(&file, dataset, H5T_NATIVE_FLOAT, (Range){0, 1}, 1, &value);
            check_hdf5_status(&file, H5Dclose(dataset));
        }
        check_hdf5_status(&file, H5Sclose(space));
        OutputFile output = hdf5_file_finish(&file);
        write_integrity_header(&output, nullptr, 0);
        output_file_close(&output);
    }
    free(states.entries);
    int64_t count = COUNT_OF(tensors) * rank_count;
    index_write(saved->directory, &INFO,
                &(Manifest){tensors, shards, checksums, COUNT_OF(tensors), count, count});
    free(shards);
    free(checksums);
}

static void load_supports_more_files_than_descriptor_limit(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint(30, 5);
    rewrite_as_single_element_shards(&saved, false);
    struct rlimit original_limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &original_limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, original_limit.rlim_max}), 0);
    assert_true(is_region_restored(&saved, 5, (TensorRegion){{0, 30}, {0, 5}}));
    assert_true(is_region_restored(&saved, 5, (TensorRegion){{7, 9}, {1, 3}}));
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &original_limit), 0);
    saved_checkpoint_free(&saved);
}

static void load_rejects_shards_with_gap(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint(2, 2);
    rewrite_as_single_element_shards(&saved, true);
    LoadResult result = load_in_child_process(&saved);
    assert_int_equal(result.status, EXIT_INPUT_ERROR);
    assert_non_null(strstr(result.message, "the shards of model/matrix do not cover it"));
    saved_checkpoint_free(&saved);
}

static void flip_bit(int file, off_t offset) {
    unsigned char byte = 0;
    assert_int_equal(pread(file, &byte, 1, offset), 1);
    byte ^= (unsigned char)(1U << (offset % 8));
    assert_int_equal(pwrite(file, &byte, 1, offset), 1);
}

/* A flip may be harmless: some bytes are padding, or are read only by other programs. */
static void check_bit_flips(const SavedCheckpoint *saved, const char *name, off_t stride) {
    char *path = format_string("%s/%s", saved->directory, name);
    int file = open(path, O_RDWR), rejection_count = 0;
    REQUIRE(file >= 0);
    for (off_t offset = 0, end = lseek(file, 0, SEEK_END); offset < end; offset += stride) {
        flip_bit(file, offset);
        LoadResult result = load_in_child_process(saved);
        flip_bit(file, offset);
        bool is_rejected = result.status == EXIT_INPUT_ERROR && strstr(result.message, path);
        if (result.status != 0 && !is_rejected)
            fail_msg("byte %ld of %s: status %d %s", offset, name, result.status, result.message);
        rejection_count += is_rejected;
    }
    assert_true(rejection_count > 0);
    assert_int_equal(close(file), 0);
    free(path);
}

/* Each thread of a load reads a separate range of blocks. */
static void load_detects_bit_flip_in_large_tensor(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint(2100, 1024);
    char *path = format_string("%s/%s", saved.directory, make_rank_file_name(0).text);
    int file = open(path, O_RDWR);
    assert_true(file >= 0);
    for (off_t mebibytes = 1; mebibytes < 8; mebibytes += 2) {
        flip_bit(file, mebibytes << 20);
        LoadResult result = load_in_child_process(&saved);
        assert_non_null(strstr(result.message, "do not match their checksum"));
        flip_bit(file, mebibytes << 20);
    }
    assert_int_equal(close(file), 0);
    free(path);
    saved_checkpoint_free(&saved);
}

static void load_detects_or_tolerates_each_bit_flip(void **state) {
    SavedCheckpoint saved = save_test_checkpoint(20, 3);
    check_bit_flips(&saved, INDEX_FILE, *(off_t *)*state);
    check_bit_flips(&saved, make_rank_file_name(0).text, *(off_t *)*state);
    saved_checkpoint_free(&saved);
}

static void load_restores_tensor_over_2_gib(void **state) {
    (void)state;
    SavedCheckpoint saved = save_test_checkpoint((1 << 17) + 3, 1 << 12);
    assert_true(is_checkpoint_restored(&saved));
    saved_checkpoint_free(&saved);
}

int main(int count, char **arguments) {
    off_t sparse_stride = 101, unit_stride = 1;
    const struct CMUnitTest quick_tests[] = {
        cmocka_unit_test(load_restores_any_region),
        cmocka_unit_test(load_rejects_shape_mismatch),
        cmocka_unit_test(load_supports_more_files_than_descriptor_limit),
        cmocka_unit_test(load_rejects_shards_with_gap),
        cmocka_unit_test(load_detects_bit_flip_in_large_tensor),
        cmocka_unit_test_prestate(load_detects_or_tolerates_each_bit_flip, &sparse_stride),
    };
    const struct CMUnitTest slow_tests[] = {
        cmocka_unit_test(load_restores_tensor_over_2_gib),
        cmocka_unit_test_prestate(load_detects_or_tolerates_each_bit_flip, &unit_stride),
    };
    if (count == 1)
        return cmocka_run_group_tests(quick_tests, nullptr, nullptr);
    cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(slow_tests, nullptr, nullptr);
}

/* Times saving and loading 1 GB of state, beside plain writes and reads of as many bytes.
 *
 *   build/bench/checkpoints DIRECTORY THREADS REPEATS
 *
 * A save has two parts: a step waits while the state is copied, and the copy is then written in the
 * background. Loads are timed from the disk and from the page cache. */
#include "base/clock.h"
#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/checkpoint.h"
#include "checkpoints/format.h"
#include "kernels/kernels.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

constexpr int TENSORS_PER_MATRIX = 3; /* the weight and AdamW's two moments */

static const char USAGE[] =
    "usage: checkpoints DIRECTORY THREADS REPEATS, with DIRECTORY on the disk to time";

constexpr int MATRIX_COUNT = 64;
constexpr int ROW_COUNT = 1280;
constexpr int COLUMN_COUNT = 1024;
constexpr int CHUNK_BYTES = 16 << 20;
constexpr int MAX_REPEAT_COUNT = 99;
enum { STALL, BACKGROUND, WRITE, LOAD_COLD, READ_COLD, LOAD_CACHED, READ_CACHED, OPERATION_COUNT };

typedef struct {
    Device *device;
    ParameterTable table;
    float *host_copy;
    int64_t bytes;
    char *checkpoint_directory, *rank_file, *plain_file;
} Benchmark;

static ParameterTable make_table(Device *device, float *memory) {
    ParameterTable table = {.parameters = NEW(Parameter, MATRIX_COUNT),
                            .parameter_count = MATRIX_COUNT};
    for (int i = 0; i < MATRIX_COUNT; i++) {
        Parameter *matrix = &table.parameters[i];
        *matrix = (Parameter){.dimensions = 2,
                              .rows = ROW_COUNT,
                              .cols = COLUMN_COUNT,
                              .shard_rows = {0, ROW_COUNT},
                              .local_cols = {0, COLUMN_COUNT},
                              .is_local = true,
                              .trainable = true,
                              .is_primary = true,
                              .states = {{.name = "m"}, {.name = "v"}},
                              .state_count = 2};
        snprintf(matrix->name, NAME_BYTES, "matrix.%d", i);
        Tensor *states[TENSORS_PER_MATRIX] = {&matrix->master, &matrix->states[0].shard,
                                              &matrix->states[1].shard};
        for (int state = 0; state < COUNT_OF(states);
             state++, memory += (int64_t)ROW_COUNT * COLUMN_COUNT) {
            *states[state] = make_tensor_view(memory, FP32, ROW_COUNT, COLUMN_COUNT);
            fill_tensor(device, *states[state], 0.1F * (float)(1 + i + state));
        }
    }
    return table;
}

static int open_file(const char *path, int flags) {
    int descriptor = open(path, flags, 0666);
    if (descriptor < 0)
        raise_input_error("cannot open %s: %s", path, strerror(errno));
    return descriptor;
}

static void write_plain_file(const Benchmark *benchmark) {
    REQUIRE(close(open_file(benchmark->plain_file, O_WRONLY | O_CREAT | O_EXCL)) == 0);
    OutputFile file = output_file_open(benchmark->plain_file);
    for (int64_t offset = 0; offset < benchmark->bytes; offset += CHUNK_BYTES)
        output_file_write(&file, (char *)benchmark->host_copy + offset,
                          (Range){offset, min64(CHUNK_BYTES, benchmark->bytes - offset)});
    output_file_close(&file);
}

/* Reads into a full-size buffer, as a load must, instead of reusing a small one. */
static void read_rank_file(const Benchmark *benchmark) {
    int descriptor = open_file(benchmark->rank_file, O_RDONLY);
    for (int64_t offset = 0, read_bytes; offset < benchmark->bytes; offset += read_bytes) {
        read_bytes = read(descriptor, (char *)benchmark->host_copy + offset,
                          (size_t)min64(CHUNK_BYTES, benchmark->bytes - offset));
        REQUIRE(read_bytes > 0);
    }
    REQUIRE(close(descriptor) == 0);
}

static void time_checkpoint_load(const Benchmark *benchmark) {
    REQUIRE(!checkpoint_find_index_corruption(benchmark->checkpoint_directory));
    REQUIRE(!load_checkpoint(benchmark->device, benchmark->checkpoint_directory, &benchmark->table,
                             true));
}

static void copy_state(const Benchmark *benchmark) {
    checkpoint_copy(benchmark->device, benchmark->host_copy, &benchmark->table);
}

static void save_copy(const Benchmark *benchmark) {
    checkpoint_save_copy(&(World){.size = 1}, benchmark->host_copy, benchmark->checkpoint_directory,
                         &(CheckpointInfo){.config = "{}"}, &benchmark->table, nullptr);
}

static void drop_from_cache(const Benchmark *benchmark) {
    int descriptor = open_file(benchmark->rank_file, O_RDONLY);
    REQUIRE(posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED) == 0 && close(descriptor) == 0);
}

static double time_operation(const Benchmark *benchmark, int operation) {
    static void (*const operations[OPERATION_COUNT])(const Benchmark *) = {
        copy_state,           save_copy,     write_plain_file, time_checkpoint_load, read_rank_file,
        time_checkpoint_load, read_rank_file};
    if (operation == LOAD_COLD || operation == READ_COLD)
        drop_from_cache(benchmark);
    double start_seconds = get_monotonic_seconds();
    operations[operation](benchmark);
    return get_monotonic_seconds() - start_seconds;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void run_benchmark(const Benchmark *benchmark, int repeat_count) {
    double seconds[OPERATION_COUNT][MAX_REPEAT_COUNT], median[OPERATION_COUNT];
    for (int repeat = 0; repeat < repeat_count; repeat++) {
        for (int operation = 0; operation < OPERATION_COUNT; operation++)
            seconds[operation][repeat] = time_operation(benchmark, operation);
        remove_directory(benchmark->checkpoint_directory);
        REQUIRE(unlink(benchmark->plain_file) == 0);
    }
    for (int operation = 0; operation < OPERATION_COUNT; operation++) {
        qsort(seconds[operation], (size_t)repeat_count, sizeof(double), compare_doubles);
        median[operation] = seconds[operation][repeat_count / 2];
    }
    printf("%.2f GB of state; medians of %d\n", 1e-9 * (double)benchmark->bytes, repeat_count);
    printf("a step waits     %.3f s, %.3f of a plain write and sync (%.3f s); the save then takes "
           "%.3f s\n",
           median[STALL], median[STALL] / median[WRITE], median[WRITE], median[BACKGROUND]);
    for (int operation = LOAD_COLD; operation < OPERATION_COUNT; operation += 2)
        printf("load from %-6s %.3f s, at %.2f of the speed of a plain read (%.3f s)\n",
               operation == LOAD_COLD ? "disk" : "cache", median[operation],
               median[operation + 1] / median[operation], median[operation + 1]);
}

int main(int argc, char **argv) {
    int64_t thread_count = argc == 4 ? strtoll(argv[2], nullptr, 10) : 0;
    int64_t repeat_count = argc == 4 ? strtoll(argv[3], nullptr, 10) : 0;
    if (!is_within_bounds(thread_count, 1, INT_MAX) ||
        !is_within_bounds(repeat_count, 1, MAX_REPEAT_COUNT))
        raise_input_error("%s", USAGE);
    char *temporary_directory = format_string("%s/checkpoints-XXXXXX", argv[1]);
    if (!mkdtemp(temporary_directory))
        raise_input_error("cannot write in %s: %s", argv[1], strerror(errno));
    Benchmark benchmark = {
        .device = device_open((DeviceRequest){
            .kind = DEVICE_CPU, .thread_count = (int)thread_count, .local_rank_count = 1}),
        .bytes =
            get_dtype_bytes(FP32) * TENSORS_PER_MATRIX * MATRIX_COUNT * ROW_COUNT * COLUMN_COUNT,
        .checkpoint_directory = format_string("%s/step", temporary_directory),
        .rank_file = format_string("%s/step/%s", temporary_directory, make_rank_file_name(0).text),
        .plain_file = format_string("%s/plain", temporary_directory)};
    float *memory = device_allocate(benchmark.device, benchmark.bytes);
    benchmark.host_copy = device_allocate_pinned(benchmark.device, benchmark.bytes);
    REQUIRE(memory);
    benchmark.table = make_table(benchmark.device, memory);
    copy_state(&benchmark); /* as a run does when it starts */

    run_benchmark(&benchmark, (int)repeat_count);

    REQUIRE(rmdir(temporary_directory) == 0);
    device_release_pinned(benchmark.device, benchmark.host_copy);
    device_release(benchmark.device, memory);
    device_close(benchmark.device);
    parameter_table_free(&benchmark.table);
    free(benchmark.checkpoint_directory);
    free(benchmark.rank_file);
    free(benchmark.plain_file);
    free(temporary_directory);
    return 0;
}

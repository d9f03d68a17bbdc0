/* Transfers deliver their data exactly, and write nothing outside their tensors. */
#include "base/heap.h"
#include "base/random.h"
#include "tests/ranks/checks.h"

#include <math.h>
#include <string.h>

static Tensor allocate_nan_tensor(int64_t rows, int64_t cols) {
    float *values = NEW(float, rows * cols + 1);
    for (int64_t i = 0; i <= rows * cols; i++)
        values[i] = NAN;
    return make_tensor_view(values, FP32, rows, cols);
}

static void check_guard_and_free(Tensor tensor) {
    REQUIRE(isnan(((float *)tensor.data)[get_element_count(tensor)]));
    free(tensor.data);
}

/* Returns an integer small enough that fp32 sums are exact. */
static float get_payload_value(int sender, int64_t index) {
    return (float)(random_bits((uint64_t)sender, (uint64_t)index) >> 48);
}

static Tensor make_payload(int sender, int64_t count) {
    Tensor tensor = allocate_nan_tensor(count, 1);
    for (int64_t i = 0; i < count; i++)
        ((float *)tensor.data)[i] = get_payload_value(sender, i);
    return tensor;
}

typedef enum { ALL_ZERO, ZERO_ROW, ZERO_COLUMN, ONE_MESSAGE, NO_ZERO, PATTERN_COUNT } Pattern;

static int64_t get_message_length(Pattern pattern, int source, int destination) {
    bool is_empty = source == destination || pattern == ALL_ZERO ||
                    (pattern == ZERO_ROW && source == 1) ||
                    (pattern == ZERO_COLUMN && destination == 0) ||
                    (pattern == ONE_MESSAGE && (source != 1 || destination != 0));
    return is_empty ? 0 : 1 + 5000 * source + 3 * destination;
}

static void exchange_all(const ProcessGroup *group, Pattern pattern) {
    int rank = group->index, count = 0;
    Transfer *transfers = NEW(Transfer, 2 * group->size);
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == rank)
            continue;
        Tensor send =
            make_payload(rank * group->size + peer, get_message_length(pattern, rank, peer));
        transfers[count++] = (Transfer){SEND, send, peer};
        transfers[count++] = (Transfer){
            RECEIVE, allocate_nan_tensor(get_message_length(pattern, peer, rank), 1), peer};
    }
    transfer_wait(transfer_start(group, transfers, count));
    for (const Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        for (int64_t i = 0; transfer->operation == RECEIVE && i < transfer->tensor.rows; i++)
            REQUIRE(((float *)transfer->tensor.data)[i] ==
                    get_payload_value(transfer->peer * group->size + rank, i));
        check_guard_and_free(transfer->tensor);
    }
    free(transfers);
}

void check_messages(Job job) {
    Engine *engine = start_engine(&job);
    REQUIRE(engine->groups[AXIS_SHARD].size > 2);
    for (int pattern = 0; pattern < PATTERN_COUNT; pattern++)
        exchange_all(&engine->groups[AXIS_SHARD], (Pattern)pattern);
    engine_free(engine);
}

static void check_collective(const ProcessGroup *group, TransferKind operation, int64_t count) {
    Tensor tensor = make_payload(group->index, count);
    transfer_run_blocking(group, operation, tensor);
    Range defined = operation == REDUCE_SCATTER ? partition_range(count, group->size, group->index)
                                                : (Range){0, count};
    for (int64_t i = defined.first; i < defined.first + defined.count; i++) {
        float expected = 0;
        for (int member = 0; member < group->size; member++)
            if (operation != ALL_GATHER || member == i * group->size / count)
                expected += get_payload_value(member, i);
        REQUIRE(((float *)tensor.data)[i] == expected);
    }
    check_guard_and_free(tensor);
}

void check_collectives(Job job) {
    Engine *engine = start_engine(&job);
    const ProcessGroup *group = &engine->groups[AXIS_SHARD];
    /* The last length exceeds the MPI transport's receive buffer for reductions. */
    const int64_t shard_lengths[] = {0, 1, 37, 600001};
    for (int i = 0; i < COUNT_OF(shard_lengths); i++) {
        check_collective(group, ALL_GATHER, shard_lengths[i] * group->size);
        check_collective(group, REDUCE_SCATTER, shard_lengths[i] * group->size);
        check_collective(group, ALL_REDUCE, shard_lengths[i] * group->size + 1);
    }
    engine_free(engine);
}

static void require_payload(Tensor tensor) {
    for (int64_t i = 0; i < tensor.rows; i++)
        REQUIRE(((float *)tensor.data)[i] == get_payload_value(0, i));
}

void check_huge_transfers(Job job) {
    const int64_t count = (INT64_C(1) << 29) + 1001;
    Engine *engine = start_engine(&job);
    int rank = job.world->rank;
    REQUIRE(job.world->size == 2);
    Tensor tensor = rank == 0 ? make_payload(0, count) : allocate_nan_tensor(count, 1);
    Transfer transfer = {rank == 0 ? SEND : RECEIVE, tensor, 1 - rank};
    transfer_wait(transfer_start(&engine->groups[AXIS_SHARD], &transfer, 1));
    require_payload(tensor);

    if (rank == 1)
        memset(tensor.data, 0xff, (size_t)get_tensor_bytes(tensor));
    world_broadcast(job.world, tensor.data, get_tensor_bytes(tensor));
    require_payload(tensor);
    check_guard_and_free(tensor);
    engine_free(engine);
}

/* Four query heads, two key heads and one value head, of two elements each. */
static const HeadColumns COLUMNS = {{4, 2, 1}, 2};
constexpr int ALL_COLS = 14;
constexpr int LOCAL_COLS = 8;
constexpr int FIRST_REPLICATED_COL = 12;
static const int COLS_OF_MEMBER[2][LOCAL_COLS] = {{0, 1, 2, 3, 8, 9, 12, 13},
                                                  {4, 5, 6, 7, 10, 11, 12, 13}};

static float get_element_id(const Engine *engine, int64_t token, int64_t col) {
    return (float)(engine->coordinates.dp * 1000000 + token * 100 + col);
}

void check_ulysses(Job job) {
    Engine *engine = start_engine(&job);
    const ProcessGroup *group = &engine->groups[AXIS_ULYSSES];
    BatchShape shape = engine->model->options.batch;
    REQUIRE(group->size == 2);
    Ulysses ulysses = {.device = job.device,
                       .group = group,
                       .packed = allocate_nan_tensor(shape.block, LOCAL_COLS)};
    Tensor token_shard = allocate_nan_tensor(shape.tokens, ALL_COLS),
           head_shard = allocate_nan_tensor(shape.block, LOCAL_COLS);
    float *token_values = token_shard.data, *head_values = head_shard.data;
    for (int64_t i = 0; i < get_element_count(token_shard); i++)
        token_values[i] = get_element_id(engine, shape.first + i / ALL_COLS, i % ALL_COLS);

    ulysses_to_heads(&ulysses, head_shard, token_shard, COLUMNS);
    for (int64_t i = 0; i < get_element_count(head_shard); i++)
        REQUIRE(head_values[i] == get_element_id(engine, i / LOCAL_COLS,
                                                 COLS_OF_MEMBER[group->index][i % LOCAL_COLS]));

    memset(token_values, 0xff, (size_t)get_tensor_bytes(token_shard));
    ulysses_to_tokens(&ulysses, token_shard, head_shard, COLUMNS);
    for (int64_t i = 0; i < get_element_count(token_shard); i++) {
        float replica_count = i % ALL_COLS >= FIRST_REPLICATED_COL ? 2 : 1;
        REQUIRE(token_values[i] ==
                replica_count * get_element_id(engine, shape.first + i / ALL_COLS, i % ALL_COLS));
    }
    check_guard_and_free(token_shard);
    check_guard_and_free(head_shard);
    check_guard_and_free(ulysses.packed);
    engine_free(engine);
}

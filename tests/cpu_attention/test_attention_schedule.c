/* Properties of the CPU attention's schedules, checked independently of thread timing. */
#include "base/heap.h"
#include "base/random.h"
#include "kernels/cpu/attention/schedule.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

constexpr int GROUP_SIZE = 2;

/* A schedule reads only the key ranges, which the caller fills in and frees. */
static AttentionParams make_problem(int64_t queries, int64_t keys, int64_t kv_heads,
                                    int64_t head_dim) {
    return (AttentionParams){.q = {.rows = queries, .cols = GROUP_SIZE * kv_heads * head_dim},
                             .k = {.rows = keys, .cols = kv_heads * head_dim},
                             .key_ranges =
                                 make_tensor_view(NEW(int32_t, 2 * queries), INT32, queries, 2),
                             .head_dim = head_dim};
}

static AttentionParams make_document_problem(int64_t tokens, int64_t length) {
    AttentionParams problem = make_problem(tokens, tokens, 1, 64);
    int32_t *key_ranges = problem.key_ranges.data;
    for (int64_t i = 0; i < tokens; i++) {
        key_ranges[2 * i] = cast_to_int(i - i % length);
        key_ranges[2 * i + 1] = cast_to_int(i + 1);
    }
    return problem;
}

static int64_t draw_integer(uint64_t *state, int64_t limit) {
    *state = random_bits(*state, 0);
    return (int64_t)(*state % (uint64_t)limit);
}

/* lo and hi increase by random steps, and are constant in between. */
static AttentionParams make_random_problem(uint64_t state) {
    int64_t queries = 1 + draw_integer(&state, 3000), keys = 1 + draw_integer(&state, 3000);
    int64_t kv_heads = 1 + draw_integer(&state, 2),
            head_dim = draw_integer(&state, 2) ? 64 : MAX_HEAD_DIM;
    int64_t lo_period = 1 + draw_integer(&state, 1500),
            hi_period = (int64_t)1 << draw_integer(&state, 10);
    AttentionParams problem = make_problem(queries, keys, kv_heads, head_dim);
    int32_t *key_ranges = problem.key_ranges.data;
    for (int64_t i = 0, lo = 0, hi = 0; i < queries; i++) {
        if (draw_integer(&state, hi_period) == 0)
            hi = min64(keys, hi + draw_integer(&state, 2 + 3 * hi_period * keys / queries));
        if (draw_integer(&state, lo_period) == 0)
            lo = min64(hi, lo + draw_integer(&state, keys));
        key_ranges[2 * i] = cast_to_int(lo);
        key_ranges[2 * i + 1] = cast_to_int(hi);
    }
    return problem;
}

static void expect_no_conflict(const AttentionSchedule *schedule, int64_t round, int64_t slot,
                               bool backward) {
    AttentionTask task = get_scheduled_task(schedule, round, slot);
    for (int64_t earlier = 0; earlier < slot; earlier++) {
        AttentionTask other = get_scheduled_task(schedule, round, earlier);
        if (other.kv_head != task.kv_head)
            continue;
        assert_int_equal(intersect_ranges(task.columns, other.columns).count, 0);
        if (backward)
            assert_int_equal(intersect_ranges(task.keys, other.keys).count, 0);
    }
}

/* The sum of a hash of each key in [0, end), so that a missed key cannot hide a doubled one. */
static int64_t sum_key_hashes(int64_t end) { return end * end * end; }

static void check_schedule(AttentionSchedule schedule, bool backward) {
    int64_t columns = schedule.prototype.columns.count;
    int64_t *covered = NEW(int64_t, columns * schedule.kv_heads);
    for (int64_t round = 0; round < schedule.round_count; round++)
        for (int64_t slot = 0; slot < schedule.slot_count; slot++) {
            AttentionTask task = get_scheduled_task(&schedule, round, slot);
            if (task.keys.count == 0)
                continue;
            expect_no_conflict(&schedule, round, slot, backward);
            assert_int_equal(task.keys.first % 2, 0);
            for (int64_t column = task.columns.first; column < get_range_end(task.columns);
                 column++) {
                const int32_t *key_range = get_column_key_range(&task, column);
                Range keys =
                    intersect_ranges(task.keys, (Range){key_range[0], key_range[1] - key_range[0]});
                covered[task.kv_head * columns + column] +=
                    sum_key_hashes(get_range_end(keys)) - sum_key_hashes(keys.first);
            }
        }
    for (int64_t i = 0; i < columns * schedule.kv_heads; i++) {
        const int32_t *key_range = get_column_key_range(&schedule.prototype, i % columns);
        assert_int_equal(covered[i], sum_key_hashes(key_range[1]) - sum_key_hashes(key_range[0]));
    }
    free(covered);
}

static void test_schedule_covers_each_pair_once_without_write_conflicts(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        AttentionParams problem = make_random_problem(random_key(seed, "intervals"));
        int thread_count = 1 << (seed % 7);
        check_schedule(schedule_forward(problem, thread_count), false);
        check_schedule(schedule_backward(problem, thread_count), true);
        free(problem.key_ranges.data);
    }
}

static int64_t count_task_pairs(const AttentionTask *task) {
    int64_t pair_count = 0;
    for (int64_t column = task->columns.first; column < get_range_end(task->columns); column++) {
        const int32_t *key_range = get_column_key_range(task, column);
        pair_count +=
            intersect_ranges(task->keys, (Range){key_range[0], key_range[1] - key_range[0]}).count;
    }
    return pair_count;
}

/* Thread utilisation in percent, with one KV head. A task's time is its pair count, and it runs on
 * the first free thread, after the earlier tasks of its query block and, in the backward pass, of
 * its key block. */
static int64_t simulate_utilisation(AttentionSchedule schedule, int thread_count, bool backward) {
    int64_t busy_time = 0, time = 0, *thread_end_times = NEW(int64_t, thread_count);
    int64_t *query_block_end_times = NEW(int64_t, schedule.slot_count);
    int64_t *key_block_end_times = NEW(int64_t, schedule.slot_count);
    for (int64_t round = 0; round < schedule.round_count; round++)
        for (int64_t slot = 0; slot < schedule.slot_count; slot++) {
            AttentionTask task = get_scheduled_task(&schedule, round, slot);
            int64_t pair_count = count_task_pairs(&task), *first = thread_end_times;
            if (pair_count == 0)
                continue;
            for (int thread = 1; thread < thread_count; thread++)
                if (thread_end_times[thread] < *first)
                    first = &thread_end_times[thread];
            int64_t *block =
                &key_block_end_times[backward ? task.keys.first / schedule.key_block_size : slot];
            *first = query_block_end_times[slot] = *block =
                max64(*first, max64(query_block_end_times[slot], *block)) + pair_count;
            busy_time += pair_count;
            time = max64(time, *first);
        }
    free(thread_end_times);
    free(query_block_end_times);
    free(key_block_end_times);
    return 100 * busy_time / max64(time * thread_count, 1);
}

static void test_one_kv_head_reaches_min_utilisation(void **state) {
    (void)state;
    static const struct {
        int64_t tokens, length;
        int thread_count, min_percent;
    } cases[] = {{16384, 16384, 2, 90},
                 {16384, 100, 2, 90},
                 {2048, 2048, 2, 85},
                 {32768, 32768, 64, 65},
                 {32768, 100, 64, 65}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        AttentionParams problem = make_document_problem(cases[i].tokens, cases[i].length);
        int thread_count = cases[i].thread_count, min_percent = cases[i].min_percent;
        assert_in_range(
            simulate_utilisation(schedule_forward(problem, thread_count), thread_count, false),
            min_percent, 100);
        assert_in_range(
            simulate_utilisation(schedule_backward(problem, thread_count), thread_count, true),
            min_percent, 100);
        free(problem.key_ranges.data);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_schedule_covers_each_pair_once_without_write_conflicts),
        cmocka_unit_test(test_one_kv_head_reaches_min_utilisation),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

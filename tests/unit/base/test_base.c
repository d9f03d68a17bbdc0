/* Tests sizes, tensor views, the arena, random numbers and error reporting. */
#include "base/arena.h"
#include "base/clock.h"
#include "base/escape.h"
#include "base/heap.h"
#include "base/random.h"
#include "base/strings.h"
#include "tests/unit/testing.h"

#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* `function` must exit with `status`, and print `expected_text` to standard error. */
static void assert_exits_with(void (*function)(void), int status, const char *expected_text) {
    int pipe_descriptors[2], result = 0;
    assert_int_equal(pipe(pipe_descriptors), 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(pipe_descriptors[1], STDERR_FILENO);
        function();
        _exit(0);
    }
    close(pipe_descriptors[1]);
    assert_int_equal(waitpid(child, &result, 0), child);
    char output[512] = "";
    assert_true(read(pipe_descriptors[0], output, sizeof output - 1) >= 0);
    close(pipe_descriptors[0]);
    assert_true(WIFEXITED(result));
    assert_int_equal(WEXITSTATUS(result), status);
    if (!strstr(output, expected_text))
        fail_msg("\"%s\" lacks \"%s\"", output, expected_text);
}

static void raise_test_input_error(void) { raise_input_error("%d ranks do not fit", 6); }

static void raise_test_runtime_error(void) {
    error_set_job(3, nullptr, nullptr);
    error_set_step(41);
    error_set_operation("loss");
    raise_runtime_error("no %s", "answer");
}

TEST(raise_error_sets_exit_status_and_message_context) {
    assert_exits_with(raise_test_input_error, 2, "longship: 6 ranks do not fit\n");
    assert_exits_with(raise_test_runtime_error, 1, "longship: rank 3, step 41, loss: no answer\n");
}

TEST(escape_string_returns_one_line_without_control_characters) {
    static const char *const cases[][2] = {
        {"caf\u00e9 \u65e5 \U0001f600 a\\b", "caf\u00e9 \u65e5 \U0001f600 a\\b"},
        {"a\nb\tc\r\033[2J\177", "a\\nb\\tc\\x0d\\x1b[2J\\x7f"},
        {"\xc2\x9b \xe2\x80\xae", "\\xc2\\x9b \\xe2\\x80\\xae"},
        {"\xe9 \xc0\xaf \xed\xa0\x80", "\\xe9 \\xc0\\xaf \\xed\\xa0\\x80"},
        {"\xf4\x90\x80\x80 \xe6\x97", "\\xf4\\x90\\x80\\x80 \\xe6\\x97"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_string_equal(escape_string(cases[i][0]).text, cases[i][1]);
        assert_string_equal(escape_string(cases[i][1]).text, cases[i][1]);
        assert_int_equal(is_utf8(cases[i][0]), i < 3);
    }
    char *text = nullptr;
    for (int i = 0; i < 2000; i++)
        append_string(&text, "\u65e5");
    EscapedString truncated = escape_string(text);
    assert_true(is_utf8(truncated.text));
    assert_string_equal(truncated.text + strlen(truncated.text) - strlen("\u65e5..."), "\u65e5...");
    free(text);
}

static void overflow_int_cast(void) { cast_to_int(INT64_C(1) << 31); }
static void overflow_allocation_size(void) { free(NEW(double, INT64_MAX)); }
static void slice_out_of_bounds(void) { slice_rows(make_tensor_view(nullptr, FP32, 4, 4), 3, 2); }
static void reinterpret_as_larger_tensor(void) {
    reinterpret_tensor(make_tensor_view(nullptr, BF16, 4, 4), FP32, 4, 4);
}
static void overflow_arena_size(void) {
    arena_allocate_tensor(&(Arena){}, MEMORY_SCRATCH, FP32, INT64_C(1) << 32, INT64_C(1) << 32);
}
static void exceed_arena_capacity(void) {
    char block[ARENA_ALIGNMENT];
    arena_allocate_tensor(&(Arena){.block = block, .capacity_bytes = sizeof block}, MEMORY_SCRATCH,
                          FP32, 65, 1);
}

TEST(out_of_range_size_ends_job) {
    assert_exits_with(overflow_int_cast, EXIT_RUNTIME_ERROR, "INT_MAX");
    assert_exits_with(overflow_allocation_size, EXIT_RUNTIME_ERROR, "cannot allocate");
    assert_exits_with(slice_out_of_bounds, EXIT_RUNTIME_ERROR, "tensor.rows");
    assert_exits_with(reinterpret_as_larger_tensor, EXIT_RUNTIME_ERROR, "tensor_bytes");
    assert_exits_with(overflow_arena_size, EXIT_INPUT_ERROR,
                      "4294967296 x 4294967296 exceeds the addressable memory");
    assert_exits_with(exceed_arena_capacity, EXIT_RUNTIME_ERROR, "capacity");
}

TEST(partition_range_covers_total_with_longer_parts_first) {
    for (int64_t total = 0; total < 20; total++)
        for (int64_t part_count = 1; part_count < 9; part_count++) {
            int64_t next = 0;
            for (int64_t i = 0; i < part_count; i++) {
                Range part = partition_range(total, part_count, i);
                assert_int_equal(part.first, next);
                assert_int_equal(part.count, ceil_div(total - next, part_count - i));
                next += part.count;
            }
            assert_int_equal(next, total);
        }
}

TEST(intersect_ranges_returns_zero_count_for_disjoint_ranges) {
    Range overlap = intersect_ranges((Range){2, 5}, (Range){4, 9});
    assert_true(overlap.first == 4 && overlap.count == 3);
    assert_int_equal(intersect_ranges((Range){2, 5}, (Range){9, 1}).count, 0);
}

TEST(slice_preserves_stride) {
    uint16_t memory[6][10];
    Tensor tensor = make_tensor_view(memory, BF16, 6, 10);
    Tensor view = slice_tensor(slice_columns(tensor, 3, 4), 3, 2);
    assert_ptr_equal(view.data, &memory[4][3]);
    assert_true(view.rows == 2 && view.cols == 4 && view.stride == 10);
    assert_int_equal(get_tensor_bytes(view), 16);
    assert_false(tensor_is_contiguous(view));
    assert_true(tensor_is_contiguous(slice_rows(view, 1, 1)));
}

TEST(counting_arena_matches_backed_arena) {
    char block[3 * ARENA_ALIGNMENT];
    Arena counting = {}, backed = {.block = block, .capacity_bytes = sizeof block};
    assert_null(
        slice_rows(arena_allocate_tensor(&counting, MEMORY_WEIGHTS, FP32, 65, 1), 1, 1).data);
    assert_null(arena_allocate_tensor(&counting, MEMORY_LOGITS, BF16, 1, 1).data);
    assert_ptr_equal(arena_allocate_tensor(&backed, MEMORY_WEIGHTS, FP32, 65, 1).data, block);
    assert_ptr_equal(arena_allocate_tensor(&backed, MEMORY_LOGITS, BF16, 1, 1).data, block + 512);
    assert_true(counting.used_bytes == sizeof block && backed.used_bytes == sizeof block);
    assert_int_equal(counting.bytes_by_kind[MEMORY_WEIGHTS], 512);
    assert_int_equal(counting.bytes_by_kind[MEMORY_LOGITS], 256);
    for (int kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        assert_non_null(get_memory_kind_name((MemoryKind)kind));
}

TEST(bf16_rounds_to_nearest_even_and_keeps_nan) {
    assert_true(bf16_to_float(float_to_bf16(1 + 0x1p-8F)) == 1);
    assert_true(bf16_to_float(float_to_bf16(1 + 0x3p-8F)) == 1 + 0x1p-6F);
    assert_true(bf16_to_float(float_to_bf16(-1 - 0x1.01p-8F)) == -1 - 0x1p-7F);
    assert_true(isinf(bf16_to_float(float_to_bf16(0x1.fffffep127F))));
    const uint32_t nans[] = {0x7f800001, 0xffffffff};
    for (int i = 0; i < COUNT_OF(nans); i++) {
        float value;
        memcpy(&value, &nans[i], sizeof value);
        assert_true(isnan(bf16_to_float(float_to_bf16(value))));
    }
}

TEST(random_values_never_change) {
    uint64_t key = random_key(7, "lm_head.weight"), index = UINT64_C(1) << 40;
    assert_int_equal(key, 0x61afc31714c13bd8);
    assert_int_equal(random_bits(key, index), 0xbfaf430635831b79);
    assert_true(random_uniform(key, index) == 0.7487680330427903);
    assert_true(random_normal(key, index) == 0.1936550875152955F);
}

TEST(random_normal_has_expected_moments_and_independent_sequences) {
    constexpr int SAMPLE_COUNT = 40000;
    uint64_t key = random_key(0, "a"), other_name = random_key(0, "b");
    uint64_t other_seed = random_key(1, "a");
    double means[6] = {};
    for (uint64_t i = 0; i < SAMPLE_COUNT; i++) {
        double x = random_normal(key, i);
        /* Each has mean 0 and deviation 1. */
        double terms[] = {x,
                          (x * x - 1) / sqrt(2),
                          (pow(x, 4) - 3) / sqrt(96),
                          x * random_normal(key, i + 1),
                          x * random_normal(other_name, i),
                          x * random_normal(other_seed, i)};
        for (int j = 0; j < COUNT_OF(terms); j++)
            means[j] += terms[j] / SAMPLE_COUNT;
    }
    for (int j = 0; j < COUNT_OF(means); j++)
        assert_true(fabs(means[j]) < 4 / sqrt(SAMPLE_COUNT));
}

TEST(format_bytes_uses_binary_units) {
    assert_string_equal(format_bytes(1023).text, "1023 B");
    assert_string_equal(format_bytes(INT64_C(3) << 29).text, "1.5 GiB");
    assert_string_equal(format_bytes(INT64_MAX).text, "8.0 EiB");
}

TEST(sleep_seconds_waits_full_duration) {
    double start = get_monotonic_seconds();
    sleep_seconds(0.01);
    assert_true(get_monotonic_seconds() - start > 0.0099);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(raise_error_sets_exit_status_and_message_context),
        cmocka_unit_test(escape_string_returns_one_line_without_control_characters),
        cmocka_unit_test(out_of_range_size_ends_job),
        cmocka_unit_test(partition_range_covers_total_with_longer_parts_first),
        cmocka_unit_test(intersect_ranges_returns_zero_count_for_disjoint_ranges),
        cmocka_unit_test(slice_preserves_stride),
        cmocka_unit_test(counting_arena_matches_backed_arena),
        cmocka_unit_test(bf16_rounds_to_nearest_even_and_keeps_nan),
        cmocka_unit_test(random_values_never_change),
        cmocka_unit_test(random_normal_has_expected_moments_and_independent_sequences),
        cmocka_unit_test(format_bytes_uses_binary_units),
        cmocka_unit_test(sleep_seconds_waits_full_duration)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

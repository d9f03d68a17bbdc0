#include "tests/unit/data/fixtures.h"

#include "base/strings.h"
#include "data/paths.h"

#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static void assert_document(Dataset *dataset, int64_t document, const int32_t *ids, int count) {
    Range pairs = dataset_get_document_pairs(dataset, document);
    assert_int_equal(pairs.count, count - 1);
    PackedSequence sequence = packed_sequence_create(count);
    dataset_read(dataset, pairs, sequence.tokens, sequence.targets);
    assert_memory_equal(sequence.tokens, ids, (count - 1) * sizeof *ids);
    assert_memory_equal(sequence.targets, ids + 1, (count - 1) * sizeof *ids);
    packed_sequence_free(&sequence);
}

/* `expected` has a space after each path. */
static void assert_expands(const char *path, const char *expected) {
    char *paths[] = {(char *)path};
    StringList files = expand_paths("data.train", paths, 1, FILTER_NOTHING);
    char *joined = nullptr;
    for (int64_t i = 0; i < files.count; i++)
        append_string(&joined, "%s ", files.items[i]);
    assert_string_equal(joined, expected);
    free(joined);
    string_list_free(&files);
}

static void test_text_file_yields_bytes_between_begin_and_end(void **state) {
    (void)state;
    write_text("a.txt", "a\r\n\xff");
    Dataset *dataset = open_dataset("a.txt");
    assert_document(dataset, 0, (int32_t[]){256, 'a', '\r', '\n', 255, 257}, 6);
    assert_int_equal(dataset_get_summary(dataset).vocab_size, 258);
    assert_string_equal(dataset_get_summary(dataset).tokenizer, "bytes");
    dataset_close(dataset);
}

static void test_read_spans_multiple_chunks(void **state) {
    (void)state;
    constexpr int BYTE_COUNT = 150000;
    char *text = NEW(char, BYTE_COUNT + 1);
    int32_t *ids = NEW(int32_t, BYTE_COUNT + 2);
    for (int i = 0; i < BYTE_COUNT; i++) {
        ids[i + 1] = 'a' + i % 23;
        text[i] = (char)ids[i + 1];
    }
    ids[0] = BYTES_BEGIN;
    ids[BYTE_COUNT + 1] = BYTES_END;
    write_text("long.txt", text);
    Dataset *dataset = open_dataset("long.txt");
    assert_document(dataset, 0, ids, BYTE_COUNT + 2);
    dataset_close(dataset);
    free(ids);
    free(text);
}

static void test_expand_paths_returns_sorted_visible_files(void **state) {
    (void)state;
    assert_false(mkdir("d", 0700) || mkdir("d/a", 0700) || mkdir("d/a/b", 0700) ||
                 mkdir("d/.git", 0700) || symlink("..", "d/a/up") || symlink("self", "d/self") ||
                 mkfifo("d/pipe", 0600));
    const char *names[] = {"d/z.md",     "d/a/x.md", "d/a/b/y.md", "d/a.txt",
                           "d/B[1].txt", "d/.hide",  "d/.git/c.md"};
    for (int i = 0; i < COUNT_OF(names); i++)
        write_text(names[i], "text");
    write_text("d/__init__.py", "");
    assert_expands("d/", "d/B[1].txt d/a.txt d/a/b/y.md d/a/x.md d/z.md ");
    assert_expands("d/*.txt", "d/B[1].txt d/a.txt ");
    assert_expands("d/{z.md,a.txt}", "d/a.txt d/z.md ");
    assert_expands("d/**/*.md", "d/a/b/y.md d/a/x.md d/z.md ");
    assert_expands("**/b/*", "./d/a/b/y.md ");
    assert_expands("d/B[1].txt", "d/B[1].txt ");
    assert_expands("d/.hide", "d/.hide ");
}

static void test_dataset_limits_open_descriptors(void **state) {
    (void)state;
    constexpr int FILE_COUNT = 200;
    for (int32_t i = 0; i < FILE_COUNT; i++) {
        char *path = format_string("%03d", i);
        if (i % 2)
            write_text(path, (char[]){(char)(i / 2 + 1), 0});
        else
            write_tokens(path, (TokenFile){.document_count = 1,
                                           .offsets = (int64_t[]){0, 3},
                                           .ids = (int32_t[]){256, i / 2 + 1, 257}});
        free(path);
    }
    struct rlimit limit;
    assert_false(getrlimit(RLIMIT_NOFILE, &limit) ||
                 setrlimit(RLIMIT_NOFILE, &(struct rlimit){40, limit.rlim_max}));
    Dataset *dataset = open_dataset(".");
    for (int32_t i = 0; i < FILE_COUNT; i++)
        assert_document(dataset, i, (int32_t[]){256, i / 2 + 1, 257}, 3);
    dataset_close(dataset);
    assert_false(setrlimit(RLIMIT_NOFILE, &limit));
}

static void test_offsets_define_document_boundaries(void **state) {
    (void)state;
    int32_t ids[] = {1, 257, 2, 257, 3, 4, 5};
    write_tokens("t.h5",
                 (TokenFile){.document_count = 2, .offsets = (int64_t[]){0, 4, 7}, .ids = ids});
    Dataset *dataset = open_dataset("t.h5");
    assert_int_equal(dataset_get_summary(dataset).pair_count, 5);
    assert_document(dataset, 0, ids, 4);
    assert_document(dataset, 1, ids + 4, 3);
    dataset_close(dataset);
}

static void test_read_supports_32_bit_ids_at_64_bit_offsets(void **state) {
    (void)state;
    int64_t large_offset = ((int64_t)1 << 32) + 5;
    int32_t ids[] = {65535, 65536, 7};
    write_tokens("sparse.h5", (TokenFile){.document_count = 2,
                                          .offsets = (int64_t[]){0, large_offset, large_offset + 3},
                                          .ids = ids,
                                          .unwritten_count = large_offset});
    Dataset *dataset = open_dataset("sparse.h5");
    dataset_set_vocab_size(dataset, 65537);
    assert_document(dataset, 1, ids, 3);

    /* The document's pairs are the last two under either numbering. */
    Loader *loader = loader_open(dataset, (LoaderOptions){.seq_len = 4, .packing = PACKING_SPLIT});
    PackedSequence sequence = packed_sequence_create(4);
    loader_seek(loader, (LoaderState){.sources[0].position.sequence = (large_offset - 1) / 4});
    loader_read_next(loader, &sequence);
    assert_int_equal(sequence.length, 2);
    assert_memory_equal(sequence.targets, ids + 1, 2 * sizeof *ids);
    packed_sequence_free(&sequence);
    loader_close(loader);
    dataset_close(dataset);
}

static void set_vocab_size_9(void) { dataset_set_vocab_size(open_dataset("t.h5"), 9); }

static void read_last_pair_with_vocab_size_9(void) {
    Dataset *dataset = open_dataset("t.h5");
    dataset_set_vocab_size(dataset, 9);
    int32_t input = 0, target = 0;
    dataset_read(dataset, dataset_get_document_pairs(dataset, 1), &input, &target);
}

static void test_read_rejects_id_equal_to_vocab_size(void **state) {
    (void)state;
    write_tokens("t.h5", (TokenFile){.document_count = 2, .offsets = (int64_t[]){0, 4, 10}});
    assert_fails(set_vocab_size_9, EXIT_INPUT_ERROR, "t.h5: token id 9 at offset 9 ");

    int64_t large_offset = (int64_t)1 << 32;
    write_tokens("t.h5", (TokenFile){.document_count = 2,
                                     .offsets = (int64_t[]){0, large_offset, large_offset + 2},
                                     .ids = (int32_t[]){8, 9},
                                     .unwritten_count = large_offset});
    assert_fails(read_last_pair_with_vocab_size_9, EXIT_INPUT_ERROR, "id 9 at offset 4294967297 ");
}

static void shrink_and_read(void) {
    Dataset *dataset = open_dataset("file");
    REQUIRE(truncate("file", 3) == 0);
    dataset_verify(dataset);
}

static void test_read_rejects_truncated_file(void **state) {
    (void)state;
    write_text("file", "some text");
    assert_fails(shrink_and_read, EXIT_INPUT_ERROR, "file changed while it was in use");
    write_tokens("file", (TokenFile){.document_count = 1, .offsets = (int64_t[]){0, 100}});
    assert_fails(shrink_and_read, EXIT_INPUT_ERROR, "file changed while it was in use");
}

static void test_detection_accepts_text_resembling_other_formats(void **state) {
    (void)state;
    const char *texts[] = {"{\n  \"pretty\": true\n}\n",
                           "{\"a\": 1}\nis how\nit looks\n",
                           "{",
                           "{\"a\": 1} is an object",
                           "PAR1 is a gene",
                           "\x1b[1mbold\x1b[0m",
                           "\n"};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        write_text("a.jsonl", texts[i]);
        Dataset *dataset = open_dataset("a.jsonl");
        assert_int_equal(dataset_get_summary(dataset).token_count, strlen(texts[i]) + 2);
        dataset_close(dataset);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEMPORARY_DIRECTORY_TEST(test_text_file_yields_bytes_between_begin_and_end),
        TEMPORARY_DIRECTORY_TEST(test_read_spans_multiple_chunks),
        TEMPORARY_DIRECTORY_TEST(test_expand_paths_returns_sorted_visible_files),
        TEMPORARY_DIRECTORY_TEST(test_dataset_limits_open_descriptors),
        TEMPORARY_DIRECTORY_TEST(test_offsets_define_document_boundaries),
        TEMPORARY_DIRECTORY_TEST(test_read_supports_32_bit_ids_at_64_bit_offsets),
        TEMPORARY_DIRECTORY_TEST(test_read_rejects_id_equal_to_vocab_size),
        TEMPORARY_DIRECTORY_TEST(test_read_rejects_truncated_file),
        TEMPORARY_DIRECTORY_TEST(test_detection_accepts_text_resembling_other_formats),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

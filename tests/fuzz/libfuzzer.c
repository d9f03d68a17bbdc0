/* Runs a target under libFuzzer. If LONGSHIP_FUZZ_CORPUS names a directory, the seeds are written
 * into it, and the dictionary beside it. The working directory changes, so pass absolute paths to
 * libFuzzer. */
#include "base/strings.h"
#include "tests/fuzz/harness.h"

#include <stdio.h>

static void write_dictionary(const char *corpus) {
    char *path = format_string("%s.dict", corpus),
         *text = duplicate_string("\"\\xff\\xff\\xff\\x7f\"\n");
    for (const char *const *word = TARGET.dictionary; word && *word; word++) {
        append_string(&text, "\"");
        for (const char *cursor = *word; *cursor; cursor++)
            append_string(&text, "\\x%02x", (unsigned char)*cursor);
        append_string(&text, "\"\n");
    }
    write_file(path, make_text_input(text));
    free(text);
    free(path);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    int seed_count = 0;
    const Input *seeds = harness_start(&seed_count);
    const char *corpus = getenv("LONGSHIP_FUZZ_CORPUS");
    for (int i = 0; corpus && i < seed_count; i++) {
        char *path = format_string("%s/seed-%d", corpus, i);
        write_file(path, seeds[i]);
        free(path);
    }
    if (corpus)
        write_dictionary(corpus);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    harness_run((Input){(const char *)data, (int64_t)size});
    return 0;
}

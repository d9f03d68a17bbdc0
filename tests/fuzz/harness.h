/* A fuzz target passes arbitrary bytes to one parser. An input error is a clean rejection; a
 * runtime error, a failed REQUIRE or a sanitizer report is a failure. Each tests/fuzz/fuzz_NAME.c
 * defines TARGET, and is linked with libFuzzer or with the seeded mutations of mutations.c. */
#pragma once

#include "base/heap.h"
#include "base/integers.h"

#include <string.h>

typedef struct {
    const char *data;
    int64_t bytes;
} Input;

typedef struct {
    /* Calls add_seed with inputs that `run` accepts. */
    void (*make_seeds)(void);
    /* Runs in a private working directory, whose files persist between inputs. Paths must be
     * relative: outside the directory, fopen returns ENOENT and open is a failure. */
    void (*run)(Input input);
    /* Optional. Called after a rejection, before the descriptors that it left open are closed. */
    void (*recover)(void);
    const char *const *dictionary; /* optional: null-terminated tokens for mutations */
    int mutation_count;            /* optional: overrides the default, for a slow target */
} Target;

extern const Target TARGET;

/* For targets */

void add_seed(Input input); /* copies it */
static inline Input make_text_input(const char *text) {
    return (Input){text, (int64_t)strlen(text)};
}

/* Appends `data` to a heap-allocated `input`, which starts zeroed. */
void input_append(Input *input, const void *data, int64_t bytes);

/* Removes and returns the bytes before the first `separator`, or all bytes. Drops the separator. */
Input input_take_until(Input *input, const char *separator);

/* Replaces the file. */
void write_file(const char *path, Input content);

/* Calls `action`, and treats an input error from it as a failure. */
void require_accepted(void (*action)(void *), void *argument);

/* For the two drivers */

/* Enters a new temporary directory, which is removed at exit, and returns the seeds. */
const Input *harness_start(int *seed_count);

/* Whether the input was accepted. */
bool harness_run(Input input);

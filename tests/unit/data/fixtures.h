/* Data file fixtures. Each test runs in a temporary working directory. */
#pragma once

#include "base/heap.h"
#include "data/loader.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

int enter_temporary_directory(void **state);
int leave_temporary_directory(void **state);
#define TEMPORARY_DIRECTORY_TEST(test)                                                             \
    cmocka_unit_test_setup_teardown(test, enter_temporary_directory, leave_temporary_directory)

void write_text(const char *path, const char *text);

typedef struct {
    int64_t document_count;
    const int64_t *offsets;
    const int32_t *ids;      /* null: each token is its own offset */
    const int32_t *mask;     /* optional */
    int64_t unwritten_count; /* leading tokens that use no storage, and that `ids` omits */
} TokenFile;

void write_tokens(const char *path, TokenFile content);

Dataset *open_dataset(const char *path);

/* Runs `action` in a child process, which must exit with `expected_status` and print
 * `expected_message`. */
void assert_fails(void (*action)(void), int expected_status, const char *expected_message);

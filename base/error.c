#include "base/error.h"

#include "base/escape.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

constexpr int MAX_CLEANUP_COUNT = 32;

static struct {
    int rank;
    EndJob *end;
    void *context;
    _Atomic int64_t step;
    const char *_Atomic operation;
} job = {.operation = "start-up"};

/* An error_try in progress. */
typedef struct TryScope {
    jmp_buf jump_target;
    Error *error;
    int cleanup_count; /* on entry */
    struct TryScope *outer;
} TryScope;

static thread_local struct {
    TryScope *scope; /* the innermost, or null */
    struct Cleanup {
        void (*release)(void *);
        void *resource;
    } cleanups[MAX_CLEANUP_COUNT];
    int cleanup_count;
} unwinding;

static thread_local struct {
    int64_t step;
    const char *operation;
} thread_task;

void error_set_thread_task(int64_t step, const char *operation) {
    thread_task.step = step;
    thread_task.operation = operation;
}

void error_set_step(int64_t step) { job.step = step; }

void error_set_operation(const char *operation) { job.operation = operation; }

void error_set_job(int rank, EndJob *end, void *context) {
    job.rank = rank;
    job.end = end;
    job.context = context;
}

/* Skips exit handlers: other threads still run, and HDF5's handler crashes after a failed write. */
[[noreturn]] static void end_job(int status, const char *message) {
    EscapedString line = escape_string(message);
    /* The watchdog raises errors from its own thread, while another may be blocked in a write. */
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
        funlockfile(stdout);
    }
    if (job.end)
        job.end(job.context, status, line.text);
    fprintf(stderr, "longship: %s\n", line.text);
    _exit(status);
}

void *error_add_cleanup(void (*release)(void *), void *resource) {
    REQUIRE(unwinding.cleanup_count < MAX_CLEANUP_COUNT);
    unwinding.cleanups[unwinding.cleanup_count++] = (struct Cleanup){release, resource};
    return resource;
}

void error_remove_cleanup(const void *resource) {
    int index = unwinding.cleanup_count - 1;
    while (index >= 0 && unwinding.cleanups[index].resource != resource)
        index--;
    REQUIRE(index >= 0);
    for (unwinding.cleanup_count--; index < unwinding.cleanup_count; index++)
        unwinding.cleanups[index] = unwinding.cleanups[index + 1];
}

void error_free_scoped_buffer(char *const *buffer) {
    error_remove_cleanup(*buffer);
    free(*buffer);
}

bool error_try(Error *error, void (*function)(void *), void *context) {
    if (!error) {
        function(context);
        return true;
    }
    TryScope scope = {
        .error = error, .cleanup_count = unwinding.cleanup_count, .outer = unwinding.scope};
    if (setjmp(scope.jump_target) != 0)
        return false;
    unwinding.scope = &scope;
    function(context);
    unwinding.scope = scope.outer;
    return true;
}

void error_raise(const Error *error) {
    TryScope *scope = unwinding.scope;
    if (!scope)
        end_job(error->status, error->message);
    if (scope->error->status == 0)
        *scope->error = *error;
    unwinding.scope = scope->outer;
    while (unwinding.cleanup_count > scope->cleanup_count) {
        struct Cleanup cleanup = unwinding.cleanups[--unwinding.cleanup_count];
        cleanup.release(cleanup.resource);
    }
    longjmp(scope->jump_target, 1);
}

void raise_input_error(const char *format, ...) {
    Error error = {.status = EXIT_INPUT_ERROR};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    error_raise(&error);
}

void raise_runtime_error(const char *format, ...) {
    Error error = {.status = EXIT_RUNTIME_ERROR};
    int prefix_length =
        snprintf(error.message, sizeof error.message, "rank %d, step %" PRId64 ", %s: ", job.rank,
                 thread_task.operation ? thread_task.step : job.step,
                 thread_task.operation ? thread_task.operation : job.operation);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message + prefix_length, sizeof error.message - (size_t)prefix_length, format,
              arguments);
    va_end(arguments);
    error_raise(&error);
}

void warn(const char *format, ...) {
    if (job.rank != 0)
        return;
    char message[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "longship: warning: %s\n", escape_string(message).text);
}

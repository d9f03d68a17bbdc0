/* Input errors, runtime errors and warnings. The rank, step and operation are process-wide state,
 * so any function can raise a complete message and none propagates a status. A message passes
 * through `escape_string` and becomes one line, so it may quote arbitrary text. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define PRINTF_LIKE(format_index, first_argument)                                                  \
    __attribute__((format(printf, format_index, first_argument)))

constexpr int EXIT_RUNTIME_ERROR = 1;
constexpr int EXIT_INPUT_ERROR = 2;
constexpr int EXIT_STOPPED_EARLY = 75;

/* An error that the user can fix. The message states the key or file, its value and the expected
 * value. Any rank, or all ranks, may call it from any thread; the job prints one message and exits
 * with EXIT_INPUT_ERROR. */
[[noreturn]] void raise_input_error(const char *format, ...) PRINTF_LIKE(1, 2);

/* A failure at run time. Prints the rank, the step and the operation, and aborts the job. */
[[noreturn]] void raise_runtime_error(const char *format, ...) PRINTF_LIKE(1, 2);

/* Prints to standard error, on rank 0 only. */
void warn(const char *format, ...) PRINTF_LIKE(1, 2);

/* Asserts an internal invariant, in every build type. */
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : raise_runtime_error("%s:%d: internal error: %s is false", __FILE__, __LINE__,   \
                                       #condition))

/* Set the context that `raise_runtime_error` reports. `operation` must be a string literal. */
void error_set_step(int64_t step);
void error_set_operation(const char *operation);

/* Overrides both for the calling thread only, while other threads advance to later steps. */
void error_set_thread_task(int64_t step, const char *operation);

constexpr int ERROR_MESSAGE_BYTES = 4096;

/* A caught input error or runtime error. A zeroed Error means success. */
typedef struct {
    int status; /* the exit status that it would have caused */
    char message[ERROR_MESSAGE_BYTES];
} Error;

/* Calls `function(context)` and returns true. An error raised on this thread unwinds the call
 * instead of ending the job: the result is then false, and `error` is set unless it already holds
 * an error. `function` must call no collective, because other ranks would block in it. With a null
 * `error`, nothing is caught. */
bool error_try(Error *error, void (*function)(void *), void *context);

/* Raises a caught error again, with its original status and message. */
[[noreturn]] void error_raise(const Error *error);

/* Until error_remove_cleanup, an error that unwinds to error_try calls `release(resource)`. Each
 * thread has its own list. Returns `resource`. */
void *error_add_cleanup(void (*release)(void *), void *resource);
void error_remove_cleanup(const void *resource);

/* Declares `char *name = value`, and frees it at the end of the block or when an error unwinds. */
#define SCOPED_BUFFER(name, value)                                                                 \
    [[gnu::cleanup(error_free_scoped_buffer)]] char *const name = error_add_cleanup(free, value)
void error_free_scoped_buffer(char *const *buffer);

/* Prints `message` and ends every rank with `status`. Does not return. */
typedef void EndJob(void *context, int status, const char *message);

/* Without this call, or with a null `end`, the process is the whole job. */
void error_set_job(int rank, EndJob *end, void *context);

#include "train/run/console.h"

#include "base/clock.h"
#include "base/escape.h"
#include "base/strings.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

constexpr int PLAIN_LINE_SECONDS = 5;
constexpr int LINE_BYTES = 4096;
static const double REDRAW_SECONDS = 0.1;
#define ERASE_LINE "\r\033[K"

/* mpirun always connects a rank's stdout to a pseudo-terminal and its stderr to a pipe, so this
 * inspects mpirun's own `descriptor`. */
static bool launcher_has_terminal(int descriptor) {
    char path[64], target[64] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)getppid(), descriptor);
    return readlink(path, target, sizeof target - 1) > 0 &&
           (strncmp(target, "/dev/pts/", 9) == 0 || strncmp(target, "/dev/tty", 8) == 0);
}

ConsoleLogger console_open(const World *world) {
    return (ConsoleLogger){.is_enabled = world->rank == 0,
                           .is_terminal = isatty(STDOUT_FILENO) &&
                                          (!world->link || launcher_has_terminal(STDOUT_FILENO)),
                           .last_print_seconds = -INFINITY};
}

void console_end_line(ConsoleLogger *console) {
    if (console->is_line_open) {
        putchar('\n');
        fflush(stdout);
    }
    console->is_line_open = false;
}

void console_print_line(ConsoleLogger *console, const char *format, ...) {
    if (!console->is_enabled)
        return;
    console_end_line(console);
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    puts(escape_string(line).text);
    fflush(stdout);
}

static void print_validation(const ValidationResult *validation) {
    printf("  valid_loss %.4f", validation->total.all.loss);
    for (int i = 0; i < validation->named_count; i++)
        printf("%s%s %.4f%s", i ? ", " : " (", escape_string(validation->named[i].name).text,
               validation->named[i].all.loss, i == validation->named_count - 1 ? ")" : "");
}

void console_print_validation(int64_t step, const ValidationResult *validation) {
    printf("step %" PRId64, step);
    print_validation(validation);
    putchar('\n');
    fflush(stdout);
}

static void print_time_left(FILE *stream, double seconds) {
    int64_t remaining_seconds = llround(seconds);
    fprintf(stream, "  %" PRId64 ":%02d:%02d left", remaining_seconds / 3600,
            (int)(remaining_seconds / 60 % 60), (int)(remaining_seconds % 60));
}

void console_print_step(ConsoleLogger *console, const Metrics *metrics,
                        const ValidationResult *validation, ProgressEstimate progress) {
    double weight = console->seconds_per_step > 0 ? 0.1 : 1, now = get_monotonic_seconds();
    console->seconds_per_step += weight * (metrics->seconds - console->seconds_per_step);
    bool is_persistent = validation || progress.remaining_steps == 0; /* never skipped or redrawn */
    double interval = console->is_terminal ? REDRAW_SECONDS : PLAIN_LINE_SECONDS;
    if (!is_persistent && now - console->last_print_seconds < interval)
        return;
    console->last_print_seconds = now;

    printf("%sstep %" PRId64 "/%" PRId64 "  loss %.4f  %.0f tokens/s",
           console->is_terminal ? ERASE_LINE : "", metrics->step, progress.total_steps,
           metrics->loss, metrics->tokens_per_second);
    if (isfinite(metrics->utilisation))
        printf("  %.0f%% of peak", 100 * metrics->utilisation);
    printf("  %s", format_bytes(metrics->peak_bytes).text);
    print_time_left(stdout, console->seconds_per_step * (double)progress.remaining_steps);
    if (validation)
        print_validation(validation);
    console->is_line_open = true;
    if (is_persistent || !console->is_terminal)
        console_end_line(console);
    fflush(stdout);
}

static void add_completed_rows(void *context, int64_t row_count) {
    RowCounter *counter = context;
    counter->completed_row_count += row_count;
    counter->total_row_count = max64(counter->total_row_count, counter->completed_row_count);
    int64_t remaining_count = counter->total_row_count - counter->completed_row_count;
    double now = get_monotonic_seconds();
    if (remaining_count > 0 && now - counter->last_print_seconds < REDRAW_SECONDS)
        return;
    counter->last_print_seconds = now;
    fprintf(stderr, ERASE_LINE "%" PRId64 "/%" PRId64 " rows", counter->completed_row_count,
            counter->total_row_count);
    if (counter->completed_row_count > 0)
        print_time_left(stderr, (now - counter->start_seconds) /
                                    (double)counter->completed_row_count * (double)remaining_count);
}

ValidationCallbacks row_counter_start(RowCounter *counter, const World *world,
                                      const DataSources *sources) {
    *counter =
        (RowCounter){.start_seconds = get_monotonic_seconds(), .last_print_seconds = -INFINITY};
    bool is_terminal = world->link ? launcher_has_terminal(STDERR_FILENO) : isatty(STDERR_FILENO);
    if (world->rank != 0 || !is_terminal)
        return (ValidationCallbacks){};
    for (int i = 0; i < sources->valid_count; i++)
        counter->total_row_count += loader_count_remaining_sequences(sources->valid[i].loader);
    add_completed_rows(counter, 0);
    return (ValidationCallbacks){.on_batch_done = add_completed_rows, .context = counter};
}

void row_counter_end(const RowCounter *counter) {
    if (counter->total_row_count > 0)
        fputs(ERASE_LINE, stderr);
}

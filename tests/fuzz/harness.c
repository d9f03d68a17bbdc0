#include "tests/fuzz/harness.h"

#include "base/escape.h"
#include "base/strings.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* An input error exits the real program without freeing memory. LeakSanitizer is therefore off, and
 * only accepted inputs are checked for leaks, by heap size. The function that reports it is null
 * without AddressSanitizer. */
// NOLINTBEGIN(bugprone-reserved-identifier)
int __lsan_is_turned_off(void) { return 1; }
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);
// NOLINTEND(bugprone-reserved-identifier)

constexpr int MAX_SEEDS = 64;
constexpr int WARMUP_RUNS = 5;

static struct {
    char *directory;
    Input seeds[MAX_SEEDS];
    int seed_count;
    int first_descriptor; /* the lowest that an input can open */
    jmp_buf rejection_jump;
    bool is_running, can_reject;
} harness;

void input_append(Input *input, const void *data, int64_t bytes) {
    char *grown = heap_resize((char *)input->data, input->bytes + bytes, 1);
    if (bytes > 0)
        memcpy(grown + input->bytes, data, (size_t)bytes);
    *input = (Input){grown, input->bytes + bytes};
}

void add_seed(Input input) {
    REQUIRE(harness.seed_count < MAX_SEEDS);
    input_append(&harness.seeds[harness.seed_count++], input.data, input.bytes);
}

Input input_take_until(Input *input, const char *separator) {
    const char *found = memmem(input->data, (size_t)input->bytes, separator, strlen(separator));
    Input prefix = {input->data, found ? found - input->data : input->bytes};
    int64_t consumed_bytes = prefix.bytes + (found ? (int64_t)strlen(separator) : 0);
    *input = (Input){input->data + consumed_bytes, input->bytes - consumed_bytes};
    return prefix;
}

/* Avoids O_TRUNC, after which ext4 flushes the file on close. */
void write_file(const char *path, Input content) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(descriptor >= 0);
    REQUIRE(write(descriptor, content.data, (size_t)content.bytes) == content.bytes);
    REQUIRE(ftruncate(descriptor, content.bytes) == 0 && close(descriptor) == 0);
}

/* The linker redirects longship's calls of fopen and open to the wrappers below. */

static bool is_outside_directory(const char *path) {
    return harness.is_running &&
           (path[0] == '/' || strncmp(path, "../", 3) == 0 || strstr(path, "/../"));
}

// NOLINTBEGIN(bugprone-reserved-identifier)
FILE *__real_fopen(const char *path, const char *mode);
int __real_open(const char *path, int flags, ...);

FILE *__wrap_fopen(const char *path, const char *mode) {
    if (!is_outside_directory(path))
        return __real_fopen(path, mode);
    errno = ENOENT;
    return nullptr;
}

int __wrap_open(const char *path, int flags, ...) {
    if (is_outside_directory(path))
        raise_runtime_error("opened %s, outside the working directory", path);
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return __real_open(path, flags, mode);
}
// NOLINTEND(bugprone-reserved-identifier)

static void handle_error(void *context, int status, const char *message) {
    (void)context;
    bool is_plain_text = is_utf8(message) && !strpbrk(message, "\n\r\033");
    if (status == EXIT_INPUT_ERROR && harness.can_reject && is_plain_text)
        longjmp(harness.rejection_jump, 1);
    harness.is_running = false;
    fprintf(stderr, "found: %s\n", message);
    abort();
}

void require_accepted(void (*action)(void *), void *argument) {
    bool could_reject = harness.can_reject;
    harness.can_reject = false;
    action(argument);
    harness.can_reject = could_reject;
}

static int remove_entry(const char *path, const struct stat *status, int kind,
                        struct FTW *walk_state) {
    (void)status, (void)kind, (void)walk_state;
    return remove(path);
}

static void remove_working_directory(void) {
    if (nftw(harness.directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0)
        perror(harness.directory);
}

const Input *harness_start(int *seed_count) {
    /* As rank 1, whose warnings are not printed. */
    error_set_job(1, handle_error, nullptr);
    const char *temporary_root = getenv("TMPDIR");
    harness.directory =
        format_string("%s/longship-fuzz-XXXXXX",
                      temporary_root && *temporary_root == '/' ? temporary_root : "/tmp");
    REQUIRE(mkdtemp(harness.directory) && chdir(harness.directory) == 0 &&
            atexit(remove_working_directory) == 0);
    TARGET.make_seeds();
    harness.first_descriptor = open(".", O_RDONLY | O_CLOEXEC);
    REQUIRE(harness.first_descriptor >= 0 && close(harness.first_descriptor) == 0);
    *seed_count = harness.seed_count;
    return harness.seeds;
}

static void run_target(void *input) { TARGET.run(*(const Input *)input); }

static bool try_input(Input input) {
    harness.can_reject = true;
    if (setjmp(harness.rejection_jump) == 0) {
        Error error = {}; /* caught first, so that the registered cleanups run */
        if (!error_try(&error, run_target, &input))
            error_raise(&error);
        return true;
    }
    harness.can_reject = false;
    if (TARGET.recover)
        TARGET.recover();
    closefrom(harness.first_descriptor);
    return false;
}

/* The heap may grow in the first few runs, while libraries fill their caches. */
static bool has_leak(Input input) {
    for (int run = 0; run < WARMUP_RUNS; run++) {
        size_t initial_bytes = __sanitizer_get_current_allocated_bytes();
        REQUIRE(try_input(input));
        if (__sanitizer_get_current_allocated_bytes() <= initial_bytes)
            return false;
    }
    return true;
}

bool harness_run(Input input) {
    harness.is_running = true;
    bool is_accepted = try_input(input);
    if (is_accepted && __sanitizer_get_current_allocated_bytes && has_leak(input))
        raise_runtime_error("an input that is accepted leaks memory");
    harness.is_running = false;
    return is_accepted;
}

#include "cli/prepare.h"

#include "base/heap.h"
#include "options/data_files.h"

#include <errno.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Starts the program argv[0]. Returns 0 or an errno value. */
typedef int StartProgram(char *const *argv, void *context);

/* Returns false if the program is not found. */
static bool try_start(StartProgram *start, char *const *argv, void *context) {
    int error = start(argv, context);
    /* A directory on PATH without search permission causes EACCES. */
    if (error && error != ENOENT && error != EACCES)
        raise_input_error("cannot run %s: %s", argv[0], strerror(error));
    return !error;
}

/* Passes `arguments` to `longship-prepare`, or else to `python3 -B PACKAGE`. Returns false if
 * neither is found. */
static bool start_python_package(StartProgram *start, int argument_count, char *const *arguments,
                                 void *context) {
    char **argv = NEW(char *, argument_count + 4), *package = find_data_file("prepare");
    for (int i = 0; i < argument_count; i++)
        argv[i + 3] = arguments[i];
    argv[2] = "longship-prepare";
    bool is_started = try_start(start, argv + 2, context);
    argv[0] = "python3";
    argv[1] = "-B"; /* cached byte code would remain after an uninstall */
    argv[2] = package;
    is_started = is_started || (package && try_start(start, argv, context));
    free(package);
    free((void *)argv);
    return is_started;
}

static int replace_process(char *const *argv, void *) {
    execvp(argv[0], argv);
    return errno;
}

void exec_prepare_command(int argument_count, char *const *arguments) {
    start_python_package(replace_process, argument_count, arguments, nullptr);
    char *package = find_data_file("prepare");
    const char *directory = package ? package : "./prepare";
    raise_input_error(
        "prepare needs Python 3.10 or later, and longship-prepare on PATH. %s `pipx install "
        "%s`, or in a virtual environment `pip install %s`",
        package ? "Run" : "In longship's sources, run", directory, directory);
}

typedef struct {
    posix_spawn_file_actions_t actions;
    pid_t pid;
} ChildProcess;

static int spawn_child(char *const *argv, void *context) {
    ChildProcess *child = context;
    return posix_spawnp(&child->pid, argv[0], &child->actions, nullptr, argv, environ);
}

/* Both streams are in-memory files, so neither process can block on a full pipe. */
json_t *call_python_package(const char *flag, json_t *request) {
    int input = memfd_create("request", MFD_CLOEXEC), output = memfd_create("reply", MFD_CLOEXEC);
    FILE *stream = input < 0 || output < 0 ? nullptr : fdopen(input, "w");
    ChildProcess child = {};
    if (!stream || json_dumpf(request, stream, JSON_COMPACT) != 0 || fflush(stream) != 0 ||
        lseek(input, 0, SEEK_SET) != 0 || posix_spawn_file_actions_init(&child.actions) != 0 ||
        posix_spawn_file_actions_adddup2(&child.actions, input, STDIN_FILENO) != 0 ||
        posix_spawn_file_actions_adddup2(&child.actions, output, STDOUT_FILENO) != 0)
        raise_runtime_error("cannot pass a request to the Python package: %s", strerror(errno));
    json_decref(request);

    int status = 0;
    bool has_succeeded = start_python_package(spawn_child, 1, (char *[]){(char *)flag}, &child) &&
                         waitpid(child.pid, &status, 0) == child.pid && status == 0;
    FILE *reply_stream = fdopen(output, "r");
    if (!reply_stream || fseek(reply_stream, 0, SEEK_SET) != 0)
        raise_runtime_error("cannot read the reply of the Python package: %s", strerror(errno));
    json_t *reply = has_succeeded ? json_loadf(reply_stream, JSON_ALLOW_NUL, nullptr) : nullptr;
    REQUIRE(posix_spawn_file_actions_destroy(&child.actions) == 0);
    REQUIRE(fclose(stream) == 0 && fclose(reply_stream) == 0);
    return reply;
}

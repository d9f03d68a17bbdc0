/* The entry point. cli/ has a file for each command: start with train.c. */
#include "base/error.h"
#include "cli/command_line.h"
#include "cli/prepare.h"
#include "train/run/stop.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    /* `prepare` is a Python program, which replaces this process. */
    if (argc > 1 && strcmp(argv[1], "prepare") == 0)
        exec_prepare_command(argc - 2, argv + 2);
    if (argc > 2 && strcmp(argv[2], "prepare") == 0 && is_help_command(argv[1]))
        exec_prepare_command(1, (char *[]){"--help"});
    /* Installed early, so that a signal during start-up requests a stop and does not kill. */
    if (argc > 1 && strcmp(argv[1], "train") == 0)
        install_stop_signal_handlers();
    /* Before parsing, so that only one rank prints an input error or the help. */
    World *world = world_open();
    int status = run_command_line(world, argc, argv);
    if (fflush(stdout) != 0 && errno != EPIPE)
        raise_runtime_error("cannot write to standard output: %s", strerror(errno));
    world_close(world);
    return status;
}

/* The command line. One table of commands and flags drives the parser, --help, the man page and the
 * bash completion. */
#pragma once

#include "cli/commands.h"

#include <stddef.h>

typedef enum { FLAG_SWITCH, FLAG_TEXT, FLAG_COUNT, FLAG_NUMBER } FlagType;

typedef struct {
    const char *name, *value; /* as --help shows them */
    const char *help;
    FlagType type;
    size_t offset;     /* of its field in Arguments */
    int64_t min_value; /* for FLAG_COUNT */
} Flag;

constexpr int MAX_FLAGS = 5;

typedef struct {
    const char *name, *operand, *help;      /* as --help shows them */
    int (*run)(World *, const Arguments *); /* null: main executes another program */
    bool takes_overrides;                   /* its operand is a config, and key=value may follow */
    bool takes_directory;                   /* as a second operand */
    Flag flags[MAX_FLAGS + 1];              /* ends with a null name */
} Command;

extern const Command COMMANDS[];
extern const int COMMAND_COUNT;

/* Returns, for example, "longship train CONFIG [key=value ...] [--rewind STEP]". The caller frees
 * it. */
char *format_command_usage(const Command *command);

/* Runs the command in `argv`, or prints the help or the version. argv[argc] is null. Returns the
 * exit status. Collective. */
int run_command_line(World *world, int argc, char **argv);

/* Whether `argument` is `help`, `--help` or `-h`. */
bool is_help_command(const char *argument);

#include "cli/command_line.h"

#include "base/heap.h"
#include "base/strings.h"
#include "options/options.h"
#include "options/text_parse.h"
#include "parallel/comm/consistency.h"
#include "train/start/initial_state.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FIELD(kind, member) .type = FLAG_##kind, .offset = offsetof(Arguments, member)

const Command COMMANDS[] = {
    {"train", "CONFIG", "Train a model, or resume its run", run_train_command,
     .takes_overrides = true,
     .flags = {{"--rewind", "STEP", "Resume from this step's checkpoint, and quarantine later ones",
                FIELD(COUNT, rewind)}}},
    {"eval", "CONFIG", "Measure the loss on all of the validation data", run_eval_command,
     .takes_overrides = true,
     .flags = {{"--checkpoint", "CHECKPOINT",
                "The weights (default: run.dir's newest, else model.from)",
                FIELD(TEXT, checkpoint)},
               {"--json", "", "Print one JSON object", FIELD(SWITCH, json)}}},
    {"sample", "CHECKPOINT", "Continue text with a model trained on bytes, or its export",
     run_sample_command,
     .flags = {{"--prompt", "TEXT", "The text to continue (default: none)", FIELD(TEXT, prompt)},
               {"--tokens", "N", "Generate at most this many bytes (default: 256)",
                FIELD(COUNT, max_token_count)},
               {"--temperature", "T", "Softmax temperature; 0 is greedy decoding (default: 0.8)",
                FIELD(NUMBER, temperature)},
               {"--seed", "N", "Random seed (default: 0)", FIELD(COUNT, seed)}}},
    {"inspect", "CHECKPOINT|DATASET", "Describe a checkpoint or a dataset", run_inspect_command,
     .flags = {{"--verify", "", "Read all of it, to detect corruption", FIELD(SWITCH, verify)},
               {"--show", "N", "Decode a dataset's first N documents, and mark their targets",
                FIELD(COUNT, show_count)},
               {"--json", "", "Print one JSON object", FIELD(SWITCH, json)}}},
    {"plan", "CONFIG", "Predict a job's memory, traffic and time, without launching it",
     run_plan_command, .takes_overrides = true,
     .flags = {{"--ranks", "N", "The rank count (default: the minimum for the mesh)",
                FIELD(COUNT, rank_count), .min_value = 1},
               {"--hardware", "NAME|FILE",
                "a100, h100, h200, b200, cpu (this machine) or a YAML file", FIELD(TEXT, hardware)},
               {"--search", "", "List the fastest meshes and memory settings that fit",
                FIELD(SWITCH, search)},
               {"--json", "", "Print one JSON object", FIELD(SWITCH, json)}}},
    {"export", "CHECKPOINT DIRECTORY", "Write a checkpoint as a Hugging Face model",
     run_export_command, .takes_directory = true,
     .flags = {{"--dtype", "bf16|fp16|fp32",
                "The weights' type (default: the imported model's, else train.precision)",
                FIELD(TEXT, dtype)},
               {"--max-length", "N", "The context length (default: model.max_length)",
                FIELD(COUNT, max_length), .min_value = 1},
               {"--tokenizer", "PATH",
                "Read the tokenizer from this directory, file or cached hub name",
                FIELD(TEXT, tokenizer)},
               {"--shard-gb", "N", "Gigabytes of weights in one file (default: 5)",
                FIELD(NUMBER, shard_gb)},
               {"--force", "", "Replace the model in an existing DIRECTORY",
                FIELD(SWITCH, force)}}},
    {"prepare", .help = "Tokenise text, JSON Lines, CSV, Parquet or Arrow into a token file"},
};

const int COMMAND_COUNT = COUNT_OF(COMMANDS);

static const Arguments DEFAULT_ARGUMENTS = {
    .rewind = NO_REWIND, .prompt = "", .max_token_count = 256, .temperature = 0.8, .shard_gb = 5};

static bool is_equal(const char *argument, const char *name) { return strcmp(argument, name) == 0; }
static bool is_help_flag(const char *argument) {
    return is_equal(argument, "--help") || is_equal(argument, "-h");
}
bool is_help_command(const char *argument) {
    return is_help_flag(argument) || is_equal(argument, "help");
}

/* Help */

char *format_command_usage(const Command *command) {
    char *text = format_string("longship %s %s%s", command->name, command->operand,
                               command->takes_overrides ? " [key=value ...]" : "");
    for (const Flag *flag = command->flags; flag->name; flag++)
        append_string(&text, " [%s%s%s]", flag->name, *flag->value ? " " : "", flag->value);
    return text;
}

static void print_overview(void) {
    printf("longship trains transformers on long packed sequences, alone or under mpirun.\n\n"
           "usage: longship COMMAND ...\n\n");
    for (const Command *command = COMMANDS; command < COMMANDS + COUNT_OF(COMMANDS); command++)
        printf("  %-8s %s\n", command->name, command->help);
    printf("\nEach has --help. --version names the backends and libraries built in.\n"
           "Exit status: 0 finished; 75 saved and stopped early, so run it again; 2 an error in\n"
           "the command, config or input; any other a runtime error.\n");
}

static void print_help(const Command *command) {
    char *usage = format_command_usage(command);
    printf("usage: %s\n\n%s.\n\n", usage, command->help);
    for (const Flag *flag = command->flags; flag->name; flag++)
        printf("  %s %-*s %s\n", flag->name, 24 - (int)strlen(flag->name), flag->value, flag->help);
    printf("\n");
    if (strstr(usage, "CHECKPOINT"))
        printf("CHECKPOINT is a step directory, or a run directory for its newest step.\n");
    if (command->takes_overrides) {
        printf("CONFIG is a YAML file, or the name of one that comes with longship, such as "
               "quickstart.\n"
               "Each key=value overrides it, as in optimizer.lr=1e-3.\n");
        if (command->run == run_eval_command)
            printf("A run directory as CONFIG selects its config.yaml, and sets run.dir to it.\n");
        if (command->run == run_train_command)
            options_print_help();
        else
            printf("`longship train --help` lists the keys.\n");
    }
    free(usage);
}

/* Frees `text`, which may be null. */
static void print_lines(char *text) {
    if (text && *text)
        printf("%s%s", text, text[strlen(text) - 1] == '\n' ? "" : "\n");
    free(text);
}

static void print_version(void) {
    printf("longship %s\n", LONGSHIP_VERSION);
    print_lines(describe_backends());
    print_lines(get_mpi_version());
    print_lines(get_nccl_version());
    print_lines(get_hdf5_version());
    printf("libyaml %s\nJansson %s\n", get_libyaml_version(), jansson_version_str());
}

/* Parsing */

static const Command *find_command(const char *argument) {
    const Command *closest = COMMANDS;
    for (const Command *command = COMMANDS; command < COMMANDS + COUNT_OF(COMMANDS); command++) {
        if (is_equal(argument, command->name))
            return command;
        if (compute_edit_distance(argument, command->name) <
            compute_edit_distance(argument, closest->name))
            closest = command;
    }
    if (compute_edit_distance(argument, closest->name) < NO_MATCH_DISTANCE)
        raise_input_error("unknown command \"%s\"; did you mean \"%s\"?", argument, closest->name);
    raise_input_error("unknown command \"%s\"; `longship --help` lists them", argument);
}

static const Flag *find_flag(const Command *command, const char *name) {
    for (const Flag *flag = command->flags; flag->name; flag++)
        if (is_equal(name, flag->name))
            return flag;
    const char *key = name + strspn(name, "-");
    if (command->takes_overrides && option_find(key))
        raise_input_error("unknown flag %s; an override has no dashes: %s=VALUE", name, key);
    for (const Flag *flag = command->flags; flag->name; flag++)
        if (compute_edit_distance(name, flag->name) < NO_MATCH_DISTANCE)
            raise_input_error("unknown flag %s; did you mean %s?", name, flag->name);
    raise_input_error("unknown flag %s; usage: %s", name, format_command_usage(command));
}

static void set_flag(Arguments *arguments, const Flag *flag, const char *value) {
    void *field = (char *)arguments + flag->offset;
    if (flag->type == FLAG_SWITCH && value)
        raise_input_error("%s takes no value", flag->name);
    if (flag->type != FLAG_SWITCH && !value)
        raise_input_error("%s needs a value: %s %s", flag->name, flag->name, flag->value);
    switch (flag->type) {
    case FLAG_SWITCH:
        *(bool *)field = true;
        break;
    case FLAG_TEXT:
        *(const char **)field = value;
        break;
    case FLAG_COUNT:
        if (!parse_integer(value, field) || *(int64_t *)field < flag->min_value)
            raise_input_error("%s must be an integer from %" PRId64 " up, not \"%s\"", flag->name,
                              flag->min_value, value);
        break;
    case FLAG_NUMBER:
        if (!parse_number(value, field) || *(double *)field < 0)
            raise_input_error("%s must be a number from 0 up, not \"%s\"", flag->name, value);
        break;
    }
}

/* Parses `--flag`, `--flag=VALUE` or `--flag VALUE`. Returns the number of arguments consumed. */
static int parse_flag(Arguments *arguments, const Command *command, char **argv) {
    int length = (int)strcspn(argv[0], "=");
    char *name = format_string("%.*s", length, argv[0]);
    const Flag *flag = find_flag(command, name);
    free(name);
    bool has_inline_value = argv[0][length] == '=',
         has_separate_value = !has_inline_value && flag->type != FLAG_SWITCH;
    set_flag(arguments, flag,
             has_inline_value     ? argv[0] + length + 1
             : has_separate_value ? argv[1]
                                  : nullptr);
    return has_separate_value ? 2 : 1;
}

/* Whether `argument` is key=value for a known option, and is not the path of a file. */
static bool is_override(const char *argument) {
    char *key = format_string("%.*s", (int)strcspn(argument, "="), argument);
    bool sets_option = strchr(argument, '=') && option_find(key);
    free(key);
    return sets_option && access(argument, F_OK) != 0;
}

static void parse_operand(Arguments *arguments, const Command *command, char *argument) {
    if (!arguments->path && !(command->takes_overrides && is_override(argument)))
        arguments->path = argument;
    else if (command->takes_directory && !arguments->output_directory)
        arguments->output_directory = argument;
    else if (command->takes_overrides && strchr(argument, '='))
        arguments->overrides[arguments->override_count++] = argument;
    else
        raise_input_error("unexpected argument \"%s\"; usage: %s", argument,
                          format_command_usage(command));
}

/* Compares the command and the flags of `train` and `eval` across ranks. The config is compared
 * later. Collective. */
static void check_command_consistency(World *world, const Command *command,
                                      const Arguments *arguments) {
    char *lines = format_string("`%s`\n", command->name);
    if (arguments->rewind != DEFAULT_ARGUMENTS.rewind)
        append_string(&lines, "--rewind %" PRId64 "\n", arguments->rewind);
    if (arguments->checkpoint)
        append_string(&lines, "--checkpoint %s\n", arguments->checkpoint);
    if (arguments->json)
        append_string(&lines, "--json\n");
    check_rank_consistency(world, "commands", lines,
                           "Launch every rank with the same command and flags");
    free(lines);
}

typedef enum { REQUEST_RUN, REQUEST_HELP, REQUEST_REFERENCE } Request;

/* Returns at --help or --help-config, before the remaining arguments are validated. */
static Request parse_arguments(Arguments *arguments, const Command *command, int argc,
                               char **argv) {
    bool is_after_flags = false;
    for (int i = 0; i < argc; i++) {
        if (is_after_flags || argv[i][0] != '-')
            parse_operand(arguments, command, argv[i]);
        else if (is_equal(argv[i], "--"))
            is_after_flags = true;
        else if (is_help_flag(argv[i]))
            return REQUEST_HELP;
        else if (command->takes_overrides && is_equal(argv[i], "--help-config"))
            return REQUEST_REFERENCE;
        else
            i += parse_flag(arguments, command, argv + i) - 1;
    }
    if (!arguments->path || !*arguments->path)
        raise_input_error("%.*s is missing; usage: %s", (int)strcspn(command->operand, " "),
                          command->operand, format_command_usage(command));
    if (command->takes_directory && (!arguments->output_directory || !*arguments->output_directory))
        raise_input_error("DIRECTORY is missing; usage: %s", format_command_usage(command));
    return REQUEST_RUN;
}

static int run_command(World *world, const Command *command, int argc, char **argv) {
    Arguments arguments = DEFAULT_ARGUMENTS;
    arguments.overrides = NEW(char *, argc);
    Request request = parse_arguments(&arguments, command, argc, argv);
    int status = 0;
    if (request == REQUEST_RUN) {
        check_command_consistency(world, command, &arguments);
        status = command->run(world, &arguments);
    } else if (world->rank == 0 && request == REQUEST_HELP) {
        print_help(command);
    } else if (world->rank == 0) {
        options_print_reference();
    }
    free((void *)arguments.overrides);
    return status;
}

int run_command_line(World *world, int argc, char **argv) {
    if (argc < 2)
        raise_input_error(
            "a command is missing, as in `longship train CONFIG`; `longship --help` lists them");
    bool is_help = is_help_command(argv[1]);
    if (!is_help && !is_equal(argv[1], "--version"))
        return run_command(world, find_command(argv[1]), argc - 2, argv + 2);
    const Command *topic = is_help && argc > 2 ? find_command(argv[2]) : nullptr;
    if (world->rank != 0)
        return 0;
    if (topic)
        print_help(topic);
    else if (is_help)
        print_overview();
    else
        print_version();
    return 0;
}

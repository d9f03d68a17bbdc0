/* Renders the man page and the bash completion at build time, from the command and option tables:
 * `render-template TEMPLATE OUTPUT CONFIG_NAME...`. A template line such as @KEYS@ is a placeholder
 * for generated text. */
#include "base/strings.h"
#include "cli/command_line.h"
#include "options/options.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

/* The man page */

/* Escapes roff markup, and prints dashes as ASCII so that flags can be searched for and copied. */
static void print_escaped(const char *text) {
    printf("\\&");
    for (; *text; text++) {
        if (*text == '\\')
            printf("\\e");
        else
            printf("%s%c", *text == '-' ? "\\" : "", *text);
    }
}

/* Prints `text` as one escaped line, and frees it. */
static void print_roff(char *text) {
    print_escaped(text);
    printf("\n");
    free(text);
}

/* Prints `name` in bold, `suffix`, and an indented `paragraph`. Frees `suffix` and `paragraph`. */
static void print_entry(const char *name, char *suffix, char *paragraph) {
    printf(".TP\n\\fB");
    print_escaped(name);
    printf("\\fR ");
    print_roff(suffix);
    print_roff(paragraph);
}

static void print_man_commands(void) {
    for (const Command *command = COMMANDS; command < COMMANDS + COMMAND_COUNT; command++) {
        printf(".SS %s\n", command->name);
        print_roff(!command->run ? format_string("longship %s --help", command->name)
                                 : format_command_usage(command));
        printf(".PP\n");
        print_roff(format_string("%s.", command->help));
        for (const Flag *flag = command->flags; flag->name; flag++)
            print_entry(flag->name, duplicate_string(flag->value),
                        format_string("%s.", flag->help));
    }
}

static void print_man_keys(void) {
    for (const Option *option = OPTIONS; option->key; option++) {
        char *valid_values = describe_valid_values(option);
        print_entry(option->key,
                    option->default_value ? format_string("(%s)", option->default_value)
                                          : duplicate_string(""),
                    format_string("%s. It takes %s.", option->help, valid_values));
        free(valid_values);
    }
}

static void print_man_configs(char *const *config_names) {
    for (; *config_names; config_names++)
        print_roff(format_string("%s%s", *config_names, config_names[1] ? "," : "."));
}

/* The completion's tables */

/* Prints the values to complete for `option`, or PATH for file names. */
static void print_completion_values(const Option *option) {
    if (option->type == OPTION_BOOLEAN)
        printf("true false");
    else if (option->type == OPTION_PATH || option->type == OPTION_MIXTURE ||
             option->type == OPTION_SETS)
        printf("PATH");
    else if (option->type == OPTION_CHOICE)
        for (const char *const *choice = option->choices; *choice; choice++)
            printf("%s%s", *choice, choice[1] ? " " : "");
    else if (option->default_value && strcmp(option->default_value, "auto") == 0)
        printf("auto");
}

static void print_bash_tables(char *const *config_names) {
    printf("    local configs=(\n");
    for (; *config_names; config_names++)
        printf("        %s\n", *config_names);
    printf("    )\n    local -A operands=(\n");
    for (const Command *command = COMMANDS; command < COMMANDS + COMMAND_COUNT; command++)
        printf("        [%s]='%s%s'\n", command->name, command->run ? command->operand : "",
               command->takes_overrides ? " key=value" : "");
    printf("    )\n    local -A flags=(\n");
    for (const Command *command = COMMANDS; command < COMMANDS + COMMAND_COUNT; command++) {
        for (const Flag *flag = command->flags; flag->name; flag++)
            printf("        ['%s %s']='%s'\n", command->name, flag->name, flag->value);
        printf("        ['%s --help']=''\n", command->name);
        if (command->takes_overrides)
            printf("        ['%s --help-config']=''\n", command->name);
    }
    printf("    )\n    local -A keys=(\n");
    for (const Option *option = OPTIONS; option->key; option++) {
        printf("        [%s]='", option->key);
        print_completion_values(option);
        printf("'\n");
    }
    printf("    )\n");
}

/* Templates */

static void render_line(const char *line, char *const *config_names) {
    if (strcmp(line, "@TITLE@\n") == 0)
        printf(".TH LONGSHIP 1 \"\" \"longship %s\" \"User Commands\"\n", LONGSHIP_VERSION);
    else if (strcmp(line, "@COMMANDS@\n") == 0)
        print_man_commands();
    else if (strcmp(line, "@KEYS@\n") == 0)
        print_man_keys();
    else if (strcmp(line, "@CONFIGS@\n") == 0)
        print_man_configs(config_names);
    else if (strcmp(line, "@TABLES@\n") == 0)
        print_bash_tables(config_names);
    else
        printf("%s", line);
}

int main(int argc, char **argv) {
    if (argc < 3)
        raise_input_error("usage: render-template TEMPLATE OUTPUT CONFIG_NAME...");
    FILE *template = fopen(argv[1], "r");
    if (!template || !freopen(argv[2], "w", stdout))
        raise_runtime_error("cannot open %s: %s", argv[template ? 2 : 1], strerror(errno));
    char *line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, template) > 0;)
        render_line(line, argv + 3);
    free(line);
    if (ferror(template) || fclose(template) != 0 || ferror(stdout) || fflush(stdout) != 0)
        raise_runtime_error("cannot render %s to %s: %s", argv[1], argv[2], strerror(errno));
    return 0;
}

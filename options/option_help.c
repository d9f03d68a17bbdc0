/* Prints the option table, for --help and as the reference page. */
#include "options/options.h"

#include "base/heap.h"

#include <stdio.h>
#include <string.h>

static const char INTRODUCTION[] =
    "# Config\n"
    "\n"
    "A config is a YAML file of the sections below. Training needs `data.train`, `data.seq_len`,\n"
    "`train.steps` or `train.epochs`, and either `model.from` or the model's `layers`, `dim`,\n"
    "`heads` and `ffn_dim`. `longship train --help-config` writes this page.\n"
    "\n"
    "```yaml\n"
    "# shorter.yaml\n"
    "extends: quickstart\n"
    "model:\n"
    "  rope: {theta: 5e5}\n"
    "data: {train: \"build/python-manual/library/*.txt\", seq_len: 1_024}\n"
    "run: {dir: \"runs/shorter-lr{optimizer.lr}\"}\n"
    "```\n"
    "\n"
    "```sh\n"
    "mpirun -np 2 longship train shorter.yaml optimizer.lr=1e-3 'data.skip_steps=[120, 121]'\n"
    "```\n"
    "\n"
    "- `extends` names a config that this one overrides, relative to this file. Other paths are\n"
    "  relative to the working directory, and may start with `~/`.\n"
    "- A name with no slash or dot, such as `quickstart`, stands for the config that comes with\n"
    "  longship, unless a file has that name. An unknown name prints the list.\n"
    "- An override is `section.key=value`, with the value read as YAML. The last one wins.\n"
    "- Under `extends` and overrides, maps merge, lists replace, and `null` restores the default\n"
    "  of a key or of a whole section. A section with nothing under it changes nothing.\n"
    "- With `model.from`, the keys of `model` that you do not set are that model's.\n"
    "- `run.dir` is never inherited through `extends`. In it, `{section.key}` stands for that\n"
    "  key's value, as in a [sweep](commands.md#a-sweep), and `{{` and `}}` for braces.\n"
    "- Unknown and repeated keys are rejected. Anchors and aliases work; merge keys (`<<`) do "
    "not.\n"
    "- Keys are in lower case. Words such as `true`, `auto` and `cosine` may be in any case.\n"
    "- A file is UTF-8, or UTF-16 with a byte-order mark, with LF or CRLF line ends. Indents\n"
    "  must be spaces. Its size has [limits](commands.md#input-limits).\n"
    "\n"
    "A default of - is none. The last column says whether a key may differ when a run\n"
    "[resumes](checkpoints.md#resuming): *yes*, *no*, *if allowed* by `run.allow_changes`,\n"
    "or also *if harmless* to the completed steps.\n";

static int get_section_length(const Option *option) { return (int)strcspn(option->key, "."); }

static bool is_first_in_section(const Option *option) {
    return option == OPTIONS ||
           strncmp(option[-1].key, option->key, (size_t)get_section_length(option) + 1) != 0;
}

static const char *get_default_label(const Option *option) {
    return option->default_value ? option->default_value : "-";
}

void options_print_help(void) {
    printf("\nKeys, with their defaults (- is none). --help-config lists the valid values.\n");
    for (const Option *option = OPTIONS; option->key; option++)
        printf("%s  %-27s %-7s %s\n", is_first_in_section(option) ? "\n" : "", option->key,
               get_default_label(option), option->help);
}

void options_print_reference(void) {
    static const char *const rules[] = {[RESUME_IF_ALLOWED] = "if allowed",
                                        [RESUME_FREELY] = "yes",
                                        [RESUME_IF_HARMLESS] = "if harmless",
                                        [RESUME_NEVER] = "no"};
    printf("%s", INTRODUCTION);
    for (const Option *option = OPTIONS; option->key; option++) {
        if (is_first_in_section(option))
            printf("\n## %.*s\n\n| key | default | meaning | valid values | may differ |\n"
                   "| --- | --- | --- | --- | --- |\n",
                   get_section_length(option), option->key);
        char *valid_values = describe_valid_values(option);
        printf("| `%s` | %s | %s | %s | %s |\n", option->key, get_default_label(option),
               option->help, valid_values, rules[option->resume]);
        free(valid_values);
    }
}

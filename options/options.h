/* The option table, and operations on one option's value. To add an option, add a row in options.c
 * and a field in Config. */
#pragma once

#include "options/config.h"
#include "options/yaml_tree.h"

typedef enum {
    OPTION_BOOLEAN,  /* bool */
    OPTION_INTEGER,  /* int64_t */
    OPTION_NUMBER,   /* double */
    OPTION_CHOICE,   /* an enum, in the order of `choices` */
    OPTION_CHOICES,  /* unsigned, a bit for each of `choices` */
    OPTION_TEXT,     /* char * */
    OPTION_PATH,     /* char * */
    OPTION_MIXTURE,  /* PathGroups, with optional weights */
    OPTION_SETS,     /* PathGroups, with optional names */
    OPTION_KEYS,     /* StringList of options or sections */
    OPTION_INTEGERS, /* IntegerList */
} OptionType;

/* Whether the value may differ from the checkpoint's when a run resumes. */
typedef enum {
    RESUME_IF_ALLOWED, /* by run.allow_changes */
    RESUME_FREELY,
    RESUME_IF_HARMLESS, /* if resume.c finds the completed steps unaffected, or if allowed */
    RESUME_NEVER,       /* it determines tensor shapes, so a warm start cannot change it */
} ResumeRule;

typedef struct {
    double min, max;
    bool excludes_min, excludes_max; /* the bound is exclusive */
} Bounds;

typedef struct {
    const char *key;
    /* The default as YAML, or null for none. A zeroed field represents both none and "auto". */
    const char *default_value;
    const char *help;
    OptionType type;
    ResumeRule resume;
    size_t offset; /* of its field in Config */
    Bounds bounds;
    const char *const *choices; /* ends with null */
} Option;

/* The keys of a section are contiguous. Ends with a null key. */
extern const Option OPTIONS[];

/* Returns null for an unknown key. */
const Option *option_find(const char *key);

/* Whether the option is `key`, or is in the section `key`. "" matches every option. */
bool is_option_in_section(const Option *option, const char *key);

/* Whether `key` names an option or a section. */
bool is_known_key(const char *key);

/* Raises an input error, prefixed by `location`, that suggests a similar key. */
[[noreturn]] void reject_unknown_key(const char *location, const char *key);

/* Appends the same text to `message`, which is initially null, to report several keys together. */
void append_unknown_key(char **message, const char *location, const char *key);

/* Sets a zeroed field from a non-null `node`, or raises an input error that lists the valid
 * values. */
void option_read(const Option *option, Config *config, const YamlNode *node);

/* Returns the value as one line of YAML. The caller frees it, and the results of the next three. */
char *format_option_value(const Option *option, const Config *config);

/* For path_groups.c: a path with ~/ expanded, and a number as YAML. */
char *option_read_path(const Option *option, const YamlNode *node);
char *format_option_number(double value);

/* Returns, for example, "an integer from 1 to 4096". */
char *describe_valid_values(const Option *option);

/* Whether the user set the option explicitly. */
bool is_option_given(const Option *option, const Config *config);

bool is_option_equal(const Option *option, const Config *a, const Config *b);
void option_copy(const Option *option, Config *destination, const Config *source);

/* Frees the field, and zeroes it. */
void option_clear(const Option *option, Config *config);

/* Appends "key is 1 there and 2 here", for `stored` and `current`, to `list`, which may be null. */
void append_option_change(char **list, const Option *option, const Config *stored,
                          const Config *current);

/* Print every option: for --help, and as the Markdown of docs/config.md. */
void options_print_help(void);
void options_print_reference(void);

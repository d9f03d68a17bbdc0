#include "options/config.h"

#include "base/strings.h"
#include "options/options.h"
#include "options/resolve.h"
#include "options/run_directory_name.h"
#include "options/settings.h"

#include <string.h>

/* Converts `settings` to a Config, and frees its node pool. */
static Config read_settings(Settings *settings, const char *source) {
    Config config = {.source = duplicate_string(source)};
    for (const Option *option = OPTIONS; option->key; option++) {
        const YamlNode *value = settings->values[option - OPTIONS];
        config.is_explicit[option - OPTIONS] = value != nullptr;
        if (!value && option->default_value)
            value = parse_yaml(&settings->pool, option->default_value,
                               strlen(option->default_value), "the default", true);
        if (value)
            option_read(option, &config, value);
    }
    config_set_renormalize_default(&config);
    if (config.parallel.cp_method == CP_ULYSSES)
        config.parallel.ulysses_ranks = config.parallel.cp;

    const YamlNode *pattern = settings->values[option_find("run.dir") - OPTIONS];
    char *run_directory = pattern ? expand_run_directory(&config, pattern->location)
                                  : make_default_run_directory(source);
    free(config.run.dir);
    config.run.dir = run_directory;
    node_pool_free(&settings->pool);
    return config;
}

Config config_load(const char *path, char *const *overrides, int override_count) {
    Settings settings = {};
    settings_merge_file(&settings, path);
    for (int i = 0; i < override_count; i++)
        settings_merge_override(&settings, overrides[i]);
    return read_settings(&settings, path);
}

bool do_overrides_set_key(char *const *overrides, int override_count, const char *key) {
    Settings settings = {};
    for (int i = 0; i < override_count; i++)
        settings_merge_override(&settings, overrides[i]);
    bool is_set = settings.values[option_find(key) - OPTIONS] != nullptr;
    node_pool_free(&settings.pool);
    return is_set;
}

Config config_parse(const char *text, const char *source) {
    Settings settings = {};
    settings_merge_text(&settings, text, source);
    return read_settings(&settings, source);
}

char *format_config(const Config *config) {
    Config escaped = *config;
    escaped.run.dir = escape_run_directory(config->run.dir);
    char *text = nullptr;
    const char *previous_key = "";
    for (const Option *option = OPTIONS; option->key; previous_key = option++->key) {
        const char *name = option->key;
        int indent = 0;
        /* Emits a header for each section that does not contain `previous_key`. */
        for (const char *dot; (dot = strchr(name, '.')); name = dot + 1, indent += 2)
            if (strncmp(previous_key, option->key, (size_t)(dot - option->key) + 1) != 0)
                append_string(&text, "%*s%.*s:\n", indent, "", (int)(dot - name), name);
        char *value = format_option_value(option, &escaped);
        append_string(&text, "%*s%s: %s\n", indent, "", name, value);
        free(value);
    }
    free(escaped.run.dir);
    return text;
}

void config_free(Config *config) {
    for (const Option *option = OPTIONS; option->key; option++)
        option_clear(option, config);
    free(config->source);
    config->source = nullptr;
}

bool is_step_skipped(const Config *config, int64_t step) {
    for (int i = 0; i < config->data.skip_steps.count; i++)
        if (config->data.skip_steps.items[i] == step)
            return true;
    return false;
}

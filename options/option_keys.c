/* Looks up an option by key, and suggests a key for a misspelled one. */
#include "options/options.h"

#include "base/strings.h"
#include "options/text_parse.h"

#include <string.h>

const Option *option_find(const char *key) {
    for (const Option *option = OPTIONS; option->key; option++)
        if (strcmp(option->key, key) == 0)
            return option;
    return nullptr;
}

bool is_option_in_section(const Option *option, const char *key) {
    size_t length = strlen(key);
    return length == 0 || (strncmp(option->key, key, length) == 0 &&
                           (option->key[length] == '.' || !option->key[length]));
}

bool is_known_key(const char *key) {
    for (const Option *option = OPTIONS; option->key; option++)
        if (*key && is_option_in_section(option, key))
            return true;
    return false;
}

/* Equivalent key names in Hugging Face, torchtitan, Megatron-LM and others, in any section. */
static const struct {
    const char *key, *names; /* each name has a space on both sides */
} FOREIGN_KEY_NAMES[] = {
    {"model.layers", " num_hidden_layers num_layers n_layers n_layer "},
    {"model.dim", " hidden_size d_model n_embd "},
    {"model.heads", " num_attention_heads num_heads n_heads n_head "},
    {"model.kv_heads", " num_key_value_heads n_kv_heads num_query_groups "},
    {"model.ffn_dim", " intermediate_size ffn_hidden_size "},
    {"model.vocab", " vocab_size "},
    {"data.train", " dataset dataset_path data_path "},
    {"data.seq_len", " seq_length max_seq_len block_size context_length "},
    {"train.steps", " max_steps train_iters max_iters "},
    {"train.rows", " batch_size global_batch_size "},
    {"train.micro_rows", " micro_batch_size local_batch_size per_device_train_batch_size "
                         "grad_accum gradient_accumulation_steps "},
    {"train.precision", " dtype mixed_precision bf16 "},
    {"optimizer.lr", " learning_rate "},
    {"optimizer.schedule", " lr_scheduler_type lr_decay_style "},
    {"optimizer.warmup", " warmup_steps lr_warmup_iters "},
    {"optimizer.clip", " max_grad_norm max_norm grad_clip clip_grad "},
    {"memory.recompute", " gradient_checkpointing activation_checkpoint "},
    {"checkpoint.every", " save_steps save_interval save_every "},
    {"run.dir", " output_dir dump_folder out_dir "},
    {"run.valid_every", " eval_every eval_steps eval_interval "},
};

static const char *get_last_component(const char *key) {
    const char *dot = strrchr(key, '.');
    return dot ? dot + 1 : key;
}

static bool is_same_section(const char *a, const char *b) {
    ptrdiff_t length = get_last_component(a) - a;
    return length == get_last_component(b) - b && strncmp(a, b, (size_t)length) == 0;
}

static bool is_foreign_name(const char *typed_key, const char *key) {
    char *name = format_string(" %s ", get_last_component(typed_key));
    bool is_found = false;
    for (int i = 0; i < COUNT_OF(FOREIGN_KEY_NAMES) && !is_found; i++)
        is_found =
            strcmp(FOREIGN_KEY_NAMES[i].key, key) == 0 && strstr(FOREIGN_KEY_NAMES[i].names, name);
    free(name);
    return is_found;
}

/* A match of the last components suffices, so that `lr` suggests optimizer.lr. */
static int compute_key_distance(const char *typed_key, const char *key) {
    if (is_foreign_name(typed_key, key))
        return 0;
    int distance = compute_edit_distance(get_last_component(typed_key), get_last_component(key));
    if (is_same_section(typed_key, key))
        return distance;
    /* A substring match does not count across sections: run.log_every is not checkpoint.every. */
    if (distance > MAX_SUGGESTION_DISTANCE && strchr(typed_key, '.'))
        distance = NO_MATCH_DISTANCE;
    int full_key_distance = compute_edit_distance(typed_key, key);
    return full_key_distance <= MAX_SUGGESTION_DISTANCE ? (int)min64(distance, full_key_distance)
                                                        : distance;
}

typedef struct {
    char
        *key; /* null if none is similar; the last component only, for a sibling of the typed key */
    int distance;
    char *sibling_keys; /* the keys in the typed key's section */
} KeySuggestion;

/* On a tie, a key in the section of `typed_key` is preferred. */
static void consider_candidate(KeySuggestion *suggestion, const char *typed_key, const char *key) {
    bool is_sibling = is_same_section(typed_key, key);
    if (is_sibling)
        append_string(&suggestion->sibling_keys, "%s%s", suggestion->sibling_keys ? ", " : "",
                      get_last_component(key));
    int distance = 2 * compute_key_distance(typed_key, key) + !is_sibling;
    if (distance < suggestion->distance) {
        free(suggestion->key);
        suggestion->key = duplicate_string(is_sibling ? get_last_component(key) : key);
        suggestion->distance = distance;
    }
}

static KeySuggestion suggest_key(const char *typed_key) {
    KeySuggestion suggestion = {.distance = NO_MATCH_DISTANCE};
    consider_candidate(&suggestion, typed_key, "extends");
    for (const Option *option = OPTIONS; option->key; option++) {
        /* Each section is considered once, at its first key. */
        for (const char *dot = option->key; (dot = strchr(dot + 1, '.'));) {
            char *section = format_string("%.*s", (int)(dot - option->key), option->key);
            if (option == OPTIONS || !is_option_in_section(option - 1, section))
                consider_candidate(&suggestion, typed_key, section);
            free(section);
        }
        consider_candidate(&suggestion, typed_key, option->key);
    }
    return suggestion;
}

void append_unknown_key(char **message, const char *location, const char *key) {
    KeySuggestion suggestion = suggest_key(key);
    bool is_first = !*message;
    append_string(message, "%s%s: unknown key \"%s\"", is_first ? "" : " | ", location, key);
    if (suggestion.key)
        append_string(message, "; did you mean \"%s\"?", suggestion.key);
    else if (is_first && suggestion.sibling_keys)
        append_string(message, "; the keys of that section are %s", suggestion.sibling_keys);
    else if (is_first)
        append_string(message, "; `longship train --help` lists them all");
    free(suggestion.key);
    free(suggestion.sibling_keys);
}

void reject_unknown_key(const char *location, const char *key) {
    char *message = nullptr;
    append_unknown_key(&message, location, key);
    raise_input_error("%s", message);
}

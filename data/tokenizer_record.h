/* Records the tokenizer that defines the ids of a token file or a model. Token files and
 * checkpoints store it, and a Hugging Face directory is read as one. Local. */
#pragma once

#include "base/file_set.h"

/* The tokenizer `bytes`: ids 0-255, with one id before each document and one after it. */
constexpr int BYTES_BEGIN = 256;
constexpr int BYTES_END = 257;
constexpr int BYTES_VOCAB = 258;
#define BYTES_TOKENIZER "bytes"

#define MODEL_CONFIG_FILE "config.json"
#define GENERATION_CONFIG_FILE "generation_config.json"
#define TOKENIZER_FILE "tokenizer.json"
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define CHAT_TEMPLATE_FILE "chat_template.jinja"
#define TOKENIZER_MODULE "tokenization_exported" /* the auto_map of some exports names it */
#define NAMED_TEMPLATE_DIRECTORY "additional_chat_templates"

/* The HDF5 group of the record's files, in token files and checkpoints. */
#define TOKENIZER_GROUP "tokenizer"

constexpr int MAX_STOP_TOKENS = 4096;

/* Zeroed: nothing is known. */
typedef struct {
    char *label;  /* the name that the user typed; only BYTES_TOKENIZER identifies a tokenizer */
    char *digest; /* of `files`, from `prepare`; null if no token file had exactly these files */
    FileSet files;
    int64_t *stop_token_ids; /* (stop_token_count), ascending: the ids that end a run of targets */
    int64_t stop_token_count;
    bool has_conversations; /* some tokens were rendered with the chat template in `files` */
} TokenizerRecord;

/* What a file of a Hugging Face directory, other than its weights, determines. */
typedef enum {
    ROLE_NONE,       /* it is never read or written */
    ROLE_MODEL,      /* the model's configs, which name special token ids */
    ROLE_VOCABULARY, /* the meaning of ids */
    ROLE_SETTINGS,   /* the tokenizer's class and named tokens */
    ROLE_TEMPLATE,
} FileRole;

typedef struct {
    const char *name;
    FileRole role;
} KnownFile;

/* All but the named templates. Ends with a null name. */
extern const KnownFile KNOWN_FILES[];

/* `name` is a relative path. */
FileRole get_file_role(const char *name);

/* Whether `files` have a vocabulary or a tokenizer's settings. */
bool has_tokenizer_files(const FileSet *files);

/* `label` may be null. */
bool is_bytes_tokenizer(const char *label);

void tokenizer_record_add_stop_token(TokenizerRecord *record, int64_t id);
void tokenizer_record_add_stop_tokens(TokenizerRecord *record, const TokenizerRecord *source);

[[nodiscard]] TokenizerRecord tokenizer_record_copy(const TokenizerRecord *record);
void tokenizer_record_free(TokenizerRecord *record);

/* Reads and writes a Hugging Face model's config.json. Local. */
#pragma once

#include "checkpoints/hugging_face/model_type.h"
#include "checkpoints/hugging_face/number_format.h"
#include "io/json_parse.h"

typedef struct {
    ModelConfig shape;
    int64_t max_length;
    double init_std;  /* read, but not written */
    bool reads_bytes; /* it was trained by longship, with the tokenizer `bytes` */
} HfModel;

constexpr int MAX_HF_CONFIG_BYTES = 1 << 20;

/* The key that records `reads_bytes`. */
#define BYTES_KEY "longship_reads_bytes"

/* Fills `model` as transformers would read the file, and leaves unchanged the fields that do not
 * apply to its type. kv_head_count and head_dim are 0 if they derive from other sizes. A model that
 * longship cannot compute exactly raises an input error with the reason. */
void hf_config_read(HfModel *model, FileBuffer content, const char *path);

/* The ids of special tokens are copied from `imported`, another config.json, which may be null. */
FileBuffer hf_config_write(const HfModel *model, const HfType *type, NumberFormat format,
                           json_t *imported);

/* The values of rope_type, indexed by RopeScaling. */
#define ROPE_TYPES ((const char *const[]){"default", "linear", "llama3", "yarn"})

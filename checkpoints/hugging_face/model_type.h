/* The Hugging Face model types that longship computes exactly, and how each differs from Llama. */
#pragma once

#include "model/config.h"
#include "parallel/parameters.h"

/* When a model has a sliding window. */
typedef enum {
    WINDOW_NEVER,
    WINDOW_IF_STATED, /* by sliding_window */
    WINDOW_IF_USED,   /* and use_sliding_window */
    WINDOW_BY_LAYER,  /* and layer_types or max_window_layers */
} WindowRule;

typedef enum { EXPERTS_NONE, EXPERTS_MIXTRAL, EXPERTS_QWEN } ExpertStyle;

typedef struct {
    const char *name, *architecture;
    bool qkv_bias, qk_norm;
    WindowRule window;
    ExpertStyle experts;
    /* It has a gated shared expert, which longship lacks: only one of zeros is read or written. */
    bool has_zero_shared_expert;
    const char *defaults; /* JSON: transformers' defaults for missing keys */
} HfType;

/* PyTorch warns of a width of 0, and its matrix kernels prefer multiples of 8. */
constexpr int ZERO_SHARED_EXPERT_WIDTH = 8;

/* Null if there is none. */
const HfType *find_hf_type(const char *name);

/* "llama, mistral, ...". The caller frees it. */
char *list_hf_type_names(void);

/* Returns why no type can represent `shape`, as a clause such as "none has ...", or null if one
 * can. */
const char *get_hf_export_unsupported_reason(const ModelConfig *shape);

/* Returns a type that represents `shape`, which must be supported: `preferred`, if it does. */
const HfType *choose_hf_type(const ModelConfig *shape, const char *preferred);

/* By value. */
typedef struct {
    char text[NAME_BYTES + 32];
} TensorName;

/* Returns the tensor name of `parameter_name` in a file of this `style`. */
TensorName make_hf_tensor_name(const char *parameter_name, ExpertStyle style);

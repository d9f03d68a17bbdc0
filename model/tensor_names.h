/* Tensor name tables. A parameter is identified by a path of roles, such as
 * layers.3.attention.query.weight; a table translates each role into the name that is stored. */
#pragma once

/* A table is an array that ends with a zeroed entry. */
typedef struct {
    const char *role, *name;
} RoleName;

/* The names of Hugging Face's Llama, Qwen and DeepSeek models. They also seed initialization. */
extern const RoleName DEFAULT_TENSOR_NAMES[];

/* Returns `role` itself if `table` has no entry for it. */
const char *get_tensor_name(const RoleName *table, const char *role);

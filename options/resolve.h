/* Derives the keys that a config leaves unset, and checks keys against each other. Local. */
#pragma once

#include "options/config.h"

/* Raises an input error that lists every unset key in the null-terminated `keys`. */
void config_require_keys(const Config *config, const char *const *keys);

/* Copies data.tokenizer and each key of `model` from the config `source`, unless the user set
 * it. */
void config_inherit_model(Config *config, const Config *source);

/* config_inherit_model, which also rejects keys that conflict with the checkpoint's tensor
 * shapes. */
void config_adopt_model(Config *config, const Config *source, const char *checkpoint_directory);

/* Derives the remaining keys from the others and from `data`. A model can then be built from
 * `config` on any valid mesh. */
void config_resolve(Config *config, DatasetSummary data);

/* Rejects a change of model.moe.bias_rate that would add or remove a tensor of the checkpoint. */
void config_check_router_bias(const Config *config, const Config *source,
                              const char *checkpoint_directory);

/* Unless model.moe.renormalize is set, disables it for top_k 1: a routing weight that is always 1
 * passes no gradient to the router. */
void config_set_renormalize_default(Config *config);

/* For a new run, after config_inherit_model. A RoPE scaling replaces that of `source` and does not
 * multiply it, so a config that changes the scaling must set its length explicitly. */
void config_check_extension(const Config *config, const Config *source);

/* Replaces train.precision `auto` with `preferred`, or with fp32 if `can_use_bf16` is false. An
 * explicit precision is unchanged. */
void config_resolve_precision(Config *config, Precision preferred, bool can_use_bf16);

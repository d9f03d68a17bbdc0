/* AdamW, with the first and second moments m and v for every parameter. */
#include "optimizer/method.h"

static const char *const *get_state_names(const Parameter *) {
    static const char *const NAMES[] = {"m", "v", nullptr};
    return NAMES;
}

static void update_shard(const ShardUpdate *update) {
    apply_elementwise_update(update, UPDATE_RULE_ADAMW);
}

const OptimizerMethod OPTIMIZER_ADAMW_METHOD = {get_state_names, update_shard};

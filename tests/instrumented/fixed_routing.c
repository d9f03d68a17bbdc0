/* Wraps router_forward in a copy of the executable, so that each token's experts are a hash of the
 * token. In bf16, rounding flips the router's near-ties; this gives every mesh and backend the same
 * routing. FIXED_ROUTING=first routes all tokens to the first experts. */
#include "base/heap.h"
#include "base/random.h"
#include "model/router.h"

#include <string.h>

/* The linker sets these names. NOLINTBEGIN(bugprone-reserved-identifier) */
void __real_router_forward(const Router *router, const SublayerCall *call, Tensor x,
                           Tensor scratch);

void __wrap_router_forward(const Router *router, const SublayerCall *call, Tensor x,
                           Tensor scratch) {
    __real_router_forward(router, call, x, scratch);

    const char *mode = getenv("FIXED_ROUTING");
    bool uses_first_experts = mode && strcmp(mode, "first") == 0;
    const int32_t *ids = call->batch->plan->host.ids.data;
    const int32_t *positions = call->batch->plan->host.positions.data;
    Tensor expert_indices = get_activation(call, router->expert_indices);
    uint64_t expert_count = (uint64_t)call->sublayer->config->moe.expert_count;
    int32_t *fixed_indices = NEW(int32_t, get_element_count(expert_indices));
    for (int64_t token = 0; token < expert_indices.rows; token++) {
        uint64_t key = random_bits((uint64_t)call->sublayer->layer_index, (uint64_t)ids[token]);
        uint64_t expert =
            uses_first_experts ? 0 : random_bits(key, (uint64_t)positions[token]) % expert_count;
        for (int64_t slot = 0; slot < expert_indices.cols;
             slot++, expert = (expert + 1) % expert_count)
            fixed_indices[token * expert_indices.cols + slot] =
                ids[token] == NO_TOKEN ? -1 : (int32_t)expert;
    }
    device_write(get_call_device(call), expert_indices, fixed_indices);
    free(fixed_indices);
}
/* NOLINTEND(bugprone-reserved-identifier) */

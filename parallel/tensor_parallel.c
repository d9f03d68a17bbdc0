#include "parallel/tensor_parallel.h"

Range get_local_columns(const ProcessGroup *group, int64_t count) {
    if (count > 0 && count < group->size)
        return (Range){count * group->index / group->size, 1};
    return partition_range(count, group->size, group->index);
}

Tensor get_local_tokens(const ProcessGroup *group, Tensor x) {
    return slice_tensor(x, group->size, group->index);
}

void all_gather_tokens(const ProcessGroup *group, Tensor x) {
    transfer_run_blocking(group, ALL_GATHER, x);
}

Tensor reduce_scatter_tokens(const ProcessGroup *group, Tensor x) {
    transfer_run_blocking(group, REDUCE_SCATTER, x);
    return get_local_tokens(group, x);
}

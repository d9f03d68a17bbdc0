#include "parallel/context/ulysses.h"

#include "base/heap.h"
#include "kernels/kernels.h"

int64_t get_ulysses_head_columns(int64_t head_count, int rank_count) {
    return ceil_div(head_count, rank_count);
}

/* Sends slice i of `send` to each other rank i, and receives slice i of `recv` from it. */
static TransferRequest start_all_to_all(const ProcessGroup *group, Tensor recv, Tensor send) {
    Transfer *transfers = NEW(Transfer, 2 * (int64_t)group->size);
    int count = 0;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->index)
            continue;
        transfers[count++] = (Transfer){SEND, slice_tensor(send, group->size, peer), peer};
        transfers[count++] = (Transfer){RECEIVE, slice_tensor(recv, group->size, peer), peer};
    }
    TransferRequest request = transfer_start(group, transfers, count);
    free(transfers);
    return request;
}

/* Copies the heads of rank `member` from `all_heads` to `member_heads` if `is_packing`, and back if
 * not, summing replicated heads. */
static void copy_heads(const Ulysses *ulysses, Tensor all_heads, Tensor member_heads,
                       HeadColumns columns, int member, bool is_packing) {
    int rank_count = ulysses->group->size;
    int64_t section_start = 0, member_start = 0;
    for (int section = 0; section < COUNT_OF(columns.heads); section++) {
        int64_t head_count = columns.heads[section],
                cols = get_ulysses_head_columns(head_count, rank_count) * columns.width;
        Tensor unpacked_slice = slice_columns(
            all_heads, section_start + head_count * member / rank_count * columns.width, cols);
        Tensor packed_slice = slice_columns(member_heads, member_start, cols);
        bool is_first_replica = head_count * member % rank_count == 0;
        if (is_packing)
            copy_tensor(ulysses->device, packed_slice, unpacked_slice);
        else if (is_first_replica)
            copy_tensor(ulysses->device, unpacked_slice, packed_slice);
        else
            add_tensors(ulysses->device, unpacked_slice, unpacked_slice, packed_slice);
        section_start += head_count * columns.width;
        member_start += cols;
    }
}

/* Returns the slice of rank `member`: in place in `head_shard` if it is local, else in `packed`. */
static Tensor get_member_slice(const ProcessGroup *group, Tensor head_shard, Tensor packed,
                               int member) {
    return slice_tensor(member == group->index ? head_shard : packed, group->size, member);
}

void ulysses_to_heads(const Ulysses *ulysses, Tensor head_shard, Tensor token_shard,
                      HeadColumns columns) {
    const ProcessGroup *group = ulysses->group;
    Tensor packed =
        reinterpret_tensor(ulysses->packed, head_shard.type, head_shard.rows, head_shard.cols);
    for (int member = 0; member < group->size; member++)
        copy_heads(ulysses, token_shard, get_member_slice(group, head_shard, packed, member),
                   columns, member, true);
    transfer_wait(start_all_to_all(group, head_shard, packed));
}

void ulysses_to_tokens(const Ulysses *ulysses, Tensor token_shard, Tensor head_shard,
                       HeadColumns columns) {
    const ProcessGroup *group = ulysses->group;
    Tensor packed =
        reinterpret_tensor(ulysses->packed, head_shard.type, head_shard.rows, head_shard.cols);
    transfer_wait(start_all_to_all(group, packed, head_shard));
    for (int member = 0; member < group->size; member++)
        copy_heads(ulysses, token_shard, get_member_slice(group, head_shard, packed, member),
                   columns, member, false);
}

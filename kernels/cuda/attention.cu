/* Chooses between the Hopper kernels, cuDNN's attention, the portable tensor-core kernels and the
 * SIMT ones. */
#include "kernels/cuda/attention.cuh"

#include "kernels/cuda/attention_kernels.cuh"
#include "kernels/cuda/sm90.cuh"

#include <inttypes.h>

static bool has_aligned_rows(Tensor tensor, int64_t bytes) {
    return reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0 &&
           tensor.stride * get_dtype_bytes(tensor.type) % bytes == 0;
}

static bool is_flash_operand(Tensor tensor) {
    return tensor.type == BF16 && has_aligned_rows(tensor, 16) && tensor.stride <= INT_MAX;
}

static bool is_flash_result(Tensor tensor) { return has_aligned_rows(tensor, 8); }

static bool can_use_flash(AttentionParams attention) {
    return attention.head_dim % 8 == 0 && attention.head_dim <= FLASH_MAX_HEAD_DIM &&
           is_flash_operand(attention.q) && is_flash_operand(attention.k) &&
           is_flash_operand(attention.v);
}

/* fp32 has no other kernel, but bf16 is expected to use tensor cores. */
static void warn_of_simt_fallback(Device *device, AttentionParams attention) {
    bool *has_warned = &get_gpu(device)->has_warned_simt_attention;
    if (attention.q.type != BF16 || *has_warned)
        return;
    *has_warned = true;
    warn("bf16 attention with head size %" PRId64 " takes a much slower kernel: tensor cores need "
         "a multiple of 8 up to %d, in rows that are 16-byte aligned",
         attention.head_dim, FLASH_MAX_HEAD_DIM);
}

static void run_portable_forward(Device *device, AttentionOutput output,
                                 AttentionParams attention) {
    if (can_use_flash(attention) && is_flash_result(output.partial) && is_flash_result(output.out))
        return flash_attention_forward(device, output, attention);
    warn_of_simt_fallback(device, attention);
    simt_attention_forward(device, output, attention);
}

static void run_portable_backward(Device *device, AttentionGradients gradients,
                                  AttentionParams attention) {
    if (can_use_flash(attention) && is_flash_operand(gradients.dout) &&
        is_flash_result(gradients.dq) && is_flash_result(gradients.dk) &&
        is_flash_result(gradients.dv))
        return flash_attention_backward(device, gradients, attention);
    warn_of_simt_fallback(device, attention);
    simt_attention_backward(device, gradients, attention);
}

/* TMA needs 16-byte aligned rows. An absent tensor has those. */
static bool can_use_sm90(const Device *device, AttentionParams attention,
                         std::initializer_list<Tensor> others) {
    for (Tensor tensor : others)
        if (!has_aligned_rows(tensor, 16))
            return false;
    return attention.tiles.rows > 0 && can_use_flash(attention) &&
           !get_hopper_attention_unsupported_reason({0, 0, 0, attention.head_dim, BF16}) &&
           get_gpu(device)
               ->is_hopper_kernel_enabled[get_hopper_attention_kernel(attention.head_dim)];
}

static bool can_use_cudnn(const Device *device, AttentionParams attention,
                          std::initializer_list<Tensor> others) {
    return get_gpu(device)->cudnn && attention.host_key_ranges &&
           can_stage(device, attention, others);
}

static Tensor slice_row_range(Tensor tensor, Range rows) {
    return slice_rows(tensor, rows.first, rows.count);
}

/* Calls `run_staged` for each cuDNN batch, and `run_portable` for each remaining query range. */
template <class RunStaged, class RunPortable>
static void split_between_backends(Device *device, AttentionParams attention, RunStaged run_staged,
                                   RunPortable run_portable) {
    const Gpu *gpu = get_gpu(device);
    int64_t rows = staging_allocate_buffers(gpu->attention_shape, nullptr).rows;
    MaskPartition partition = partition_mask(attention.host_key_ranges, attention.q.rows, rows);
    for (int64_t i = 0; i < partition.batch_count; i++)
        run_staged(partition.batches[i]);
    /* An error during autotuning, before attention_choice is set, only deselects cuDNN. */
    if (gpu->attention_choice && cudnn_get_error(gpu->cudnn))
        raise_runtime_error("%s; with run.cudnn: false it is not used",
                            cudnn_get_error(gpu->cudnn));
    for (int64_t i = 0; i < partition.fallback_count; i++) {
        AttentionParams remainder = attention;
        remainder.q = slice_row_range(attention.q, partition.fallback_queries[i]);
        remainder.key_ranges = slice_row_range(attention.key_ranges, partition.fallback_queries[i]);
        remainder.host_key_ranges = nullptr;
        run_portable(remainder, partition.fallback_queries[i]);
    }
    mask_partition_free(&partition);
}

/* Several mask blocks may share a query, and some queries are in none, so all of them merge into an
 * initialised output.partial. */
static void run_cudnn_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    Tensor partial = output.partial, lse = output.lse;
    if (output.is_first) {
        fill_tensor(device, partial, 0);
        fill_tensor(device, lse, -INFINITY);
    }
    split_between_backends(
        device, attention,
        [&](const VarlenBatch &batch) {
            staged_attention_forward(device, partial, lse, attention, batch);
        },
        [&](AttentionParams remainder, Range rows) {
            run_portable_forward(
                device, {slice_row_range(lse, rows), slice_row_range(partial, rows), {}, false},
                remainder);
        });
    if (output.out.data)
        copy_tensor(device, output.out, partial);
}

void cuda_attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    if (can_use_sm90(device, attention, {output.partial, output.out}))
        sm90_attention_forward(device, output, attention);
    else if (output.partial.data && can_use_cudnn(device, attention, {output.partial}))
        run_cudnn_forward(device, output, attention);
    else
        run_portable_forward(device, output, attention);
}

void cuda_attention_backward(Device *device, AttentionGradients gradients,
                             AttentionParams attention) {
    const auto others = {gradients.dout, gradients.dq, gradients.dk, gradients.dv};
    if (can_use_sm90(device, attention, others))
        return sm90_attention_backward(device, gradients, attention);
    if (!can_use_cudnn(device, attention, others))
        return run_portable_backward(device, gradients, attention);
    split_between_backends(
        device, attention,
        [&](const VarlenBatch &batch) {
            staged_attention_backward(device, gradients, attention, batch);
        },
        [&](AttentionParams remainder, Range rows) {
            AttentionGradients sliced_gradients = gradients;
            for (Tensor *per_query_tensor :
                 {&sliced_gradients.dq, &sliced_gradients.dout, &sliced_gradients.lse,
                  &sliced_gradients.softmax_delta})
                *per_query_tensor = slice_row_range(*per_query_tensor, rows);
            run_portable_backward(device, sliced_gradients, remainder);
        });
}

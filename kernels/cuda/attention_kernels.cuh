/* The attention kernels' entry points, and their indexing of key ranges and heads. */
#pragma once

#include "kernels/cuda/cuda.cuh"
#include "kernels/cuda/softmax_merge.cuh"

#include <initializer_list>

/* On tensor cores. They take bf16 with a head size that is a multiple of 8 and at most
 * FLASH_MAX_HEAD_DIM, in 16-byte aligned rows less than 4 GiB apart, and results in 8-byte
 * aligned rows. */
constexpr int FLASH_MAX_HEAD_DIM = 128;
void flash_attention_forward(Device *device, AttentionOutput output, AttentionParams attention);
void flash_attention_backward(Device *device, AttentionGradients gradients,
                              AttentionParams attention);

/* SIMT kernels without tensor cores: fp32 arithmetic, for any arguments, and deterministic. */
void simt_attention_forward(Device *device, AttentionOutput output, AttentionParams attention);
void simt_attention_backward(Device *device, AttentionGradients gradients,
                             AttentionParams attention);

/* Whether the two below may be called: the heads must be a multiple of the staging's, and the
 * inputs and `others` must lie in 16-byte aligned rows. */
bool can_stage(const Device *device, AttentionParams attention,
               std::initializer_list<Tensor> others);

/* Through cuDNN, for the mask blocks of one call. The forward pass merges into `partial` and `lse`,
 * which must be initialised. The caller checks cudnn_get_error afterwards. */
void staged_attention_forward(Device *device, Tensor partial, Tensor lse, AttentionParams attention,
                              const VarlenBatch &batch);
void staged_attention_backward(Device *device, AttentionGradients gradients,
                               AttentionParams attention, const VarlenBatch &batch);

/* The inputs and their sizes, computed once on the host. */
struct AttentionProblem {
    Tensor q, k, v;
    const int32_t *key_ranges;
    int queries, keys, head_dim, heads;
    int group_size; /* query heads per KV head */
    float scale;    /* of the scores */

    explicit AttentionProblem(const AttentionParams &a)
        : q(a.q), k(a.k), v(a.v), key_ranges(static_cast<const int32_t *>(a.key_ranges.data)),
          queries(cast_to_int(a.q.rows)), keys(cast_to_int(a.k.rows)),
          head_dim(cast_to_int(a.head_dim)), heads(cast_to_int(a.q.cols / a.head_dim)),
          group_size(cast_to_int(a.q.cols / a.k.cols)), scale(a.scale) {}

    enum End { LO, HI };

    /* One end of a query's interval. `query` is clamped, since a tile may extend past the last
     * query. */
    __device__ int get_key_bound(int query, End end) const {
        return key_ranges[2 * static_cast<int64_t>(min(query, queries - 1)) + end];
    }

    __device__ bool is_unmasked(int query, int key) const {
        return get_key_bound(query, LO) <= key && key < get_key_bound(query, HI);
    }

    /* The first query whose `end` is above `key`, or `queries` if there is none. */
    __device__ int find_first_query_above(int key, End end) const {
        int first = 0;
        for (int last = queries; first < last;) {
            int middle = first + (last - first) / 2;
            if (get_key_bound(middle, end) > key)
                last = middle;
            else
                first = middle + 1;
        }
        return first;
    }

    /* Where a head starts in a row of q, k, v, or a tensor that is shaped like one. */
    template <class T>
    __device__ T *get_head_pointer(const Tensor &tensor, int row, int head) const {
        return static_cast<T *>(tensor.data) + row * tensor.stride +
               static_cast<int64_t>(head) * head_dim;
    }

    /* A query's entry in lse or softmax_delta. */
    __device__ float *get_statistic_pointer(const Tensor &statistics, int query, int head) const {
        return static_cast<float *>(statistics.data) + static_cast<int64_t>(query) * heads + head;
    }

    /* A query's log-sum-exp over the earlier blocks. */
    __device__ float load_previous_lse(const AttentionOutput &output, int query, int head) const {
        return output.is_first ? -INFINITY : *get_statistic_pointer(output.lse, query, head);
    }
};

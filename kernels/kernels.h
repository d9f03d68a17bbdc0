/* The kernels that the model calls, and the contract of every backend. heads.h, experts.h and
 * update_rules.h declare more, under the same conventions:
 *
 *   - A kernel is queued on the compute stream, and may return before it has run. All are Local.
 *   - Outputs come first. "=" overwrites any previous value, including NaN; "+=" accumulates.
 *   - A shape is (rows, columns). n is the row count, usually of tokens, and may be 0.
 *   - "A" is the activation type, fp32 or bf16, and is the same throughout a call. Sums accumulate
 *     in fp32 or fp64.
 *   - A tensor may be a view with any row stride and element alignment, unless it is declared
 *     contiguous. int32 and fp64 tensors, and vectors of shape (size, 1), are always contiguous.
 *   - A zeroed Tensor omits an optional argument.
 *   - A wrong shape or type is an internal error in every build. Contents are not checked. */
#pragma once

#include "kernels/attention_tiles.h"
#include "kernels/device.h"
#include "kernels/update_rules.h"

/* out = value, in every element. out is fp32, bf16 or fp64. */
void fill_tensor(Device *device, Tensor out, float value);

/* out = in. Each is fp32 or bf16, and rounding is to nearest even. They must not overlap. */
void copy_tensor(Device *device, Tensor out, Tensor in);

/* out = a + b. Each is fp32 or bf16, and out may be a. */
void add_tensors(Device *device, Tensor out, Tensor a, Tensor b);

/* out[i] = in[indices[i]], for out (n, width) A, in (any, width) A and indices (n, 1) int32. */
void gather_rows(Device *device, Tensor out, Tensor in, Tensor indices);

/* out[indices[i]] += in[i], for out (any, width) fp32, in (n, width) fp32 and indices (n, 1) int32.
 * No index may occur twice. */
void scatter_add_rows(Device *device, Tensor out, Tensor in, Tensor indices);

/* total (1, 1) fp64 += the sum of the elements of x, or of their squares. x is contiguous fp32. */
void reduce_sum(Device *device, Tensor total, Tensor x);
void sum_squares(Device *device, Tensor total, Tensor x);

/* The three GEMMs of a linear layer, from x (n, in), weight (out, in) and dy (n, out), all A:
 *   y       (n, out)  A or fp32  =  x weight^T
 *   dx      (n, in)   A or fp32  =  dy weight
 *   dweight (out, in) fp32      +=  dy^T x */
void gemm_forward(Device *device, Tensor y, Tensor x, Tensor weight);
void gemm_backward_input(Device *device, Tensor dx, Tensor dy, Tensor weight);
void gemm_backward_weight(Device *device, Tensor dweight, Tensor dy, Tensor x);

/* out (n, dim) fp32 = the row of table (any, dim) A for each of ids (n, 1) int32. The table holds
 * the ids [first_id, first_id + table.rows), which may be a part of the vocabulary. Any other id,
 * such as padding's -1, yields a row of zeros. */
void embedding_forward(Device *device, Tensor out, Tensor table, Tensor ids, int64_t first_id);

/* dtable fp32 += each row of dout (n, dim) fp32, in the row of its id if the table holds that id.
 * order (n, 1) int32 is the stable sort of 0..n-1 by id, so that each sum has a fixed order. */
void embedding_backward(Device *device, Tensor dtable, Tensor dout, Tensor ids, Tensor order,
                        int64_t first_id);

/* An RMSNorm: normed = x / sqrt(mean(x^2) + epsilon) * weight, in each row. */
typedef struct {
    Tensor x;      /* (n, dim) A */
    Tensor weight; /* (dim, 1) fp32 */
    float epsilon;
    Tensor rounded_dx; /* an optional output of rmsnorm_backward */
} RmsNormParams;

/* normed (n, dim) A = the RMSNorm of norm.x.
 *
 * The residual addition can be fused. If the optional delta (n, dim) fp32 is present, first norm.x
 * = residual + delta, and the norm is that of the sum rounded to A. residual (n, dim) A is optional
 * too, is zero if absent, and may alias norm.x. */
void rmsnorm_forward(Device *device, Tensor normed, RmsNormParams norm, Tensor residual,
                     Tensor delta);

/* dx (n, dim) += and dweight (dim, 1) +=, from dnormed (n, dim). All three are fp32. If it is
 * given, norm.rounded_dx (n, dim) A = the new dx. */
void rmsnorm_backward(Device *device, Tensor dx, Tensor dweight, Tensor dnormed,
                      RmsNormParams norm);

/* rope_cos_sin (n, head_dim) fp32 = `scale` times the cosines, then the sines, of positions (n, 1)
 * int32 times frequencies (1, head_dim / 2) fp64. The angles are reduced modulo 2 pi in fp64, so
 * large positions lose no precision. */
void compute_rope_cos_sin(Device *device, Tensor rope_cos_sin, Tensor positions, Tensor frequencies,
                          float scale);

/* Rotates each head of x (n, heads * head_dim) A by its row of `rope_cos_sin`, in place. Element i
 * of a head pairs with element i + head_dim / 2, as in Hugging Face's Llama. */
void rope_forward(Device *device, Tensor x, Tensor rope_cos_sin);

/* dx (n, heads * head_dim) A = dy, rotated back. dy is A or fp32, and may be dx itself. */
void rope_backward(Device *device, Tensor dx, Tensor dy, Tensor rope_cos_sin);

/* hidden (n, ffn_dim) A = silu(gate) * up. A row of gate_up (n, 2 ffn_dim) A is gate, then up. */
void swiglu_forward(Device *device, Tensor hidden, Tensor gate_up);

/* Overwrites both arguments, so that the forward pass need not save `hidden`:
 *   hidden   enters as its gradient, and leaves as the result of swiglu_forward
 *   gate_up  enters as it was in swiglu_forward, and leaves as its gradient */
void swiglu_backward(Device *device, Tensor hidden, Tensor gate_up);

/* The logits of the ids [first_id, first_id + logits.cols): the vocabulary, or one shard of it
 * under tensor parallelism. The loss takes two kernels, so that the ranks can exchange their
 * shards' statistics in between. */
typedef struct {
    Tensor logits;  /* (n, ids) A */
    Tensor targets; /* (n, 1) int32; negative for a token with no target */
    int64_t first_id;
} CrossEntropyParams;

/* statistics (n, 2) contiguous fp32 = each token's log-sum-exp over this shard, and its target's
 * logit, or 0 if the target is not in this shard. */
void compute_logit_statistics(Device *device, Tensor statistics, CrossEntropyParams logits);

/* losses (n, 1) fp32 = each token's cross-entropy, from statistics (shard_count * n, 2) contiguous
 * fp32, which concatenates those of all shards. Unless `scale` is 0, logits.logits = `scale` times
 * the gradient of the losses. A token with no target gets zeros in both. */
void compute_cross_entropy(Device *device, Tensor losses, CrossEntropyParams logits,
                           Tensor statistics, float scale);

constexpr int MAX_HEAD_DIM = 256;

/* n queries and one block of m keys. Causal, document and window masks are all key ranges: query i
 * attends to the keys [lo, hi), where (lo, hi) is row i of `key_ranges`.
 *
 *   - lo and hi are non-decreasing in i. An empty range is valid, and changes nothing.
 *   - Query head h uses KV head h / (heads / kv_heads). A score is `scale` * dot(q, k).
 *   - q, k and v must be finite, even in masked rows. */
typedef struct {
    Tensor q;          /* (n, heads * head_dim) A */
    Tensor k, v;       /* (m, kv_heads * head_dim) A */
    Tensor key_ranges; /* (n, 2) int32 */
    int64_t head_dim;  /* even, and at most MAX_HEAD_DIM */
    float scale;       /* positive and finite */
    /* Optional: key_ranges in host memory, read before the call returns. cuDNN requires it. */
    const int32_t *host_key_ranges;
    /* Optional: plan_attention_tiles' results for `key_ranges`, with `tiles` on the device. Without
     * them a GPU cannot use the Hopper kernels. */
    Tensor tiles;
    TileCounts tile_counts;
    int ring_step; /* identifies the key block to the planner; no backend reads it */
} AttentionParams;

/* The online softmax state over the key blocks so far. A query that has attended to no key has
 * output 0 and lse -infinity. The members that each block requires:
 *
 *   only block    lse, out, is_first; cuDNN also requires `partial`
 *   first block   lse, partial, is_first
 *   middle block  lse, partial
 *   last block    lse, partial, out */
typedef struct {
    Tensor lse;     /* (n, heads) contiguous fp32: the scores' natural log-sum-exp */
    Tensor partial; /* (n, heads * head_dim) fp32: the normalised output over the blocks so far */
    /* Optional, for the last block: (n, heads * head_dim) A = the final output. `partial` is then
     * left undefined. If A is fp32, `out` may be `partial` itself. */
    Tensor out;
    bool is_first; /* lse and partial hold nothing yet, and are overwritten instead of merged */
} AttentionOutput;

/* Merges one block into `output`. Blocks may come in any order, and may have no keys. */
void attention_forward(Device *device, AttentionOutput output, AttentionParams attention);

/* result (n, heads) contiguous fp32 = the dot product of dout and out, both (n, heads * width) A,
 * in each head: attention_backward's softmax_delta. `width` may exceed MAX_HEAD_DIM. */
void compute_rowwise_dot(Device *device, Tensor result, Tensor dout, Tensor out);

typedef struct {
    Tensor dq, dk, dv; /* fp32 +=, in the shapes of q, k and v */
    Tensor dout;       /* A, in the shape of q */
    Tensor lse;        /* after the forward pass of every block; -infinity where no key was seen */
    Tensor softmax_delta; /* from compute_rowwise_dot, of the final output */
} AttentionGradients;

/* Accumulates one key block's contribution into `gradients`. Blocks may come in any order. */
void attention_backward(Device *device, AttentionGradients gradients, AttentionParams attention);

/* The kernel table: every entry point that a backend implements, those of heads.h, experts.h and
 * update_rules.h too. A row is X(name, (parameters after the Device), bytes read and written).
 *
 * It generates backend.h's struct Kernels, each backend's declarations and registration, and the
 * planner's cost model. To add a kernel: declare it above and add its row, check its arguments in
 * kernels.c, and define cpu_<name> and cuda_<name>.
 *
 * Some rows serve several functions above. An absent `b` makes `add_tensors` a copy, and a `sign`
 * of -1 makes `apply_rope` its backward pass. In attention_forward, output.out never aliases
 * output.partial. */
#define FOR_EACH_KERNEL(X)                                                                         \
    X(fill_tensor, (Tensor out, float value), get_tensor_bytes(out))                               \
    X(add_tensors, (Tensor out, Tensor a, Tensor b),                                               \
      get_tensor_bytes(out) + get_tensor_bytes(a) + get_tensor_bytes(b))                           \
    X(gather_rows, (Tensor out, Tensor in, Tensor indices), 2 * get_tensor_bytes(out))             \
    X(scatter_add_rows, (Tensor out, Tensor in, Tensor indices), 3 * get_tensor_bytes(in))         \
    X(reduce_sum, (Tensor total, Tensor x, bool squares), get_tensor_bytes(x))                     \
    X(gemm, (Gemm gemm),                                                                           \
      get_tensor_bytes(gemm.a) + get_tensor_bytes(gemm.b) +                                        \
          (1 + gemm.accumulate) * get_tensor_bytes(gemm.c))                                        \
    X(embedding_forward, (Tensor out, Tensor table, Tensor ids, int64_t first_id),                 \
      2 * get_tensor_bytes(out))                                                                   \
    X(embedding_backward,                                                                          \
      (Tensor dtable, Tensor dout, Tensor ids, Tensor order, int64_t first_id),                    \
      3 * get_tensor_bytes(dout))                                                                  \
    X(rmsnorm_forward, (Tensor normed, RmsNormParams norm, Tensor residual, Tensor delta),         \
      2 * get_tensor_bytes(normed) + get_tensor_bytes(residual) + get_tensor_bytes(delta))         \
    X(rmsnorm_backward, (Tensor dx, Tensor dweight, Tensor dnormed, RmsNormParams norm),           \
      3 * get_tensor_bytes(dx) + get_tensor_bytes(norm.x) + get_tensor_bytes(norm.rounded_dx))     \
    X(compute_rope_cos_sin,                                                                        \
      (Tensor rope_cos_sin, Tensor positions, Tensor frequencies, float scale),                    \
      get_tensor_bytes(rope_cos_sin))                                                              \
    X(apply_rope, (Tensor out, Tensor x, Tensor rope_cos_sin, float sign),                         \
      get_tensor_bytes(out) + get_tensor_bytes(x) + get_tensor_bytes(rope_cos_sin))                \
    X(swiglu_forward, (Tensor hidden, Tensor gate_up), 3 * get_tensor_bytes(hidden))               \
    X(swiglu_backward, (Tensor hidden, Tensor gate_up), 6 * get_tensor_bytes(hidden))              \
    X(compute_logit_statistics, (Tensor statistics, CrossEntropyParams logits),                    \
      get_tensor_bytes(logits.logits))                                                             \
    X(compute_cross_entropy,                                                                       \
      (Tensor losses, CrossEntropyParams logits, Tensor statistics, float scale),                  \
      2 * get_tensor_bytes(logits.logits))                                                         \
    X(attention_forward, (AttentionOutput output, AttentionParams attention),                      \
      2 * get_tensor_bytes(attention.k) + count_attention_output_bytes(output))                    \
    X(compute_rowwise_dot, (Tensor result, Tensor dout, Tensor out), 2 * get_tensor_bytes(out))    \
    X(attention_backward, (AttentionGradients gradients, AttentionParams attention),               \
      2 * get_tensor_bytes(attention.k))                                                           \
    X(apply_weight_update, (WeightUpdate update),                                                  \
      (3 + 2 * get_update_state_count(update.rule)) * get_tensor_bytes(update.weight) +            \
          get_tensor_bytes(update.bf16_weight))                                                    \
    X(sum_rows, (Tensor total, Tensor x), get_tensor_bytes(x))                                     \
    X(head_norm_forward, (Tensor normed, RmsNormParams norm), 2 * get_tensor_bytes(normed))        \
    X(head_norm_backward, (Tensor dx, Tensor dweight, RmsNormParams norm),                         \
      2 * get_tensor_bytes(dx) + get_tensor_bytes(norm.x))                                         \
    X(select_top_k_experts, (Routing routing, Tensor bias), 2 * get_tensor_bytes(routing.scores))  \
    X(sort_assignments, (Routing routing, Tensor offsets, Tensor counts),                          \
      4 * get_tensor_bytes(routing.expert_indices))                                                \
    X(permute_tokens, (Tensor sorted, Tensor x, Tensor permuted_indices, Tensor weights),          \
      get_tensor_bytes(sorted) + get_tensor_bytes(x))                                              \
    X(unpermute_tokens, (Tensor out, Tensor sorted, Tensor permuted_indices, Tensor weights),      \
      get_tensor_bytes(sorted) + 2 * get_tensor_bytes(out))                                        \
    X(routing_backward, (Routing routing, Tensor dlog_weights, BalanceLossParams balance),         \
      2 * get_tensor_bytes(routing.scores))                                                        \
    X(grouped_gemm, (Gemm gemm, Tensor offsets),                                                   \
      get_tensor_bytes(gemm.a) + get_tensor_bytes(gemm.b) +                                        \
          (1 + gemm.accumulate) * get_tensor_bytes(gemm.c))

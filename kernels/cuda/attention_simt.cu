/* SIMT attention, without tensor cores or shared memory, for fp32 and for bf16 inputs that flash
 * attention does not support. A thread group holds one head of one row in registers, and iterates
 * over the rows that it attends. A warp's groups hold consecutive rows and iterate together, so
 * they share loads. */
#include "kernels/cuda/attention_kernels.cuh"
#include "kernels/cuda/launch.cuh"

#include <float.h>

namespace {

constexpr int LANE_ELEMENTS = 16;
static_assert(MAX_HEAD_DIM <= LANE_ELEMENTS * WARP, "a thread group is at most a warp");

/* Long sums are computed in chunks of this many terms, which keeps their rounding errors small. */
constexpr int CHUNK_LENGTH = 128;

/* A lane's elements of a head. */
struct HeadFragment {
    float elements[LANE_ELEMENTS] = {};

    /* this = old_weight * this + new_weight * other */
    __device__ void scale_and_add(float old_weight, float new_weight, const HeadFragment &other) {
#pragma unroll
        for (int i = 0; i < LANE_ELEMENTS; i++)
            elements[i] = fmaf(new_weight, other.elements[i], old_weight * elements[i]);
    }

    __device__ void add(float factor, const HeadFragment &other) {
        scale_and_add(1, factor, other);
    }
};

/* A block is one warp. Groups past the last of the `rows` recompute it, and store nothing. */
struct ThreadGroup {
    const AttentionProblem &problem;
    int lane_count, lane;
    int first_row, last_row; /* of the warp */
    int row, head;
    bool is_active;

    __device__ ThreadGroup(const AttentionProblem &attention_problem, int group_lane_count,
                           int rows)
        : problem(attention_problem), lane_count(group_lane_count),
          lane(static_cast<int>(threadIdx.x) % lane_count),
          first_row(static_cast<int>(blockIdx.x) * (WARP / lane_count)),
          last_row(min(first_row + WARP / lane_count, rows) - 1),
          row(first_row + static_cast<int>(threadIdx.x) / lane_count),
          head(static_cast<int>(blockIdx.y)), is_active(row <= last_row) {
        row = min(row, last_row);
    }

    template <class T>
    __device__ HeadFragment load(const Tensor &tensor, int row_index, int head_index) const {
        const T *source = problem.get_head_pointer<const T>(tensor, row_index, head_index);
        HeadFragment fragment;
#pragma unroll
        for (int i = 0; i < LANE_ELEMENTS; i++)
            if (lane + i * lane_count < problem.head_dim)
                fragment.elements[i] = static_cast<float>(source[lane + i * lane_count]);
        return fragment;
    }

    /* The group's head of `result`, which is of type T, = fragment. */
    template <class T>
    __device__ void store(const Tensor &result, const HeadFragment &fragment) const {
        T *destination = problem.get_head_pointer<T>(result, row, head);
#pragma unroll
        for (int i = 0; i < LANE_ELEMENTS; i++)
            if (is_active && lane + i * lane_count < problem.head_dim)
                destination[lane + i * lane_count] = static_cast<T>(fragment.elements[i]);
    }

    /* The group's head of `result`, which is fp32, += factor * fragment. */
    __device__ void add_to(const Tensor &result, float factor, const HeadFragment &fragment) const {
        HeadFragment sum = load<float>(result, row, head);
        sum.add(factor, fragment);
        store<float>(result, sum);
    }

    /* The whole warp must call it. */
    __device__ float compute_dot(const HeadFragment &a, const HeadFragment &b) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < LANE_ELEMENTS; i++)
            sum = fmaf(a.elements[i], b.elements[i], sum);
        for (int distance = 1; distance < lane_count; distance *= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        return sum;
    }

    /* -infinity if the pair is masked. */
    __device__ float compute_score(const HeadFragment &q, int query, const HeadFragment &k,
                                   int key) const {
        float unscaled_score = compute_dot(q, k);
        return problem.is_unmasked(query, key) ? unscaled_score * problem.scale : -INFINITY;
    }
};

/* The online softmax of one query: `values` is the sum of exp(score - row_max) * v. */
struct OnlineSoftmax {
    HeadFragment values;
    float row_max = -FLT_MAX, row_sum = 0;

    __device__ void merge(const OnlineSoftmax &other) {
        float new_max = fmaxf(row_max, other.row_max);
        float old_weight = expf(row_max - new_max), new_weight = expf(other.row_max - new_max);
        values.scale_and_add(old_weight, new_weight, other.values);
        row_sum = fmaf(new_weight, other.row_sum, old_weight * row_sum);
        row_max = new_max;
    }
};

template <class T>
__global__ void simt_forward(AttentionOutput output, AttentionProblem problem, int lane_count) {
    ThreadGroup group(problem, lane_count, problem.queries);
    int kv_head = group.head / problem.group_size,
        end = problem.get_key_bound(group.last_row, AttentionProblem::HI);
    HeadFragment q = group.load<T>(problem.q, group.row, group.head);
    OnlineSoftmax softmax;
    for (int first = problem.get_key_bound(group.first_row, AttentionProblem::LO); first < end;
         first += CHUNK_LENGTH) {
        OnlineSoftmax chunk;
        for (int key = first; key < min(first + CHUNK_LENGTH, end); key++) {
            float score =
                group.compute_score(q, group.row, group.load<T>(problem.k, key, kv_head), key);
            chunk.merge({group.load<T>(problem.v, key, kv_head), score, 1});
        }
        softmax.merge(chunk);
    }
    SoftmaxMerge merge = compute_softmax_merge(
        problem.load_previous_lse(output, group.row, group.head), softmax.row_max, softmax.row_sum);
    HeadFragment merged = merge.old_weight != 0
                              ? group.load<float>(output.partial, group.row, group.head)
                              : HeadFragment();
    __syncwarp(); /* several lanes read what one of them overwrites */
    merged.scale_and_add(merge.old_weight, merge.new_weight, softmax.values);
    if (output.out.data)
        group.store<T>(output.out, merged);
    else
        group.store<float>(output.partial, merged);
    if (group.is_active && group.lane == 0)
        *problem.get_statistic_pointer(output.lse, group.row, group.head) = merge.lse;
}

/* One head of one query, and of one key, as the backward pass needs them. */
struct Query {
    int row;
    HeadFragment q, dout;
    float lse, softmax_delta;
};

struct Key {
    int row;
    HeadFragment k, v;
};

template <class T>
__device__ Query load_query(const ThreadGroup &group, const AttentionGradients &gradients, int row,
                            int head) {
    return {row, group.load<T>(group.problem.q, row, head),
            group.load<T>(gradients.dout, row, head),
            fmaxf(*group.problem.get_statistic_pointer(gradients.lse, row, head), -FLT_MAX),
            *group.problem.get_statistic_pointer(gradients.softmax_delta, row, head)};
}

template <class T> __device__ Key load_key(const ThreadGroup &group, int row, int head) {
    return {row, group.load<T>(group.problem.k, row, head),
            group.load<T>(group.problem.v, row, head)};
}

/* A query-key pair's probability, and the gradient of its score. Both are 0 for a masked pair. */
struct PairGradient {
    float probability, dscore;

    __device__ PairGradient(const ThreadGroup &group, const Query &query, const Key &key)
        : probability(expf(group.compute_score(query.q, query.row, key.k, key.row) - query.lse)),
          dscore(probability * (group.compute_dot(query.dout, key.v) - query.softmax_delta)) {}
};

template <class T>
__global__ void simt_backward_queries(AttentionGradients gradients, AttentionProblem problem,
                                      int lane_count) {
    ThreadGroup group(problem, lane_count, problem.queries);
    int kv_head = group.head / problem.group_size,
        end = problem.get_key_bound(group.last_row, AttentionProblem::HI);
    Query query = load_query<T>(group, gradients, group.row, group.head);
    HeadFragment dq;
    for (int first = problem.get_key_bound(group.first_row, AttentionProblem::LO); first < end;
         first += CHUNK_LENGTH) {
        HeadFragment chunk;
        for (int row = first; row < min(first + CHUNK_LENGTH, end); row++) {
            Key key = load_key<T>(group, row, kv_head);
            chunk.add(PairGradient(group, query, key).dscore, key.k);
        }
        dq.add(1, chunk);
    }
    group.add_to(gradients.dq, problem.scale, dq);
}

template <class T>
__global__ void simt_backward_keys(AttentionGradients gradients, AttentionProblem problem,
                                   int lane_count) {
    ThreadGroup group(problem, lane_count, problem.keys);
    int start = problem.find_first_query_above(group.first_row, AttentionProblem::HI);
    int end = problem.find_first_query_above(group.last_row, AttentionProblem::LO);
    Key key = load_key<T>(group, group.row, group.head);
    HeadFragment dk, dv;
    for (int head = group.head * problem.group_size; head < (group.head + 1) * problem.group_size;
         head++) {
        for (int first = start; first < end; first += CHUNK_LENGTH) {
            HeadFragment chunk_dk, chunk_dv;
            for (int row = first; row < min(first + CHUNK_LENGTH, end); row++) {
                Query query = load_query<T>(group, gradients, row, head);
                PairGradient pair(group, query, key);
                chunk_dk.add(pair.dscore, query.q);
                chunk_dv.add(pair.probability, query.dout);
            }
            dk.add(1, chunk_dk);
            dv.add(1, chunk_dv);
        }
    }
    group.add_to(gradients.dk, problem.scale, dk);
    group.add_to(gradients.dv, 1, dv);
}

/* Launches a thread group for each head of each row of `tensor`. */
template <class Kernel, class... A>
void launch_thread_groups(Device *device, Kernel kernel, Tensor tensor,
                          const AttentionProblem &problem, A... arguments) {
    int lane_count = 1;
    while (lane_count * LANE_ELEMENTS < problem.head_dim)
        lane_count *= 2;
    dim3 grid(cast_to_int(ceil_div(tensor.rows, WARP / lane_count)),
              cast_to_int(tensor.cols / problem.head_dim));
    launch(device, kernel, grid, WARP, 0, arguments..., problem, lane_count);
}

} // namespace

void simt_attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    launch_thread_groups(device,
                         attention.q.type == BF16 ? simt_forward<bf16> : simt_forward<float>,
                         attention.q, AttentionProblem(attention), output);
}

void simt_attention_backward(Device *device, AttentionGradients gradients,
                             AttentionParams attention) {
    bool is_bf16 = attention.q.type == BF16;
    launch_thread_groups(device,
                         is_bf16 ? simt_backward_queries<bf16> : simt_backward_queries<float>,
                         attention.q, AttentionProblem(attention), gradients);
    launch_thread_groups(device, is_bf16 ? simt_backward_keys<bf16> : simt_backward_keys<float>,
                         attention.k, AttentionProblem(attention), gradients);
}

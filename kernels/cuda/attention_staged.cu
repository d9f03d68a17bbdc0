/* Attention through cuDNN, a call at a time: the mask blocks are copied to the staging buffers, and
 * cuDNN's bf16 results are merged or added into the fp32 ones. */
#include "kernels/cuda/attention_kernels.cuh"
#include "kernels/cuda/vectorized.cuh"

#include <float.h>

namespace {

using Bf16Format = VectorFormat<bf16, ACCESS_BYTES / sizeof(bf16)>;

/* A batch's queries, or its keys, concatenated. Unused batch entries are empty. */
struct VarlenPacking {
    int ends[MAX_MASK_BLOCKS], shifts[MAX_MASK_BLOCKS];

    VarlenPacking(const VarlenBatch &batch, Range MaskBlock::*side) {
        int64_t end = 0;
        for (int i = 0; i < MAX_MASK_BLOCKS; i++) {
            Range rows = i < batch.count ? batch.blocks[i].*side : Range{};
            shifts[i] = cast_to_int(rows.first - end);
            ends[i] = cast_to_int(end += rows.count);
        }
    }

    __host__ __device__ int64_t get_row_count() const { return ends[MAX_MASK_BLOCKS - 1]; }

    /* The source row of a staged row, or -1 for a padding row. */
    __device__ int64_t get_source_row(int64_t row) const {
        int source_row = -1, index = static_cast<int>(row);
#pragma unroll
        for (int i = MAX_MASK_BLOCKS - 1; i >= 0; i--)
            source_row = index < ends[i] ? index + shifts[i] : source_row;
        return source_row;
    }

    __device__ void write_counts(Tensor counts) const {
#pragma unroll
        for (int i = 0; i < MAX_MASK_BLOCKS; i++)
            get_element<int32_t>(counts, i) = ends[i] - (i > 0 ? ends[max(i - 1, 0)] : 0);
    }

    __device__ void write_offsets(Tensor offsets, Tensor staged) const {
        get_element<int32_t>(offsets, 0) = 0;
#pragma unroll
        for (int i = 0; i < MAX_MASK_BLOCKS; i++)
            get_element<int32_t>(offsets, i + 1) = ends[i] * static_cast<int32_t>(staged.cols);
    }
};

/* The staging buffers of one cuDNN call, and the source rows of their contents. */
struct StagedBatch {
    Staging staging;
    VarlenPacking queries, keys;

    StagedBatch(const Device *device, const VarlenBatch &batch)
        : staging(staging_allocate_buffers(get_gpu(device)->attention_shape, device->workspace)),
          queries(batch, &MaskBlock::queries), keys(batch, &MaskBlock::keys) {}

    /* Of the staged Q or K, whichever has more. */
    int64_t get_element_count(int64_t padding_rows) const {
        return max64((queries.get_row_count() + padding_rows) * staging.tensors[STAGED_Q].cols,
                     (keys.get_row_count() + padding_rows) * staging.tensors[STAGED_K].cols);
    }
};

/* Calls function(staged row, source row, col) on this thread's vector of a staged tensor. */
template <class Function>
__device__ void for_thread_staged_vector(const VarlenPacking &packing, int64_t padding_rows,
                                         int64_t cols, Function function) {
    int64_t vector_count = cols / Bf16Format::WIDTH, row = get_global_thread_index() / vector_count;
    if (row < packing.get_row_count() + padding_rows)
        function(row, packing.get_source_row(row),
                 (get_global_thread_index() - row * vector_count) * Bf16Format::WIDTH);
}

__device__ void copy_to_staging(Tensor staged, Tensor block, const VarlenPacking &packing) {
    for_thread_staged_vector(packing, STAGING_PADDING_ROWS, staged.cols,
                             [&](int64_t row, int64_t source_row, int64_t col) {
                                 Bf16Format::store(staged, row, col,
                                                   source_row < 0
                                                       ? Bf16Format::zeros()
                                                       : Bf16Format::load(block, source_row, col));
                             });
}

__global__ void stage_inputs_kernel(StagedBatch packed, Tensor q, Tensor k, Tensor v) {
    const Tensor *staged = packed.staging.tensors;
    copy_to_staging(staged[STAGED_Q], q, packed.queries);
    copy_to_staging(staged[STAGED_K], k, packed.keys);
    copy_to_staging(staged[STAGED_V], v, packed.keys);
    if (get_global_thread_index() > 0)
        return;
    packed.queries.write_counts(staged[STAGED_QUERY_COUNTS]);
    packed.keys.write_counts(staged[STAGED_KEY_COUNTS]);
    packed.queries.write_offsets(staged[STAGED_Q_OFFSETS], staged[STAGED_Q]);
    packed.keys.write_offsets(staged[STAGED_KV_OFFSETS], staged[STAGED_K]);
    packed.queries.write_offsets(staged[STAGED_LSE_OFFSETS], staged[STAGED_LSE]);
}

/* A group of LANES threads handles one head of one staged query, each at most one vector. */
struct HeadLane {
    static constexpr int LANES = FLASH_MAX_HEAD_DIM / Bf16Format::WIDTH;
    int64_t row, source_row, head, col;
    bool is_first, has_vector;

    __device__ explicit HeadLane(const StagedBatch &packed) {
        int64_t index = get_global_thread_index() / LANES,
                head_offset = threadIdx.x % LANES * Bf16Format::WIDTH;
        row = index / packed.staging.heads;
        source_row = packed.queries.get_source_row(row);
        head = index - row * packed.staging.heads;
        col = head * packed.staging.head_dim + head_offset;
        is_first = head_offset == 0;
        has_vector = head_offset < packed.staging.head_dim;
    }
};

__global__ void merge_staged_kernel(StagedBatch packed, Tensor out, Tensor lse) {
    HeadLane lane(packed);
    bool is_active = lane.source_row >= 0 && lane.has_vector;
    float old_lse = is_active ? get_element<float>(lse, lane.source_row, lane.head) : 0;
    __syncwarp(); /* all of a head's lanes read what the first overwrites */
    if (!is_active)
        return;
    SoftmaxMerge merge = compute_softmax_merge(
        old_lse, get_element<float>(packed.staging.tensors[STAGED_LSE], lane.row, lane.head), 1);
    auto values =
        Bf16Format::load(packed.staging.tensors[STAGED_OUT], lane.row, lane.col) * merge.new_weight;
    if (merge.old_weight > 0)
        values =
            values + Bf16Format::fp32().load(out, lane.source_row, lane.col) * merge.old_weight;
    Bf16Format::fp32().store(out, lane.source_row, lane.col, values);
    if (lane.is_first)
        get_element<float>(lse, lane.source_row, lane.head) = merge.lse;
}

/* cuDNN's backward pass takes the forward output, but uses it only for the softmax delta, its dot
 * product with dout. The rank may not have that output, but always has delta. So the staged output
 * is dout * delta / |dout|^2, whose dot product with dout is the same. */
__global__ void stage_gradient_kernel(StagedBatch packed, Tensor dout, Tensor lse,
                                      Tensor softmax_delta) {
    const Tensor *staged = packed.staging.tensors;
    HeadLane lane(packed);
    bool is_valid = lane.source_row >= 0;
    auto gradient = is_valid && lane.has_vector ? Bf16Format::load(dout, lane.source_row, lane.col)
                                                : Bf16Format::zeros();

    /* Gradients can be so small that their squares are zero. */
    float max_magnitude = FLT_MIN;
    for (float value : gradient.elements)
        max_magnitude = fmaxf(max_magnitude, fabsf(value));
    max_magnitude = reduce_across_lanes<HeadLane::LANES>(max_magnitude, MaxOp());
    auto direction = gradient * (1 / max_magnitude);
    float squared_norm =
        reduce_across_lanes<HeadLane::LANES>((direction * direction).sum(), SumOp());

    if (!lane.has_vector || lane.row >= packed.queries.get_row_count() + STAGING_PADDING_ROWS)
        return;
    float scale = squared_norm > 0 ? get_element<float>(softmax_delta, lane.source_row, lane.head) /
                                         max_magnitude / squared_norm
                                   : 0;
    Bf16Format::store(staged[STAGED_DOUT], lane.row, lane.col, gradient);
    Bf16Format::store(staged[STAGED_OUT], lane.row, lane.col, direction * scale);
    if (!lane.is_first)
        return;
    get_element<float>(staged[STAGED_LSE], lane.row, lane.head) =
        is_valid ? get_element<float>(lse, lane.source_row, lane.head) : 0;
    get_element<float>(staged[STAGED_SOFTMAX_DELTA], lane.row, lane.head) = 0;
}

__device__ void add_from_staging(Tensor block, Tensor staged, const VarlenPacking &packing) {
    for_thread_staged_vector(packing, 0, staged.cols,
                             [&](int64_t row, int64_t destination_row, int64_t col) {
                                 Bf16Format::fp32().add_to(block, destination_row, col,
                                                           Bf16Format::load(staged, row, col));
                             });
}

__global__ void add_staged_kernel(StagedBatch packed, Tensor dq, Tensor dk, Tensor dv) {
    add_from_staging(dq, packed.staging.tensors[STAGED_DQ], packed.queries);
    add_from_staging(dk, packed.staging.tensors[STAGED_DK], packed.keys);
    add_from_staging(dv, packed.staging.tensors[STAGED_DV], packed.keys);
}

/* One of `count` equal column ranges of a tensor: the heads of one cuDNN call. */
struct HeadSplit {
    int64_t index, count;

    Tensor slice(Tensor tensor) const {
        return slice_columns(tensor, index * (tensor.cols / count), tensor.cols / count);
    }
};

void run_cudnn(Device *device, Pass pass, const VarlenBatch &batch, const StagedBatch &packed,
               float scale) {
    Cudnn *cudnn = get_gpu(device)->cudnn;
    cudnn_run_attention(cudnn, pass, batch.shape, &packed.staging, scale);
    if (cudnn_get_error(cudnn))
        (void)cudaGetLastError(); /* or our next launch would seem to have failed */
}

template <class Function>
void for_each_head_split(Device *device, const StagedBatch &packed, AttentionParams attention,
                         Function function) {
    int64_t split_count = attention.q.cols / packed.staging.tensors[STAGED_Q].cols;
    for (int64_t index = 0; index < split_count; index++) {
        HeadSplit split = {index, split_count};
        launch_per_vector<Bf16Format>(
            device, stage_inputs_kernel, 1, packed.get_element_count(STAGING_PADDING_ROWS), packed,
            split.slice(attention.q), split.slice(attention.k), split.slice(attention.v));
        function(split);
    }
}

} // namespace

bool can_stage(const Device *device, AttentionParams attention, Tensors others) {
    Staging staging = staging_allocate_buffers(get_gpu(device)->attention_shape, nullptr);
    int64_t split_count = attention.k.cols / staging.tensors[STAGED_K].cols;
    for (Tensors tensors : {others, {attention.q, attention.k, attention.v}})
        for (Tensor tensor : tensors)
            if (!is_vector_aligned(tensor, Bf16Format::WIDTH))
                return false;
    return attention.q.type == BF16 && attention.head_dim == staging.head_dim &&
           attention.q.cols == split_count * staging.tensors[STAGED_Q].cols &&
           attention.k.cols == split_count * staging.tensors[STAGED_K].cols;
}

void staged_attention_forward(Device *device, Tensor partial, Tensor lse, AttentionParams attention,
                              const VarlenBatch &batch) {
    StagedBatch packed(device, batch);
    for_each_head_split(device, packed, attention, [&](HeadSplit split) {
        run_cudnn(device, PASS_FORWARD, batch, packed, attention.scale);
        launch_per_item<HeadLane::LANES>(device, merge_staged_kernel,
                                         packed.queries.get_row_count() * packed.staging.heads,
                                         packed, split.slice(partial), split.slice(lse));
    });
}

void staged_attention_backward(Device *device, AttentionGradients gradients,
                               AttentionParams attention, const VarlenBatch &batch) {
    StagedBatch packed(device, batch);
    for_each_head_split(device, packed, attention, [&](HeadSplit split) {
        launch_per_item<HeadLane::LANES>(
            device, stage_gradient_kernel,
            (packed.queries.get_row_count() + STAGING_PADDING_ROWS) * packed.staging.heads, packed,
            split.slice(gradients.dout), split.slice(gradients.lse),
            split.slice(gradients.softmax_delta));
        run_cudnn(device, PASS_BACKWARD, batch, packed, attention.scale);
        launch_per_vector<Bf16Format>(device, add_staged_kernel, 1, packed.get_element_count(0),
                                      packed, split.slice(gradients.dq), split.slice(gradients.dk),
                                      split.slice(gradients.dv));
    });
}

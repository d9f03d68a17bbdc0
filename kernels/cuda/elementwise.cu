/* Kernels in which a thread reads and writes only its own vector. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

template <class F> __global__ void fill_kernel(Tensor out, float value) {
    for_thread_vector<F>(out.rows, out.cols, [&](auto format, int64_t row, int64_t col) {
        format.store(out, row, col, format.zeros().map([&](float) { return value; }));
    });
}

template <class F> __global__ void add_kernel(Tensor out, Tensor a, Tensor b) {
    for_thread_vector<F>(out.rows, out.cols, [&](auto format, int64_t row, int64_t col) {
        auto result = format.load_any(a, row, col);
        if (b.data)
            result = result + format.load_any(b, row, col);
        format.store(out, row, col, result);
    });
}

__global__ void rope_angles_kernel(Tensor angles, Tensor positions, Tensor frequencies,
                                   float scale) {
    int64_t half = frequencies.cols;
    for_thread_vector<VectorFormat<float, 1>>(
        angles.rows, half, [&](auto, int64_t row, int64_t col) {
            double sine, cosine;
            sincos(get_element<int32_t>(positions, row) * get_element<double>(frequencies, 0, col),
                   &sine, &cosine);
            get_element<float>(angles, row, col) = static_cast<float>(cosine) * scale;
            get_element<float>(angles, row, half + col) = static_cast<float>(sine) * scale;
        });
}

/* A thread takes a vector from the first half of a head, and its partner from the second. */
template <class F> __global__ void rope_kernel(Tensor out, Tensor x, Tensor angles, float sign) {
    int64_t half = angles.cols / 2;
    for_thread_vector<F>(x.rows, x.cols / 2, [&](auto format, int64_t row, int64_t pair) {
        int64_t angle = pair % half, col = 2 * pair - angle;
        auto cosine = format.fp32().load(angles, row, angle);
        auto sine = format.fp32().load(angles, row, half + angle) * sign;
        auto first = format.load_any(x, row, col), second = format.load_any(x, row, half + col);
        format.store(out, row, col, first * cosine - second * sine);
        format.store(out, row, half + col, second * cosine + first * sine);
    });
}

template <int N> __device__ FloatVector<N> sigmoid(FloatVector<N> x) {
    return x.map([](float value) { return 1 / (1 + expf(-value)); });
}

template <class F> __global__ void swiglu_forward_kernel(Tensor hidden, Tensor gate_up) {
    for_thread_vector<F>(hidden.rows, hidden.cols, [&](auto format, int64_t row, int64_t col) {
        auto gate = format.load(gate_up, row, col);
        auto up = format.load(gate_up, row, hidden.cols + col);
        format.store(hidden, row, col, gate * sigmoid(gate) * up);
    });
}

template <class F> __global__ void swiglu_backward_kernel(Tensor hidden, Tensor gate_up) {
    for_thread_vector<F>(hidden.rows, hidden.cols, [&](auto format, int64_t row, int64_t col) {
        auto gate = format.load(gate_up, row, col);
        auto up = format.load(gate_up, row, hidden.cols + col);
        auto dhidden = format.load(hidden, row, col);
        auto gate_sigmoid = sigmoid(gate), silu = gate * gate_sigmoid;
        auto silu_derivative =
            gate_sigmoid.zip(silu, [](float s, float y) { return s + y * (1 - s); });
        format.store(hidden, row, col, silu * up);
        format.store(gate_up, row, col, dhidden * up * silu_derivative);
        format.store(gate_up, row, hidden.cols + col, dhidden * silu);
    });
}

template <class F, UpdateRule RULE, int STATE_COUNT>
__global__ void weight_update_kernel(WeightUpdate update) {
    for_thread_vector<F>(1, update.weight.cols, [&](auto format, int64_t row, int64_t col) {
        auto gradient = format.load(update.gradient, row, col) * update.gradient_scale;
        auto weight = format.load(update.weight, row, col);
        decltype(weight) states[MAX_UPDATE_STATES];
        for (int state = 0; state < STATE_COUNT; state++)
            states[state] = format.load(update.states[state], row, col);
        for (int i = 0; i < format.WIDTH; i++) {
            UpdateElement updated = {weight[i], {}};
            for (int state = 0; state < STATE_COUNT; state++)
                updated.states[state] = states[state][i];
            updated = update_element(RULE, updated, gradient[i], update.coefficients);
            weight[i] = updated.weight;
            for (int state = 0; state < STATE_COUNT; state++)
                states[state][i] = updated.states[state];
        }
        for (int state = 0; state < STATE_COUNT; state++)
            format.store(update.states[state], row, col, states[state]);
        format.store(update.weight, row, col, weight);
        if (update.bf16_weight.data)
            format.store_any(update.bf16_weight, row, col, weight);
    });
}

} // namespace

void cuda_fill_tensor(Device *device, Tensor out, float value) {
    if (tensor_is_contiguous(out))
        out = flatten_to_row(out);
    auto run = [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, fill_kernel<F>, out.rows, out.cols, out, value);
    };
    if (out.type == FP64)
        dispatch_format_as<double>({out}, run);
    else
        visit_format({out}, run);
}

void cuda_add_tensors(Device *device, Tensor out, Tensor a, Tensor b) {
    if (tensor_is_contiguous(out) && tensor_is_contiguous(a) && tensor_is_contiguous(b))
        out = flatten_to_row(out), a = flatten_to_row(a), b = flatten_to_row(b);
    visit_format({out, a, b}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, add_kernel<F>, out.rows, out.cols, out, a, b);
    });
}

void cuda_compute_rope_cos_sin(Device *device, Tensor angles, Tensor positions, Tensor frequencies,
                               float scale) {
    launch_per_vector<VectorFormat<float, 1>>(device, rope_angles_kernel, angles.rows,
                                              frequencies.cols, angles, positions, frequencies,
                                              scale);
}

void cuda_apply_rope(Device *device, Tensor out, Tensor x, Tensor angles, float sign) {
    int64_t half = angles.cols / 2;
    visit_format({out, slice_from_column(out, half), x, slice_from_column(x, half), angles},
                 [&](auto format) {
                     using F = decltype(format);
                     launch_per_vector<F>(device, rope_kernel<F>, x.rows, x.cols / 2, out, x,
                                          angles, sign);
                 });
}

void cuda_swiglu_forward(Device *device, Tensor hidden, Tensor gate_up) {
    visit_format({hidden, gate_up, slice_from_column(gate_up, hidden.cols)}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, swiglu_forward_kernel<F>, hidden.rows, hidden.cols, hidden,
                             gate_up);
    });
}

void cuda_swiglu_backward(Device *device, Tensor hidden, Tensor gate_up) {
    visit_format({hidden, gate_up, slice_from_column(gate_up, hidden.cols)}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, swiglu_backward_kernel<F>, hidden.rows, hidden.cols, hidden,
                             gate_up);
    });
}

void cuda_apply_weight_update(Device *device, WeightUpdate update) {
    static_assert(MAX_UPDATE_STATES == 2, "the lists below name each state");
    for (Tensor *tensor : {&update.weight, &update.states[0], &update.states[1], &update.gradient,
                           &update.bf16_weight})
        *tensor = flatten_to_row(*tensor);
    Tensors all = {update.weight, update.states[0], update.states[1], update.gradient,
                   update.bf16_weight};
    dispatch_format_as<float>(all, [&](auto format) {
        using F = decltype(format);
#define LIST_KERNEL(rule, function, state_count) weight_update_kernel<F, rule, state_count>,
        void (*const kernels[])(WeightUpdate) = {FOR_EACH_UPDATE_RULE(LIST_KERNEL)};
        launch_per_vector<F>(device, kernels[update.rule], 1, update.weight.cols, update);
    });
}

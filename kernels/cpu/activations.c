/* The activation functions of the FFN. */
#include "kernels/cpu/scalar_math.h"

typedef struct {
    Tensor hidden, gate_up;
} SwigluArgs;

INLINE void swiglu_forward_range(const SwigluArgs *args, ThreadRange range) {
    int64_t width = args->hidden.cols;
    for (int64_t row = range.first; row < range.end; row++) {
        void *hidden = get_row_address(args->hidden, row);
        const void *gate_up = get_row_address(args->gate_up, row);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float gate = load_float(gate_up, range.type, i);
            float up = load_float(gate_up, range.type, width + i);
            store_float(hidden, range.type, i, gate * compute_sigmoid(gate) * up);
        }
    }
}
DEFINE_LOOP(swiglu_forward_loop, swiglu_forward_range);

void cpu_swiglu_forward(Device *device, Tensor hidden, Tensor gate_up) {
    run_parallel_for(device, swiglu_forward_loop, &(SwigluArgs){hidden, gate_up},
                     get_row_loop_cost(gate_up));
}

INLINE void swiglu_backward_range(const SwigluArgs *args, ThreadRange range) {
    int64_t width = args->hidden.cols;
    for (int64_t row = range.first; row < range.end; row++) {
        void *hidden = get_row_address(args->hidden, row),
             *gate_up = get_row_address(args->gate_up, row);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float gate = load_float(gate_up, range.type, i);
            float up = load_float(gate_up, range.type, width + i);
            float dhidden = load_float(hidden, range.type, i);
            float sigmoid = compute_sigmoid(gate), silu = gate * sigmoid;
            store_float(hidden, range.type, i, silu * up);
            store_float(gate_up, range.type, i, dhidden * up * (sigmoid + silu * (1 - sigmoid)));
            store_float(gate_up, range.type, width + i, dhidden * silu);
        }
    }
}
DEFINE_LOOP(swiglu_backward_loop, swiglu_backward_range);

void cpu_swiglu_backward(Device *device, Tensor hidden, Tensor gate_up) {
    run_parallel_for(device, swiglu_backward_loop, &(SwigluArgs){hidden, gate_up},
                     get_row_loop_cost(gate_up));
}

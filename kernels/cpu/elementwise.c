/* Element-wise kernels. They partition elements, not rows, among the threads, because their tensors
 * are often one long row or column. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

static Tensor flatten_tensor(Tensor tensor) {
    return make_tensor_view(tensor.data, tensor.type, 1, get_element_count(tensor));
}

/* Contiguous elements of one row. */
typedef struct {
    int64_t row, col, count;
} RowSegment;

/* From `element` to the end of its row, or to `end` if that comes first. */
INLINE RowSegment get_row_segment(Tensor tensor, int64_t element, int64_t end) {
    int64_t col = element % tensor.cols;
    return (RowSegment){element / tensor.cols, col, min64(tensor.cols - col, end - element)};
}

typedef struct {
    Tensor out;
    float value;
} FillArgs;

INLINE void fill_range(const FillArgs *args, ThreadRange range) {
    float value = args->value;
    for (int64_t element = range.first; element < range.end;) {
        RowSegment segment = get_row_segment(args->out, element, range.end);
        if (args->out.type == FP64) {
            double *out = (double *)args->out.data + segment.row * args->out.stride + segment.col;
            for (int64_t i = 0; i < segment.count; i++)
                out[i] = value;
        } else {
            void *out = get_element_address(args->out, segment.row, segment.col);
            for (int64_t i = 0; i < segment.count; i++)
                store_float(out, range.type, i, value);
        }
        element += segment.count;
    }
}
DEFINE_LOOP(fill_loop, fill_range);

void cpu_fill_tensor(Device *device, Tensor out, float value) {
    FillArgs args = {tensor_is_contiguous(out) ? flatten_tensor(out) : out, value};
    run_parallel_for(device, fill_loop, &args, get_element_loop_cost(out));
}

typedef struct {
    Tensor out, a, b;
} AddArgs;

INLINE void add_values(void *out, DType type, const void *a, DType a_type, const void *b,
                       DType b_type, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        store_float(out, type, i, load_float(a, a_type, i) + load_float(b, b_type, i));
}

/* Each combination of types gets a loop of its own, with no test inside. */
INLINE void add_row_segment(const AddArgs *args, RowSegment segment, DType type, DType a_type) {
    void *out = get_element_address(args->out, segment.row, segment.col);
    const void *a = get_element_address(args->a, segment.row, segment.col);
    const void *b = args->b.data ? get_element_address(args->b, segment.row, segment.col) : nullptr;
    if (!b)
        convert_values(out, type, a, a_type, segment.count);
    else if (args->b.type == BF16)
        add_values(out, type, a, a_type, b, BF16, segment.count);
    else
        add_values(out, type, a, a_type, b, FP32, segment.count);
}

INLINE void add_range(const AddArgs *args, ThreadRange range) {
    for (int64_t element = range.first; element < range.end;) {
        RowSegment segment = get_row_segment(args->out, element, range.end);
        if (args->a.type == BF16)
            add_row_segment(args, segment, range.type, BF16);
        else
            add_row_segment(args, segment, range.type, FP32);
        element += segment.count;
    }
}
DEFINE_LOOP(add_loop, add_range);

void cpu_add_tensors(Device *device, Tensor out, Tensor a, Tensor b) {
    AddArgs args = {out, a, b};
    if (tensor_is_contiguous(out) && tensor_is_contiguous(a) && tensor_is_contiguous(b))
        args = (AddArgs){flatten_tensor(out), flatten_tensor(a), flatten_tensor(b)};
    run_parallel_for(device, add_loop, &args, get_element_loop_cost(out));
}

/* The order of the loads decides which products GCC fuses, and so the last bit of the result. */
INLINE void update_element_at(const WeightUpdate *update, UpdateRule rule, int state_count,
                              DType type, int64_t i) {
    float gradient = load_float(update->gradient.data, FP32, i) * update->gradient_scale;
    UpdateElement element = {.weight = load_float(update->weight.data, FP32, i)};
    for (int state = 0; state < state_count; state++)
        element.states[state] = load_float(update->states[state].data, FP32, i);
    element = update_element(rule, element, gradient, update->coefficients);
    for (int state = 0; state < state_count; state++)
        store_float(update->states[state].data, FP32, i, element.states[state]);
    store_float(update->weight.data, FP32, i, element.weight);
    if (type == BF16)
        store_float(update->bf16_weight.data, BF16, i, element.weight);
}

/* range.type is bf16 if update.bf16_weight is present. `update` is a copy, which the loop's stores
 * cannot alias. */
INLINE void update_elements(WeightUpdate update, UpdateRule rule, int state_count,
                            ThreadRange range) {
#pragma omp simd
    for (int64_t i = range.first; i < range.end; i++)
        update_element_at(&update, rule, state_count, range.type, i);
}

INLINE void weight_update_range(const WeightUpdate *update, ThreadRange range) {
#define RUN_UPDATE_RULE(name, function, state_count)                                               \
    if (update->rule == (name))                                                                    \
        update_elements(*update, name, state_count, range);
    FOR_EACH_UPDATE_RULE(RUN_UPDATE_RULE)
}
DEFINE_LOOP(weight_update_loop, weight_update_range);

void cpu_apply_weight_update(Device *device, WeightUpdate update) {
    Tensor last_written = update.bf16_weight.data ? update.bf16_weight : update.weight;
    run_parallel_for(device, weight_update_loop, &update, get_element_loop_cost(last_written));
}

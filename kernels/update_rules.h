/* The optimizers' element-wise update rules, each defined once for both backends, and the kernel
 * that applies them. The conventions of kernels.h apply. To add a rule, write its function below
 * and list it in FOR_EACH_UPDATE_RULE. */
#pragma once

#include "kernels/device.h"

#include <math.h>

/* X(rule, function, number of state tensors) */
#define FOR_EACH_UPDATE_RULE(X) X(UPDATE_RULE_ADAMW, update_adamw, 2)

#define ENUMERATE_UPDATE_RULE(rule, function, state_count) rule,
typedef enum { FOR_EACH_UPDATE_RULE(ENUMERATE_UPDATE_RULE) } UpdateRule;

constexpr int MAX_UPDATE_STATES = 2;

/* A rule ignores the members that it does not use. */
typedef struct {
    float lr, beta1, beta2, epsilon, weight_decay;
    float bias_correction1, bias_correction2; /* 1 - beta^t in update t, which counts from 1 */
} UpdateCoefficients;

/* The tensors are contiguous and have one shape. */
typedef struct {
    UpdateRule rule;
    Tensor weight;                    /* fp32, updated in place */
    Tensor states[MAX_UPDATE_STATES]; /* fp32, updated in place; as many as `rule` has */
    Tensor bf16_weight;               /* optional: bf16 = the new weight */
    Tensor gradient;                  /* fp32; the rule receives gradient * gradient_scale */
    float gradient_scale;
    UpdateCoefficients coefficients;
} WeightUpdate;

/* Applies update.rule to every element. */
void apply_weight_update(Device *device, WeightUpdate update);

static inline int get_update_state_count(UpdateRule rule) {
#define LIST_STATE_COUNT(rule, function, state_count) state_count,
    static const int STATE_COUNTS[] = {FOR_EACH_UPDATE_RULE(LIST_STATE_COUNT)};
    return STATE_COUNTS[rule];
}

/* A rule is inlined into a vectorised CPU loop or a CUDA kernel, so it calls only functions with
 * this attribute, and those of <math.h> that are one instruction. */
#ifdef __CUDACC__
#define ELEMENT_FUNCTION static __device__ __forceinline__
#else
#define ELEMENT_FUNCTION static inline __attribute__((always_inline))
#endif

/* One element of a weight and of each of its states. */
typedef struct {
    float weight, states[MAX_UPDATE_STATES];
} UpdateElement;

/* beta * average + (1 - beta) * value. The two forms differ in rounding, and each backend keeps its
 * own so that runs stay reproducible across releases. Only the CUDA backend is C++. */
ELEMENT_FUNCTION float update_moving_average(float average, float value, float beta) {
#ifdef __cplusplus
    return average + (value - average) * (1 - beta);
#else
    return beta * average + (1 - beta) * value;
#endif
}

/* As torch.optim.AdamW. The states are the moments m and v. */
ELEMENT_FUNCTION UpdateElement update_adamw(UpdateElement element, float gradient,
                                            UpdateCoefficients c) {
    float decay = 1 - c.lr * c.weight_decay, step_size = c.lr / c.bias_correction1;
    float rms_correction = 1 / sqrtf(c.bias_correction2);
    float m = update_moving_average(element.states[0], gradient, c.beta1);
    float v = c.beta2 * element.states[1] + (1 - c.beta2) * gradient * gradient;
    float weight = element.weight * decay - step_size * m / (sqrtf(v) * rms_correction + c.epsilon);
    return (UpdateElement){weight, {m, v}};
}

/* The backends pass a constant `rule`, so no branch is left in their loops. */
ELEMENT_FUNCTION UpdateElement update_element(UpdateRule rule, UpdateElement element,
                                              float gradient, UpdateCoefficients coefficients) {
#define CALL_UPDATE_RULE(name, function, state_count)                                              \
    case name:                                                                                     \
        return function(element, gradient, coefficients);
    switch (rule) { FOR_EACH_UPDATE_RULE(CALL_UPDATE_RULE) }
    __builtin_unreachable();
}

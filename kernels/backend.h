/* The interface that a backend implements, generated from the kernel table in kernels.h. kernels.c,
 * heads.c and experts.c check the arguments and skip empty calls first, so a backend receives only
 * valid, nonempty ones. */
#pragma once

#include "kernels/experts.h"
#include "kernels/heads.h"
#include "kernels/kernels.h"
#include "kernels/runtime.h"

/* c (m, n) = or += op(a) (m, k) op(b) (k, n). a and b are of one type; c is of that type or fp32,
 * and always fp32 with `accumulate`. At most one operand is transposed. */
typedef struct {
    Tensor c, a, b;
    bool transpose_a, transpose_b, accumulate;
} Gemm;

/* The GEMM of one group of `grouped`. It has `rows` of the two activations, and the group's slice
 * of the third tensor, which is the weight b, or with transpose_a the weight gradient c. */
static inline Gemm get_group_gemm(Gemm grouped, int64_t group_count, int64_t group, Range rows) {
    Tensor *weight = grouped.transpose_a ? &grouped.c : &grouped.b,
           *other = grouped.transpose_a ? &grouped.b : &grouped.c;
    *weight = slice_tensor(*weight, group_count, group);
    *other = slice_rows(*other, rows.first, rows.count);
    grouped.a = slice_rows(grouped.a, rows.first, rows.count);
    return grouped;
}

/* Added to a sum of a router's scores before dividing by it. */
#define SCORE_EPSILON 1e-20F

/* For the rows of FOR_EACH_KERNEL: `(Tensor x)` becomes `(Device *device, Tensor x)`. */
#define KERNEL_PARAMETERS(...) (Device * device, __VA_ARGS__)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator */
#define DECLARE_KERNEL_POINTER(name, parameters, bytes) void(*name) KERNEL_PARAMETERS parameters;
typedef struct Kernels {
    FOR_EACH_KERNEL(DECLARE_KERNEL_POINTER)
} Kernels;

/* Each fills in a zeroed Device. Where there is no usable GPU, or the build has no CUDA, cuda_open
 * returns false and leaves the reason in `description`. */
void cpu_open(Device *device, DeviceRequest request);
bool cuda_open(Device *device, DeviceRequest request);

/* One line for --version. The caller frees it. */
char *describe_cpu_backend(void);
char *describe_cuda_backend(void);

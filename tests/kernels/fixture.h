/* The fixture for one run of one kernel case. It owns the case's tensors and host arrays, and
 * accesses device memory only through device_write and device_read.
 *
 * Every tensor lies between guards of signalling NaN, which corrupt a result if read and change if
 * added to. At the end, every byte that the case has not read as a result must be unchanged:
 * guards, row padding, and inputs. */
#pragma once

#include "kernels/kernels.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

typedef enum {
    CONTIGUOUS,
    STRIDED,    /* rows with gaps, each 16-byte aligned however long it is */
    MISALIGNED, /* aligned only to an element, with an odd stride where one is allowed */
} TensorLayout;

typedef enum {
    CAUSAL,
    DOCUMENTS,
    WINDOW,
    STRIPED,
    PADDED,
    UNMASKED,
    ALL_MASKED,
    LONG_THEN_SHORT,
    LISTED
} Mask;

/* The distribution of a router's logits. SKEWED sends every token to the same experts. */
typedef enum { RANDOM, ZEROS, TIED, SKEWED, WITH_NANS } RouterDistribution;

/* A case reads only the members that apply to it. */
typedef struct {
    int64_t rows, cols;
    int64_t depth;      /* a third dimension: a GEMM's k, a table's rows or head_dim */
    int64_t part_count; /* of the keys, the vocabulary or the micro-batch; 0 means 1 */
    int64_t keys, heads, kv_heads, head_dim, window;
    int64_t experts, top_k;
    int64_t padding; /* the last rows, which go to no expert */
    Mask mask;
    const int32_t *key_ranges; /* of a LISTED mask */
    Range seeds;               /* of random masks */
    RouterDistribution router;
    double deviation; /* the standard deviation of scores or logits; 0 means 3 */
    float scale;      /* of attention scores; 0 means 1 / sqrt(head_dim) */
} CaseParams;

typedef struct {
    Device *device;
    CaseParams shape;
    DType type; /* of activations */
    TensorLayout layout;
    int64_t address_offset; /* added to every tensor's address, in elements */

    uint64_t random_counter; /* of random numbers */
    uint64_t digest;         /* of the bits of every result so far */
    struct Buffer *buffers;
    struct HostArray *arrays;
} KernelFixture;

/* Fails the test if anything but the results has changed. */
void fixture_expect_unmodified(KernelFixture *fixture);
void fixture_release(KernelFixture *fixture);

/* A zeroed host array. */
double *allocate_host_array(KernelFixture *fixture, int64_t count);
/* Mean 0. */
double *make_random_array(KernelFixture *fixture, int64_t count, double deviation);
int64_t draw_integer(KernelFixture *fixture, int64_t limit);

/* New tensors, filled with NaN. A view follows fixture->layout; a contiguous one has no padding. */
Tensor allocate_view(KernelFixture *fixture, DType type, int64_t rows, int64_t cols);
Tensor allocate_contiguous(KernelFixture *fixture, DType type, int64_t rows, int64_t cols);

/* These round to the tensor's type, and return the tensor. `values` is contiguous. */
Tensor set_values(KernelFixture *fixture, Tensor tensor, const double *values);
Tensor set_all(KernelFixture *fixture, Tensor tensor, double value);
Tensor set_random(KernelFixture *fixture, Tensor tensor, double deviation);

/* A view with random values of deviation 1. */
Tensor make_random_view(KernelFixture *fixture, DType type, int64_t rows, int64_t cols);

double *read_values(KernelFixture *fixture, Tensor tensor);
/* As read_values, for a kernel's output: its contents may differ from their initial values. */
double *read_result(KernelFixture *fixture, Tensor tensor);

/* In the L2 norm. Equal infinities match, and are excluded from the norm. NaN yields NaN. */
double compute_relative_error(const double *actual, const double *expected, int64_t count);
double get_error_bound(DType type);

void expect_within(KernelFixture *fixture, const char *name, Tensor result, const double *expected,
                   double bound);
/* Within the bound of the result's own type. */
void expect_close(KernelFixture *fixture, const char *name, Tensor result, const double *expected);
void expect_exactly(KernelFixture *fixture, const char *name, Tensor result,
                    const double *expected);

#include "tests/kernels/fixture.h"

#include "base/heap.h"
#include "base/random.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

constexpr int GUARD_ELEMENTS = 256;
constexpr int SIGNALLING_NAN = 0xff81; /* in bf16, and twice over in fp32 */

typedef struct Buffer {
    struct Buffer *next;
    Tensor allocation, tensor;
    char *shadow; /* the expected contents of `allocation` */
} Buffer;

typedef struct HostArray {
    struct HostArray *next;
    double values[];
} HostArray;

double *allocate_host_array(KernelFixture *fixture, int64_t count) {
    HostArray *array = heap_allocate(1, sizeof(HostArray) + (size_t)count * sizeof(double));
    array->next = fixture->arrays;
    fixture->arrays = array;
    return array->values;
}

double *make_random_array(KernelFixture *fixture, int64_t count, double deviation) {
    double *values = allocate_host_array(fixture, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (random_uniform(1, fixture->random_counter++) - 0.5) * sqrt(12) * deviation;
    return values;
}

int64_t draw_integer(KernelFixture *fixture, int64_t limit) {
    return (int64_t)(random_bits(1, fixture->random_counter++) % (uint64_t)limit);
}

static Tensor allocate_guarded(KernelFixture *fixture, DType type, int64_t rows, int64_t cols,
                               int64_t stride) {
    int64_t start = GUARD_ELEMENTS + fixture->address_offset + (fixture->layout == MISALIGNED);
    Tensor allocation = make_tensor_view(nullptr, type, 1, start + rows * stride + GUARD_ELEMENTS);
    allocation.data = device_allocate(fixture->device, get_tensor_bytes(allocation));
    REQUIRE(allocation.data);
    uint16_t *shadow = NEW(uint16_t, get_tensor_bytes(allocation) / 2);
    for (int64_t i = 0; i < get_tensor_bytes(allocation) / 2; i++)
        shadow[i] = SIGNALLING_NAN;
    device_write(fixture->device, allocation, shadow);

    Tensor tensor = {slice_columns(allocation, start, 0).data, type, rows, cols, stride};
    Buffer *buffer = NEW(Buffer, 1);
    *buffer = (Buffer){fixture->buffers, allocation, tensor, (char *)shadow};
    fixture->buffers = buffer;
    return tensor;
}

Tensor allocate_view(KernelFixture *fixture, DType type, int64_t rows, int64_t cols) {
    /* Strides differ, so that a kernel that uses another argument's stride fails. */
    int64_t gap = 1 + draw_integer(fixture, 8);
    int64_t strides[] = {[CONTIGUOUS] = cols,
                         [STRIDED] = round_up(cols, 8) + 8 * gap,
                         [MISALIGNED] = (cols + 2 * gap) | 1};
    return allocate_guarded(fixture, type, rows, cols, strides[fixture->layout]);
}

Tensor allocate_contiguous(KernelFixture *fixture, DType type, int64_t rows, int64_t cols) {
    return allocate_guarded(fixture, type, rows, cols, cols);
}

/* All the memory from a tensor's first element to its last. */
static Tensor get_extent(Tensor tensor) {
    int64_t count = tensor.rows > 0 ? (tensor.rows - 1) * tensor.stride + tensor.cols : 0;
    return make_tensor_view(tensor.data, tensor.type, 1, count);
}

/* The caller frees it. */
static char *download_tensor(KernelFixture *fixture, Tensor tensor) {
    char *bytes = NEW(char, get_tensor_bytes(get_extent(tensor)));
    device_read(fixture->device, bytes, get_extent(tensor));
    return bytes;
}

/* Copies the tensor's rows from `bytes`, a copy of its extent, into the expected contents. */
static void update_shadow(KernelFixture *fixture, Tensor tensor, const char *bytes) {
    int64_t size = get_dtype_bytes(tensor.type);
    for (Buffer *buffer = fixture->buffers; buffer; buffer = buffer->next) {
        uintptr_t offset = (uintptr_t)tensor.data - (uintptr_t)buffer->allocation.data;
        if (offset >= (uintptr_t)get_tensor_bytes(buffer->allocation))
            continue;
        for (int64_t row = 0; row < tensor.rows; row++)
            memcpy(buffer->shadow + offset + row * tensor.stride * size,
                   bytes + row * tensor.stride * size, (size_t)(tensor.cols * size));
    }
}

static void encode_element(void *bytes, DType type, int64_t index, double value) {
    if (type == FP32)
        ((float *)bytes)[index] = (float)value;
    else if (type == BF16)
        ((uint16_t *)bytes)[index] = float_to_bf16((float)value);
    else if (type == INT32)
        ((int32_t *)bytes)[index] = (int32_t)value;
    else
        ((double *)bytes)[index] = value;
}

static double decode_element(const void *bytes, DType type, int64_t index) {
    if (type == FP32)
        return ((const float *)bytes)[index];
    if (type == BF16)
        return bf16_to_float(((const uint16_t *)bytes)[index]);
    return type == INT32 ? ((const int32_t *)bytes)[index] : ((const double *)bytes)[index];
}

Tensor set_values(KernelFixture *fixture, Tensor tensor, const double *values) {
    char *bytes = download_tensor(fixture, tensor);
    for (int64_t row = 0; row < tensor.rows; row++)
        for (int64_t col = 0; col < tensor.cols; col++)
            encode_element(bytes, tensor.type, row * tensor.stride + col,
                           values[row * tensor.cols + col]);
    device_write(fixture->device, get_extent(tensor), bytes);
    update_shadow(fixture, tensor, bytes);
    free(bytes);
    return tensor;
}

Tensor set_all(KernelFixture *fixture, Tensor tensor, double value) {
    double *values = allocate_host_array(fixture, get_element_count(tensor));
    for (int64_t i = 0; i < get_element_count(tensor); i++)
        values[i] = value;
    return set_values(fixture, tensor, values);
}

Tensor set_random(KernelFixture *fixture, Tensor tensor, double deviation) {
    return set_values(fixture, tensor,
                      make_random_array(fixture, get_element_count(tensor), deviation));
}

Tensor make_random_view(KernelFixture *fixture, DType type, int64_t rows, int64_t cols) {
    return set_random(fixture, allocate_view(fixture, type, rows, cols), 1);
}

static double *decode_rows(KernelFixture *fixture, Tensor tensor, const char *bytes) {
    double *values = allocate_host_array(fixture, get_element_count(tensor));
    for (int64_t row = 0; row < tensor.rows; row++)
        for (int64_t col = 0; col < tensor.cols; col++)
            values[row * tensor.cols + col] =
                decode_element(bytes, tensor.type, row * tensor.stride + col);
    return values;
}

double *read_values(KernelFixture *fixture, Tensor tensor) {
    char *bytes = download_tensor(fixture, tensor);
    double *values = decode_rows(fixture, tensor, bytes);
    free(bytes);
    return values;
}

double *read_result(KernelFixture *fixture, Tensor tensor) {
    char *bytes = download_tensor(fixture, tensor);
    update_shadow(fixture, tensor, bytes);
    double *values = decode_rows(fixture, tensor, bytes);
    free(bytes);
    for (int64_t i = 0; i < get_element_count(tensor); i++) {
        uint64_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        fixture->digest = random_bits(fixture->digest, bits);
    }
    return values;
}

double compute_relative_error(const double *actual, const double *expected, int64_t count) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < count; i++) {
        if (actual[i] != expected[i])
            error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
        if (!isinf(expected[i]))
            norm += expected[i] * expected[i];
    }
    return error == 0 ? 0 : sqrt(error / norm);
}

double get_error_bound(DType type) { return type == BF16 ? 1e-2 : 1e-5; }

void expect_within(KernelFixture *fixture, const char *name, Tensor result, const double *expected,
                   double bound) {
    const double *actual = read_result(fixture, result);
    double error = compute_relative_error(actual, expected, get_element_count(result));
    if (error <= bound)
        return;
    int64_t worst_index = 0;
    double max_value = 0;
    for (int64_t i = 0; i < get_element_count(result) && !isnan(max_value); i++) {
        double difference = actual[i] == expected[i] ? 0 : fabs(actual[i] - expected[i]);
        if (isnan(difference) || difference > max_value) {
            max_value = difference;
            worst_index = i;
        }
    }
    fail_msg("%s has relative error %.3g, above %g; row %" PRId64 ", column %" PRId64
             " is %.9g, expected %.9g",
             name, error, bound, worst_index / result.cols, worst_index % result.cols,
             actual[worst_index], expected[worst_index]);
}

void expect_close(KernelFixture *fixture, const char *name, Tensor result, const double *expected) {
    expect_within(fixture, name, result, expected, get_error_bound(result.type));
}

void expect_exactly(KernelFixture *fixture, const char *name, Tensor result,
                    const double *expected) {
    expect_within(fixture, name, result, expected, 0);
}

/* An offset in `allocation`, or -1. */
static int64_t find_first_changed_byte(KernelFixture *fixture, const Buffer *buffer) {
    char *bytes = download_tensor(fixture, buffer->allocation);
    int64_t changed = -1;
    if (memcmp(bytes, buffer->shadow, (size_t)get_tensor_bytes(buffer->allocation)) != 0)
        for (changed = 0; bytes[changed] == buffer->shadow[changed];)
            changed++;
    free(bytes);
    return changed;
}

void fixture_expect_unmodified(KernelFixture *fixture) {
    for (const Buffer *buffer = fixture->buffers; buffer; buffer = buffer->next) {
        int64_t changed = find_first_changed_byte(fixture, buffer);
        Tensor tensor = buffer->tensor;
        int64_t start = (char *)tensor.data - (char *)buffer->allocation.data;
        if (changed >= 0)
            fail_msg("unexpected write at byte %" PRId64 " of a %s tensor (%" PRId64 ", %" PRId64
                     ") with stride %" PRId64,
                     changed - start, get_dtype_name(tensor.type), tensor.rows, tensor.cols,
                     tensor.stride);
    }
}

void fixture_release(KernelFixture *fixture) {
    stream_synchronize(fixture->device, fixture->device->compute);
    while (fixture->buffers) {
        Buffer *buffer = fixture->buffers;
        fixture->buffers = buffer->next;
        device_release(fixture->device, buffer->allocation.data);
        free(buffer->shadow);
        free(buffer);
    }
    while (fixture->arrays) {
        HostArray *array = fixture->arrays;
        fixture->arrays = array->next;
        free(array);
    }
}

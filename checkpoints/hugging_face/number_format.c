#include "checkpoints/hugging_face/number_format.h"

#include "base/tensor.h"

#include <math.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

constexpr int FP16_SIGN = 0x8000;
constexpr int FP16_INFINITY = 0x7c00;
constexpr int BF16_INFINITY = 0x7f80;

NumberFormatInfo get_number_format_info(NumberFormat format) {
    static const NumberFormatInfo formats[] = {[FORMAT_FP32] = {"fp32", "float32", "F32", 4},
                                               [FORMAT_BF16] = {"bf16", "bfloat16", "BF16", 2},
                                               [FORMAT_FP16] = {"fp16", "float16", "F16", 2}};
    return formats[format];
}

NumberFormat find_number_format(const char *name) {
    for (NumberFormat format = 0; format < NUMBER_FORMAT_COUNT; format++) {
        NumberFormatInfo info = get_number_format_info(format);
        if (!strcmp(name, info.name) || !strcmp(name, info.torch_name) ||
            !strcmp(name, info.safetensors_name))
            return format;
    }
    return NUMBER_FORMAT_COUNT;
}

/* Without F16C, each conversion is a call into the compiler's runtime. */
#ifdef __x86_64__
#define WITH_F16C [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define WITH_F16C
#endif

WITH_F16C static void decode_fp16(float *output, const _Float16 *input, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        output[i] = (float)input[i];
}

WITH_F16C static void encode_fp16(_Float16 *output, const float *input, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        output[i] = (_Float16)input[i];
}

void decode_numbers(float *destination, const void *source, NumberFormat format, int64_t count) {
    const uint16_t *bf16_values = source;
    if (format == FORMAT_FP32)
        memcpy(destination, source, (size_t)count * sizeof(float));
    else if (format == FORMAT_FP16)
        decode_fp16(destination, source, count);
    else
        for (int64_t i = 0; i < count; i++)
            destination[i] = bf16_to_float(bf16_values[i]);
}

int64_t encode_numbers(void *destination, const float *source, NumberFormat format, int64_t count) {
    if (format == FORMAT_FP32) {
        memcpy(destination, source, (size_t)count * sizeof(float));
        return -1;
    }
    if (format == FORMAT_FP16)
        encode_fp16(destination, source, count);
    int infinity = format == FORMAT_BF16 ? BF16_INFINITY : FP16_INFINITY;
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits = float_to_bf16(source[i]);
        char *element = (char *)destination + i * (int64_t)sizeof bits;
        if (format == FORMAT_BF16)
            memcpy(element, &bits, sizeof bits);
        else
            memcpy(&bits, element, sizeof bits);
        if ((bits & ~FP16_SIGN) == infinity && isfinite(source[i]))
            return i;
    }
    return -1;
}

/* Converts between fp32 and the number formats of Hugging Face files. */
#pragma once

#include <stdint.h>

typedef enum { FORMAT_FP32, FORMAT_BF16, FORMAT_FP16, NUMBER_FORMAT_COUNT } NumberFormat;

typedef struct {
    const char *name, *torch_name, *safetensors_name; /* "bf16", "bfloat16", "BF16" */
    int64_t bytes;
} NumberFormatInfo;

NumberFormatInfo get_number_format_info(NumberFormat format);

/* Matches any of a format's three names. Returns NUMBER_FORMAT_COUNT if none matches. */
NumberFormat find_number_format(const char *name);

void decode_numbers(float *destination, const void *source, NumberFormat format, int64_t count);

/* Rounds to nearest even. Returns the index of a finite number that became infinite, or -1. */
int64_t encode_numbers(void *destination, const float *source, NumberFormat format, int64_t count);

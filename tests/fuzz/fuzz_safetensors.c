/* The input is an index, which may be empty, and one or two files, between separators. A header
 * length of AUTO is replaced by the actual length, so that the header can be mutated freely. */
#include "tests/fuzz/harness.h"

#include "checkpoints/hugging_face/safetensors.h"

#include <unistd.h>

#define SEPARATOR "<next>"
#define AUTO "auto    "
#define JSON(...) #__VA_ARGS__

// clang-format off
#define FIRST AUTO JSON({"__metadata__":{"format":"pt"},                                           \
    "a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},                                        \
    "b":{"dtype":"BF16","shape":[2],"data_offsets":[8,12]}}) "\n0123456789ab"
#define SECOND AUTO JSON({"c":{"dtype":"F16","shape":[1,2,2],"data_offsets":[0,8]},                \
    "d":{"dtype":"F16","shape":[0],"data_offsets":[8,8]}}) "\n01234567"
#define INDEX JSON({"metadata":{"total_size":20},                                                  \
    "weight_map":{"a":"1.safetensors","b":"1.safetensors","c":"2.safetensors"}})
// clang-format on

static void make_seeds(void) {
    add_seed(make_text_input(SEPARATOR FIRST));
    add_seed(make_text_input(SEPARATOR SECOND));
    add_seed(make_text_input(INDEX SEPARATOR FIRST SEPARATOR SECOND));
    add_seed((Input){SEPARATOR "\2\0\0\0\0\0\0\0{}", sizeof SEPARATOR + 9});
}

/* With AUTO, the header ends at the first newline. */
static void write_weights(const char *path, Input content) {
    Input file = {}, rest = content;
    input_append(&file, content.data, content.bytes);
    int64_t length = input_take_until(&rest, "\n").bytes + 1 - (int64_t)sizeof length;
    if (content.bytes >= (int64_t)sizeof length && memcmp(content.data, AUTO, sizeof length) == 0)
        memcpy((char *)file.data, &length, sizeof length);
    write_file(path, file);
    free((char *)file.data);
}

static void read_every_tensor(void *tensors) {
    const SafeTensors *tensor_set = tensors;
    for (const SafeTensor *tensor = tensor_set->tensors;
         tensor < tensor_set->tensors + tensor_set->count; tensor++) {
        REQUIRE(safetensors_find(tensor_set, tensor->name) == tensor);
        uint64_t element_count = 1;
        for (int i = 0; i < tensor->shape.dimension_count; i++) {
            REQUIRE(tensor->shape.sizes[i] >= 0);
            element_count *= (uint64_t)tensor->shape.sizes[i];
        }
        int64_t count = (int64_t)element_count;
        float *values = NEW(float, count);
        safetensors_read(values, tensor, count, (TensorRegion){{0, 1}, {0, count}});
        free(values);
    }
}

static void run_input(Input input) {
    Input index = input_take_until(&input, SEPARATOR);
    write_file(SHARD_INDEX, index);
    if (index.bytes > 0)
        unlink(SINGLE_FILE);
    write_weights(index.bytes > 0 ? "1.safetensors" : SINGLE_FILE,
                  input_take_until(&input, SEPARATOR));
    write_weights("2.safetensors", input);
    SafeTensors tensor_set = safetensors_open(".");
    require_accepted(read_every_tensor, &tensor_set);
    safetensors_close(&tensor_set);
}

const Target TARGET = {
    .make_seeds = make_seeds,
    .run = run_input,
    .dictionary = (const char *const[]){"../", "/", "\\u0000", "\\u001b", "-1", "0,", "1.5", "null",
                                        "[]", "{}", "4294967296", "9223372036854775807", "\"I8\"",
                                        "version ", "\xef\xbb\xbf", nullptr}};

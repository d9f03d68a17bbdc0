#include "checkpoints/hugging_face/weights.h"

#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/format.h"
#include "checkpoints/hugging_face/safetensors.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#define EMBEDDING "model.embed_tokens.weight"
#define HEAD "lm_head.weight"

constexpr int CHUNK_BYTES = 16 << 20;

/* A parameter starts at `first_row` of `tensor`, viewed as a matrix. */
typedef struct {
    const SafeTensor *tensor;
    SafeTensorShape expected_shape;
    int64_t first_row;
} TensorLocation;

/* transformers 5 may save a Mixtral's tensors under Mixtral's own names, or under longship's. */
static const SafeTensor *find_tensor(const SafeTensors *tensors, const char *name) {
    const SafeTensor *tensor = safetensors_find(tensors, name);
    return tensor ? tensor
                  : safetensors_find(tensors, make_hf_tensor_name(name, EXPERTS_MIXTRAL).text);
}

/* Fused experts are gate_up_proj (experts, 2 ffn, dim), gate first, and down_proj. */
static TensorLocation locate_fused_expert(const SafeTensors *tensors, const Parameter *parameter,
                                          int64_t expert_count) {
    const char *digits = strstr(parameter->name, ".experts.") + strlen(".experts.");
    char *suffix = nullptr;
    int64_t expert = strtoll(digits, &suffix, 10);
    bool is_down = strcmp(suffix, ".down_proj.weight") == 0;
    bool is_up = strcmp(suffix, ".up_proj.weight") == 0;
    char *name = format_string("%.*s%s", (int)(digits - parameter->name), parameter->name,
                               is_down ? "down_proj" : "gate_up_proj");
    int64_t rows = (is_down ? 1 : 2) * parameter->rows;
    TensorLocation location = {.tensor = find_tensor(tensors, name),
                               .expected_shape = {3, {expert_count, rows, parameter->cols}},
                               .first_row = expert * rows + (is_up ? parameter->rows : 0)};
    free(name);
    return location;
}

static char *format_shape(SafeTensorShape shape) {
    char *text = duplicate_string("(");
    for (int i = 0; i < shape.dimension_count; i++)
        append_string(&text, "%s%" PRId64, i ? ", " : "", shape.sizes[i]);
    append_string(&text, ")");
    return text;
}

static void check_shape(const SafeTensor *tensor, SafeTensorShape expected_shape) {
    if (tensor->shape.dimension_count != expected_shape.dimension_count ||
        memcmp(tensor->shape.sizes, expected_shape.sizes, sizeof expected_shape.sizes) != 0)
        raise_input_error("%s: %s has the shape %s, but config.json implies %s", tensor->path,
                          tensor->name, format_shape(tensor->shape), format_shape(expected_shape));
}

static const Parameter *find_matching_parameter(const ParameterTable *table, const char *pattern) {
    for (int i = 0; i < table->parameter_count; i++)
        if (fnmatch(pattern, table->parameters[i].name, 0) == 0)
            return &table->parameters[i];
    return nullptr;
}

static TensorLocation *locate_parameters(const SafeTensors *tensors, const ParameterTable *table,
                                         const char *directory) {
    const Parameter *router = find_matching_parameter(table, "*.mlp.gate.weight");
    TensorLocation *locations = NEW(TensorLocation, table->parameter_count);
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        int64_t cols = parameter->dimensions == 2 ? parameter->cols : 0;
        TensorLocation location = {
            .tensor = find_tensor(tensors, parameter->name),
            .expected_shape = {parameter->dimensions, {parameter->rows, cols}}};
        if (!location.tensor && parameter->is_expert && router)
            location = locate_fused_expert(tensors, parameter, router->rows);
        /* A tied model may store the head alone. */
        if (!location.tensor && !strcmp(parameter->name, EMBEDDING) &&
            !find_matching_parameter(table, HEAD))
            location.tensor = find_tensor(tensors, HEAD);
        if (!location.tensor)
            raise_input_error("%s has no tensor %s, which its config.json requires", directory,
                              parameter->name);
        check_shape(location.tensor, location.expected_shape);
        locations[i] = location;
    }
    return locations;
}

static bool is_zero_down_projection(const SafeTensor *tensor) {
    int64_t rows = tensor->shape.sizes[0], cols = ZERO_SHARED_EXPERT_WIDTH;
    if (tensor->shape.dimension_count != 2 || tensor->shape.sizes[1] != cols)
        return false;
    float *values = NEW(float, rows * cols);
    safetensors_read(values, tensor, cols, (TensorRegion){{0, rows}, {0, cols}});
    bool is_zero = true;
    for (int64_t i = 0; i < rows * cols; i++)
        is_zero &= values[i] == 0;
    free(values);
    return is_zero;
}

/* The only unused tensors that are accepted: RoPE's frequencies, a tied head, and a gated shared
 * expert whose output is zero. */
static bool is_ignorable_tensor(const SafeTensor *tensor) {
    static const char names[] =
        "@(*.rotary_emb.inv_freq|" HEAD "|*.shared_expert@(_gate|.gate_proj|.up_proj).weight)";
    if (fnmatch("*.shared_expert.down_proj.weight", tensor->name, 0) == 0)
        return is_zero_down_projection(tensor);
    return fnmatch(names, tensor->name, FNM_EXTMATCH) == 0;
}

static void reject_unused_tensors(const SafeTensors *tensors, const TensorLocation *locations,
                                  int count) {
    bool *is_used = NEW(bool, tensors->count);
    for (int i = 0; i < count; i++)
        is_used[locations[i].tensor - tensors->tensors] = true;
    for (int64_t i = 0; i < tensors->count; i++)
        if (!is_used[i] && !is_ignorable_tensor(&tensors->tensors[i]))
            raise_input_error("%s holds %s, which the model in config.json does not use",
                              tensors->tensors[i].path, tensors->tensors[i].name);
    free(is_used);
}

/* `tied_head`, if not null, must hold the same values. */
static void load_parameter(Device *device, const Parameter *parameter, TensorLocation location,
                           const SafeTensor *tied_head) {
    TensorRegion region = get_parameter_region(parameter);
    if (count_region_elements(region) == 0)
        return;
    int64_t chunk_rows =
        min64(region.rows.count, count_rows_in_bytes(CHUNK_BYTES, region.cols.count));
    int64_t capacity = chunk_rows * region.cols.count;
    float *chunk = NEW(float, tied_head ? 2 * capacity : capacity);
    for (int64_t done_rows = 0; done_rows < region.rows.count; done_rows += chunk_rows) {
        int64_t count = min64(chunk_rows, region.rows.count - done_rows);
        TensorRegion chunk_region = {{location.first_row + region.rows.first + done_rows, count},
                                     region.cols};
        safetensors_read(chunk, location.tensor, parameter->cols, chunk_region);
        device_write(device, slice_rows(parameter->master, done_rows, count), chunk);
        if (!tied_head)
            continue;
        safetensors_read(chunk + capacity, tied_head, parameter->cols, chunk_region);
        size_t bytes = (size_t)count_region_elements(chunk_region) * sizeof(float);
        if (memcmp((void *)chunk, chunk + capacity, bytes) != 0)
            raise_input_error("%s: " HEAD " differs from " EMBEDDING
                              ", though config.json ties them: set "
                              "tie_word_embeddings to false there",
                              tied_head->path);
    }
    free(chunk);
}

void hf_import(Device *device, const char *directory, const ParameterTable *table) {
    SafeTensors tensors = safetensors_open(directory);
    TensorLocation *locations = locate_parameters(&tensors, table, directory);
    reject_unused_tensors(&tensors, locations, table->parameter_count);
    const SafeTensor *stored_head =
        find_matching_parameter(table, HEAD) ? nullptr : find_tensor(&tensors, HEAD);
    for (int i = 0; i < table->parameter_count; i++) {
        bool is_embedding = strcmp(locations[i].tensor->name, EMBEDDING) == 0;
        const SafeTensor *tied_head = is_embedding ? stored_head : nullptr;
        if (tied_head)
            check_shape(tied_head, locations[i].expected_shape);
        load_parameter(device, &table->parameters[i], locations[i], tied_head);
    }
    free(locations);
    safetensors_close(&tensors);
}

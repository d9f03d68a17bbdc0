#include "checkpoints/hugging_face/safetensors.h"

#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/hugging_face/hub.h"
#include "io/json_build.h"
#include "io/json_parse.h"
#include "io/raw_file.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdckdint.h>
#include <string.h>

/* A tensor takes about 130 bytes of a header, so these bound the count of tensors too. */
constexpr int MAX_JSON_BYTES = 48 << 20;
constexpr int MAX_TOTAL_HEADER_BYTES = 256 << 20;
constexpr int MAX_SHARD_COUNT = 1 << 14;

[[noreturn]] static void reject_invalid_file(const char *path, const char *reason) {
    raise_input_error("%s is truncated or is not a safetensors file (%s): download it again", path,
                      reason);
}

static void read_bytes(RawFile file, const char *path, Range bytes, void *destination) {
    if (raw_read_bytes(file, bytes, destination))
        return;
    if (errno)
        raise_input_error("cannot read %s: %s", path, strerror(errno));
    reject_invalid_file(path, "unexpected end of file");
}

/* Returns the byte range of the tensor data, which follows the header. */
static Range find_data_range(const char *path) {
    int64_t length = 0;
    RawFile file = raw_open(path);
    read_bytes(file, path, (Range){0, sizeof length}, &length);
    raw_close(file);
    if (memcmp(&length, "version ", sizeof length) == 0)
        raise_input_error("%s is a Git LFS pointer, and not the weights: run `git lfs pull` there",
                          path);
    if (length < 2 || length > file.bytes - (int64_t)sizeof length)
        reject_invalid_file(path, "its header does not fit in it");
    if (length > MAX_JSON_BYTES)
        raise_input_error("%s has a header of %s, and it may have at most %s", path,
                          format_bytes(length).text, format_bytes(MAX_JSON_BYTES).text);
    int64_t first = (int64_t)sizeof length + length;
    return (Range){first, file.bytes - first};
}

static json_t *read_header(const char *path, Range data) {
    Range header_range = {sizeof(int64_t), data.first - (int64_t)sizeof(int64_t)};
    FileBuffer text = {NEW(char, header_range.count + 1), header_range.count};
    RawFile file = raw_open(path);
    read_bytes(file, path, header_range, text.data);
    raw_close(file);
    json_check_value_count(text, path);
    json_t *header = json_loadb(text.data, (size_t)text.bytes, JSON_REJECT_DUPLICATES, nullptr);
    free(text.data);
    if (!json_is_object(header))
        reject_invalid_file(path, "its header is not a JSON object");
    return header;
}

static SafeTensor parse_tensor_entry(const char *path, const char *name, json_t *entry,
                                     Range data) {
    const char *type = nullptr;
    json_t *shape = nullptr;
    json_int_t first = 0, end = 0;
    if (json_unpack(entry, "{ss so s[II!]}", "dtype", &type, "shape", &shape, "data_offsets",
                    &first, &end) != 0 ||
        !json_is_array(shape))
        reject_invalid_file(path, format_string("the entry of %s is incomplete", name));
    if (first < 0 || end < first || end > data.count)
        reject_invalid_file(path, format_string("%s extends past the end of the file", name));
    SafeTensor tensor = {.name = duplicate_string(name),
                         .path = path,
                         .format = find_number_format(type),
                         .shape.dimension_count = cast_to_int((int64_t)json_array_size(shape)),
                         .bytes = {data.first + first, end - first}};
    if (tensor.format == NUMBER_FORMAT_COUNT)
        raise_input_error(
            "%s: %s is stored as %s. Quantised weights cannot be trained: use the model's "
            "fp32, bf16 or fp16 release",
            path, name, type);
    if (tensor.shape.dimension_count > MAX_DIMENSIONS)
        raise_input_error("%s: %s has %d dimensions, which no supported model's tensors have", path,
                          name, tensor.shape.dimension_count);
    int64_t bytes = get_number_format_info(tensor.format).bytes;
    for (int i = 0; i < tensor.shape.dimension_count && bytes >= 0; i++) {
        json_t *size = json_array_get(shape, (size_t)i);
        tensor.shape.sizes[i] = json_is_integer(size) ? json_integer_value(size) : -1;
        if (tensor.shape.sizes[i] < 0 || ckd_mul(&bytes, bytes, tensor.shape.sizes[i]))
            bytes = -1;
    }
    if (bytes != tensor.bytes.count)
        reject_invalid_file(path,
                            format_string("the shape of %s does not match its byte count", name));
    return tensor;
}

static int compare_tensor_offsets(const void *left, const void *right) {
    Range a = ((const SafeTensor *)left)->bytes, b = ((const SafeTensor *)right)->bytes;
    int64_t difference = a.first != b.first ? a.first - b.first : a.count - b.count;
    return (difference > 0) - (difference < 0);
}

static int compare_tensor_names(const void *left, const void *right) {
    return strcmp(((const SafeTensor *)left)->name, ((const SafeTensor *)right)->name);
}

static void add_tensors(SafeTensors *files, const char *path) {
    Range data = find_data_range(path);
    json_t *header = read_header(path, data), *entry = nullptr;
    const char *name = nullptr;
    int64_t start = files->count, end = data.first;
    files->tensors =
        heap_resize(files->tensors, start + (int64_t)json_object_size(header), sizeof(SafeTensor));
    json_object_foreach (header, name, entry)
        if (strcmp(name, "__metadata__") != 0)
            files->tensors[files->count++] = parse_tensor_entry(path, name, entry, data);
    json_decref(header);

    qsort(files->tensors + start, (size_t)(files->count - start), sizeof(SafeTensor),
          compare_tensor_offsets);
    for (int64_t i = start; i < files->count; i++) {
        if (files->tensors[i].bytes.first != end)
            reject_invalid_file(path, "its tensors overlap or leave a gap");
        end += files->tensors[i].bytes.count;
    }
    if (end != data.first + data.count)
        reject_invalid_file(path, "bytes follow its last tensor");
}

static void add_path(StringList *paths, const char *directory, const char *file) {
    string_list_append_owned(paths, format_string("%s/%s", directory, file));
}

static json_t *read_index(const char *path) {
    check_file_size(path, MAX_JSON_BYTES);
    FileBuffer content = read_small_file(path);
    json_check_value_count(content, path);
    json_t *index = json_parse(content, path);
    free(content.data);
    return index;
}

static void list_shards(StringList *paths, const char *directory) {
    char *path = format_string("%s/" SHARD_INDEX, directory);
    json_t *index = read_index(path), *map = json_object_get(index, "weight_map");
    json_t *seen = json_object(), *value = nullptr;
    if (json_object_size(map) == 0)
        raise_input_error("%s has no weight_map, which maps each tensor to its file", path);
    const char *name = nullptr;
    json_object_foreach (map, name, value) {
        const char *file = json_get_string(value);
        if (strchr(file, '/') || fnmatch("*.safetensors", file, 0) != 0)
            raise_input_error("%s: %s is in \"%s\", which is not the name of a .safetensors file "
                              "in that directory",
                              path, name, file);
        if (!json_object_get(seen, file))
            add_path(paths, directory, file);
        if (paths->count > MAX_SHARD_COUNT)
            raise_input_error("%s names more than %d shards", path, MAX_SHARD_COUNT);
        json_set(seen, "{sn}", file);
    }
    json_decref(seen);
    json_decref(index);
    free(path);
}

/* Runs the cheap checks on all shards before any header is parsed. */
static void check_shards(StringList paths, const char *directory) {
    int64_t header_bytes = 0;
    for (int i = 0; i < paths.count; i++) {
        check_path_inside_model(paths.items[i], directory);
        header_bytes += find_data_range(paths.items[i]).first;
        if (header_bytes > MAX_TOTAL_HEADER_BYTES)
            raise_input_error("%s has too many tensors: its shards' headers may have %s in all",
                              directory, format_bytes(MAX_TOTAL_HEADER_BYTES).text);
    }
}

[[noreturn]] static void reject_missing_weights(const char *directory) {
    StringList names = list_directory(directory);
    for (int i = 0; i < names.count; i++) {
        if (fnmatch("model-*.safetensors", names.items[i], 0) == 0)
            raise_input_error("%s has shards, but no " SHARD_INDEX ": download it too", directory);
        if (fnmatch("@(pytorch_model*.bin|*.pth|*.gguf)", names.items[i], FNM_EXTMATCH) == 0)
            raise_input_error(
                "%s has its weights in %s, and only safetensors are read: load the model in "
                "transformers, and write it again with save_pretrained",
                directory, names.items[i]);
    }
    raise_input_error("%s has no " SINGLE_FILE " or " SHARD_INDEX
                      ": download the weights, or specify %s/config.json to use only the shape",
                      directory, directory);
}

SafeTensors safetensors_open(const char *directory) {
    SafeTensors files = {};
    if (get_path_kind(directory, SINGLE_FILE) != PATH_ABSENT) {
        add_path(&files.paths, directory, SINGLE_FILE);
    } else if (get_path_kind(directory, SHARD_INDEX) != PATH_ABSENT) {
        list_shards(&files.paths, directory);
        check_shards(files.paths, directory);
    } else {
        reject_missing_weights(directory);
    }
    for (int i = 0; i < files.paths.count; i++)
        add_tensors(&files, files.paths.items[i]);
    REQUIRE(files.tensors);
    qsort(files.tensors, (size_t)files.count, sizeof(SafeTensor), compare_tensor_names);
    for (const SafeTensor *tensor = files.tensors + 1; tensor < files.tensors + files.count;
         tensor++)
        if (compare_tensor_names(tensor - 1, tensor) == 0)
            raise_input_error("%s and %s both hold %s: they are not shards of one model",
                              tensor[-1].path, tensor->path, tensor->name);
    return files;
}

void safetensors_close(SafeTensors *files) {
    for (int64_t i = 0; i < files->count; i++)
        free(files->tensors[i].name);
    free(files->tensors);
    string_list_free(&files->paths);
}

const SafeTensor *safetensors_find(const SafeTensors *files, const char *name) {
    SafeTensor key = {.name = (char *)name};
    return bsearch(&key, files->tensors, (size_t)files->count, sizeof key, compare_tensor_names);
}

void safetensors_read(float *destination, const SafeTensor *tensor, int64_t cols,
                      TensorRegion region) {
    int64_t size = get_number_format_info(tensor->format).bytes;
    int64_t rows_per_read = region.cols.count == cols ? region.rows.count : 1;
    int64_t count = rows_per_read * region.cols.count;
    REQUIRE((region.rows.first + region.rows.count) * cols * size <= tensor->bytes.count);
    void *encoded = heap_allocate(count, (size_t)size);
    RawFile file = raw_open(tensor->path);
    for (int64_t row = 0; row < region.rows.count; row += rows_per_read) {
        int64_t first = (region.rows.first + row) * cols + region.cols.first;
        read_bytes(file, tensor->path, (Range){tensor->bytes.first + first * size, count * size},
                   encoded);
        decode_numbers(destination + row * region.cols.count, encoded, tensor->format, count);
    }
    raw_close(file);
    free(encoded);
}

/* An export is written to a hidden directory in chunks of rows, and then renamed. */
#include "checkpoints/hugging_face/weights.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "checkpoints/format.h"
#include "checkpoints/hugging_face/assets.h"
#include "checkpoints/hugging_face/safetensors.h"
#include "io/json_build.h"

#include <errno.h>
#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define WEIGHT_FILES "@(" SINGLE_FILE "|" SHARD_INDEX "|model-+([0-9])-of-+([0-9]).safetensors)"

constexpr int CHUNK_BYTES = 16 << 20;

typedef struct {
    const HfExportOptions *options;
    const char *partial_directory;
    CheckpointReader *reader;
    TensorShape *shapes;
    int64_t tensor_count;
    int64_t stored_count; /* tensors in the checkpoint; the remaining `shapes` are zeros */
} Writer;

static int64_t get_exported_bytes(const Writer *writer, int64_t tensor) {
    const TensorShape *shape = &writer->shapes[tensor];
    return shape->rows * shape->cols * get_number_format_info(writer->options->format).bytes;
}

static TensorName get_exported_name(const Writer *writer, int64_t tensor) {
    return make_hf_tensor_name(writer->shapes[tensor].name, writer->options->type->experts);
}

/* Returns the tensor range of the shard that starts at `first`; empty after the last shard. */
static Range select_shard_tensors(const Writer *writer, int64_t first) {
    int64_t end = first;
    for (int64_t bytes = 0; end < writer->tensor_count; end++) {
        bytes += get_exported_bytes(writer, end);
        if (end > first && bytes > writer->options->shard_bytes)
            break;
    }
    return (Range){first, end - first};
}

/* remove_directory deletes no subdirectory, such as that of the named templates. */
static void discard_partial_directory(const char *partial_directory) {
    if (get_path_kind(partial_directory, nullptr) == PATH_DIRECTORY)
        hf_assets_remove(partial_directory);
    remove_directory(partial_directory);
}

static void append_bytes(FILE *file, const char *path, const void *data, int64_t bytes) {
    if (fwrite(data, 1, (size_t)bytes, file) != (size_t)bytes)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
}

static void write_header(const Writer *writer, FILE *file, const char *path, Range tensors) {
    json_t *header = json_object();
    json_set(header, "{s{ss}}", "__metadata__", "format", "pt");
    json_int_t offset = 0;
    for (int64_t i = tensors.first; i < tensors.first + tensors.count; i++) {
        const TensorShape *shape = &writer->shapes[i];
        json_t *sizes = json_pack(shape->dimension_count == 2 ? "[II]" : "[I]",
                                  (json_int_t)shape->rows, (json_int_t)shape->cols);
        json_set(header, "{s{ss so s[II]}}", get_exported_name(writer, i).text, "dtype",
                 get_number_format_info(writer->options->format).safetensors_name, "shape", sizes,
                 "data_offsets", offset, offset + get_exported_bytes(writer, i));
        offset += get_exported_bytes(writer, i);
    }
    /* Spaces align the tensors, for readers that map the file. */
    FileBuffer text = json_serialize(header);
    int64_t length = round_up(text.bytes, 8);
    append_bytes(file, path, &length, sizeof length);
    append_bytes(file, path, text.data, text.bytes);
    append_bytes(file, path, "        ", length - text.bytes);
    free(text.data);
}

static void reject_non_finite(const Writer *writer, const TensorShape *shape, const float *values,
                              int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i])) {
            remove_directory(writer->partial_directory);
            raise_input_error(
                "%s in %s holds %g, and weights must be finite: export an earlier checkpoint",
                shape->name, writer->options->checkpoint, values[i]);
        }
}

static void write_tensor(const Writer *writer, FILE *file, const char *path,
                         const TensorShape *shape) {
    NumberFormatInfo format = get_number_format_info(writer->options->format);
    int64_t chunk_rows = min64(shape->rows, count_rows_in_bytes(CHUNK_BYTES, shape->cols));
    int64_t capacity = chunk_rows * shape->cols;
    float *chunk = NEW(float, capacity);
    void *encoded = heap_allocate(capacity, (size_t)format.bytes);
    for (int64_t first = 0; first < shape->rows; first += chunk_rows) {
        Range rows = {first, min64(chunk_rows, shape->rows - first)};
        checkpoint_read(writer->reader, chunk, shape, rows);
        int64_t count = rows.count * shape->cols;
        reject_non_finite(writer, shape, chunk, count);
        int64_t overflow_index = encode_numbers(encoded, chunk, writer->options->format, count);
        if (overflow_index >= 0) {
            remove_directory(writer->partial_directory);
            raise_input_error(
                "%s holds %g, which overflows %s: export with a --dtype of wider range",
                shape->name, chunk[overflow_index], format.name);
        }
        append_bytes(file, path, encoded, count * format.bytes);
        record_heartbeat();
    }
    free(encoded);
    free(chunk);
}

static void write_zeros(FILE *file, const char *path, int64_t bytes) {
    char *zeros = NEW(char, bytes);
    append_bytes(file, path, zeros, bytes);
    free(zeros);
}

/* Appends the tensors of a shared expert of zeros for each router. */
static void add_zero_shared_experts(Writer *writer) {
    for (int64_t i = 0; i < writer->stored_count; i++) {
        TensorShape router = writer->shapes[i];
        const char *suffix = strstr(router.name, ".mlp.gate.weight");
        if (!suffix)
            continue;
        int64_t width = ZERO_SHARED_EXPERT_WIDTH;
        const TensorShape shapes[] = {{"shared_expert_gate", 2, 1, router.cols},
                                      {"shared_expert.gate_proj", 2, width, router.cols},
                                      {"shared_expert.up_proj", 2, width, router.cols},
                                      {"shared_expert.down_proj", 2, router.cols, width}};
        writer->shapes = heap_resize(writer->shapes, writer->tensor_count + COUNT_OF(shapes),
                                     sizeof(TensorShape));
        for (const TensorShape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
            TensorShape *added = &writer->shapes[writer->tensor_count++];
            *added = *shape;
            snprintf(added->name, sizeof added->name, "%.*s.mlp.%.24s.weight",
                     (int)(suffix - router.name), router.name, shape->name);
        }
    }
}

static void write_shard(const Writer *writer, const char *name, Range tensors) {
    char *path = format_string("%s/%s", writer->partial_directory, name);
    FILE *file = fopen(path, "wxe");
    if (!file)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
    write_header(writer, file, path, tensors);
    for (int64_t i = tensors.first; i < tensors.first + tensors.count; i++)
        if (i < writer->stored_count)
            write_tensor(writer, file, path, &writer->shapes[i]);
        else
            write_zeros(file, path, get_exported_bytes(writer, i));
    if (fclose(file) != 0)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
    sync_path(path);
    free(path);
}

/* Returns the total size of the tensors in bytes. */
static int64_t write_weights(const Writer *writer) {
    int shard_count = 0;
    for (int64_t first = 0; first < writer->tensor_count; shard_count++)
        first += select_shard_tensors(writer, first).count;
    json_t *map = json_object(), *index = json_object();
    int64_t next_tensor = 0, total_bytes = 0;
    for (int shard = 1; shard <= shard_count; shard++) {
        Range tensors = select_shard_tensors(writer, next_tensor);
        char *name = shard_count == 1
                         ? duplicate_string(SINGLE_FILE)
                         : format_string("model-%05d-of-%05d.safetensors", shard, shard_count);
        write_shard(writer, name, tensors);
        for (; next_tensor < tensors.first + tensors.count; next_tensor++) {
            json_set(map, "{ss}", get_exported_name(writer, next_tensor).text, name);
            total_bytes += get_exported_bytes(writer, next_tensor);
        }
        free(name);
    }
    json_set(index, "{s{sI} so}", "metadata", "total_size", (json_int_t)total_bytes, "weight_map",
             map);
    FileBuffer text = json_serialize(index);
    if (shard_count > 1)
        write_small_file(writer->partial_directory, SHARD_INDEX, text);
    free(text.data);
    return total_bytes;
}

static void move_file(const char *source_directory, const char *destination_directory,
                      const char *name) {
    char *source = format_string("%s/%s", source_directory, name);
    char *destination = format_string("%s/%s", destination_directory, name);
    rename_durably(source, destination);
    free(source);
    free(destination);
}

/* The old config.json is removed first and the new one moved in last, so that after a crash a mix
 * of two models never loads as one. */
static void replace_model(const char *directory, const char *partial_directory,
                          const FileSet *hf_assets) {
    hf_assets_remove(directory);
    StringList old_names = list_directory(directory), new_names = list_directory(partial_directory);
    for (int i = 0; i < old_names.count; i++)
        if (fnmatch(WEIGHT_FILES, old_names.items[i], FNM_EXTMATCH) == 0)
            remove_file(directory, old_names.items[i]);
    for (int i = 0; i < new_names.count; i++)
        if (fnmatch(WEIGHT_FILES, new_names.items[i], FNM_EXTMATCH) == 0)
            move_file(partial_directory, directory, new_names.items[i]);
    FileSet other_assets = file_set_copy(hf_assets);
    file_set_put(&other_assets, MODEL_CONFIG_FILE, (FileBuffer){});
    hf_assets_write(directory, &other_assets);
    move_file(partial_directory, directory, MODEL_CONFIG_FILE);
    discard_partial_directory(partial_directory);
    file_set_free(&other_assets);
    string_list_free(&old_names);
    string_list_free(&new_names);
}

/* Returns whether the directory exists. */
static bool check_output_directory(const char *directory, bool force) {
    PathKind kind = get_path_kind(directory, nullptr);
    if (kind == PATH_FILE || kind == PATH_OTHER)
        raise_input_error("%s is a file or a link, but the export path must be a directory",
                          directory);
    if (kind == PATH_DIRECTORY && !force)
        raise_input_error(
            "%s exists: choose another directory, or replace the model in it with --force",
            directory);
    return kind == PATH_DIRECTORY;
}

int64_t hf_export(const HfExportOptions *options) {
    /* With a trailing slash, lstat would report a link as a directory. */
    char *directory = duplicate_string(options->output_directory);
    for (size_t end = strlen(directory); end > 1 && directory[end - 1] == '/'; end--)
        directory[end - 1] = '\0';
    bool exists = check_output_directory(directory, options->force);
    char *partial_directory =
        exists ? format_string("%s/.export.partial", directory) : make_partial_path(directory);
    Writer writer = {.options = options,
                     .partial_directory = partial_directory,
                     .reader = checkpoint_open(options->checkpoint)};
    writer.shapes = checkpoint_read_shapes(options->checkpoint, &writer.tensor_count);
    writer.stored_count = writer.tensor_count;
    if (options->type->has_zero_shared_expert)
        add_zero_shared_experts(&writer);
    discard_partial_directory(partial_directory);
    if (!try_make_directory(partial_directory))
        raise_input_error("cannot write %s: %s", directory, strerror(errno));

    int64_t bytes = write_weights(&writer);
    hf_assets_write(partial_directory, options->hf_assets);
    if (exists)
        replace_model(directory, partial_directory, options->hf_assets);
    else
        rename_durably(partial_directory, directory);

    checkpoint_close(writer.reader);
    free(writer.shapes);
    free(partial_directory);
    free(directory);
    return bytes;
}

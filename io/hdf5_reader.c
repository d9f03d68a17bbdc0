#include "io/hdf5_reader.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "io/hdf5_common.h"
#include "io/lzf_filter.h"

#include <inttypes.h>
#include <string.h>

/* HDF5's default cache for each dataset. A larger chunk is decompressed at each read. */
constexpr int CHUNK_CACHE_BYTES = 1 << 20;

/* The library clears this buffer at every read, however short, and its default is 1 MiB. */
constexpr int CONVERSION_BYTES = 1 << 15;

constexpr int MAX_CHUNK_BYTES = 1 << 30;
constexpr int MAX_ELEMENT_BYTES = 16;
constexpr int MAX_STRING_BYTES = 4096;

/* Returns `result`, from an HDF5 call that fails only on a corrupt file. */
static int64_t check_read_status(const Hdf5Reader *file, int64_t result) {
    if (result >= 0)
        return result;
    const char *reason = hdf5_get_last_error().description;
    raise_input_error("%s is a corrupt or incomplete HDF5 file (%s): write or copy it again",
                      file->path, reason ? reason : "no reason given");
}

Hdf5Reader hdf5_reader_open(const char *path) {
    hdf5_disable_error_printing();
    register_lzf_filter();
    Hdf5Reader file = {.path = path};
    /* Readers need no lock, and many cluster file systems do not support locks. */
    hid_t access = check_read_status(&file, H5Pcreate(H5P_FILE_ACCESS));
    check_read_status(&file, H5Pset_file_locking(access, false, true));
    file.id = check_read_status(&file, H5Fopen(path, H5F_ACC_RDONLY, access));
    check_read_status(&file, H5Pclose(access));
    file.transfer = check_read_status(&file, H5Pcreate(H5P_DATASET_XFER));
    check_read_status(&file, H5Pset_buffer(file.transfer, CONVERSION_BYTES, nullptr, nullptr));
    return file;
}

void hdf5_reader_close(const Hdf5Reader *file) {
    check_read_status(file, H5Pclose(file->transfer));
    check_read_status(file, H5Fclose(file->id));
}

int64_t hdf5_reader_get_bytes(const Hdf5Reader *file) {
    return check_read_status(file, hdf5_get_file_bytes(file->id));
}

bool hdf5_reader_has(const Hdf5Reader *file, const char *name) {
    return check_read_status(file, H5Lexists(file->id, name, H5P_DEFAULT)) > 0;
}

/* Closes `space`. Stores its element count in `count`, and returns its dimension count. */
static int64_t consume_dataspace(const Hdf5Reader *file, hid_t space, int64_t *count) {
    *count = check_read_status(file, H5Sget_simple_extent_npoints(check_read_status(file, space)));
    int64_t dimension_count = check_read_status(file, H5Sget_simple_extent_ndims(space));
    check_read_status(file, H5Sclose(space));
    return dimension_count;
}

static void check_filters(const Hdf5Reader *file, const char *name, hid_t properties,
                          size_t chunk_bytes) {
    int64_t count = check_read_status(file, H5Pget_nfilters(properties));
    for (unsigned i = 0; i < count; i++) {
        char filter_name[64] = "";
        unsigned parameters[LZF_CHUNK_BYTES_PARAMETER + 1] = {};
        size_t parameter_count = COUNT_OF(parameters);
        H5Z_filter_t filter = (H5Z_filter_t)check_read_status(
            file, H5Pget_filter2(properties, i, nullptr, &parameter_count, parameters,
                                 sizeof filter_name, filter_name, nullptr));
        /* The filter allocates this size, and the library then reads a whole chunk from it. */
        if (filter == LZF_FILTER && parameters[LZF_CHUNK_BYTES_PARAMETER] != chunk_bytes)
            raise_input_error(
                "%s: /%s is corrupt: its LZF filter's chunk size differs from the dataset's",
                file->path, name);
        if (H5Zfilter_avail(filter) <= 0)
            raise_input_error(
                "%s: /%s is compressed with filter %d (%s), which this HDF5 library lacks: "
                "use gzip or lzf, or set HDF5_PLUGIN_PATH",
                file->path, name, filter, filter_name);
    }
}

static hid_t reopen_with_cache(const Hdf5Reader *file, const char *name, hid_t vector,
                               size_t bytes) {
    hid_t access = check_read_status(file, H5Pcreate(H5P_DATASET_ACCESS));
    check_read_status(file, H5Pset_chunk_cache(access, H5D_CHUNK_CACHE_NSLOTS_DEFAULT, bytes,
                                               H5D_CHUNK_CACHE_W0_DEFAULT));
    check_read_status(file, H5Dclose(vector));
    vector = check_read_status(file, H5Dopen2(file->id, name, access));
    check_read_status(file, H5Pclose(access));
    return vector;
}

[[noreturn]] static void reject_external_data(const Hdf5Reader *file, const char *name,
                                              const char *mechanism) {
    raise_input_error(
        "%s: /%s is stored in other files (%s), which are never opened: copy it into this file, or "
        "list those files as data",
        file->path, name, mechanism);
}

/* Returns 0 if the dataset does not exist. Rejects HDF5's three ways to reference another file:
 * each could point to any path, and a missing source of a virtual dataset reads as zeros. */
static hid_t open_local_dataset(const Hdf5Reader *file, const char *name) {
    bool has_external_link = false;
    hid_t access = check_read_status(file, H5Pcreate(H5P_DATASET_ACCESS));
    check_read_status(file, hdf5_block_external_links(access, &has_external_link));
    hid_t vector = H5Dopen2(file->id, name, access);
    check_read_status(file, H5Pclose(access));
    if (has_external_link)
        reject_external_data(file, name, "an external link");
    if (vector < 0)
        return 0;
    hid_t properties = check_read_status(file, H5Dget_create_plist(vector));
    if (check_read_status(file, H5Pget_layout(properties)) == H5D_VIRTUAL)
        reject_external_data(file, name, "a virtual dataset");
    if (check_read_status(file, H5Pget_external_count(properties)) > 0)
        reject_external_data(file, name, "external storage");
    check_read_status(file, H5Pclose(properties));
    return vector;
}

/* Returns the bytes that one read may decompress: the chunk size if there are filters, else 0. */
static size_t get_filtered_chunk_bytes(const Hdf5Reader *file, const char *name, hid_t vector,
                                       size_t element_bytes) {
    hid_t properties = check_read_status(file, H5Dget_create_plist(vector));
    hsize_t chunk = 0;
    if (check_read_status(file, H5Pget_nfilters(properties)) > 0)
        check_read_status(file, H5Pget_chunk(properties, 1, &chunk));
    if (chunk > MAX_CHUNK_BYTES / element_bytes)
        raise_input_error(
            "%s: /%s is compressed in chunks of more than %s: write it with chunks=(65536,)",
            file->path, name, format_bytes(MAX_CHUNK_BYTES).text);
    check_filters(file, name, properties, chunk * element_bytes);
    check_read_status(file, H5Pclose(properties));
    return chunk * element_bytes;
}

Hdf5Vector hdf5_vector_open(const Hdf5Reader *file, const char *name,
                            Hdf5ElementClass element_class) {
    Hdf5Vector vector = {.id = open_local_dataset(file, name)};
    if (!vector.id)
        return vector;
    int64_t dimension_count = consume_dataspace(file, H5Dget_space(vector.id), &vector.count);
    if (dimension_count != 1)
        raise_input_error("%s: /%s has %" PRId64 " dimensions, but must have one", file->path, name,
                          dimension_count);

    hid_t type = check_read_status(file, H5Dget_type(vector.id));
    int64_t class = check_read_status(file, H5Tget_class(type));
    if (class != H5T_INTEGER &&
        !(element_class == ELEMENTS_NUMERIC && (class == H5T_ENUM || class == H5T_FLOAT)))
        raise_input_error("%s: /%s must hold integers%s", file->path, name,
                          class == H5T_FLOAT ? ", not floats" : "");
    size_t element_bytes = H5Tget_size(type);
    if (element_bytes == 0 || element_bytes > MAX_ELEMENT_BYTES)
        raise_input_error("%s: /%s has elements of %zu bytes, but the maximum is %d", file->path,
                          name, element_bytes, MAX_ELEMENT_BYTES);
    check_read_status(file, H5Tclose(type));

    size_t chunk_bytes = get_filtered_chunk_bytes(file, name, vector.id, element_bytes);
    if (chunk_bytes > CHUNK_CACHE_BYTES)
        vector.id = reopen_with_cache(file, name, vector.id, chunk_bytes);
    return vector;
}

void hdf5_vector_close(const Hdf5Reader *file, Hdf5Vector vector) {
    if (vector.id)
        check_read_status(file, H5Dclose(vector.id));
}

bool hdf5_vector_read(const Hdf5Reader *file, Hdf5Vector vector, Range range, hid_t type,
                      void *values) {
    hdf5_disable_error_printing(); /* the caller may be another thread */
    hsize_t first = (hsize_t)range.first, count = (hsize_t)range.count;
    hid_t file_space = check_read_status(file, H5Dget_space(vector.id));
    hid_t memory_space = check_read_status(file, H5Screate_simple(1, &count, nullptr));
    check_read_status(
        file, H5Sselect_hyperslab(file_space, H5S_SELECT_SET, &first, nullptr, &count, nullptr));
    herr_t status = H5Dread(vector.id, type, memory_space, file_space, file->transfer, values);
    check_read_status(file, H5Sclose(memory_space));
    check_read_status(file, H5Sclose(file_space));
    record_heartbeat();
    return status >= 0;
}

/* Returns 0 if the attribute does not exist. */
static hid_t open_attribute(const Hdf5Reader *file, const char *name) {
    if (!check_read_status(file, H5Aexists(file->id, name)))
        return 0;
    hid_t attribute = check_read_status(file, H5Aopen(file->id, name, H5P_DEFAULT));
    int64_t count = 0;
    consume_dataspace(file, H5Aget_space(attribute), &count);
    if (count != 1)
        raise_input_error("%s: the attribute %s has %" PRId64 " values, but must have one",
                          file->path, name, count);
    return attribute;
}

int64_t hdf5_read_size_attribute(const Hdf5Reader *file, const char *name) {
    hid_t attribute = open_attribute(file, name);
    if (!attribute)
        return 0;
    double size = 0;
    if (H5Aread(attribute, H5T_NATIVE_DOUBLE, &size) < 0 || !(size >= 1 && size <= INT32_MAX) ||
        size != (int32_t)size)
        raise_input_error("%s: the attribute %s must be an integer from 1 to %d", file->path, name,
                          INT32_MAX);
    check_read_status(file, H5Aclose(attribute));
    return (int64_t)size;
}

static void check_string_length(const Hdf5Reader *file, const char *name, size_t bytes) {
    if (bytes > MAX_STRING_BYTES)
        raise_input_error("%s: the attribute %s must be a name of at most %d bytes", file->path,
                          name, MAX_STRING_BYTES);
}

char *hdf5_read_string_attribute(const Hdf5Reader *file, const char *name) {
    hid_t attribute = open_attribute(file, name);
    if (!attribute)
        return nullptr;
    hid_t type = check_read_status(file, H5Aget_type(attribute));
    if (H5Tget_class(type) != H5T_STRING)
        raise_input_error("%s: the attribute %s must be a string", file->path, name);
    char *text = nullptr;
    if (check_read_status(file, H5Tis_variable_str(type))) {
        char *stored = nullptr;
        check_read_status(file, H5Aread(attribute, type, (void *)&stored));
        check_string_length(file, name, stored ? strlen(stored) : 0);
        text = duplicate_string(stored);
        check_read_status(file, H5free_memory(stored));
    } else {
        check_string_length(file, name, H5Tget_size(type));
        text = NEW(char, (int64_t)H5Tget_size(type) + 1);
        check_read_status(file, H5Aread(attribute, type, text));
        /* Fortran pads with spaces. */
        for (size_t end = strlen(text); end > 0 && text[end - 1] == ' '; end--)
            text[end - 1] = 0;
    }
    check_read_status(file, H5Tclose(type));
    check_read_status(file, H5Aclose(attribute));
    if (text && *text)
        return text;
    free(text);
    return nullptr;
}

int64_t hdf5_read_ids_attribute(const Hdf5Reader *file, const char *name, int64_t *values,
                                int64_t capacity) {
    if (!check_read_status(file, H5Aexists(file->id, name)))
        return 0;
    hid_t attribute = check_read_status(file, H5Aopen(file->id, name, H5P_DEFAULT));
    int64_t count = 0;
    consume_dataspace(file, H5Aget_space(attribute), &count);
    bool is_valid =
        count <= capacity && (count == 0 || H5Aread(attribute, H5T_NATIVE_INT64, values) >= 0);
    for (int64_t i = 0; is_valid && i < count; i++)
        is_valid = values[i] >= 0 && values[i] <= INT32_MAX;
    if (!is_valid)
        raise_input_error("%s: the attribute %s must hold at most %" PRId64
                          " integers from 0 to %d",
                          file->path, name, capacity, INT32_MAX);
    check_read_status(file, H5Aclose(attribute));
    return count;
}

char *hdf5_reader_list(const Hdf5Reader *file, const char *group) {
    char *names = hdf5_try_list(file->id, group);
    if (!names)
        raise_input_error("%s: /%s must be a group in this file", file->path, group);
    return names;
}

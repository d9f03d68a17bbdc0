#include "checkpoints/hdf5_file.h"

#include "base/strings.h"
#include "checkpoints/checkpoint.h"
#include "io/hdf5_common.h"

#include <stdio.h>
#include <string.h>

ReadError get_hdf5_error(void) {
    Hdf5Error cause = hdf5_get_last_error();
    const char *text = cause.has_errno ? strerror(cause.errno_value) : cause.description;
    ReadError error = {.is_system_error = cause.has_errno};
    snprintf(error.text, sizeof error.text, "%s", text ? text : "HDF5 reports no cause");
    return error;
}

char *describe_file_corruption(const Hdf5File *file, ReadError error) {
    if (error.is_system_error)
        raise_input_error("cannot read %s: %s", file->path, error.text);
    return format_string("%s is corrupt (%s)", file->path, error.text);
}

void reject_corrupt_checkpoint(const char *corruption_error) {
    raise_input_error("%s: restore it, or use an earlier checkpoint", corruption_error);
}

void reject_corrupt_file(const Hdf5File *file, const char *reason) {
    reject_corrupt_checkpoint(format_string("%s is corrupt (%s)", file->path, reason));
}

[[noreturn]] static void raise_file_error(const Hdf5File *file, ReadError error) {
    if (file->is_writing)
        raise_runtime_error("cannot write %s: %s", file->path, error.text);
    reject_corrupt_checkpoint(describe_file_corruption(file, error));
}

int64_t check_hdf5_status(const Hdf5File *file, int64_t result) {
    if (result < 0)
        raise_file_error(file, get_hdf5_error());
    return result;
}

/* Sets `file->link_access`, and returns the access properties to open or create `file` with. */
static hid_t create_access_properties(Hdf5File *file) {
    hdf5_disable_error_printing();
    file->link_access = check_hdf5_status(file, H5Pcreate(H5P_DATASET_ACCESS));
    check_hdf5_status(file, hdf5_block_external_links(file->link_access, nullptr));
    hid_t access = check_hdf5_status(file, H5Pcreate(H5P_FILE_ACCESS));
    check_hdf5_status(file, H5Pset_fapl_sec2(access));
    /* No file is read while it is written, and many cluster file systems lack locks. */
    check_hdf5_status(file, H5Pset_file_locking(access, false, true));
    return access;
}

Hdf5File hdf5_file_create(const char *directory, const char *name, int64_t skipped_count) {
    Hdf5File file = {.path = format_string("%s/%s", directory, name), .is_writing = true};
    hid_t access = create_access_properties(&file),
          creation = check_hdf5_status(&file, H5Pcreate(H5P_FILE_CREATE));
    /* The layout of HDF5 1.10 has checksums on its metadata, and every later library reads it. */
    check_hdf5_status(&file, H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
    check_hdf5_status(
        &file, H5Pset_userblock(creation, (hsize_t)get_integrity_header_bytes(skipped_count)));
    file.image = output_file_create_image(file.path);
    SCOPED_BUFFER(image_path, format_string("/proc/self/fd/%d", file.image.descriptor));
    /* The sec2 driver resolves symbolic links, and this one has no target in the file system. */
    check_hdf5_status(&file, H5Pset_fapl_stdio(access));
    file.id = check_hdf5_status(&file, H5Fcreate(image_path, H5F_ACC_TRUNC, creation, access));
    check_hdf5_status(&file, H5Pclose(creation));
    check_hdf5_status(&file, H5Pclose(access));
    return file;
}

OutputFile hdf5_file_finish_with_holes(Hdf5File *file, const Range *holes, int64_t hole_count) {
    OutputFile image = file->image;
    hdf5_file_close(file);
    return output_file_write_image(&image, holes, hole_count);
}

OutputFile hdf5_file_finish(Hdf5File *file) {
    return hdf5_file_finish_with_holes(file, nullptr, 0);
}

Hdf5File hdf5_file_try_open(const char *directory, const char *name, bool is_header_checked) {
    Hdf5File file = {.id = H5I_INVALID_HID, .path = format_string("%s/%s", directory, name)};
    hid_t access = create_access_properties(&file);
    if (!is_header_checked)
        file.error = check_integrity_header(file.path);
    if (!file.error.text[0]) {
        file.id = H5Fopen(file.path, H5F_ACC_RDONLY, access);
        if (file.id < 0)
            file.error = get_hdf5_error();
    }
    check_hdf5_status(&file, H5Pclose(access));
    return file;
}

Hdf5File hdf5_file_open(const char *directory, const char *name, bool is_header_checked) {
    Hdf5File file = hdf5_file_try_open(directory, name, is_header_checked);
    if (file.id < 0)
        raise_file_error(&file, file.error);
    return file;
}

void hdf5_file_close(Hdf5File *file) {
    if (!file->path)
        return;
    if (file->id >= 0) {
        /* With an object still open, HDF5 would put off the close, and its last writes. */
        REQUIRE(H5Fget_obj_count(file->id, H5F_OBJ_ALL | H5F_OBJ_LOCAL) == 1);
        check_hdf5_status(file, H5Fclose(file->id));
    }
    check_hdf5_status(file, H5Pclose(file->link_access));
    free(file->path);
    *file = (Hdf5File){};
}

int64_t hdf5_file_get_bytes(const Hdf5File *file) {
    return check_hdf5_status(file, hdf5_get_file_bytes(file->id));
}

int hdf5_file_get_descriptor(const Hdf5File *file) {
    void *handle = nullptr;
    check_hdf5_status(file, H5Fget_vfd_handle(file->id, H5P_DEFAULT, &handle));
    return *(int *)handle;
}

hid_t create_dataspace(const Hdf5File *file, int dimension_count, int64_t rows, int64_t cols) {
    hsize_t sizes[] = {(hsize_t)rows, (hsize_t)cols};
    return check_hdf5_status(file, H5Screate_simple(dimension_count, sizes, nullptr));
}

void select_region(const Hdf5File *file, hid_t space, TensorRegion region) {
    hsize_t first[] = {(hsize_t)region.rows.first, (hsize_t)region.cols.first};
    hsize_t count[] = {(hsize_t)region.rows.count, (hsize_t)region.cols.count};
    check_hdf5_status(file,
                      H5Sselect_hyperslab(space, H5S_SELECT_SET, first, nullptr, count, nullptr));
}

hid_t hdf5_dataset_create(const Hdf5File *file, const char *name, hid_t type, hid_t space,
                          hid_t properties) {
    hid_t link = check_hdf5_status(file, H5Pcreate(H5P_LINK_CREATE));
    check_hdf5_status(file, H5Pset_create_intermediate_group(link, true));
    hid_t dataset = check_hdf5_status(
        file, H5Dcreate2(file->id, name, type, space, link, properties, H5P_DEFAULT));
    check_hdf5_status(file, H5Pclose(link));
    return dataset;
}

/* HDF5 allocates a full chunk to read any part of it, so a chunk must not exceed the file size. */
static bool has_supported_chunking(const Hdf5File *file, hid_t dataset, hid_t properties) {
    hsize_t chunk = 0;
    hid_t type = check_hdf5_status(file, H5Dget_type(dataset));
    bool is_supported = H5Pget_chunk(properties, 1, &chunk) == 1 &&
                        chunk * H5Tget_size(type) <= (hsize_t)hdf5_file_get_bytes(file) &&
                        H5Pget_nfilters(properties) == 1 &&
                        H5Pget_filter2(properties, 0, nullptr, nullptr, nullptr, 0, nullptr,
                                       nullptr) == H5Z_FILTER_FLETCHER32;
    check_hdf5_status(file, H5Tclose(type));
    return is_supported;
}

hid_t hdf5_dataset_try_open(const Hdf5File *file, const char *name) {
    hid_t dataset = H5Dopen2(file->id, name, file->link_access);
    if (dataset < 0)
        return dataset;
    hid_t properties = check_hdf5_status(file, H5Dget_create_plist(dataset));
    int64_t layout = check_hdf5_status(file, H5Pget_layout(properties));
    if (H5Pget_external_count(properties) != 0 ||
        !(layout == H5D_CONTIGUOUS ||
          (layout == H5D_CHUNKED && has_supported_chunking(file, dataset, properties))))
        reject_corrupt_file(file, format_string("%s has an unsupported storage layout", name));
    check_hdf5_status(file, H5Pclose(properties));
    return dataset;
}

typedef struct {
    hid_t memory_space, file_space;
} Dataspaces;

static Dataspaces select_rows(const Hdf5File *file, hid_t dataset, Range rows, int64_t cols) {
    hid_t file_space = check_hdf5_status(file, H5Dget_space(dataset));
    int dimension_count = (int)check_hdf5_status(file, H5Sget_simple_extent_ndims(file_space));
    if (dimension_count != 2 && (dimension_count != 1 || cols != 1))
        reject_corrupt_file(file, "a dataset has the wrong shape");
    select_region(file, file_space, (TensorRegion){rows, {0, cols}});
    return (Dataspaces){create_dataspace(file, dimension_count, rows.count, cols), file_space};
}

static void close_spaces(const Hdf5File *file, Dataspaces spaces) {
    check_hdf5_status(file, H5Sclose(spaces.memory_space));
    check_hdf5_status(file, H5Sclose(spaces.file_space));
}

void hdf5_dataset_write(const Hdf5File *file, hid_t dataset, hid_t type, Range rows, int64_t cols,
                        const void *source) {
    Dataspaces spaces = select_rows(file, dataset, rows, cols);
    check_hdf5_status(
        file, H5Dwrite(dataset, type, spaces.memory_space, spaces.file_space, H5P_DEFAULT, source));
    close_spaces(file, spaces);
}

void hdf5_dataset_read(const Hdf5File *file, hid_t dataset, hid_t type, Range rows, int64_t cols,
                       void *destination) {
    Dataspaces spaces = select_rows(file, dataset, rows, cols);
    check_hdf5_status(file, H5Dread(dataset, type, spaces.memory_space, spaces.file_space,
                                    H5P_DEFAULT, destination));
    close_spaces(file, spaces);
}

void attribute_write(const Hdf5File *file, const char *name, hid_t type, const void *value) {
    hid_t space = check_hdf5_status(file, H5Screate(H5S_SCALAR));
    hid_t attribute =
        check_hdf5_status(file, H5Acreate2(file->id, name, type, space, H5P_DEFAULT, H5P_DEFAULT));
    check_hdf5_status(file, H5Awrite(attribute, type, value));
    check_hdf5_status(file, H5Aclose(attribute));
    check_hdf5_status(file, H5Sclose(space));
}

bool attribute_try_read(const Hdf5File *file, const char *name, hid_t type, void *value) {
    if (file->id < 0)
        return false;
    hid_t attribute = H5Aopen(file->id, name, H5P_DEFAULT);
    if (attribute < 0)
        return false;
    hid_t space = check_hdf5_status(file, H5Aget_space(attribute));
    bool is_read = H5Sget_simple_extent_npoints(space) == 1 && H5Aread(attribute, type, value) >= 0;
    check_hdf5_status(file, H5Sclose(space));
    check_hdf5_status(file, H5Aclose(attribute));
    return is_read;
}

char *get_hdf5_version(void) {
    unsigned major = 0, minor = 0, release = 0;
    REQUIRE(H5get_libversion(&major, &minor, &release) >= 0);
    return format_string("HDF5 %u.%u.%u", major, minor, release);
}

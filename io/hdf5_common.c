#include "io/hdf5_common.h"

#include "base/error.h"

#include <stdio.h>
#include <string.h>

void hdf5_disable_error_printing(void) {
    if (H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr) < 0)
        raise_runtime_error("cannot initialize the HDF5 library");
}

/* Called from the outermost error inwards. HDF5 reports errno only inside a description. */
static herr_t record_error(unsigned, const H5E_error2_t *entry, void *context) {
    static const char prefix[] = "errno = ";
    Hdf5Error *error = context;
    if (!entry->desc)
        return 0;
    error->description = entry->desc;
    const char *match = strstr(entry->desc, prefix);
    if (match && !error->has_errno) {
        error->has_errno = true;
        error->errno_value = (int)strtol(match + strlen(prefix), nullptr, 10);
    }
    return 0;
}

Hdf5Error hdf5_get_last_error(void) {
    Hdf5Error error = {};
    REQUIRE(H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, record_error, &error) >= 0);
    return error;
}

static herr_t reject_external_link(const char *, const char *, const char *, const char *,
                                   unsigned *, hid_t, void *has_external_link) {
    if (has_external_link)
        *(bool *)has_external_link = true;
    return -1;
}

herr_t hdf5_block_external_links(hid_t access, bool *has_external_link) {
    return H5Pset_elink_cb(access, reject_external_link, has_external_link);
}

int64_t hdf5_get_file_bytes(hid_t file) {
    hsize_t bytes = 0;
    return H5Fget_filesize(file, &bytes) < 0 ? -1 : (int64_t)bytes;
}

static herr_t append_name(hid_t, const char *name, const H5L_info_t *, void *stream) {
    return fwrite(name, strlen(name) + 1, 1, stream) == 1 ? 0 : -1;
}

char *hdf5_try_list(hid_t file, const char *group) {
    char *names = nullptr;
    size_t bytes = 0;
    FILE *stream = open_memstream(&names, &bytes);
    if (!stream)
        raise_runtime_error("out of host memory");
    hid_t access = H5Pcreate(H5P_LINK_ACCESS);
    htri_t exists = H5Lexists(file, group, H5P_DEFAULT);
    bool is_listed = exists >= 0 && hdf5_block_external_links(access, nullptr) >= 0 &&
                     (!exists || H5Lvisit_by_name(file, group, H5_INDEX_NAME, H5_ITER_INC,
                                                  append_name, stream, access) >= 0);
    is_listed &= H5Pclose(access) >= 0;
    if (fclose(stream) == 0 && is_listed)
        return names;
    free(names);
    return nullptr;
}

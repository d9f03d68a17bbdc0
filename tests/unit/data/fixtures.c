#include "tests/unit/data/fixtures.h"
#include "base/strings.h"

#include <ftw.h>
#include <hdf5.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int enter_temporary_directory(void **state) {
    const char *temporary_root = getenv("TMPDIR");
    char *directory =
        format_string("%s/longship-data-XXXXXX", temporary_root ? temporary_root : P_tmpdir);
    *state = directory;
    return mkdtemp(directory) ? chdir(directory) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type,
                        struct FTW *walk_state) {
    (void)status, (void)type, (void)walk_state;
    return remove(path);
}

int leave_temporary_directory(void **state) {
    int status = chdir("/") || nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

void write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* Creates an array that ends with the range `written`; earlier elements use no storage. */
static void write_array(hid_t file, const char *name, hid_t type, Range written,
                        const void *values) {
    hsize_t first = (hsize_t)written.first, count = (hsize_t)written.count,
            total_count = first + count;
    hid_t file_space = H5Screate_simple(1, &total_count, nullptr),
          memory_space = H5Screate_simple(1, &count, nullptr);
    hid_t array = H5Dcreate2(file, name, type, file_space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    REQUIRE(H5Sselect_hyperslab(file_space, H5S_SELECT_SET, &first, nullptr, &count, nullptr) >= 0);
    REQUIRE(H5Dwrite(array, type, memory_space, file_space, H5P_DEFAULT, values) >= 0);
    REQUIRE(H5Dclose(array) >= 0 && H5Sclose(memory_space) >= 0 && H5Sclose(file_space) >= 0);
}

void write_tokens(const char *path, TokenFile content) {
    Range written = {content.unwritten_count,
                     content.offsets[content.document_count] - content.unwritten_count};
    int32_t *ids = NEW(int32_t, written.count);
    for (int32_t i = 0; i < written.count; i++)
        ids[i] = content.ids ? content.ids[i] : i;
    hid_t file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT);
    write_array(file, "offsets", H5T_NATIVE_INT64, (Range){0, content.document_count + 1},
                content.offsets);
    write_array(file, "tokens", H5T_NATIVE_INT32, written, ids);
    if (content.mask)
        write_array(file, "loss_mask", H5T_NATIVE_INT32, written, content.mask);
    REQUIRE(H5Fclose(file) >= 0);
    free(ids);
}

Dataset *open_dataset(const char *path) {
    char *paths[] = {(char *)path};
    return dataset_open("data.train", paths, 1);
}

void assert_fails(void (*action)(void), int expected_status, const char *expected_message) {
    int pipe_descriptors[2];
    REQUIRE(fflush(stdout) == 0 && pipe(pipe_descriptors) == 0);
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
        REQUIRE(dup2(pipe_descriptors[1], STDERR_FILENO) >= 0);
        action();
        _exit(0);
    }
    int wait_status = 0;
    char message[4096] = "";
    REQUIRE(close(pipe_descriptors[1]) == 0 && waitpid(child, &wait_status, 0) == child);
    REQUIRE(read(pipe_descriptors[0], message, sizeof message - 1) >= 0 &&
            close(pipe_descriptors[0]) == 0);
    if (!WIFEXITED(wait_status) || WEXITSTATUS(wait_status) != expected_status ||
        !strstr(message, expected_message))
        fail_msg("expected exit %d and \"%s\", but got %#x and: %s", expected_status,
                 expected_message, wait_status, message);
}

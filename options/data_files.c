#include "options/data_files.h"

#include "base/integers.h"
#include "base/strings.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static const char EXTENSION[] = ".yaml";

char *find_data_file(const char *name) {
    /* Relative to the executable's directory: in a build, and in an installation. */
    static const char *const directories[] = {"share/longship", LONGSHIP_SHARED_FROM_BIN};
    char *executable = realpath("/proc/self/exe", nullptr), *resolved_path = nullptr;
    for (int i = 0; executable && !resolved_path && i < COUNT_OF(directories); i++) {
        int length = (int)(basename(executable) - executable);
        char *path = format_string("%.*s%s/%s", length, executable, directories[i], name);
        resolved_path = realpath(path, nullptr);
        free(path);
    }
    free(executable);
    return resolved_path;
}

/* Returns the names as "a, b, c", or null if there are none. */
static char *list_bundled_configs(void) {
    char *directory = find_data_file("configs"), *names = nullptr;
    struct dirent **entries = nullptr;
    int count = directory ? scandir(directory, &entries, nullptr, alphasort) : 0;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name, *dot = strchr(name, '.');
        if (dot && strcmp(dot, EXTENSION) == 0)
            append_string(&names, "%s%.*s", names ? ", " : "", (int)(dot - name), name);
        free(entries[i]);
    }
    free((void *)entries);
    free(directory);
    return names;
}

/* Returns the path of the bundled config `name`, or null if there is none. */
static char *find_bundled_config(const char *name) {
    char *file = format_string("configs/%s%s", name, EXTENSION),
         *resolved_path = find_data_file(file);
    free(file);
    return resolved_path;
}

/* Returns the suffix of the error message for the missing config `name`. */
static const char *get_missing_config_hint(const char *name) {
    if (strpbrk(name, "/.")) {
        const char *file = basename(name);
        char *stem = format_string("%.*s", (int)strcspn(file, "."), file);
        return find_bundled_config(stem)
                   ? format_string(". For the one that comes with longship, write only %s", stem)
                   : "";
    }
    char *names = list_bundled_configs();
    return names ? format_string(". These come with longship: %s", names)
                 : ". Those that come with longship are missing from " LONGSHIP_SHARED_FROM_BIN
                   ", relative to the executable's directory";
}

char *find_config_file(const char *name, const char *path, const char *location) {
    struct stat file;
    bool exists = stat(path, &file) == 0;
    bool is_directory = exists && S_ISDIR(file.st_mode), is_absent = !exists && errno == ENOENT;
    char *resolved_path =
        !strpbrk(name, "/.") && (is_directory || is_absent) ? find_bundled_config(name) : nullptr;
    if (!resolved_path && is_absent)
        raise_input_error("%s%scannot read the config %s: %s%s", location ? location : "",
                          location ? ": " : "", path, strerror(ENOENT),
                          get_missing_config_hint(name));
    return resolved_path ? resolved_path : duplicate_string(path);
}

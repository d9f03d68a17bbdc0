#include "checkpoints/hugging_face/assets.h"

#include "base/strings.h"
#include "checkpoints/hugging_face/hub.h"
#include "io/files.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* The relative paths of the named templates in `directory`. */
static StringList list_named_templates(const char *directory) {
    char *path = format_string("%s/" NAMED_TEMPLATE_DIRECTORY, directory);
    StringList names =
        get_path_kind(path, ".") == PATH_DIRECTORY ? list_directory(path) : (StringList){};
    free(path);
    int template_count = 0;
    for (int i = 0; i < names.count; i++) {
        char *name = format_string(NAMED_TEMPLATE_DIRECTORY "/%s", names.items[i]);
        free(names.items[i]);
        if (get_file_role(name) == ROLE_TEMPLATE)
            names.items[template_count++] = name;
        else
            free(name);
    }
    names.count = template_count;
    return names;
}

static void read_file(FileSet *files, const char *directory, const char *name) {
    char *path = format_string("%s/%s", directory, name);
    file_set_put(files, name, read_small_file(path));
    free(path);
}

FileSet hf_assets_read(const char *directory) {
    FileSet files = {};
    for (const KnownFile *file = KNOWN_FILES; file->name; file++)
        read_file(&files, directory, file->name);
    StringList templates = list_named_templates(directory);
    for (int i = 0; i < templates.count; i++)
        read_file(&files, directory, templates.items[i]);
    string_list_free(&templates);
    return files;
}

/* A standard tokenizer file name loads all assets in its directory. Any other .json file is loaded
 * alone, as tokenizer.json. */
static FileSet read_from_file_path(const char *path) {
    const char *name = get_base_name(path), *extension = strrchr(name, '.');
    FileRole role = get_file_role(name);
    FileSet files = {};
    if (role != ROLE_NONE && role != ROLE_MODEL) {
        char *directory = format_string("%.*s.", (int)(name - path), path);
        files = hf_assets_read(directory);
        free(directory);
    } else if (extension && strcmp(extension, ".json") == 0) {
        file_set_put(&files, TOKENIZER_FILE, read_small_file(path));
    }
    return files;
}

TokenizerRecord tokenizer_record_load(const char *name) {
    TokenizerRecord record = {.label = duplicate_string(name)};
    char *path = is_bytes_tokenizer(name) ? nullptr : find_hub_model(name);
    if (path)
        record.files = get_path_kind(path, ".") == PATH_DIRECTORY ? hf_assets_read(path)
                                                                  : read_from_file_path(path);
    if (!has_tokenizer_files(&record.files))
        file_set_free(&record.files);
    free(path);
    return record;
}

void hf_assets_write(const char *directory, const FileSet *files) {
    char *templates = format_string("%s/" NAMED_TEMPLATE_DIRECTORY, directory);
    for (int i = 0; i < files->count; i++) {
        if (strchr(files->items[i].name, '/'))
            make_directory(templates);
        write_small_file(directory, files->items[i].name, files->items[i].content);
    }
    if (get_path_kind(templates, nullptr) == PATH_DIRECTORY)
        sync_path(templates);
    sync_path(directory);
    free(templates);
}

void hf_assets_remove(const char *directory) {
    for (const KnownFile *file = KNOWN_FILES; file->name; file++)
        remove_file(directory, file->name);
    if (get_path_kind(directory, NAMED_TEMPLATE_DIRECTORY) != PATH_DIRECTORY) {
        remove_file(directory, NAMED_TEMPLATE_DIRECTORY);
        return;
    }
    StringList templates = list_named_templates(directory);
    for (int i = 0; i < templates.count; i++)
        remove_file(directory, templates.items[i]);
    string_list_free(&templates);
    char *path = format_string("%s/" NAMED_TEMPLATE_DIRECTORY, directory);
    if (rmdir(path) != 0 && errno != ENOTEMPTY && errno != EEXIST)
        raise_runtime_error("cannot delete %s: %s", path, strerror(errno));
    free(path);
}

#include "base/file_set.h"

#include "base/strings.h"

#include <string.h>

static NamedFile *find_file(const FileSet *files, const char *name) {
    for (int i = 0; i < files->count; i++)
        if (strcmp(files->items[i].name, name) == 0)
            return &files->items[i];
    return nullptr;
}

FileBuffer file_set_get(const FileSet *files, const char *name) {
    const NamedFile *file = find_file(files, name);
    return file ? file->content : (FileBuffer){};
}

void file_set_put(FileSet *files, const char *name, FileBuffer content) {
    NamedFile *previous = find_file(files, name);
    if (previous) {
        free(previous->name);
        free(previous->content.data);
        *previous = files->items[--files->count];
    }
    if (content.bytes == 0) {
        free(content.data);
        return;
    }
    files->items = heap_resize(files->items, files->count + 1, sizeof(NamedFile));
    files->items[files->count++] = (NamedFile){duplicate_string(name), content};
}

void file_set_copy_file(FileSet *destination, const FileSet *source, const char *name) {
    FileBuffer content = file_set_get(source, name);
    char *copy = NEW(char, content.bytes + 1);
    if (content.data)
        memcpy(copy, content.data, (size_t)content.bytes);
    file_set_put(destination, name, (FileBuffer){copy, content.bytes});
}

FileSet file_set_copy(const FileSet *files) {
    FileSet copy = {};
    for (int i = 0; i < files->count; i++)
        file_set_copy_file(&copy, files, files->items[i].name);
    return copy;
}

void file_set_free(FileSet *files) {
    for (int i = 0; i < files->count; i++) {
        free(files->items[i].name);
        free(files->items[i].content.data);
    }
    free(files->items);
    *files = (FileSet){};
}

bool is_same_buffer(FileBuffer first, FileBuffer second) {
    return first.bytes == second.bytes &&
           (first.bytes == 0 || memcmp(first.data, second.data, (size_t)first.bytes) == 0);
}

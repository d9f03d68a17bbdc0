#include "kernels/cudnn/library.h"

#include "base/heap.h"
#include "base/strings.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Not libcudnn.so.9, which only forwards to this one, and aborts the process if it cannot. */
static const char FILE_NAME[] = "libcudnn_graph.so.9";

/* Before it, the backward pass of packed sequences could give NaN on Hopper. */
constexpr int MIN_VERSION = 91800;

void library_set_error(Library *library, const char *text, ...) {
    if (library->error)
        return;
    char message[512];
    va_list arguments;
    va_start(arguments, text);
    vsnprintf(message, sizeof message, text, arguments);
    va_end(arguments);
    message[strcspn(message, "\n")] = 0;
    library->error = duplicate_string(message);
}

static void *load_symbol(Library *library, void *file, const char *name) {
    void *function = dlsym(file, name);
    if (!function)
        library_set_error(library, "%s has no %s", FILE_NAME, name);
    return function;
}

Library library_open(void) {
    Library library = {};
    /* A process holds one cuDNN, so one already loaded has priority. It is never unloaded. */
    bool is_loaded = dlsym(RTLD_DEFAULT, "cudnnBackendExecute");
    void *file = is_loaded ? RTLD_DEFAULT : dlopen(FILE_NAME, RTLD_NOW);
    if (!is_loaded && !file) {
        library_set_error(&library, "cuDNN did not load (%s)", dlerror());
        return library;
    }
    library.get_version = load_symbol(&library, file, "cudnnGetVersion");
    library.get_error_string = load_symbol(&library, file, "cudnnGetErrorString");
    library.get_last_error = load_symbol(&library, file, "cudnnGetLastErrorString");
    library.create_handle = load_symbol(&library, file, "cudnnCreate");
    library.destroy_handle = load_symbol(&library, file, "cudnnDestroy");
    library.set_stream = load_symbol(&library, file, "cudnnSetStream");
    library.create = load_symbol(&library, file, "cudnnBackendCreateDescriptor");
    library.destroy = load_symbol(&library, file, "cudnnBackendDestroyDescriptor");
    library.set = load_symbol(&library, file, "cudnnBackendSetAttribute");
    library.get = load_symbol(&library, file, "cudnnBackendGetAttribute");
    library.finalize = load_symbol(&library, file, "cudnnBackendFinalize");
    library.execute = load_symbol(&library, file, "cudnnBackendExecute");
    if (library.error)
        return library;
    int version = (int)library.get_version();
    snprintf(library.name, sizeof library.name, "cuDNN %d.%d.%d", version / 10000,
             version / 100 % 100, version % 100);
    if (version < MIN_VERSION)
        library_set_error(&library, "%s is older than 9.%d", library.name, MIN_VERSION / 100 % 100);
    return library;
}

void library_close(Library *library) {
    descriptors_destroy(library, 0);
    free(library->descriptors);
    free(library->error);
}

void library_check_status(Library *library, cudnnStatus_t status, const char *action) {
    if (status == CUDNN_STATUS_SUCCESS)
        return;
    char detail[256] = "";
    library->get_last_error(detail, sizeof detail);
    detail[strcspn(detail, "\n")] = 0;
    library_set_error(library, "%s failed to %s (%s%s%s)", library->name, action,
                      library->get_error_string(status), detail[0] ? ": " : "", detail);
}

Descriptor descriptor_create(Library *library, cudnnBackendDescriptorType_t type) {
    Descriptor descriptor = nullptr;
    if (!library->error)
        library_check_status(library, library->create(type, &descriptor), "create a descriptor");
    if (library->error)
        return nullptr;
    library->descriptors =
        heap_resize(library->descriptors, library->descriptor_count + 1, sizeof(Descriptor));
    return library->descriptors[library->descriptor_count++] = descriptor;
}

void descriptor_set(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                    cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    if (!library->error)
        library_check_status(library, library->set(descriptor, name, type, count, values),
                             "set an attribute");
}

void descriptor_link(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                     Descriptor other) {
    if (other)
        descriptor_set(library, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &other);
}

int64_t descriptor_get(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                       cudnnBackendAttributeType_t type, int64_t count, void *values) {
    int64_t value_count = 0;
    if (!library->error)
        library_check_status(library,
                             library->get(descriptor, name, type, count, &value_count, values),
                             "read an attribute");
    return library->error ? 0 : value_count;
}

Descriptor descriptor_finalize(Library *library, Descriptor descriptor) {
    if (!library->error)
        library_check_status(library, library->finalize(descriptor), "finalize a descriptor");
    return descriptor;
}

void descriptors_destroy(Library *library, int64_t keep_count) {
    while (library->descriptor_count > keep_count)
        library_check_status(library,
                             library->destroy(library->descriptors[--library->descriptor_count]),
                             "destroy a descriptor");
}

/* cuDNN's graph library, loaded at run time so that a machine without it still starts. Every call
 * is checked, the first error is kept, and after one the functions below do nothing. */
#pragma once

#include "base/error.h"

#include <cudnn_graph.h>

typedef cudnnBackendDescriptor_t Descriptor;

typedef struct {
    typeof(cudnnGetVersion) *get_version;
    typeof(cudnnGetErrorString) *get_error_string;
    typeof(cudnnGetLastErrorString) *get_last_error;
    typeof(cudnnCreate) *create_handle;
    typeof(cudnnDestroy) *destroy_handle;
    typeof(cudnnSetStream) *set_stream;
    typeof(cudnnBackendCreateDescriptor) *create;
    typeof(cudnnBackendDestroyDescriptor) *destroy;
    typeof(cudnnBackendSetAttribute) *set;
    typeof(cudnnBackendGetAttribute) *get;
    typeof(cudnnBackendFinalize) *finalize;
    typeof(cudnnBackendExecute) *execute;

    char name[32]; /* "cuDNN 9.19.0", once it is loaded */
    char *error;
    Descriptor *descriptors; /* all live descriptors, oldest first */
    int64_t descriptor_count;
} Library;

Library library_open(void);
void library_close(Library *library);

void library_set_error(Library *library, const char *text, ...) PRINTF_LIKE(2, 3);

/* `action` completes "cuDNN failed to". */
void library_check_status(Library *library, cudnnStatus_t status, const char *action);

Descriptor descriptor_create(Library *library, cudnnBackendDescriptorType_t type);
void descriptor_set(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                    cudnnBackendAttributeType_t type, int64_t count, const void *values);
/* Sets an attribute that is another descriptor, unless that is null. */
void descriptor_link(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                     Descriptor other);
/* Returns how many values there are, which may be more than `count`. */
int64_t descriptor_get(Library *library, Descriptor descriptor, cudnnBackendAttributeName_t name,
                       cudnnBackendAttributeType_t type, int64_t count, void *values);
Descriptor descriptor_finalize(Library *library, Descriptor descriptor);

/* Destroys all but the oldest `keep_count`, even after a failure. */
void descriptors_destroy(Library *library, int64_t keep_count);

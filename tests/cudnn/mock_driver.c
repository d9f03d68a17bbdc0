/* A libcuda.so.1 that lets cuDNN load the kernels that it has compiled, and names them. Every other
 * function comes from the toolkit's stub, and fails. */
#include <stdio.h>

int cuLibraryLoadData(const void **library, const void *code) {
    *library = code;
    return 0;
}

int cuLibraryGetKernel(const void **kernel, const void *library, const char *name) {
    *kernel = library;
    return printf("kernel %s\n", name) < 0;
}

int cuKernelSetAttribute(void) { return 0; }

int cuLibraryUnload(void) { return 0; }

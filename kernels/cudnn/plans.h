/* cuDNN's attention on staged varlen batches: an execution plan for each pass and batch shape. No
 * function here exits. The first error is kept, and later calls do nothing. */
#pragma once

#include "kernels/mask_blocks.h"
#include "kernels/staging.h"

typedef struct Cudnn Cudnn;

typedef enum { PASS_FORWARD, PASS_BACKWARD, PASS_COUNT } Pass;

/* Either a stream of the current GPU, or the description of a device in cuDNN's JSON. Plans for a
 * described device need no GPU, and cannot be run. */
typedef struct {
    Stream stream;
    const char *device_json;
} CudnnTarget;

/* Loads the library and compiles every plan. Only the sizes in `staging` are read. */
Cudnn *cudnn_open(CudnnTarget target, const Staging *staging);
void cudnn_close(Cudnn *cudnn);

/* The first error, as a clause, or null. */
const char *cudnn_get_error(const Cudnn *cudnn);

/* Queued. Forward: OUT and LSE = from Q, K and V. Backward: DQ, DK and DV = from those five and
 * DOUT. Both read the counts and the offsets, and multiply the scores by `scale`. */
void cudnn_run_attention(Cudnn *cudnn, Pass pass, int shape, const Staging *staging, float scale);

/* The library's name and version, or why there is none. The caller frees it. */
char *cudnn_get_version(void);

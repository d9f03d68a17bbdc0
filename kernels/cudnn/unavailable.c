/* plans.h in a build without cuDNN. */
#include "base/strings.h"
#include "kernels/cudnn/plans.h"

Cudnn *cudnn_open(CudnnTarget target, const Staging *staging) {
    (void)target, (void)staging;
    return nullptr;
}

void cudnn_close(Cudnn *cudnn) { (void)cudnn; }

const char *cudnn_get_error(const Cudnn *cudnn) {
    (void)cudnn;
    return "this build has no cuDNN";
}

void cudnn_run_attention(Cudnn *cudnn, Pass pass, int shape, const Staging *staging, float scale) {
    (void)cudnn, (void)pass, (void)shape, (void)staging, (void)scale;
}

char *cudnn_get_version(void) { return duplicate_string("cuDNN not built in"); }

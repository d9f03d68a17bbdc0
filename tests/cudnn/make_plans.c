/* Compiles the real cuDNN's plans for a GPU that is only described, as a run of a config would at
 * start-up. It needs no GPU, but a driver that accepts code: mock_driver.c. */
#include "base/strings.h"
#include "engine/engine.h"
#include "kernels/cudnn/plans.h"
#include "options/resolve.h"

#include <inttypes.h>
#include <stdio.h>

/* In the JSON format of cuDNN's DEVICEPROP descriptor. */
static const char H100[] =
    "{\"deviceName\": \"NVIDIA H100 80GB HBM3\", \"deviceVer\": 900, \"driverVer\": 13000,"
    "\"multiProcessorCount\": 132, \"warpSize\": 32, \"maxCtasPerSM\": 32,"
    "\"maxSharedMemoryPerBlock\": 49152, \"maxSharedMemoryPerBlockOptin\": 232448,"
    "\"reservedSharedMemoryPerBlock\": 1024, \"maxRegistersPerSM\": 65536, \"regsPerBlock\": 65536,"
    "\"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048, \"maxBlockSize\": [1024, 1024, 64],"
    "\"maxGridSize\": [2147483647, 65535, 65535], \"totalGlobalMem\": 85017493504,"
    "\"l2CacheSize\": 52428800, \"smClockRateKHz\": 1980000, \"memClockRateKHz\": 2619000,"
    "\"supportCoopLaunch\": 1, \"pciDeviceId\": 0, \"isTccDriver\": 0, \"cudaDeviceId\": 0}";

int main(int count, char **arguments) {
    if (count < 3)
        raise_input_error("usage: %s CONFIG RANKS [KEY=VALUE ...]", arguments[0]);
    Config config = config_load(arguments[1], arguments + 3, count - 3);
    config_resolve(&config, (DatasetSummary){});
    Device device = make_planning_gpu(config.run.deterministic);
    Engine *engine =
        engine_plan(&config, &device, 0, cast_to_int(strtol(arguments[2], nullptr, 10)), true);
    AttentionShape shape = engine_get_attention_shape(engine);
    engine_free(engine);
    config_free(&config);
    if (get_staging_unsupported_reason(shape))
        raise_input_error("%s", get_staging_unsupported_reason(shape));

    Staging staging = staging_allocate_buffers(shape, nullptr);
    REQUIRE(staging.bytes <= device.workspace_bytes);
    printf("calls of %" PRId64 " rows, %" PRId64 " heads and %" PRId64 " KV heads of %" PRId64
           ", in %s\n",
           staging.rows, staging.heads, staging.kv_heads, staging.head_dim,
           format_bytes(staging.bytes).text);
    Cudnn *cudnn = cudnn_open((CudnnTarget){.device_json = H100}, &staging);
    if (cudnn_get_error(cudnn))
        raise_runtime_error("%s", cudnn_get_error(cudnn));
    cudnn_close(cudnn);
    return 0;
}

/* Faults in the host's use of the runtime and of cuBLASLt. */
#include "tests/emulator/faults/faults.cuh"

#include <cublasLt.h>
#include <thread>

namespace {

constexpr int COUNT = 64;

/* A download on a stream of its own, of what the compute stream writes. The watchdog's queries must
 * not hide the fault by running the queues early. */
bool missing_event_wait(Device *device, bool inject_fault) {
    Buffer x(device, COUNT);
    auto *host = static_cast<float *>(device_allocate_pinned(device, get_tensor_bytes(x.tensor)));
    Stream download_stream = stream_create(device);
    Event written = event_create(device);
    fill_tensor(device, x.tensor, 7);
    event_record(device, written, device->compute);
    if (!inject_fault)
        stream_wait(device, download_stream, written);
    device_download(device, download_stream, host, x.tensor);
    std::thread watchdog([&] {
        for (int i = 0; i < 10; i++)
            event_is_done(device, written);
    });
    watchdog.join();
    stream_synchronize(device, download_stream);
    bool is_correct = host[COUNT - 1] == 7;
    event_destroy(device, written);
    stream_destroy(device, download_stream);
    device_release_pinned(device, host);
    return is_correct;
}

bool upload_source_reused(Device *device, bool inject_fault) {
    Buffer x(device, 1);
    auto *host = static_cast<float *>(device_allocate_pinned(device, sizeof(float)));
    *host = 1;
    device_upload(device, device->compute, x.tensor, host);
    if (!inject_fault)
        stream_synchronize(device, device->compute);
    *host = 2;
    bool is_correct = x.matches([](int) { return 1; });
    device_release_pinned(device, host);
    return is_correct;
}

bool host_reads_device_memory(Device *device, bool inject_fault) {
    Buffer x(device, COUNT);
    return inject_fault ? x.data[3] == 3 : x.matches([](int i) { return i; });
}

bool kernel_gets_host_memory(Device *device, bool inject_fault) {
    Buffer x(device, COUNT);
    float host_values[COUNT];
    fill_tensor(device, inject_fault ? make_tensor_view(host_values, FP32, COUNT, 1) : x.tensor, 7);
    return x.matches([](int) { return 7; });
}

bool uninitialised_device_memory(Device *device, bool inject_fault) {
    Buffer x(device, COUNT);
    Tensor zeros =
        make_tensor_view(device_allocate(device, get_tensor_bytes(x.tensor)), FP32, COUNT, 1);
    if (!inject_fault)
        fill_tensor(device, zeros, 0);
    add_tensors(device, x.tensor, x.tensor, zeros);
    device_release(device, zeros.data);
    return x.matches([](int i) { return i; });
}

__global__ void empty_kernel() {}

bool grid_too_tall(Device *device, bool inject_fault) {
    launch(device, empty_kernel, dim3(1, 65535 + inject_fault), 1, 0);
    return true;
}

bool block_too_large(Device *device, bool inject_fault) {
    launch(device, empty_kernel, 1, dim3(32, 32 + inject_fault), 0);
    return true;
}

bool too_much_shared_memory(Device *device, bool inject_fault) {
    launch(device, empty_kernel, 1, 1, get_gpu(device)->shared_bytes + inject_fault);
    return true;
}

bool missing_opt_in(Device *device, bool inject_fault) {
    emulator::configure(empty_kernel, 1, 1, (48 << 10) + inject_fault,
                        to_cuda_stream(device->compute))();
    CUDA_CHECK(cudaGetLastError());
    return true;
}

/* The preference declares 16-byte alignment, for a GEMM of two 1 x 1 matrices. */
bool square_with_cublas(Device *device, int operand_offset, int workspace_offset) {
    Buffer x(device, COUNT), result(device, 1), workspace(device, 2 * COUNT);
    cublasLtHandle_t library;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layout;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t choice;
    uint32_t alignment = 16;
    int algorithm_count;
    REQUIRE(!cublasLtCreate(&library));
    REQUIRE(!cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    REQUIRE(!cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, 1, 1, 1));
    REQUIRE(!cublasLtMatmulPreferenceInit(&preference));
    for (auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES})
        REQUIRE(!cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &alignment,
                                                      sizeof alignment));
    REQUIRE(!cublasLtMatmulAlgoGetHeuristic(library, &operation, &layout, &layout, &layout, &layout,
                                            &preference, 1, &choice, &algorithm_count));
    float alpha = 1, beta = 0, *operand = x.data + operand_offset;
    REQUIRE(!cublasLtMatmul(library, &operation, &alpha, operand, &layout, operand, &layout, &beta,
                            result.data, &layout, result.data, &layout, &choice.algo,
                            workspace.data + workspace_offset, 256,
                            to_cuda_stream(device->compute)));
    REQUIRE(!cublasLtDestroy(library));
    return result.matches([=](int) { return operand_offset * operand_offset; });
}

bool misaligned_operand(Device *device, bool inject_fault) {
    return square_with_cublas(device, inject_fault ? 2 : 4, 0);
}

bool misaligned_workspace(Device *device, bool inject_fault) {
    return square_with_cublas(device, 4, inject_fault ? 32 : 64);
}

} // namespace

Programs make_host_programs() {
    return {
        {"missing_event_wait", missing_event_wait},
        {"upload_source_reused", upload_source_reused},
        {"host_reads_device_memory", host_reads_device_memory},
        {"kernel_gets_host_memory", kernel_gets_host_memory},
        {"uninitialised_device_memory", uninitialised_device_memory},
        {"grid_too_tall", grid_too_tall},
        {"block_too_large", block_too_large},
        {"too_much_shared_memory", too_much_shared_memory},
        {"missing_opt_in", missing_opt_in},
        {"misaligned_operand", misaligned_operand},
        {"misaligned_workspace", misaligned_workspace},
    };
}

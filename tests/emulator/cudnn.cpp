/* cuDNN's entry points. It rejects what NVIDIA's documentation and front end say that attention
 * does not support. Whether the real one recognises a graph is for tests/cudnn/make_plans.c. */
#include "tests/emulator/cudnn.h"

#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <cstdio>
#include <set>
#include <string>

using namespace emulator;

struct cudnnContext {
    cudaStream_t stream = nullptr;
};

namespace {

constexpr int64_t WORKSPACE_BYTES = 17152; /* the maximum that the real plans request on an H100 */
constexpr int64_t ENGINE_COUNT = 2;        /* of which the first does not compile */
constexpr int AUTOTUNE_RUN_COUNT = 14;     /* the executions during autotuning */

thread_local std::string last_error;
auto &live_descriptors = *new std::set<const Descriptor *>;

cudnnStatus_t set_last_error(cudnnStatus_t status, const char *reason) {
    last_error = reason;
    return status;
}

cudnnStatus_t reject_parameter(const char *reason) {
    return reject_call(set_last_error(CUDNN_STATUS_BAD_PARAM, reason), reason);
}

Descriptor *get_live_descriptor(const void *address) {
    auto *descriptor = static_cast<const Descriptor *>(address);
    if (!live_descriptors.contains(descriptor))
        report_fatal_error("a cuDNN descriptor that was destroyed, or never created");
    return const_cast<Descriptor *>(descriptor);
}

size_t get_attribute_bytes(cudnnBackendAttributeType_t type) {
    switch (type) {
    case CUDNN_TYPE_BOOLEAN:
        return sizeof(bool);
    case CUDNN_TYPE_DATA_TYPE:
    case CUDNN_TYPE_HEUR_MODE:
    case CUDNN_TYPE_POINTWISE_MODE:
    case CUDNN_TYPE_REDUCTION_OPERATOR_TYPE:
        return sizeof(int);
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_VOID_PTR:
        return sizeof(int64_t);
    default:
        report_fatal_error("cuDNN's attribute type %d is not modelled", type);
    }
}

template <class T>
void store_attribute(Descriptor *descriptor, cudnnBackendAttributeName_t name, T value) {
    descriptor->attributes[name].resize(sizeof value);
    memcpy(descriptor->attributes[name].data(), &value, sizeof value);
}

const char *validate_tensor(const Descriptor &tensor) {
    auto sizes = tensor.get_values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
    auto strides = tensor.get_values<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
    if (sizes.size() != 4 || strides.size() != 4 || std::ranges::min(sizes) < 1 ||
        !tensor.has_attribute(CUDNN_ATTR_TENSOR_UNIQUE_ID) ||
        !tensor.has_attribute(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT))
        return "a tensor needs four sizes, four strides, an id and an alignment";
    if (tensor.get_value<bool>(CUDNN_ATTR_TENSOR_IS_BY_VALUE) && std::ranges::max(sizes) > 1)
        return "only a scalar is passed by value";
    const Descriptor *offsets = tensor.get_descriptor(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC);
    if (!offsets)
        return nullptr;
    if (offsets->get_value<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS) != sizes[0] + 1)
        return "a packed tensor has one offset more than it has sequences";
    if (strides[2] != 1 && strides[3] != 1)
        return "a head's elements must be contiguous";
    int64_t head_dim = strides[3] == 1 ? sizes[3] : sizes[2];
    if (head_dim > 1 &&
        (head_dim % 16 != 0 || head_dim > (get_settings().gpu_model.major == 9 ? 256 : 128)))
        return "a head size that packed attention does not support";
    return nullptr;
}

const char *validate_graph(const Descriptor &graph) {
    if (!graph.has_attribute(CUDNN_ATTR_OPERATIONGRAPH_HANDLE))
        return "an operation graph needs a handle";
    std::set<int64_t> ids;
    for (const Descriptor *tensor : collect_tensors(graph))
        if (!ids.insert(
                    get_live_descriptor(tensor)->get_value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID))
                 .second)
            return "two tensors have one id";
    return nullptr;
}

const Descriptor &get_plan_graph(const Descriptor &plan) {
    auto *engine =
        get_live_descriptor(plan.get_descriptor(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
    return *get_live_descriptor(engine->get_descriptor(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
}

const char *bind_arguments(Arguments *arguments, const Descriptor &graph,
                           const Descriptor &variant_pack) {
    auto ids = variant_pack.get_values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto addresses = variant_pack.get_values<char *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    for (const Descriptor *tensor : collect_tensors(graph)) {
        if (get_live_descriptor(tensor)->get_value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
            continue;
        auto id = tensor->get_value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
        size_t index = std::ranges::find(ids, id) - ids.begin();
        if (index >= addresses.size() || !addresses[index])
            return "a tensor has no address";
        char *address = addresses[index];
        if (tensor->get_value<bool>(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
            memcpy(&arguments->constants[id], address, sizeof(float));
        else if (reinterpret_cast<intptr_t>(arguments->addresses[id] = address) %
                 tensor->get_value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT))
            return "an address lacks the alignment that its descriptor declares";
    }
    size_t used_count = arguments->addresses.size() + arguments->constants.size();
    return ids.size() == used_count && addresses.size() == used_count ? nullptr
                                                                      : "an address has no tensor";
}

} // namespace

size_t cudnnGetVersion() {
    return has_injected_fault(CudnnFault::OLD_VERSION) ? 91002 : CUDNN_VERSION;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return status == CUDNN_STATUS_BAD_PARAM       ? "CUDNN_STATUS_BAD_PARAM"
           : status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED"
                                                  : "CUDNN_STATUS_EXECUTION_FAILED";
}

void cudnnGetLastErrorString(char *message, size_t bytes) {
    snprintf(message, bytes, "%s", last_error.c_str());
    last_error.clear();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    Lock lock = enter_context();
    if (has_injected_fault(CudnnFault::NO_START))
        return set_last_error(CUDNN_STATUS_NOT_SUPPORTED, "injected");
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    Lock lock = enter_context();
    delete handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
    Lock lock = lock_emulator();
    *descriptor = const_cast<Descriptor *>(*live_descriptors.insert(new Descriptor{type}).first);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t address) {
    Lock lock = lock_emulator();
    Descriptor *descriptor = get_live_descriptor(address);
    live_descriptors.erase(descriptor);
    delete descriptor;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t address,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    Lock lock = lock_emulator();
    Descriptor *descriptor = get_live_descriptor(address);
    if (descriptor->finalized)
        return reject_parameter("a descriptor is changed after it was finalized");
    for (int64_t i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < count; i++)
        if (!get_live_descriptor(static_cast<void *const *>(values)[i])->finalized)
            return reject_parameter("a descriptor is used before it was finalized");
    auto *bytes = static_cast<const char *>(values);
    descriptor->attributes[name].assign(bytes, bytes + count * get_attribute_bytes(type));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t address) {
    Lock lock = lock_emulator();
    Descriptor *descriptor = get_live_descriptor(address);
    const char *reason = nullptr;
    if (descriptor->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        reason = validate_tensor(*descriptor);
    if (descriptor->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        reason = validate_graph(*descriptor);
    if (reason)
        return reject_parameter(reason);
    if (descriptor->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        const Descriptor *engine =
            descriptor->get_descriptor(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
        if (!engine || !descriptor->has_attribute(CUDNN_ATTR_EXECUTION_PLAN_HANDLE))
            return reject_parameter("a plan needs an engine and a handle");
        if (engine->get_value<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == 0 ||
            has_injected_fault(CudnnFault::NO_PLAN))
            return set_last_error(CUDNN_STATUS_NOT_SUPPORTED, "injected\nand a second line");
    }
    descriptor->finalized = true;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const address,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t capacity,
                                       int64_t *count, void *values) {
    Lock lock = lock_emulator();
    const Descriptor *descriptor = get_live_descriptor(address);
    if (!descriptor->finalized)
        return reject_parameter("a descriptor is read before it was finalized");
    if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
        *static_cast<int64_t *>(values) =
            has_injected_fault(CudnnFault::LARGE_WORKSPACE) ? 1 << 30 : WORKSPACE_BYTES;
        *count = 1;
        return CUDNN_STATUS_SUCCESS;
    }
    if (name != CUDNN_ATTR_ENGINEHEUR_RESULTS)
        report_fatal_error("reading cuDNN's attribute %d is not modelled", name);
    *count = get_settings().gpu_model.major < 9 || has_injected_fault(CudnnFault::NO_ENGINE)
                 ? 0
                 : ENGINE_COUNT;
    for (int64_t i = 0; i < std::min(capacity, *count); i++) {
        Descriptor *engine = get_live_descriptor(static_cast<void **>(values)[i]);
        engine->attributes = descriptor->attributes;
        store_attribute(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, i);
        engine->finalized = true;
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
    Lock lock = enter_context();
    static int run_count;
    if (has_injected_fault(CudnnFault::NO_RUN) ||
        (has_injected_fault(CudnnFault::LATER_NO_RUN) && ++run_count > AUTOTUNE_RUN_COUNT))
        return set_last_error(CUDNN_STATUS_EXECUTION_FAILED, "injected");
    if (!handle || !get_live_descriptor(plan)->finalized ||
        !get_live_descriptor(variant_pack)->finalized)
        return reject_parameter("a run needs a handle, a finalized plan and a finalized pack");
    const Descriptor *graph = &get_plan_graph(*get_live_descriptor(plan));
    Arguments arguments;
    if (const char *reason = bind_arguments(&arguments, *graph, *get_live_descriptor(variant_pack)))
        return reject_parameter(reason);
    void *workspace =
        get_live_descriptor(variant_pack)->get_value<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    require_device_memory(workspace, WORKSPACE_BYTES, "cuDNN's workspace");
    enqueue(handle->stream, [=] {
        memset(workspace, POISON, WORKSPACE_BYTES);
        run_graph(*get_live_descriptor(graph), arguments);
        return true;
    });
    return CUDNN_STATUS_SUCCESS;
}

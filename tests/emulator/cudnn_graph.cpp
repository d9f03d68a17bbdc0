/* Runs a cuDNN graph operation by operation, one sequence of the batch at a time. It knows nothing
 * of attention: sizes, strides, types, offsets and masks all come from the descriptors. */
#include "tests/emulator/cudnn.h"

#include "tests/emulator/call_log.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cuda_bf16.h>
#include <set>

namespace emulator {
namespace {

using Tensor = const Descriptor *;
using Index = std::array<int64_t, 3>; /* head, row, column */

Index get_inner_dimensions(Tensor tensor, cudnnBackendAttributeName_t name) {
    auto dimensions = tensor->get_values<int64_t>(name);
    return {dimensions[1], dimensions[2], dimensions[3]};
}

cudnnDataType_t get_data_type(Tensor tensor) {
    return tensor->get_value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
}

int64_t get_tensor_id(Tensor tensor) {
    return tensor->get_value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
}

/* One sequence's part of a tensor. */
struct Values {
    Index sizes = {};
    std::vector<float> elements;

    Values() = default;
    explicit Values(Tensor tensor)
        : sizes(get_inner_dimensions(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS)),
          elements(sizes[0] * sizes[1] * sizes[2]) {}

    /* A size of 1 is broadcast. */
    float &operator[](Index position) {
        auto get_coordinate = [&](int axis) { return sizes[axis] > 1 ? position[axis] : 0; };
        return elements[(get_coordinate(0) * sizes[1] + get_coordinate(1)) * sizes[2] +
                        get_coordinate(2)];
    }

    template <class Visit> void for_each_element(Visit visit) {
        for (Index position = {}; position[0] < sizes[0]; position[0]++)
            for (position[1] = 0; position[1] < sizes[1]; position[1]++)
                for (position[2] = 0; position[2] < sizes[2]; position[2]++)
                    visit(position, (*this)[position]);
    }
};

float apply_pointwise(cudnnPointwiseMode_t mode, float x, float b, float condition) {
    switch (mode) {
    case CUDNN_POINTWISE_ADD:
        return x + b;
    case CUDNN_POINTWISE_SUB:
        return x - b;
    case CUDNN_POINTWISE_MUL:
        return x * b;
    case CUDNN_POINTWISE_DIV:
        return x / b;
    case CUDNN_POINTWISE_EXP:
        return expf(x);
    case CUDNN_POINTWISE_LOG:
        return logf(x) + (has_injected_fault(CudnnFault::WRONG_LSE) ? 0.03F : 0);
    case CUDNN_POINTWISE_IDENTITY:
        return x;
    case CUDNN_POINTWISE_CMP_LT:
        return x < b;
    case CUDNN_POINTWISE_CMP_GE:
        return x + has_injected_fault(CudnnFault::WRONG_MASK) >= b;
    case CUDNN_POINTWISE_LOGICAL_AND:
        return x != 0 && b != 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
        return condition != 0 ? x : b;
    default:
        report_fatal_error("cuDNN's pointwise mode %d is not modelled", mode);
    }
}

class SequenceInterpreter {
    const Arguments &arguments;
    int64_t batch_index, kv_heads;
    std::map<Tensor, Values> cached_values;

    int64_t read_integer(Tensor tensor, int64_t index) const {
        if (get_data_type(tensor) != CUDNN_DATA_INT32)
            report_fatal_error("cuDNN's counts and offsets are only modelled in int32");
        auto *value =
            reinterpret_cast<int32_t *>(arguments.addresses.at(get_tensor_id(tensor))) + index;
        require_device_memory(value, sizeof *value, "a count or an offset of cuDNN's");
        return *value;
    }

    /* Calls visit(address, value) for each element that is in memory. Those past the end of a
     * packed sequence are not, and read as zeros. */
    template <class Visitor>
    void for_each_stored_element(Tensor tensor, Values &values, Visitor visit) const {
        Index strides = get_inner_dimensions(tensor, CUDNN_ATTR_TENSOR_STRIDES);
        int64_t stride = tensor->get_value<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
        int64_t first = batch_index * stride, count = stride;
        if (Tensor offsets = tensor->get_descriptor(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC)) {
            int64_t group = offsets == key_offsets ? values.sizes[0] / kv_heads : 1;
            first = group * read_integer(offsets, batch_index);
            count = group * read_integer(offsets, batch_index + 1) - first;
        }
        if (count < 0 || count > stride)
            report_fatal_error(
                "cuDNN is given decreasing offsets, or a sequence longer than its plan's");
        int64_t bytes = get_data_type(tensor) == CUDNN_DATA_BFLOAT16 ? 2 : 4;
        char *start = arguments.addresses.at(get_tensor_id(tensor)) + first * bytes;
        require_device_memory(start, count * bytes, "a tensor of cuDNN's");
        values.for_each_element([&](Index position, float &value) {
            int64_t offset =
                position[0] * strides[0] + position[1] * strides[1] + position[2] * strides[2];
            if (offset < count)
                visit(start + offset * bytes, value);
        });
    }

    Values &read_tensor(Tensor tensor) {
        if (cached_values.contains(tensor))
            return cached_values[tensor];
        Values &values = cached_values[tensor] = Values(tensor);
        cudnnDataType_t type = get_data_type(tensor);
        if (tensor->get_value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
            report_fatal_error("a cuDNN graph reads a virtual tensor before it writes it");
        else if (tensor->get_value<bool>(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
            values[{}] = arguments.constants.at(get_tensor_id(tensor));
        else if (type == CUDNN_DATA_INT32)
            values[{}] = static_cast<float>(read_integer(tensor, batch_index));
        else
            for_each_stored_element(tensor, values, [&](char *address, float &value) {
                value = type == CUDNN_DATA_FLOAT ? *reinterpret_cast<float *>(address)
                                                 : float{*reinterpret_cast<nv_bfloat16 *>(address)};
            });
        return values;
    }

    void write_tensor(Tensor tensor, Values values) {
        bool is_bf16 = get_data_type(tensor) == CUDNN_DATA_BFLOAT16;
        for (float &value : values.elements)
            value = is_bf16 ? float{nv_bfloat16(value)} : value;
        if (!tensor->get_value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
            for_each_stored_element(tensor, values, [&](char *address, float value) {
                if (is_bf16)
                    *reinterpret_cast<nv_bfloat16 *>(address) = nv_bfloat16(value);
                else
                    *reinterpret_cast<float *>(address) = value;
            });
        cached_values[tensor] = std::move(values);
    }

    void run_pointwise(const Descriptor &operation) {
        const Descriptor *description =
            operation.get_descriptor(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
        auto mode = description->get_value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
        auto axis = description->get_value<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
        Values &x = read_tensor(operation.get_descriptor(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
        auto operand = [&](cudnnBackendAttributeName_t name) -> Values & {
            return operation.has_attribute(name) ? read_tensor(operation.get_descriptor(name)) : x;
        };
        Values &b = operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
        Values &condition = operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
        Tensor result = operation.get_descriptor(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
        Values y(result);
        y.for_each_element([&](Index position, float &value) {
            value = mode == CUDNN_POINTWISE_GEN_INDEX
                        ? static_cast<float>(position.at(axis - 1))
                        : apply_pointwise(mode, x[position], b[position], condition[position]);
        });
        if (mode == CUDNN_POINTWISE_IDENTITY && has_injected_fault(CudnnFault::NAN_IN_DQ) &&
            batch_index == 1)
            y[{}] = NAN;
        write_tensor(result, std::move(y));
    }

    int64_t get_gemm_size(const Descriptor &gemm, cudnnBackendAttributeName_t name,
                          int64_t max_size) {
        int64_t size = gemm.has_attribute(name)
                           ? read_integer(gemm.get_descriptor(name), batch_index)
                           : max_size;
        if (size < 1 || size > max_size)
            report_fatal_error(
                "cuDNN is given a sequence with no queries, no keys, or more than its plan's");
        return size;
    }

    void run_gemm(const Descriptor &operation) {
        Values &a = read_tensor(operation.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_ADESC));
        Values &b = read_tensor(operation.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_BDESC));
        Tensor result = operation.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
        Values c(result);
        if (a.sizes[2] != b.sizes[1] || a.sizes[0] % b.sizes[0] != 0 ||
            c.sizes != Index{a.sizes[0], a.sizes[1], b.sizes[2]})
            report_fatal_error("the sizes of a GEMM in a cuDNN graph do not match");
        auto m =
            get_gemm_size(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, c.sizes[1]);
        auto n =
            get_gemm_size(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, c.sizes[2]);
        auto k =
            get_gemm_size(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, a.sizes[2]);
        if (m == c.sizes[1] && has_injected_fault(CudnnFault::WRONG_WHEN_FULL))
            m--;
        int64_t group = a.sizes[0] / b.sizes[0];
        c.for_each_element([&](Index position, float &value) {
            for (int64_t i = 0; position[1] < m && position[2] < n && i < k; i++)
                value += float{nv_bfloat16(a[{position[0], position[1], i}])} *
                         b[{position[0] / group, i, position[2]}];
        });
        advance_simulated_clock(static_cast<double>(c.sizes[0] * m * n * k) *
                                (has_injected_fault(CudnnFault::SLOW) ? 1000 : 0.5));
        write_tensor(result, std::move(c));
    }

    /* Over each row, or over each group of heads. */
    void run_reduction(const Descriptor &operation) {
        auto reduction = operation.get_descriptor(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                             ->get_value<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR);
        if (reduction != CUDNN_REDUCE_TENSOR_ADD && reduction != CUDNN_REDUCE_TENSOR_MAX)
            report_fatal_error("cuDNN's reduction %d is not modelled", reduction);
        Values &x = read_tensor(operation.get_descriptor(CUDNN_ATTR_OPERATION_REDUCTION_XDESC));
        Tensor result = operation.get_descriptor(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
        Values y(result);
        std::ranges::fill(y.elements, reduction == CUDNN_REDUCE_TENSOR_ADD ? 0 : -INFINITY);
        int64_t group = x.sizes[0] / y.sizes[0];
        x.for_each_element([&](Index position, float value) {
            float &accumulator = y[{position[0] / group, position[1], position[2]}];
            accumulator = reduction == CUDNN_REDUCE_TENSOR_ADD ? accumulator + value
                                                               : std::max(accumulator, value);
        });
        if (group > 1 && ++head_reduction_count == 2 && has_injected_fault(CudnnFault::WRONG_DK))
            y.for_each_element(
                [](Index position, float &value) { value *= position[1] == 0 ? 2 : 1; });
        write_tensor(result, std::move(y));
    }

    /* A transposed view: the same addresses, with other strides. */
    void run_reshape(const Descriptor &operation) {
        Tensor from = operation.get_descriptor(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
        Tensor to = operation.get_descriptor(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
        for (auto name : {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_STRIDES}) {
            Index before = get_inner_dimensions(from, name);
            if (get_inner_dimensions(to, name) != Index{before[0], before[2], before[1]})
                report_fatal_error("a reshape that is not a transposition is not modelled");
        }
        Values &x = read_tensor(from), y(to);
        y.for_each_element([&](Index position, float &value) {
            value = x[{position[0], position[2], position[1]}];
        });
        write_tensor(to, std::move(y));
    }

    Tensor key_offsets;
    int head_reduction_count = 0;

  public:
    /* Tensors that share the offsets of the first GEMM's keys, and have more heads, have those
     * offsets multiplied. */
    SequenceInterpreter(const Arguments &bound_arguments, int64_t index, Tensor keys)
        : arguments(bound_arguments), batch_index(index),
          kv_heads(get_inner_dimensions(keys, CUDNN_ATTR_TENSOR_DIMENSIONS)[0]),
          key_offsets(keys->get_descriptor(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC)) {}

    bool is_unused(const Descriptor &gemm) const {
        return !read_integer(gemm.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC),
                             batch_index) &&
               !read_integer(gemm.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC),
                             batch_index);
    }

    void run(const Descriptor &operation) {
        switch (operation.type) {
        case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
            return run_pointwise(operation);
        case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
            return run_gemm(operation);
        case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
            return run_reduction(operation);
        case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
            return run_reshape(operation);
        default:
            report_fatal_error("cuDNN's operation %d is not modelled", operation.type);
        }
    }
};

} // namespace

std::vector<Tensor> collect_tensors(const Descriptor &graph) {
    std::set<Tensor> tensors;
    for (auto *operation : graph.get_values<const Descriptor *>(CUDNN_ATTR_OPERATIONGRAPH_OPS))
        for (const auto &attribute : operation->attributes) {
            Tensor tensor = operation->get_descriptor(attribute.first);
            for (; tensor && tensor->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR;
                 tensor = tensor->get_descriptor(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC))
                tensors.insert(tensor);
        }
    return {tensors.begin(), tensors.end()};
}

void run_graph(const Descriptor &graph, const Arguments &arguments) {
    log_call("launch", "cudnnBackendExecute");
    auto operations = graph.get_values<const Descriptor *>(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    const Descriptor &first_gemm = **std::ranges::find(
        operations, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &Descriptor::type);
    Tensor keys = first_gemm.get_descriptor(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    for (int64_t batch_index = 0;
         batch_index < keys->get_value<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS); batch_index++) {
        SequenceInterpreter sequence(arguments, batch_index, keys);
        if (sequence.is_unused(first_gemm))
            continue;
        for (const Descriptor *operation : operations)
            sequence.run(*operation);
    }
}

} // namespace emulator

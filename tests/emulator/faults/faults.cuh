/* Small programs for the CUDA backend, each with a fault that can be switched on. Each returns
 * whether its result is correct, unless the emulator stops it first. */
#pragma once

#include "kernels/cuda/launch.cuh"

#include <map>
#include <string>
#include <vector>

using Program = bool (*)(Device *device, bool inject_fault);
using Programs = std::map<std::string, Program>;

Programs make_kernel_programs();
Programs make_host_programs();
Programs make_hopper_pipeline_programs();
Programs make_hopper_wait_programs();
Programs make_hopper_box_programs();

/* Floats on the device, first 0, 1, 2 and so on. */
struct Buffer {
    Device *device;
    Tensor tensor;
    float *data;

    Buffer(Device *owner, int count)
        : device(owner),
          tensor(make_tensor_view(device_allocate(owner, count * 4L), FP32, count, 1)),
          data(static_cast<float *>(tensor.data)) {
        std::vector<float> values(count);
        for (int i = 0; i < count; i++)
            values[i] = static_cast<float>(i);
        device_write(device, tensor, values.data());
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() { device_release(device, data); }

    template <class Expected> bool matches(Expected expected) const {
        std::vector<float> values(tensor.rows);
        device_read(device, values.data(), tensor);
        for (int i = 0; i < tensor.rows; i++)
            if (values[i] != static_cast<float>(expected(i)))
                return false;
        return true;
    }
};

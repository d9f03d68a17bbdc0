/* injected_faults PROGRAM [injected] */
#include "tests/emulator/faults/faults.cuh"

#include <stdio.h>

int main(int count, char **arguments) {
    Programs programs = make_kernel_programs();
    programs.merge(make_host_programs());
    programs.merge(make_hopper_pipeline_programs());
    programs.merge(make_hopper_wait_programs());
    programs.merge(make_hopper_box_programs());
    if (count < 2 || !programs.contains(arguments[1]))
        raise_input_error("usage: injected_faults PROGRAM [injected]");
    DeviceRequest request = {};
    request.kind = DEVICE_CUDA;
    request.thread_count = request.local_rank_count = 1;
    Device *device = device_open(request);
    bool is_correct = programs[arguments[1]](device, count > 2);
    device_close(device);
    puts(is_correct ? "correct result" : "wrong result");
    return 0;
}

# `bench/run.py --help` lists the benchmarks.
set(tensor_pool ${PROJECT_SOURCE_DIR}/tests/kernels/tensor_pool.c)

add_executable(layouts layouts.c)
target_link_libraries(layouts PRIVATE longship_data)

add_executable(time_attention attention.c ${tensor_pool})
target_link_libraries(time_attention PRIVATE longship_kernels)

add_executable(checkpoints checkpoints.c)
target_link_libraries(checkpoints PRIVATE longship_checkpoints)

add_executable(slow_link slow_link.c)
target_link_libraries(slow_link PRIVATE longship_parallel)

# longship with a changed CPU device, for run.py.
foreach(variant avx2 profiled)
  add_executable(longship-${variant} ${variant}.c ${PROJECT_SOURCE_DIR}/cli/main.c)
  target_link_libraries(longship-${variant} PRIVATE longship_cli)
  target_link_options(longship-${variant} PRIVATE LINKER:--wrap=cpu_open)
  set_target_properties(longship-${variant} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                       ${PROJECT_BINARY_DIR})
endforeach()

# For scripts/gpu-check.
if(TARGET longship_cuda)
  add_executable(time_kernels kernels.c gpu_cases.c ${tensor_pool})
  target_link_libraries(time_kernels PRIVATE longship_cuda)
  add_executable(time_kernels_emulated kernels.c gpu_cases.c ${tensor_pool})
  target_link_libraries(time_kernels_emulated PRIVATE emulated_cuda)
  set_target_properties(time_kernels time_kernels_emulated
                        PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

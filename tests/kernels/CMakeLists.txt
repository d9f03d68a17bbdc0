# The cases, with their main. They test whichever backend they are linked with.
add_library(kernel_cases OBJECT
  attention.c cases.c elementwise.c experts.c large.c layers.c main.c routing.c fixture.c
  ../unit/parallel/key_ranges.c)
target_link_libraries(kernel_cases PUBLIC longship_kernels PkgConfig::CMOCKA)

add_executable(test_kernels)
target_link_libraries(test_kernels PRIVATE kernel_cases)
if(TARGET longship_cuda)
  target_link_libraries(test_kernels PRIVATE longship_cuda)
endif()
add_test(NAME test_kernels COMMAND test_kernels)

add_executable(test_cpu_backend test_cpu_backend.c layers.c fixture.c)
target_link_libraries(test_cpu_backend PRIVATE longship_kernels PkgConfig::CMOCKA)
add_test(NAME test_cpu_backend COMMAND test_cpu_backend)

# They use several threads, which must not spin on a machine with fewer cores.
set_tests_properties(test_kernels test_cpu_backend
  PROPERTIES LABELS unit ENVIRONMENT OMP_WAIT_POLICY=passive)

# Programs that scripts/gpu-check runs, in addition to longship and the kernel cases.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_executable(compare_runs compare_runs.c)
target_link_libraries(compare_runs PRIVATE longship_checkpoints PkgConfig::JANSSON)

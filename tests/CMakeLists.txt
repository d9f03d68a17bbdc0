pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# unit/MODULE/test_NAME.c is a program that tests MODULE's library. The other sources in that
# directory are helpers, linked into each of its tests.
foreach(module base checkpoints data engine optimizer options parallel planner)
  file(GLOB tests CONFIGURE_DEPENDS unit/${module}/test_*.c)
  file(GLOB helpers CONFIGURE_DEPENDS unit/${module}/*.c)
  list(FILTER helpers EXCLUDE REGEX "/test_[^/]*$")
  foreach(source ${tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source} ${helpers})
    target_link_libraries(${name} PRIVATE longship_${module} PkgConfig::CMOCKA)
    target_compile_definitions(${name} PRIVATE LONGSHIP_ROOT="${PROJECT_SOURCE_DIR}")
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS unit)
  endforeach()
endforeach()

add_subdirectory(faults)
add_subdirectory(fuzz)
add_subdirectory(kernels)
add_subdirectory(ranks)
add_subdirectory(cpu_attention)
if(TARGET longship_cuda)
  add_subdirectory(emulator)
endif()
add_subdirectory(instrumented)
add_subdirectory(gpu_check)

# Tests of the executable. scripts/setup --test makes the environment that they need.
find_program(LONGSHIP_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/build/venv/bin)
add_test(NAME pytest COMMAND ${LONGSHIP_PYTHON} -m pytest WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(pytest PROPERTIES LABELS pytest TIMEOUT 7200
                     ENVIRONMENT LONGSHIP_BUILD=${PROJECT_BINARY_DIR})

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Generates a copy of the product's launch.cuh, with its two nvcc-only constructs rewritten.
set(launch ${PROJECT_SOURCE_DIR}/kernels/cuda/launch.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${launch})
file(READ ${launch} text)
string(REGEX REPLACE "([a-z_]+)<<<([^\n]*)>>>" "emulator::configure(\\1, \\2)" text "${text}")
string(REGEX REPLACE "extern __shared__ [^\n]* ([a-z_]+)\\[\\]" "char *\\1 = emulator::shared_base"
                     text "${text}")
file(CONFIGURE OUTPUT include/kernels/cuda/launch.cuh CONTENT "@text@" @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp sm90/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(nccl|cudnn)[^/]*$")
add_library(emulator STATIC ${sources})
target_include_directories(emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulator PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Builds a target's .cu files with the host's compiler, and with any further options.
function(compile_for_emulator target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set(options -include ${CMAKE_CURRENT_SOURCE_DIR}/language.h -O2 -fsanitize=alignment
              -fno-strict-aliasing -Wno-unknown-pragmas -Wno-shadow -Wno-psabi ${ARGN})
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
  target_include_directories(${target} BEFORE PRIVATE include ${CMAKE_CURRENT_BINARY_DIR}/include)
  target_link_libraries(${target} PUBLIC emulator)
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu
     ${PROJECT_SOURCE_DIR}/kernels/cuda/sm90/*.cu)
add_library(emulated_cuda OBJECT ${kernels})
compile_for_emulator(emulated_cuda)
target_link_libraries(emulated_cuda PUBLIC longship_cudnn)

# The mock is linked into the program and exports its symbols, so no real cuDNN is loaded.
if(with_cudnn)
  target_sources(emulated_cuda PRIVATE cudnn.cpp cudnn_graph.cpp)
  target_include_directories(emulated_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  file(CONFIGURE OUTPUT cudnn.list CONTENT "{ cudnn*; };")
  target_link_options(emulated_cuda INTERFACE
                      LINKER:--dynamic-list=${CMAKE_CURRENT_BINARY_DIR}/cudnn.list)
endif()
add_subdirectory(../cudnn cudnn)

add_executable(longship-emulated ${PROJECT_SOURCE_DIR}/cli/main.c)
target_link_libraries(longship-emulated PRIVATE emulated_cuda longship_cli)

file(GLOB faults CONFIGURE_DEPENDS faults/*.cu)
add_executable(injected_faults ${faults})
compile_for_emulator(injected_faults)
target_link_libraries(injected_faults PRIVATE emulated_cuda)

if(TARGET longship_nccl)
  add_library(emulator_nccl STATIC nccl.cpp nccl_group.cpp)
  target_include_directories(emulator_nccl SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_compile_definitions(emulator_nccl PUBLIC OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(emulator_nccl PUBLIC emulator MPI::MPI_C)
  target_sources(longship-emulated PRIVATE $<TARGET_OBJECTS:longship_nccl>)
  target_link_libraries(longship-emulated PRIVATE emulator_nccl)
  add_executable(injected_nccl_faults faults/nccl_faults.c)
  target_link_libraries(injected_nccl_faults PRIVATE emulated_cuda emulator_nccl longship_parallel)
endif()

add_executable(test_kernels_emulated)
target_link_libraries(test_kernels_emulated PRIVATE kernel_cases emulated_cuda)

# The same program, with a wrapper around each instruction that inject_faults.cu names.
set(injector ${CMAKE_CURRENT_SOURCE_DIR}/injection/inject_faults.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${injector})
file(READ ${injector} text)
string(REGEX MATCHALL "\"_Z[A-Za-z0-9_]+" wrapped_symbols "${text}")
list(TRANSFORM wrapped_symbols REPLACE "\"" "LINKER:--wrap=")
add_executable(test_kernels_with_faults ${injector})
compile_for_emulator(test_kernels_with_faults)
target_link_libraries(test_kernels_with_faults PRIVATE kernel_cases emulated_cuda)
target_link_options(test_kernels_with_faults PRIVATE ${wrapped_symbols})

# scripts/setup --test installs CuTe's headers. Optimising its templates would only take time.
file(GLOB python_packages ${PROJECT_SOURCE_DIR}/build/venv/lib/python*/site-packages)
find_path(CUTE_INCLUDE_DIR cute/tensor.hpp HINTS ${python_packages}
          PATH_SUFFIXES cutlass_library/source/include)
if(CUTE_INCLUDE_DIR)
  add_executable(compare_with_cute cute/compare_with_cute.cu)
  compile_for_emulator(compare_with_cute -O0 -g0 -fno-sanitize=all)
  target_include_directories(compare_with_cute SYSTEM PRIVATE ${CUTE_INCLUDE_DIR})
endif()

function(add_emulated_cases name environment)
  add_test(NAME emulated_${name} COMMAND test_kernels_emulated --device cuda --poisoned ${ARGN})
  set_tests_properties(emulated_${name} PROPERTIES LABELS emulated ENVIRONMENT "${environment}")
endfunction()

set(atomics --nondeterministic "attention*")
add_emulated_cases(kernels EMULATOR_REVERSE=0)
add_emulated_cases(kernels_reversed EMULATOR_REVERSE=1)
add_emulated_cases(atomics EMULATOR_REVERSE=0 ${atomics})
add_emulated_cases(random_masks EMULATOR_REVERSE=0 --large "random_masks/*")
add_emulated_cases(grouped_heads EMULATOR_REVERSE=1 --large "attention/long_then_short/*")
add_emulated_cases(portable_attention EMULATOR_REVERSE=0 --portable "attention/*/bf16/*")
add_emulated_cases(portable_atomics EMULATOR_REVERSE=0 --portable --nondeterministic
                   "attention/*/bf16/dense")
add_emulated_cases(portable_experts EMULATOR_REVERSE=1 --portable "grouped/*/bf16/*")
add_emulated_cases(atomics_reversed_on_l40 "EMULATOR_REVERSE=1;EMULATOR_CARD=l40" ${atomics})
add_emulated_cases(attention_on_l40 EMULATOR_CARD=l40 "attention/*/bf16/dense")

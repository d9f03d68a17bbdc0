# The object libraries longship_cuda and longship_nccl, where their dependencies are found.
if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
else()
  unset(CMAKE_CUDA_COMPILER CACHE)
  find_program(nvcc nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc)
    message(STATUS "No nvcc was found: building the CPU backend alone")
    return()
  endif()
  set(ENV{CUDACXX} ${nvcc})
endif()

# nvcc rejects host compilers newer than itself: 13.0 accepts up to GCC 15.
if(NOT LONGSHIP_NVCC_HAS_HOST_COMPILER)
  if(CMAKE_CUDA_HOST_COMPILER)
    set(ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/find-nvcc-host-compiler.sh ${nvcc} ${flags}
                  RESULT_VARIABLE status OUTPUT_VARIABLE host_compiler ERROR_VARIABLE nvcc_error
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    message(WARNING "${nvcc} has no usable host compiler: building the CPU backend alone. Run "
                    "scripts/setup, or set CUDAHOSTCXX to a g++ that this nvcc supports. "
                    "-DLONGSHIP_CUDA=OFF disables this check. nvcc reported:\n ${nvcc_error}")
    return()
  endif()
  if(host_compiler)
    set(CMAKE_CUDA_HOST_COMPILER ${host_compiler} CACHE FILEPATH "nvcc's host compiler" FORCE)
  endif()
  set(LONGSHIP_NVCC_HAS_HOST_COMPILER ON CACHE INTERNAL "")
endif()

if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  enable_language(CUDA)
else()
  # 80 includes PTX, which the driver compiles for later GPUs. 90a requires CUDA 12.
  set(CMAKE_CUDA_ARCHITECTURES 80)
  enable_language(CUDA)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90a-real)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(WARNING "nvcc is version ${CMAKE_CUDA_COMPILER_VERSION}, and the CUDA backend requires "
                  "12.5 or later: building the CPU backend alone")
  return()
endif()
# FindCUDAToolkit prefers a system directory's cudart to the toolkit's, and derives its other search
# paths from that. So nvcc's own link directories are searched first.
find_library(CUDA_CUDART cudart PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_DEFAULT_PATH)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set_target_properties(longship PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

# Only cuDNN's headers are needed to build. The library is loaded at run time, if present.
option(LONGSHIP_CUDNN "Build in cuDNN's attention where its headers are found" ON)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ENV CUDNN_HOME ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
set(with_cudnn OFF)
if(LONGSHIP_CUDNN AND CUDNN_INCLUDE_DIR)
  file(STRINGS ${CUDNN_INCLUDE_DIR}/cudnn_version.h lines REGEX "define CUDNN_(MAJOR|MINOR) ")
  string(REGEX MATCH "MAJOR +9;.*MINOR +(1[89]|[2-9][0-9])" with_cudnn "${lines}")
endif()
if(with_cudnn)
  file(GLOB sources CONFIGURE_DEPENDS kernels/cudnn/*.c)
  list(FILTER sources EXCLUDE REGEX "/unavailable\\.c$")
  add_library(longship_cudnn STATIC ${sources})
  target_include_directories(longship_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR}
                             ${CUDAToolkit_INCLUDE_DIRS})
  message(STATUS "Building in cuDNN's attention")
else()
  add_library(longship_cudnn STATIC kernels/cudnn/unavailable.c)
  message(STATUS "Building without cuDNN, which needs LONGSHIP_CUDNN and the headers of 9.18 or "
                 "later (set CUDNN_HOME)")
endif()
target_link_libraries(longship_cudnn PUBLIC longship_kernels ${CMAKE_DL_LIBS})

add_library(longship_cublaslt STATIC kernels/cuda/cublaslt.c)
get_filename_component(cublaslt_directory ${CUDA_cublasLt_LIBRARY} DIRECTORY)
target_compile_definitions(longship_cublaslt PRIVATE CUBLASLT_DIRECTORY="${cublaslt_directory}"
                           CUBLASLT_FILE="libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}")
target_include_directories(longship_cublaslt SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(longship_cublaslt PUBLIC longship_base Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
add_library(longship_cuda OBJECT ${sources})
file(GLOB sources CONFIGURE_DEPENDS kernels/cuda/sm90/*.cu)
add_library(longship_sm90 STATIC ${sources})
set_target_properties(longship_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(longship_sm90 PUBLIC longship_kernels)
target_link_libraries(longship_cuda PUBLIC longship_sm90)
option(LONGSHIP_CHECK_PTXAS "Fail if a Hopper kernel spills registers or serialises wgmma" ON)
foreach(target longship_cuda longship_sm90)
  target_compile_options(${target} PRIVATE -Xcompiler=-Wall,-Wextra -Xptxas=-warn-spills
                         $<$<BOOL:${LONGSHIP_WERROR}>:--Werror=all-warnings -Xcompiler=-Werror>)
  # Attention uses every register, so another nvcc version may spill. A spill in the portable
  # kernels is only a warning, unless LONGSHIP_WERROR is set.
  if(LONGSHIP_CHECK_PTXAS AND (LONGSHIP_WERROR OR target STREQUAL longship_sm90))
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER sh
                 ${CMAKE_CURRENT_LIST_DIR}/check-ptxas-output.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endforeach()
# The driver's libcuda is not linked: the program must start on a machine without it.
target_link_libraries(longship_cuda PUBLIC longship_cudnn longship_cublaslt CUDA::cudart_static)
target_link_libraries(longship PRIVATE longship_cuda)
# The C compiler chose the OpenMP and sanitizer runtimes, and it may not be nvcc's host compiler.
set_target_properties(longship PROPERTIES LINKER_LANGUAGE C)
# Otherwise the host compiler's older libgcc, libgcov and libasan precede the C compiler's.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/lib(64)?/gcc/")

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ENV NCCL_HOME ${CUDAToolkit_LIBRARY_DIR}
             ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES lib)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(WARNING "Building the CUDA backend without NCCL, which was not found: jobs on several "
                  "GPUs need it. Set NCCL_HOME to the directory with include/nccl.h and "
                  "lib/libnccl.so.2.")
  return()
endif()
add_library(longship_nccl OBJECT parallel/comm/nccl/transport_nccl.c
            parallel/comm/nccl/nccl_tracker.c)
target_include_directories(longship_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR}
                           ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(longship_nccl PUBLIC longship_parallel ${NCCL_LIBRARY})
target_link_libraries(longship PRIVATE longship_nccl)
message(STATUS "Building the CUDA backend, with NCCL")

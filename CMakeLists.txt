if(CMAKE_VERSION VERSION_LESS 4.4)
  message("To get CMake 4.4 from conda-forge, see \"The toolchain\" in docs/installing.md.")
endif()
cmake_minimum_required(VERSION 4.4)
# prepare/pyproject.toml repeats the version, and a test checks that they match.
project(longship VERSION 1.0.0 LANGUAGES C
        DESCRIPTION "long-context transformer trainer")

if((CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_VERSION VERSION_LESS 16) OR
   (CMAKE_C_COMPILER_ID STREQUAL "Clang" AND CMAKE_C_COMPILER_VERSION VERSION_LESS 22))
  message(FATAL_ERROR
          "longship requires GCC 16 or Clang 22, but ${CMAKE_C_COMPILER} is "
          "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}. Get GCC 16 from conda-forge:\n"
          "  micromamba create --yes --prefix ~/toolchain/gcc --channel conda-forge gcc=16 gxx=16\n"
          "  micromamba create --yes --prefix ~/toolchain/cmake --channel conda-forge cmake=4.4\n"
          "  export PATH=~/toolchain/gcc/bin:~/toolchain/cmake/bin:$PATH\n"
          "  export CFLAGS=--sysroot=/ CXXFLAGS=--sysroot=/\n"
          "Then delete ${PROJECT_BINARY_DIR}/CMakeCache.txt, which stores the compiler's path.")
endif()

option(LONGSHIP_WERROR "Treat warnings as errors" OFF)
option(LONGSHIP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LONGSHIP_COVERAGE "Instrument the C code for gcov" OFF)
option(LONGSHIP_TESTS "Build the tests (needs cmocka)" OFF)
option(LONGSHIP_CUDA "Build the CUDA backend if a toolkit is found" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF) # there are none, and scanning costs a pass for each file
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)

set(warnings -Wall -Wextra -Wshadow -Wformat=2 -Wno-format-nonliteral -Wvla)
if(LONGSHIP_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${warnings}>")
if(LONGSHIP_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizers};-g1>")
  add_link_options(${sanitizers})
endif()

if(LONGSHIP_COVERAGE)
  # Atomic counters would slow the threaded kernels greatly, and only zero or nonzero matters.
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:--coverage;-fprofile-update=single>")
  add_link_options(--coverage)
endif()

# Makes __FILE__ in messages relative to the source directory.
set(prefix_map_flag -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${prefix_map_flag}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${prefix_map_flag}>")

# Ranks compare the build id, to reject a job of mixed builds.
add_link_options(LINKER:--build-id)
# Writes DT_RUNPATH. Some linkers default to DT_RPATH, which overrides LD_LIBRARY_PATH.
add_link_options(LINKER:--enable-new-dtags)

include(cmake/dependencies.cmake)

# One library for each top-level directory, from the sources directly in DIRECTORIES. It links only
# to the libraries below it. The backends and NCCL have separate flags and dependencies.
function(longship_library name)
  cmake_parse_arguments(PARSE_ARGV 1 library "" "" "DIRECTORIES;LINKS")
  set(patterns ${library_DIRECTORIES})
  if(NOT patterns)
    set(patterns ${name})
  endif()
  list(TRANSFORM patterns APPEND "/*.c")
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  list(REMOVE_ITEM sources cli/main.c)
  add_library(longship_${name} STATIC ${sources})
  target_link_libraries(longship_${name} PUBLIC ${library_LINKS})
endfunction()

longship_library(base LINKS m PkgConfig::UTF8PROC)
target_compile_definitions(longship_base INTERFACE
                           $<$<COMPILE_LANGUAGE:C>:LONGSHIP_VERSION="${PROJECT_VERSION}">)
longship_library(io LINKS longship_base longship_hdf5 longship_lzf PkgConfig::JANSSON
                          Threads::Threads)
longship_library(kernels LINKS longship_base)
add_subdirectory(kernels/cpu)
longship_library(parallel DIRECTORIES parallel parallel/context parallel/comm
                 LINKS longship_kernels MPI::MPI_C Threads::Threads)
longship_library(data LINKS longship_parallel longship_io longship_xxhash)
longship_library(model LINKS longship_parallel)
longship_library(optimizer LINKS longship_model)
longship_library(checkpoints DIRECTORIES checkpoints checkpoints/hugging_face
                 LINKS longship_optimizer longship_data)
longship_library(options LINKS longship_checkpoints PkgConfig::YAML)
longship_library(engine LINKS longship_options)
longship_library(inference LINKS longship_engine)
longship_library(train DIRECTORIES train/run train/start LINKS longship_inference)
longship_library(planner LINKS longship_train)
longship_library(cli LINKS longship_planner)

add_executable(longship cli/main.c)
target_link_libraries(longship PRIVATE longship_cli)

# The GPU code is in object libraries. In a program that links them, they define the symbols of
# no_cuda.c and no_nccl.c, so the linker does not extract those from their archives.
if(LONGSHIP_CUDA)
  include(cmake/cuda.cmake)
endif()

include(cmake/install.cmake)
include(cmake/debian.cmake)

if(LONGSHIP_TESTS)
  enable_testing()
  # For the emulator. In a directory where C++ is not enabled, its programs silently do not link.
  if(TARGET longship_cuda)
    enable_language(CXX)
  endif()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

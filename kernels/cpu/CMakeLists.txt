find_package(OpenMP REQUIRED COMPONENTS C)

# Not find_package(dnnl): Debian's package file requires OpenCL's headers, which nothing here uses.
find_path(ONEDNN_INCLUDE_DIR dnnl.h)
find_library(ONEDNN_LIBRARY dnnl)
if(NOT ONEDNN_INCLUDE_DIR OR NOT ONEDNN_LIBRARY)
  message(FATAL_ERROR "oneDNN was not found: install libdnnl-dev, or set CMAKE_PREFIX_PATH")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
target_sources(longship_kernels PRIVATE ${sources})
target_include_directories(longship_kernels SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
target_link_libraries(longship_kernels PRIVATE ${ONEDNN_LIBRARY} OpenMP::OpenMP_C)

# The first three let loops with square roots and comparisons use vectors and fused multiply-adds;
# none reorders a sum. Peeling a loop to align it would make a sum's order depend on its address.
# Clang warns of each loop that it leaves scalar, as it must under the sanitizers.
target_compile_options(longship_kernels PRIVATE
  -fno-math-errno -fno-trapping-math -ffp-contract=fast
  $<$<C_COMPILER_ID:GNU>:--param=vect-max-peeling-for-alignment=0>
  $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)

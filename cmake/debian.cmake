# The Debian package that `cpack` makes. dpkg-shlibdeps finds the libraries that it depends on.
set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT "The longship authors <longship@example.invalid>"
    CACHE STRING "The Debian package's maintainer")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_SOURCE_DIR}/packaging/debian_policy.cmake)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_NAME longship)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
# The package uses Debian's OpenMP and C++ runtimes, and not those in the directory of a GCC from
# elsewhere: debian_policy.cmake removes that directory from the RUNPATH.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.so
                  OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH ${libgomp} libgomp)
  cmake_path(GET libgomp PARENT_PATH CPACK_COMPILER_RUNTIME_DIRECTORY)
endif()
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, pipx, python3-doc")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
"longship trains Llama-style and mixture-of-experts models on long packed
sequences, with context, data, tensor, pipeline and expert parallelism. It is
one executable, launched by mpirun and driven by a YAML file.")

# cuBLAS and NCCL often come from an installer and not from apt, so their packages are only
# recommended, and the program stores their build-time directories. The driver is loaded at run
# time, if present.
if(TARGET longship_cuda)
  set(CPACK_DEBIAN_PACKAGE_NAME longship-cuda)
  set(CPACK_DEBIAN_PACKAGE_PROVIDES longship)
  set(CPACK_DEBIAN_PACKAGE_CONFLICTS longship)
  set(CPACK_DEBIAN_PACKAGE_REPLACES longship)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
      libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  if(TARGET longship_nccl)
    string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", libnccl2")
  endif()
endif()

include(CPack)

# Everything comes from the system. oneDNN and OpenMP are found in kernels/cpu.
find_package(Threads REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

# Only its header, which is compiled inline.
pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8)
add_library(longship_xxhash INTERFACE)
target_include_directories(longship_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIRS})

find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
add_library(longship_hdf5 INTERFACE)
target_include_directories(longship_hdf5 SYSTEM INTERFACE ${HDF5_INCLUDE_DIRS})
target_link_libraries(longship_hdf5 INTERFACE ${HDF5_LIBRARIES})

# liblzf's own sources install no pkg-config file.
find_path(LZF_INCLUDE_DIRECTORY lzf.h PATH_SUFFIXES liblzf HINTS ${JANSSON_INCLUDE_DIRS} REQUIRED)
find_library(LZF_LIBRARY lzf HINTS ${JANSSON_LIBRARY_DIRS} REQUIRED)
add_library(longship_lzf INTERFACE)
target_include_directories(longship_lzf SYSTEM INTERFACE ${LZF_INCLUDE_DIRECTORY})
target_link_libraries(longship_lzf INTERFACE ${LZF_LIBRARY})

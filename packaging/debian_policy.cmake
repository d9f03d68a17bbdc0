# CPack runs this on the staged files, to make them conform to Debian's policy.
if(NOT CPACK_GENERATOR STREQUAL "DEB")
  return()
endif()
set(usr ${CPACK_TEMPORARY_DIRECTORY}/usr)
set(docs ${usr}/share/doc/${CPACK_DEBIAN_PACKAGE_NAME})

# Debian's libraries are on the loader's default path, so the RUNPATH keeps only other directories.
file(READ_ELF ${usr}/bin/longship RUNPATH runpath_directories)
list(FILTER runpath_directories EXCLUDE REGEX "^/usr/lib/")
list(REMOVE_ITEM runpath_directories "${CPACK_COMPILER_RUNTIME_DIRECTORY}")
if(runpath_directories)
  list(JOIN runpath_directories ":" runpath_directories)
  file(RPATH_SET FILE ${usr}/bin/longship NEW_RPATH "${runpath_directories}")
else()
  file(RPATH_REMOVE FILE ${usr}/bin/longship)
endif()

file(RENAME ${usr}/share/doc/longship ${docs})
string(TIMESTAMP now "%a, %d %b %Y %H:%M:%S +0000" UTC)
file(WRITE ${docs}/changelog
     "${CPACK_DEBIAN_PACKAGE_NAME} (${CPACK_PACKAGE_VERSION}) unstable; urgency=medium\n\n"
     "  * Built from the sources of this version.\n\n -- ${CPACK_PACKAGE_CONTACT}  ${now}\n")
file(CHMOD ${docs}/changelog PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
execute_process(COMMAND gzip -9n ${docs}/changelog ${usr}/share/man/man1/longship.1
                COMMAND_ERROR_IS_FATAL ANY)

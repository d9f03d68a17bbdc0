# Install rules. No installed file contains the prefix, so an installation is relocatable.
include(GNUInstallDirs)
set(data_directory ${CMAKE_INSTALL_DATADIR}/longship)

# The program finds its data files relative to its executable. A build directory has symbolic links
# to the sources.
file(RELATIVE_PATH shared_from_bin ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_DATADIR}/longship)
set_source_files_properties(options/data_files.c PROPERTIES COMPILE_DEFINITIONS
                            LONGSHIP_SHARED_FROM_BIN="${shared_from_bin}")
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/longship)
foreach(name configs prepare)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${name} ${PROJECT_BINARY_DIR}/share/longship/${name}
       SYMBOLIC)
endforeach()

# A separate program renders these, since longship initializes MPI, which a login node may forbid.
file(GLOB configs CONFIGURE_DEPENDS configs/*.yaml)
list(TRANSFORM configs REPLACE "^.*/([^/]*)\\.yaml$" "\\1" OUTPUT_VARIABLE config_names)
add_executable(render-template packaging/render_template.c)
target_link_libraries(render-template PRIVATE longship_cli)
foreach(name longship.1 longship.bash)
  set(template ${PROJECT_SOURCE_DIR}/packaging/${name}.in)
  add_custom_command(OUTPUT ${name} COMMAND render-template ${template} ${name} ${config_names}
                     DEPENDS render-template ${template} ${configs} VERBATIM)
endforeach()
add_custom_target(longship-manual DEPENDS longship.1 longship.bash)
add_dependencies(longship longship-manual)

# Libraries from modules, conda or /usr/local/cuda are then found without LD_LIBRARY_PATH.
if(NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH)
  set_target_properties(longship PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

install(TARGETS longship)
install(FILES ${configs} DESTINATION ${data_directory}/configs)
install(DIRECTORY prepare DESTINATION ${data_directory}
        FILES_MATCHING PATTERN *.py PATTERN pyproject.toml
        REGEX "/(__pycache__|dist|\\.[^/]*)$" EXCLUDE)
install(PROGRAMS scripts/train.sbatch DESTINATION ${data_directory})
install(FILES ${PROJECT_BINARY_DIR}/longship.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${PROJECT_BINARY_DIR}/longship.bash RENAME longship
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES LICENSE RENAME copyright DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

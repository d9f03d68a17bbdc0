# Copies of the executable in which the linker wraps functions, for tests to observe or replace.

# longship-instrumented, and the same with fixed routing.
foreach(program longship-instrumented longship-instrumented-fixed-routing)
  add_executable(${program} hooks.c ${PROJECT_SOURCE_DIR}/cli/main.c)
  target_link_libraries(${program} PRIVATE longship_cli)
  target_link_options(${program} PRIVATE
                      LINKER:--wrap=device_allocate,--wrap=device_try_allocate_pinned
                      LINKER:--wrap=mpi_transport_open,--wrap=world_sum)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
target_sources(longship-instrumented-fixed-routing PRIVATE fixed_routing.c)
target_link_options(longship-instrumented-fixed-routing PRIVATE LINKER:--wrap=router_forward)

# PROGRAM-fixed-routing, for each program that trains.
function(add_fixed_routing_program program)
  add_executable(${program}-fixed-routing fixed_routing.c ${ARGN})
  get_target_property(libraries ${program} LINK_LIBRARIES)
  target_link_libraries(${program}-fixed-routing PRIVATE ${libraries})
  target_link_options(${program}-fixed-routing PRIVATE LINKER:--wrap=router_forward)
  set_target_properties(${program}-fixed-routing PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                            ${PROJECT_BINARY_DIR})
endfunction()

add_fixed_routing_program(longship ${PROJECT_SOURCE_DIR}/cli/main.c)
if(TARGET longship-emulated)
  get_target_property(sources longship-emulated SOURCES)
  add_fixed_routing_program(longship-emulated ${sources})
endif()

add_executable(longship-recorded-routing recorded_routing.c ${PROJECT_SOURCE_DIR}/cli/main.c)
target_link_libraries(longship-recorded-routing PRIVATE longship_cli)
target_link_options(longship-recorded-routing PRIVATE
                    LINKER:--wrap=dispatcher_plan_rounds,--wrap=simulate_routing)
set_target_properties(longship-recorded-routing PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                           ${PROJECT_BINARY_DIR})

# Checks that need both several ranks and library internals. test_ranks.py launches them.
add_executable(rank_checks main.c exchanges.c frozen_parameters.c heartbeat.c steps.c)
target_link_libraries(rank_checks PRIVATE longship_cli)
set_target_properties(rank_checks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

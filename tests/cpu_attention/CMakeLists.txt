# CPU attention in every instruction set, on any CPU. These objects are the AVX-512 sources built
# against a portable model of the intrinsics, and replace those in the kernels' archive.
add_library(modelled_avx512 OBJECT model/best_isa.c
  ${PROJECT_SOURCE_DIR}/kernels/cpu/attention/avx512.c
  ${PROJECT_SOURCE_DIR}/kernels/cpu/attention/avx512_bf16.c)
target_include_directories(modelled_avx512 BEFORE PRIVATE model)
target_compile_definitions(modelled_avx512 PRIVATE AVX512_IS_MODELLED)
# More optimisation takes longer to compile than it saves.
target_compile_options(modelled_avx512 PRIVATE
  -O1 -Wno-psabi $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)
target_link_options(modelled_avx512 INTERFACE -Wl,--wrap=cpu_get_best_isa)

add_executable(test_modelled_attention)
target_link_libraries(test_modelled_attention PRIVATE kernel_cases modelled_avx512)
add_test(NAME test_modelled_attention COMMAND test_modelled_attention "attention/*")

add_executable(test_attention_tasks test_attention_tasks.c ../kernels/attention.c
               ../kernels/fixture.c ../unit/parallel/key_ranges.c)
target_link_libraries(test_attention_tasks
                      PRIVATE modelled_avx512 longship_kernels PkgConfig::CMOCKA)
add_test(NAME test_attention_tasks COMMAND test_attention_tasks)

add_executable(test_attention_schedule test_attention_schedule.c)
target_link_libraries(test_attention_schedule PRIVATE longship_kernels PkgConfig::CMOCKA)
add_test(NAME test_attention_schedule COMMAND test_attention_schedule)

set_tests_properties(test_modelled_attention test_attention_tasks test_attention_schedule
  PROPERTIES LABELS unit ENVIRONMENT OMP_WAIT_POLICY=passive)

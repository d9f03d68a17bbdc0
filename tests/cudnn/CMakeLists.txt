set(comparison_sources compare_attention.c ../kernels/tensor_pool.c ../unit/parallel/key_ranges.c)
add_executable(compare_attention ${comparison_sources})
target_link_libraries(compare_attention PRIVATE longship_cuda)
add_executable(compare_attention_emulated ${comparison_sources})
target_link_libraries(compare_attention_emulated PRIVATE emulated_cuda)

if(with_cudnn AND EXISTS "${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so")
  add_executable(make_plans make_plans.c)
  target_link_libraries(make_plans PRIVATE longship_cli longship_cudnn)

  # The toolkit's stub has the soname libcuda.so.1, so linking with it would not load it. The
  # driver is linked with a placeholder of the same file name, and finds the stub when it is loaded.
  add_library(stub_placeholder SHARED mock_driver.c)
  set_target_properties(stub_placeholder PROPERTIES OUTPUT_NAME cuda)
  add_library(mock_driver SHARED mock_driver.c)
  target_link_libraries(mock_driver PRIVATE -Wl,--no-as-needed stub_placeholder)
  set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock-driver
                        BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR}/stubs)
endif()

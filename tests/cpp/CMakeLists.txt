file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(nvfuser_tests ${test_sources})
target_link_libraries(nvfuser_tests PRIVATE nvfuser_settings nvfuser_codegen)
# They take longer to compile than to run.
target_compile_options(nvfuser_tests PRIVATE -O0)
add_test(NAME nvfuser_tests COMMAND nvfuser_tests)
set_tests_properties(nvfuser_tests PROPERTIES
  TIMEOUT 600 ENVIRONMENT "NVFUSER_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/kernel_cache")

tinyfuse_tests(codegen tinyfuse_engine tinyfuse_random_graphs)
set_tests_properties(codegen PROPERTIES ENVIRONMENT TINYFUSE_CACHE=${PROJECT_BINARY_DIR}/tests/cache)
add_subdirectory(examples)
add_subdirectory(kernels)

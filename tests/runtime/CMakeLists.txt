tinyfuse_tests(runtime tinyfuse_runtime)
add_subdirectory(abi)
add_subdirectory(cache)
add_subdirectory(device)

# Gives a test program the binary to run.
function(tinyfuse_runs_binary name)
  add_dependencies(${name}_tests tinyfuse)
  target_compile_definitions(${name}_tests PRIVATE TINYFUSE_BINARY="$<TARGET_FILE:tinyfuse>")
endfunction()

tinyfuse_tests(cli tinyfuse_engine tinyfuse_cli)
tinyfuse_runs_binary(cli)
set_tests_properties(cli PROPERTIES ENVIRONMENT TINYFUSE_CACHE=${PROJECT_BINARY_DIR}/tests/cache)
add_subdirectory(device)
add_subdirectory(gpt2)

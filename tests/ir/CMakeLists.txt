tinyfuse_tests(ir tinyfuse_ir)
add_subdirectory(eval)
add_subdirectory(read)

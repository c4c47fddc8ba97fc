# Too large for the simulator, so this one needs a GPU.
tinyfuse_test_program(large tinyfuse_engine)
add_test(NAME large_gpu COMMAND large_tests)
set_tests_properties(large_gpu PROPERTIES SKIP_RETURN_CODE 77)

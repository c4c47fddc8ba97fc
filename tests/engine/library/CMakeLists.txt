tinyfuse_device_tests(library tinyfuse::tinyfuse tinyfuse_engine)
tinyfuse_runs_binary(library)
add_subdirectory(leaks)

tinyfuse_tests(models tinyfuse_engine)
add_subdirectory(checkpoints)
add_subdirectory(device)

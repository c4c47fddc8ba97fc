tinyfuse_device_tests(kernels tinyfuse_engine tinyfuse_random_graphs)
# It takes the longest, so it starts first.
set_tests_properties(kernels_simulator PROPERTIES COST 1000)

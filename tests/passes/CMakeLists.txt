tinyfuse_tests(passes tinyfuse_engine tinyfuse_random_graphs)
# The matrices are small, and BLAS threads would only spin beside other tests.
set_tests_properties(passes PROPERTIES ENVIRONMENT OPENBLAS_NUM_THREADS=1)

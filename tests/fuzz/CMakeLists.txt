add_library(tinyfuse_random_graphs STATIC
  attention.cpp check.cpp draft.cpp large.cpp layers.cpp random_graph.cpp steps.cpp value.cpp)
set_target_properties(tinyfuse_random_graphs PROPERTIES UNITY_BUILD ${TINYFUSE_UNITY})
target_link_libraries(tinyfuse_random_graphs PUBLIC tinyfuse_runtime)

# fuzz_test(NAME DEPENDENCIES...): NAME_test.cpp as build/tests/fuzz_NAME_tests.
function(fuzz_test name)
  add_executable(fuzz_${name}_tests ${name}_test.cpp)
  target_link_libraries(fuzz_${name}_tests PRIVATE tinyfuse_test_main tinyfuse_random_graphs ${ARGN})
  set_target_properties(fuzz_${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME fuzz_${name} COMMAND fuzz_${name}_tests)
  # The matrices are small, and BLAS threads would only spin beside other tests.
  set_tests_properties(fuzz_${name} PROPERTIES ENVIRONMENT OPENBLAS_NUM_THREADS=1)
endfunction()

fuzz_test(generator)
if(TARGET tinyfuse_passes)
  fuzz_test(passes tinyfuse_passes)
endif()

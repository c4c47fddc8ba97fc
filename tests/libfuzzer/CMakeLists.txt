# harness(NAME DEPENDENCIES...): NAME_harness.cpp as libFuzzer's NAME_fuzzer, or else as a test.
function(harness name)
  if(NOT EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${name}_harness.cpp)
    return()
  endif()
  if(TINYFUSE_SANITIZE MATCHES fuzzer)
    set(program ${name}_fuzzer)
    add_executable(${program} entry.cpp)
    target_link_options(${program} PRIVATE -fsanitize=fuzzer)
    target_compile_definitions(${program} PRIVATE DOCTEST_CONFIG_DISABLE)  # for tests/testing.h
  else()
    set(program ${name}_harness_tests)
    add_executable(${program} seeds_test.cpp)
    target_link_libraries(${program} PRIVATE tinyfuse_test_main)
    add_test(NAME ${name}_harness COMMAND ${program})
  endif()
  target_sources(${program} PRIVATE ${name}_harness.cpp)
  target_link_libraries(${program} PRIVATE ${ARGN})
  target_compile_definitions(${program} PRIVATE TINYFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

harness(graph tinyfuse_ir)

harness(safetensors tinyfuse_runtime)

harness(plan tinyfuse_runtime)

harness(tokenizer tinyfuse_text)

harness(folder tinyfuse_engine)
# tests/fixtures unpacks it.
set_source_files_properties(folder_harness.cpp PROPERTIES COMPILE_DEFINITIONS
  TINYFUSE_OLD_BUNDLE="${PROJECT_BINARY_DIR}/tests/fixtures/int8-0.1/bundle")

harness(lines tinyfuse_cli)

foreach(name plan tokenizer folder lines)
  if(TARGET ${name}_fuzzer)
    target_sources(${name}_fuzzer PRIVATE json_mutator.cpp)
  endif()
endforeach()

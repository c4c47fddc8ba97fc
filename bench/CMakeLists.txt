# The C++ side of each script here, built beside the tinyfuse binary.
function(tinyfuse_bench_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE nlohmann_json::nlohmann_json ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

tinyfuse_bench_program(tinyfuse_tokens print_tokens.cpp tinyfuse_text)
if(TARGET tinyfuse_engine)
  add_library(tinyfuse_bench STATIC arguments.cpp timer.cpp)
  target_link_libraries(tinyfuse_bench PUBLIC tinyfuse_engine)
  tinyfuse_bench_program(tinyfuse_time time_model.cpp tinyfuse_bench)
  tinyfuse_bench_program(tinyfuse_logits print_logits.cpp tinyfuse_bench)
endif()

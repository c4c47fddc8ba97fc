find_package(CLI11 REQUIRED)

add_executable(tinyfuse main.cpp commands.cpp console.cpp summaries.cpp)
target_link_libraries(tinyfuse PRIVATE tinyfuse_engine CLI11::CLI11)
target_compile_definitions(tinyfuse PRIVATE TINYFUSE_VERSION="${PROJECT_VERSION}")
set_target_properties(tinyfuse PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# CLI11 is slow to optimise, and parsing runs once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS tinyfuse)

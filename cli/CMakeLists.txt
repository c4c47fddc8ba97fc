find_package(CLI11 REQUIRED)

tinyfuse_library(cli tinyfuse_engine)
target_link_libraries(tinyfuse_cli PRIVATE CLI11::CLI11)
get_target_property(sources tinyfuse_cli SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
set_target_properties(tinyfuse_cli PROPERTIES SOURCES "${sources}")
target_compile_definitions(tinyfuse_cli PUBLIC TINYFUSE_VERSION="${PROJECT_VERSION}")
# CLI11 is slow to optimise, and parsing runs once.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(tinyfuse main.cpp)
target_link_libraries(tinyfuse PRIVATE tinyfuse_cli)
# The linker keeps an inline function's first copy, so this goes before the unoptimised file.
target_link_options(tinyfuse PRIVATE
  LINKER:--whole-archive,$<TARGET_FILE:tinyfuse_ir>,$<TARGET_FILE:tinyfuse_passes>,--no-whole-archive)
set_target_properties(tinyfuse PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS tinyfuse)

# Kernels are checked through GCC's instrumentation, whichever compiler builds the project.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(TINYFUSE_HOST_COMPILER ${CMAKE_CXX_COMPILER})
else()
  find_program(TINYFUSE_HOST_COMPILER g++ REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tinyfuse_simulator SHARED ${sources})
tinyfuse_embed(tinyfuse_simulator twin_files ${CMAKE_CURRENT_SOURCE_DIR} twin.*)
target_include_directories(tinyfuse_simulator PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tinyfuse_simulator PRIVATE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(tinyfuse_simulator PRIVATE
  TINYFUSE_HOST_COMPILER="${TINYFUSE_HOST_COMPILER}")

# Always optimised, and never sanitised: the sanitizers do not follow its switches of stack.
target_compile_options(tinyfuse_simulator PRIVATE -O2 -fno-sanitize=all -fno-strict-aliasing)
if(TINYFUSE_SANITIZE)
  # The kernel cache tells compilers apart by their size, so keep it that of the plain build's.
  target_compile_options(tinyfuse_simulator PRIVATE -g0)
endif()
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_options(tinyfuse_simulator PRIVATE -fno-sanitize=all LINKER:-z,nodelete,-Bsymbolic)
set_target_properties(tinyfuse_simulator PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

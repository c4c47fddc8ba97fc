# The functions that each folder's CMakeLists.txt is written in.

# Adds this folder's sources to TARGET, with those of each subfolder that has no CMakeLists.txt.
# Under TINYFUSE_UNITY a folder is compiled as one file, which parses and optimises the standard
# library once for all its sources.
function(tinyfuse_sources target)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp */*.cpp)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    if(folder STREQUAL CMAKE_CURRENT_SOURCE_DIR OR NOT EXISTS ${folder}/CMakeLists.txt)
      cmake_path(GET folder FILENAME group)
      target_sources(${target} PRIVATE ${source})
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TINYFUSE_UNITY} UNITY_BUILD_MODE GROUP)
endfunction()

# tinyfuse_library(NAME DEPENDENCIES...): those sources as the library tinyfuse_NAME.
function(tinyfuse_library name)
  add_library(tinyfuse_${name} STATIC)
  tinyfuse_sources(tinyfuse_${name})
  target_include_directories(tinyfuse_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(tinyfuse_${name} PUBLIC ${ARGN})
endfunction()

# tinyfuse_embed(TARGET FUNCTION BASE GLOBS...): adds `std::span<const EmbeddedFile> FUNCTION()` to
# TARGET, with the files that match within the folder BASE.
function(tinyfuse_embed target function base)
  list(TRANSFORM ARGN PREPEND ${base}/ OUTPUT_VARIABLE globs)
  file(GLOB files CONFIGURE_DEPENDS ${globs})
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function} -DBASE=${base} "-DFILES=${files}" -DOUTPUT=${output}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${files} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

# tinyfuse_test_program(NAME DEPENDENCIES...): this folder's doctest sources as build/tests/NAME_tests.
function(tinyfuse_test_program name)
  add_executable(${name}_tests)
  tinyfuse_sources(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE tinyfuse_test_main ${ARGN})
  target_compile_options(${name}_tests PRIVATE -O0)
  if(tinyfuse_engine IN_LIST ARGN)
    # The linker keeps an inline function's first copy, so these go before the unoptimised ones.
    target_link_options(${name}_tests PRIVATE
      LINKER:--whole-archive,$<TARGET_FILE:tinyfuse_ir>,$<TARGET_FILE:tinyfuse_passes>,--no-whole-archive)
  endif()
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# The same, and registered with CTest. Exit status 77 reports a skip.
function(tinyfuse_tests name)
  tinyfuse_test_program(${name} ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_tests)
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Lets a test program find NVIDIA's headers, where they are installed.
function(tinyfuse_uses_cuda_headers name)
  find_path(TINYFUSE_CUDA_HEADERS nvrtc.h
    HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
  if(TINYFUSE_CUDA_HEADERS)
    target_include_directories(${name}_tests SYSTEM PRIVATE ${TINYFUSE_CUDA_HEADERS})
  endif()
endfunction()

# tinyfuse_simulator_tests(NAME DEPENDENCIES...): this folder's test program, registered as
# NAME_simulator, which runs with the simulator as both its driver and its NVRTC.
function(tinyfuse_simulator_tests name)
  tinyfuse_test_program(${name} ${ARGN})
  add_dependencies(${name}_tests tinyfuse_simulator)
  add_test(NAME ${name}_simulator COMMAND ${name}_tests)
  set(library $<TARGET_FILE:tinyfuse_simulator>)
  set(cache ${PROJECT_BINARY_DIR}/tests/cache)
  set_tests_properties(${name}_simulator PROPERTIES
    ENVIRONMENT "TINYFUSE_DRIVER=${library};TINYFUSE_NVRTC=${library};TINYFUSE_CACHE=${cache}")
endfunction()

# The same, and also NAME_gpu, which runs it with the real libraries (see tests/device_testing.h).
function(tinyfuse_device_tests name)
  tinyfuse_simulator_tests(${name} ${ARGN})
  add_test(NAME ${name}_gpu COMMAND ${name}_tests)
  set_tests_properties(${name}_gpu PROPERTIES
    ENVIRONMENT TINYFUSE_CACHE=${PROJECT_BINARY_DIR}/tests/cache
    SKIP_RETURN_CODE 77)
endfunction()

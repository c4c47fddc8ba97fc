cmake_minimum_required(VERSION 3.22)
project(tinyfuse VERSION 0.2.0 LANGUAGES CXX)

option(TINYFUSE_TESTS "Build the tests" ON)
option(TINYFUSE_UNITY "Compile each folder as one file. Without it, a rebuild after a small change is faster." ON)
set(TINYFUSE_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Every folder goes into the shared library.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths, one checkout reuses what another has compiled.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  if(TINYFUSE_SANITIZE)
    list(INSERT CMAKE_CXX_COMPILER_LAUNCHER 1 CCACHE_NOHASHDIR=1)
  endif()
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(TINYFUSE_SANITIZE)
  # AddressSanitizer finds what the two omitted checks would, and they are slow to compile.
  set(sanitizer_options -O1 -g1 -fsanitize=${TINYFUSE_SANITIZE} -fno-sanitize=null,object-size -fno-sanitize-recover=all)
  add_compile_options(${sanitizer_options})
  add_link_options(-fsanitize=${TINYFUSE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)

include(GNUInstallDirs)
include(cmake/helpers.cmake)

# In the order of their layers: a folder links only to folders before it.
foreach(folder support ir passes codegen runtime report export text engine cli bench examples/completion)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

# pip sets this, through scikit-build-core.
if(SKBUILD)
  add_subdirectory(python)
endif()

if(TINYFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

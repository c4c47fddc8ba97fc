cmake_minimum_required(VERSION 3.22)
project(completion LANGUAGES CXX)

if(NOT TARGET tinyfuse::tinyfuse)  # as it is within tinyfuse's own build
  find_package(tinyfuse 0.1 REQUIRED)
endif()

add_executable(completion completion.cpp)
target_link_libraries(completion PRIVATE tinyfuse::tinyfuse)

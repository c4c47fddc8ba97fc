find_package(doctest REQUIRED)

add_library(tinyfuse_test_main STATIC main.cpp)
target_link_libraries(tinyfuse_test_main PUBLIC doctest::doctest tinyfuse_support)
target_compile_definitions(tinyfuse_test_main PUBLIC
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  TINYFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

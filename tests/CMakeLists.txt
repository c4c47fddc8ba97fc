find_package(doctest REQUIRED)

# The product is instrumented, and the tests' own code is not, so ccache has it from a plain build.
if(TINYFUSE_SANITIZE MATCHES "^address")
  get_directory_property(options COMPILE_OPTIONS)
  list(REMOVE_ITEM options ${sanitizer_options})
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
endif()

add_library(tinyfuse_test_main STATIC main.cpp)
target_link_libraries(tinyfuse_test_main PUBLIC doctest::doctest tinyfuse_support ${CMAKE_DL_LIBS})
target_compile_definitions(tinyfuse_test_main PUBLIC
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  TINYFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

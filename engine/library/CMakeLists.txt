# The shared library behind include/tinyfuse, which hides the other folders, and its CMake package.
include(CMakePackageConfigHelpers)

add_library(tinyfuse_api OBJECT tinyfuse.cpp)
target_link_libraries(tinyfuse_api PUBLIC tinyfuse_engine)

add_library(tinyfuse_library SHARED $<TARGET_OBJECTS:tinyfuse_api>)
add_library(tinyfuse::tinyfuse ALIAS tinyfuse_library)
target_link_libraries(tinyfuse_library PRIVATE tinyfuse_engine)
target_link_options(tinyfuse_library PRIVATE LINKER:--exclude-libs,ALL)
target_compile_features(tinyfuse_library PUBLIC cxx_std_20)
target_include_directories(tinyfuse_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Source keeps working from release to release, but must be compiled again.
set_target_properties(tinyfuse_library PROPERTIES
  OUTPUT_NAME tinyfuse
  EXPORT_NAME tinyfuse
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tinyfuse)
write_basic_package_version_file(tinyfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS tinyfuse_library EXPORT package)
install(EXPORT package NAMESPACE tinyfuse:: FILE tinyfuse-config.cmake DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tinyfuse-config-version.cmake DESTINATION ${package})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)

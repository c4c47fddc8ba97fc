tinyfuse_library(runtime tinyfuse_ir ${CMAKE_DL_LIBS})
# An object of its own, so that the fuzzer of plans can link another driver in its place.
set_source_files_properties(cuda/driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

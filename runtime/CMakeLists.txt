tinyfuse_library(runtime tinyfuse_ir ${CMAKE_DL_LIBS})

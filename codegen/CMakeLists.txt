tinyfuse_library(codegen tinyfuse_ir)
tinyfuse_embed(tinyfuse_codegen template_files ${CMAKE_CURRENT_SOURCE_DIR}/kernels */*.cuh)

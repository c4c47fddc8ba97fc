pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
tinyfuse_library(ir tinyfuse_support PkgConfig::OPENBLAS)
tinyfuse_embed(tinyfuse_ir embedded_library ${PROJECT_SOURCE_DIR}/models lib/*.json)

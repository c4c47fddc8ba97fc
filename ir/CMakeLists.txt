pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
tinyfuse_library(ir tinyfuse_support PkgConfig::OPENBLAS)

pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
tinyfuse_library(ir tinyfuse_support nlohmann_json::nlohmann_json PkgConfig::OPENBLAS)

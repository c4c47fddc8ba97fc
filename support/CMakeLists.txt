pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
tinyfuse_library(support fmt::fmt Threads::Threads PkgConfig::XXHASH)

tinyfuse_library(passes tinyfuse_ir)

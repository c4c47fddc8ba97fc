tinyfuse_library(report tinyfuse_ir)

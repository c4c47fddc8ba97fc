tinyfuse_tests(ir tinyfuse_ir)

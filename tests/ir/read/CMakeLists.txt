tinyfuse_tests(reader tinyfuse_ir)

tinyfuse_tests(text tinyfuse_text)
add_subdirectory(gpt2)

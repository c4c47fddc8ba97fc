tinyfuse_device_tests(instructions tinyfuse_runtime)
tinyfuse_embed(instructions_tests ptx_files ${PROJECT_SOURCE_DIR}/codegen/kernels/base ptx*.cuh)
tinyfuse_embed(instructions_tests kernel_files ${CMAKE_CURRENT_SOURCE_DIR} *.cu)

# The real NVRTC needs no GPU.
add_test(NAME instructions_nvrtc COMMAND instructions_tests --no-skip --test-suite=nvrtc)
set_tests_properties(instructions_nvrtc PROPERTIES SKIP_RETURN_CODE 77)

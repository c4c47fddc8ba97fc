add_subdirectory(library)

tinyfuse_simulator_tests(faults tinyfuse_runtime)
tinyfuse_embed(faults_tests ptx_files ${PROJECT_SOURCE_DIR}/codegen/kernels/base ptx*.cuh)
tinyfuse_embed(faults_tests kernel_files ${CMAKE_CURRENT_SOURCE_DIR} *.cu)

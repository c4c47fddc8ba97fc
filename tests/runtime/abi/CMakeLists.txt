tinyfuse_tests(cuda_abi)
find_path(TINYFUSE_CUDA_HEADERS nvrtc.h
  HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(TINYFUSE_CUDA_HEADERS)
  target_include_directories(cuda_abi_tests SYSTEM PRIVATE ${TINYFUSE_CUDA_HEADERS})
endif()

tinyfuse_library(export tinyfuse_runtime)
tinyfuse_embed(tinyfuse_export project_templates ${CMAKE_CURRENT_SOURCE_DIR}/templates *)
# What an exported project launches with. These may use the standard library and POSIX, and of fmt
# only what templates/fmt.h has.
tinyfuse_embed(tinyfuse_export runtime_sources ${PROJECT_SOURCE_DIR}
  export/exported_model.*
  runtime/cuda/cuda_abi.h runtime/cuda/device.* runtime/cuda/driver.* runtime/cuda/library.*
  runtime/executor.* runtime/forward_caller.* runtime/launcher.* runtime/loaded_plan.* runtime/stepper.*
  runtime/staged_copier.*
  ir/bind.h ir/dtype.* ir/encoding.* ir/graph.* ir/pointwise.* ir/verify.cpp ir/shape.* ir/tensor.h ir/sampling.* ir/size/*
  ir/plan/card.* ir/plan/plan* ir/plan/select_program.* ir/plan/step.* ir/plan/target.* ir/plan/texts.h
  support/error.* support/io/files.* support/format.h support/io/input_file.* support/interruption.*
  support/parallel.* support/json.* support/names.* support/phrases.* support/utf8.h support/work.h
  include/tinyfuse/error.h include/tinyfuse/types.h LICENSE)

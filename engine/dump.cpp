// Runs the compiler as far as a stage, and prints what it has.
#include "engine/dump.h"

#include "codegen/cuda.h"
#include "engine/build.h"
#include "runtime/nvrtc.h"
#include "support/parallel.h"

namespace tinyfuse {

std::vector<TextFile> dump(const Source& source, const Options& options, Stage stage) {
  if (stage == Stage::lowered) return {{"lowered.txt", to_string(source.graph())}};
  const Compilation compilation = build(source, compile_options(source, options), options);
  const Plan& plan = compilation.plan;
  if (stage == Stage::cuda) return {{"kernels.cu", print_cuda(plan, compilation.kernels)}};
  if (stage == Stage::fused) {
    std::string text;
    for (const Kernel& kernel : compilation.kernels) {
      text += (text.empty() ? "" : "\n") + to_string(kernel);
    }
    return {{"fused.txt", text}};
  }
  std::vector<TextFile> files(plan.kernels.size());
  parallel_for(files.size(), [&](size_t i) {
    files[i] = {plan.kernels[i].name + ".ptx", compile_to_ptx(plan.kernels[i], plan.target)};
  });
  return files;
}

}  // namespace tinyfuse

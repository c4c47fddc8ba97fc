// Exports a model as a CUDA project. As for `dump`, a plan's kernels are rebuilt from its graph.
#include "engine/package/export.h"

#include <algorithm>

#include "codegen/cuda.h"
#include "engine/load/build.h"
#include "engine/package/bundle.h"
#include "export/project.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// The C interface has no scoring and no task. Their kernels come last in a plan.
void drop_other_roles(Plan& plan) {
  std::erase_if(plan.programs, [](const Program& program) {
    return program.role == Role::score || program.role == Role::encode;
  });
  int kept = 0;
  for (const Program& program : plan.programs) {
    for (const Launch& launch : program.launches) kept = std::max(kept, launch.kernel + 1);
  }
  plan.kernels.resize(kept);
}

}  // namespace

Plan export_to_folder(const Source& source, const Options& options, const Path& folder,
                      const std::string& name) {
  std::error_code ignored;
  if (is_present(folder) && !(is_directory(folder, ignored) && is_empty(folder, ignored)))
    fail("{}: it exists, and an export replaces nothing. Give [[output]] a new or empty folder.",
         folder.string());
  const PreparedWeights prepared = open_prepared_weights(source);
  Compilation compilation = build(source, compile_options(source, options), options);
  Plan& plan = compilation.plan;
  drop_other_roles(plan);
  if (plan.language_model && !plan.language_model->cache_obstacle.empty())
    options.note("there is no KV cache, so the library has no prefill or step: " +
                 plan.language_model->cache_obstacle);

  WeightPacker packer;
  const WeightOffsets offsets = packer.add(plan, prepared(plan));
  std::string weights = packer.finish();
  Files files = print_project(plan, outputs_of(source.graph()), name, offsets, weights);
  files[plan_file::kWeights] = std::move(weights);
  files["kernels.cu"] = print_cuda(plan, compilation.kernels, all_programs(plan));
  write_folder(folder, files);
  return std::move(plan);
}

}  // namespace tinyfuse

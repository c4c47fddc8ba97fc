// Declares the ways to look into a model and the machine: `dump`, `explain`, `check` and `doctor`.
#pragma once

#include "engine/load/build.h"
#include "report/explain.h"

namespace tinyfuse {

struct TextFile {
  std::string name;
  std::string text;
  bool only_in_folder = false;  // it repeats a part of another
};

// lowered, fused, cuda and ptx; `passes`, for the IR after every pass; and each pass that prints.
std::vector<std::string> dump_stages();

// Prints the program that handles `call`, or with nothing set there all programs, at one stage of
// the compiler. With `only_generated`, the CUDA includes its templates and does not copy them.
std::vector<TextFile> dump(const Source& source, const Options& options, const std::string& stage,
                           const CallChoice& call = {}, bool only_generated = false);

// Like `dump`, it needs no weights, and a GPU only to measure. A plan is rebuilt from its graph,
// since it keeps only what a launch needs.
Report explain(const Source& source, const Options& options, const CallChoice& call, bool measures);

// One comparison that passed.
struct Agreement {
  std::string program;  // with its sizes
  std::string subject;
  std::string measure;
  double error = 0;
  double bound = 0;
};

// Compares each program on the GPU with the CPU evaluator: a launch at a time, and then as it
// really runs. With `input` or `dims` it checks the programs that handle those sizes; otherwise
// all, on seeded inputs. Throws an Error that names the first kernel or output to differ.
void check_model(const Source& source, const Options& options, const std::optional<Path>& input,
                 const Bindings& dims, const std::function<void(const Agreement&)>& report);

// A line each for the driver, its GPUs, NVRTC and the caches. One that is missing is no Error.
std::string describe_machine();

}  // namespace tinyfuse

// Continues every prompt of a file, with a model that is loaded for just that.
#pragma once

#include <functional>

#include "cli/commands/prompts_file.h"
#include "engine/load/source.h"

namespace tinyfuse {

struct FileRequest {
  Path prompts;
  PromptDefaults defaults;
  std::optional<int64_t> batch;
  std::optional<Path> output;
  bool resumes = false;
  std::function<bool(std::string_view lines)> print;  // if there is no output; false stops the run
  std::function<void(const std::string&)> on_bad_line;
};

struct FileSummary {
  int64_t prompts = 0;   // in the file, of which some were
  int64_t earlier = 0;   // finished by an earlier run,
  int64_t finished = 0;  // or by this one,
  int64_t bad = 0;       // or refused
  int64_t new_tokens = 0;
  int64_t batch = 0;
  size_t replicas = 0;
  double seconds = 0;  // once the model was loaded
};

FileSummary generate_file(const Source& source, const Options& options, const FileRequest& request);

}  // namespace tinyfuse

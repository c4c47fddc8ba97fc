// Reads the file that `generate --prompts` is given: a prompt on each line, plain or as JSON.
#pragma once

#include <set>

#include "cli/commands/input_lines.h"
#include "engine/generate/job_queue.h"

namespace tinyfuse {

// The command's own settings, which a line may override.
struct PromptDefaults {
  GenerateOptions options;
  bool has_temperature = false;  // otherwise a line's top_k, top_p or min_p makes it 1
  bool has_seed = false;         // otherwise the seed is a random one
};

struct Prompt {
  JobLabel label;
  int64_t line = 0;
  std::string text;
  GenerateOptions options;
  std::string fault;  // why the line is bad, if it is
  bool has_seed = false;

  // With its new tokens. A token has a byte at least, so this needs no tokenizer.
  bool surely_fits(int64_t capacity) const;
};

class PromptsFile {
 public:
  // Throws an Error if it is empty, or not text.
  PromptsFile(const Path& path, PromptDefaults defaults);

  const std::string& name() const { return lines_.name(); }
  // Every line that is not blank is a prompt, and takes the next index even if it is bad.
  std::optional<Prompt> next();
  void rewind();
  // Throws an Error if the lines so far may not be those that the file had, or has now.
  void check_unchanged() const;

  // What may be a mistake in the lines so far, though it makes none of them bad.
  std::vector<std::string> notes() const;

 private:
  void read_json(const Json& object, Prompt& prompt);

  InputLines lines_;
  PromptDefaults defaults_;
  int64_t count_ = 0;
  std::set<std::string> ignored_keys_;
};

}  // namespace tinyfuse

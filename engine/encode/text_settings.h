// Reads what a checkpoint says of the texts that it takes, and of the scores that it gives.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/load/source.h"

namespace tinyfuse {

enum class Activation { none, sigmoid, softmax };

struct TextSettings {
  Task task = Task::embed;
  int64_t width = 0;                  // of an embedding, or the number of labels
  std::optional<int64_t> max_tokens;  // if the sentence-transformers files give it
  std::string prompt;                 // goes before each text that is embedded
  bool lowers_case = false;
  std::vector<std::string> labels;
  Activation for_labels = Activation::softmax;
  std::string for_ranking;  // a PyTorch class, or empty for the default
};

// Throws an Error that says what the model can do instead, unless it serves that `command`: embed,
// classify or rerank.
void require_task(const Source& source, std::string_view command);

// The source must have a task.
TextSettings text_settings_of(const Source& source);

}  // namespace tinyfuse

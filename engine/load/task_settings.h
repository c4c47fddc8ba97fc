// Adds to a checkpoint's config what its other files say of how texts are pooled.
#pragma once

#include <string>

#include "engine/load/location.h"
#include "ir/read/read_graph.h"

namespace tinyfuse {

// The key of the config under which they go. docs/encoders.md lists what it may hold.
inline constexpr const char* kSentenceSettings = "sentence_transformers";

struct TaskConfig {
  std::string text;     // the same as it was, if there is nothing to add
  std::string unknown;  // why the checkpoint could not be asked for those files, if it could not
};
TaskConfig add_task_settings(const std::string& config, const Location& location);

// The config of a model that still runs on tensors, but refuses texts for this reason.
std::string refusing_texts(const std::string& config, const std::string& reason);
// That reason, unless a setting overrides the pooling; or else nothing.
std::string why_texts_are_refused(const GraphSource& source);

}  // namespace tinyfuse

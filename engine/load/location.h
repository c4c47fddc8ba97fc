// Locates a checkpoint's files: in a folder, beside a named file, or in a repository on the hub.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "support/io/files.h"
#include "text/tokenizer/tokenizer.h"

namespace tinyfuse {

struct Location {
  Path path;                      // absolute; empty for the hub
  std::shared_ptr<HubRepo> repo;  // shared, so that all files come from one commit

  std::string name() const;
  bool is_file() const;  // and not a folder or a repository
  // For an error, since a failed lookup on the hub is most often a mistyped path.
  std::string how_name_was_taken() const;
};

bool is_same_place(const Location& a, const Location& b);

// Whether the name is that of a weights file, or of an index of shards.
bool is_weights_file(const Path& path);

// A path that exists, else a hub name. It downloads nothing.
Location find_location(const std::string& name);

inline constexpr const char* kGenerationConfig = "generation_config.json";
// Either may hold a chat template, which the Python package applies.
inline constexpr std::array kChatFiles = {"chat_template.jinja", "tokenizer_config.json"};

// These download what they need. A file's config and tokenizer are those in its folder.
std::optional<Path> find_file(const Location& location, const std::string& name);
Path fetch_weights(const Location& location);  // a path for Checkpoint
// The same for one file of weights, with its shards if it is their index.
std::optional<Path> find_weights_file(const Location& location, const Path& name);
bool has_tokenizer(const Location& location);
TokenizerFiles find_tokenizer_files(const Location& location);
Tokenizer read_tokenizer(const Location& location);

}  // namespace tinyfuse

// Finds the files that make up a tokenizer, on disk or on the hub.
#include "support/error.h"
#include "support/io/input_file.h"
#include "support/io/text_file.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse {
namespace {

constexpr const char* kWhole = "tokenizer.json";
// config.json is among them since its model_type may choose the tokenizer's class.
constexpr std::array kSideFiles = {"tokenizer_config.json", "added_tokens.json",
                                   "special_tokens_map.json", "chat_template.jinja", "config.json"};

bool has_vocab_and_merges(const Path& folder) {
  return is_present(folder / "vocab.json") && is_present(folder / "merges.txt");
}

}  // namespace

bool Tokenizer::is_in(const Path& folder) {
  return is_present(folder / kWhole) || has_vocab_and_merges(folder) ||
         is_present(folder / "vocab.txt");
}

TokenizerFiles Tokenizer::files_at(const Path& path) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  const Path folder = is_folder ? path : path.parent_path();
  TokenizerFiles files = {{kWhole, is_folder ? folder / kWhole : path}};
  if (!is_folder) {
    if (path.filename() != kWhole && is_in(folder)) return files;  // The rest are another's.
  } else if (!is_in(folder)) {
    fail("{}: no tokenizer here: it needs tokenizer.json, vocab.txt, or vocab.json and merges.txt",
         path.string());
  } else if (!is_present(folder / kWhole)) {
    files.clear();
    for (const char* name : has_vocab_and_merges(folder) ? std::vector{"vocab.json", "merges.txt"}
                                                         : std::vector{"vocab.txt"})
      files[name] = folder / name;
  }
  for (const char* name : kSideFiles) {
    if (is_present(folder / name)) files[name] = folder / name;
  }
  if (is_present(folder / kOwnConfig)) files["config.json"] = folder / kOwnConfig;
  // Some, such as the chat template, are only copied or hashed, and so meet no parser's limit.
  for (const auto& file : files) {
    const size_t bytes = status_of_file(file.second).value_or(FileStatus()).size;
    with_error_context(file.second.string(),
                       [&] { check_file_size(bytes, tokenizer_files::kMaxFileBytes); });
  }
  return files;
}

TokenizerFiles Tokenizer::fetch_files(HubRepo& repo) {
  if (!repo.try_fetch(kWhole) && (repo.try_fetch("vocab.json") || !repo.try_fetch("vocab.txt"))) {
    if (!repo.try_fetch("vocab.json") && repo.update_for(kVocabularyFiles))
      return fetch_files(repo);
    with_error_context("found no tokenizer.json, and looked for the older files", [&] {
      repo.fetch("vocab.json");
      repo.fetch("merges.txt");
    });
  }
  for (const char* name : kSideFiles) repo.try_fetch(name);
  return files_at(repo.snapshot());
}

}  // namespace tinyfuse

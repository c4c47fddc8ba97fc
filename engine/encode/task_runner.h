// Declares the runner of a graph's task: it tokenizes texts, packs them, and keeps each device
// busy.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <span>
#include <variant>

#include "engine/encode/text_settings.h"
#include "engine/run/instance.h"
#include "passes/lm/unpad.h"
#include "support/pool.h"

namespace tinyfuse {

struct TextItem {
  std::variant<std::string, std::vector<int32_t>> text;  // ids have their special tokens already
  std::optional<std::string> pair = {};                  // a second text, after the first
};

struct TextRequest {
  std::span<const TextItem> items;
  // Such a text takes the fastest program. Those of a list all take one, so that a GPU gives each
  // the same bits in any company.
  bool is_alone = false;
  std::function<void(int64_t done)> progress = {};  // several threads call it
  // CrossEncoder takes an empty second text for one, and transformers' pipelines for none.
  bool keeps_empty_pairs = false;
};

struct TextReport {
  std::map<int64_t, std::string> errors;  // of the items that have no result, by index
  int64_t tokens = 0;
  int64_t truncated = 0;  // items that were cut to fit
};

// Thread-safe.
class TaskRunner {
 public:
  // It makes the instances that it runs from `replicas`, which has one for each device.
  TaskRunner(const Source& source, const Options& options, std::optional<Tokenizer> tokenizer,
             std::string why_no_tokenizer, std::vector<std::unique_ptr<Instance>> replicas);

  const TextSettings& settings() const { return settings_; }
  int64_t max_tokens() const { return max_tokens_; }
  // Where in the text each of its tokens is, in bytes. A special token's place is empty.
  std::vector<std::pair<int32_t, int32_t>> places_of_tokens(const std::string& text) const;

  // Gives an item's vector, or one for each of its tokens. Several threads call it, in any order.
  using Sink = std::function<void(int64_t index, std::span<const float> values)>;
  TextReport run(const TextRequest& request, const Sink& sink);

 private:
  struct Tokenized;
  class Job;

  void check(const TextItem& item) const;
  void check(const Encoding& encoding) const;
  std::vector<Tokenized> tokenize(std::span<const TextItem> items, int64_t first,
                                  bool keeps_empty_pairs) const;
  std::vector<std::span<Tokenized>> cut_batches(std::span<Tokenized> sorted) const;
  void run_batch(std::span<Tokenized> batch, Job& job);

  TextSettings settings_;
  std::optional<Tokenizer> tokenizer_;
  std::string why_no_tokenizer_;
  int64_t max_tokens_;
  IdBounds bounds_;
  std::string nan_causes_;
  std::vector<std::unique_ptr<Instance>> replicas_;
  std::atomic<size_t> made_ = 0;  // instances, which go to the replicas in turn
  Pool<std::unique_ptr<Instance>> instances_;
};

}  // namespace tinyfuse

// Decides which of a checkpoint's tensors a graph may leave unread (see docs/graph-format.md).
#include "engine/load/unread_weights.h"

#include <fnmatch.h>

#include <algorithm>

#include "engine/load/encodings.h"
#include "runtime/weights/find_quantized.h"
#include "support/error.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostListed = 6;
constexpr const char* kHead = "lm_head.weight";

// A config may say that the head is tied though the checkpoint has one of its own. transformers 5
// then uses that head, so passing over it would give other logits and no error.
void check_tied_head(const Source& source, const Checkpoint& checkpoint,
                     const std::set<const StoredTensor*>& read) {
  Names names = part_names(quantization_of(source), kHead);
  names.insert(names.begin(), kHead);
  const StoredTensor* head = checkpoint.find_stored(names);
  if (head == nullptr || read.contains(head) || source.text.settings.contains(kTiedHead)) return;
  if (source.loaded.task || !can_tie_head(source)) return;
  const std::string hash = head->hash();
  const auto is_copy = [&](const StoredTensor* other) {
    return other->bytes == head->bytes && other->hash() == hash;
  };
  if (std::ranges::any_of(read, is_copy)) return;
  fail(
      "{0}: its lm_head.weight is not the embedding table, though the config ties the two. Give "
      "[[set={1}=false]] to use it, or [[set={1}=true]] to pass over it.",
      head->file->path().string(), kTiedHead);
}

bool matches_any(const Names& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

// "h.3.mlp.c_fc.bias" gives "h..mlp.c_fc", as do that module's other tensors in every layer.
std::string module_in_any_layer(const std::string& name) {
  std::string module;
  for (size_t start = 0, dot = 0; (dot = name.find('.', start)) != std::string::npos;
       start = dot + 1) {
    const bool is_number = name.find_first_not_of("0123456789", start) == dot;
    module += (is_number ? "" : name.substr(start, dot - start)) + ".";
  }
  return module;
}

// With no ignore list, an unused head or buffer cannot be told from a mistake. But a model's graph
// is surely wrong to leave out a parameter of a module that it computes, or a further layer.
Names within_the_model(Names unread, const Checkpoint& checkpoint,
                       const std::set<const StoredTensor*>& read) {
  std::set<std::string> modules;
  for (const StoredTensor* tensor : read) modules.insert(module_in_any_layer(tensor->name));
  modules.erase("");
  std::erase_if(unread, [&](const std::string& name) {
    const std::optional<DType> dtype = checkpoint.tensors().at(name).dtype;
    return !dtype || !is_float(*dtype) || !modules.contains(module_in_any_layer(name));
  });
  return unread;
}

// With the parts that those weights have if they are quantized.
Names with_parts(const Names& weights, const QuantizationConfig& quantization) {
  Names names = weights;
  for (const std::string& weight : weights)
    std::ranges::copy(part_names(quantization, weight), std::back_inserter(names));
  return names;
}

// Whoever gives --set n_layer=2 means to leave the other layers out.
void drop_those_that_settings_leave_out(Names& unread, const Source& source) {
  GraphSource text = source.text;
  if (unread.empty() || text.settings.empty()) return;
  text.settings.clear();
  const QuantizationConfig quantization = quantization_of(source);
  std::set<std::string> otherwise_read;
  try {
    for (const auto& [node, names] : read_graph(text).weight_names)
      std::ranges::copy(with_parts(names, quantization),
                        std::inserter(otherwise_read, otherwise_read.end()));
  } catch (const Error&) {
    return;  // the graph cannot do without the settings
  }
  std::erase_if(unread, [&](const std::string& name) { return otherwise_read.contains(name); });
}

std::string some_of(Names names) {
  const size_t count = names.size();
  names.resize(std::min(count, kMostListed));
  return list_in_quotes(names) +
         (count > kMostListed ? fmt::format(" and {} more", count - kMostListed) : "");
}

}  // namespace

bool can_tie_head(const Source& source) {
  return parse_json(source.text.text)["config"].find(kTiedHead) != nullptr;
}

void refuse_unread_adapter_weights(const Source& source, const Path& file, Names unread) {
  const Names ignored = source.loaded.ignored_weights.value_or(Names{});
  std::erase_if(unread, [&](const std::string& name) { return matches_any(ignored, name); });
  drop_those_that_settings_leave_out(unread, source);
  if (unread.empty()) return;
  fail(
      "{}: it changes {} that the graph does not read: {}. Is the adapter for this model and task?",
      file.string(), counted(std::ssize(unread), "weight"), some_of(unread));
}

void refuse_unread_weights(const Source& source, const Checkpoint& checkpoint,
                           const std::set<const StoredTensor*>& read) {
  check_tied_head(source, checkpoint, read);
  const std::optional<Names>& ignored = source.loaded.ignored_weights;
  if (!ignored && !source.loaded.has_model_type) return;
  const Names patterns = with_parts(ignored.value_or(Names{}), quantization_of(source));
  Names unread;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (!read.contains(&tensor) && !matches_any(patterns, name)) unread.push_back(name);
  }
  if (!ignored) unread = within_the_model(std::move(unread), checkpoint, read);
  drop_those_that_settings_leave_out(unread, source);
  if (unread.empty()) return;
  fail(
      "{}: it holds {} that the graph does not read, so the result would be another model's: "
      "{}. Check that the checkpoint, its config.json and the graph belong together. If they "
      "are harmless, list them under \"ignored_weights\" in a copy of the graph.",
      checkpoint.path().string(), counted(std::ssize(unread), "tensor"), some_of(unread));
}

}  // namespace tinyfuse

// Matches an adapter's tensors with a graph's weights, by the names that the graph tries for those.
#include "engine/load/apply_adapter.h"

#include <algorithm>

#include "engine/load/adapter.h"
#include "engine/load/encodings.h"
#include "engine/load/unread_weights.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// A head that the graph can tie to its embedding table. These are the names of their nodes.
struct Tie {
  std::string head;
  std::string table;
  Names head_names;  // in a checkpoint
};

LoadedGraph read_with_tie(GraphSource text, std::optional<bool> is_tied) {
  text.settings.erase(kTiedHead);
  if (is_tied) text.settings[kTiedHead] = *is_tied ? "true" : "false";
  return read_graph(text);
}

std::optional<Tie> find_tie(const Source& source) {
  if (!can_tie_head(source)) return std::nullopt;
  const LoadedGraph tied = read_with_tie(source.text, true);
  const LoadedGraph untied = read_with_tie(source.text, false);
  for (const NodeId id : nodes_of(untied.graph, Op::weight)) {
    const Node& head = untied.graph[id];
    if (tied.weight_names.contains(head.name)) continue;
    for (const NodeId gather : nodes_of(tied.graph, Op::gather)) {
      const Node& table = tied.graph[tied.graph[gather].inputs[0]];
      if (table.op == Op::weight && table.type == head.type)
        return Tie{head.name, table.name, untied.weight_names.at(head.name)};
    }
  }
  return std::nullopt;
}

// The first of a weight's names that the adapter uses, or else the first of all.
const std::string& name_in(const Adapter& adapter, const Names& names) {
  const auto is_changed = [&](const std::string& name) { return adapter.changes.contains(name); };
  const auto name = std::ranges::find_if(names, is_changed);
  return name == names.end() ? names.front() : *name;
}

WeightChange change_for(const Adapter& adapter, const Names& names) {
  const auto change = adapter.changes.find(name_in(adapter, names));
  return change == adapter.changes.end() ? WeightChange{} : change->second;
}

// Whether the graph has them tied, though the adapter changes one.
bool must_untie(const Source& source, const Adapter& adapter, const Tie& tie) {
  if (source.loaded.weight_names.contains(tie.head)) return false;
  const WeightChange head = change_for(adapter, tie.head_names);
  const WeightChange table = change_for(adapter, source.loaded.weight_names.at(tie.table));
  return head.base || head.trained || head.update || table.trained || table.update;
}

StoredTensor with_update(StoredTensor weight, LowRankUpdate update) {
  std::vector<int64_t> shape = {update.b.shape[0], update.a.shape[1]};
  if (update.is_transposed) std::swap(shape[0], shape[1]);
  if (shape != weight.shape || !is_float(weight.type().dtype)) {
    fail("{}: {} is for a weight of [{}, {}], but {} is {}. Is the adapter for this model?",
         update.a.file->path().string(), in_quotes(update.a.name), shape[0], shape[1],
         in_quotes(weight.name), to_string(weight.type()));
  }
  weight.update = std::make_shared<const LowRankUpdate>(std::move(update));
  return weight;
}

}  // namespace

void untie_for_adapter(Source& source) {
  if (source.loaded.weight_names.empty())
    fail("{}: the graph has no weights for an adapter to change.", source.name);
  const Adapter adapter = read_adapter(source.origins.adapter.value());
  const std::optional<Tie> tie = find_tie(source);
  if (!tie || source.text.settings.contains(kTiedHead) || !must_untie(source, adapter, *tie))
    return;
  source.text.settings[kTiedHead] = "false";
  source.loaded = read_graph(source.text);
}

void apply_adapter(const Source& source, Checkpoint& checkpoint) {
  const Adapter adapter = read_adapter(source.origins.adapter.value());
  const auto& names_of = source.loaded.weight_names;
  const std::optional<Tie> tie = find_tie(source);
  if (tie && must_untie(source, adapter, *tie)) {
    fail(
        "{}: it changes the head or the embedding table, which this plan or [[set={}]] ties. Load "
        "the checkpoint with the adapter, and without that setting.",
        adapter.file.string(), kTiedHead);
  }
  const bool was_tied = tie && !read_with_tie(source.text, {}).weight_names.contains(tie->head);
  std::map<std::string, WeightChange> unread = adapter.changes;
  std::map<std::string, StoredTensor> adapted;
  for (const NodeId id : nodes_of(source.graph(), Op::weight)) {
    const Node& node = source.graph()[id];
    const Names& names = names_of.at(node.name);
    WeightChange change = change_for(adapter, names);
    unread.erase(name_in(adapter, names));
    std::optional<StoredTensor> weight = change.trained ? change.trained : change.base;
    if (!weight && was_tied && node.name == tie->head) {  // it starts as the table did
      const Names& table = names_of.at(tie->table);
      weight = change_for(adapter, table).base;
      if (!weight && checkpoint.find_stored(names) == nullptr)
        weight = checkpoint.find(table, node.type);
    }
    if (change.update) {
      // The config's fan_in_fan_out cannot say, since one adapter may change both kinds of layer.
      change.update->is_transposed |= is_multiplied_as_stored(source.graph(), id);
      weight = with_update(weight ? *weight : checkpoint.find(names, node.type), *change.update);
    }
    if (weight) adapted[names.front()] = std::move(*weight);
  }
  refuse_unread_adapter_weights(source, adapter.file, keys_of(unread));
  checkpoint.adapt(std::move(adapted));
}

}  // namespace tinyfuse

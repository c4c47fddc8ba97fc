// Opens the weight files that transformers' from_pretrained would pick, with their adapter.
#include "engine/load/open_checkpoint.h"

#include <algorithm>

#include "engine/load/adapter.h"
#include "engine/load/apply_adapter.h"
#include "engine/load/encodings.h"
#include "engine/load/manifest.h"
#include "engine/load/unread_weights.h"
#include "support/error.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

constexpr const char* kNamedWeights = "transformers_weights";

// Empty unless the config has a string there.
std::string config_text(const Source& source, std::string_view key) {
  if (source.text.config.empty()) return "";
  const Json config = parse_json(source.text.config);
  const auto* text = config[key].get_if<std::string>();
  return text ? *text : "";
}

// The file that the config names in place of model.safetensors, or else nothing. A file that the
// user names is taken as it is, whatever lies beside it.
std::string named_weights(const Source& source, const Location& location) {
  std::string name = location.is_file() ? "" : config_text(source, kNamedWeights);
  if (name.empty() || is_inside_folder(name)) return name;
  fail("{}: its config's {} must be a file inside the checkpoint, not {}", location.name(),
       kNamedWeights, in_quotes(name));
}

Path fetch_named_weights(const Location& location, const Path& name) {
  if (const std::optional<Path> file = find_weights_file(location, name)) return *file;
  fail("{}: it has no {}, which its config names as {}. Give the weights' file as [[weights]].",
       location.name(), name.string(), kNamedWeights);
}

// The checkpoint that is open already, or else one that needs no download; or null.
std::shared_ptr<const Checkpoint> checkpoint_at_hand(const Source& source) {
  if (!source.origins.weights) return nullptr;
  const std::scoped_lock lock(source.kept->mutex);
  if (source.kept->checkpoint) return source.kept->checkpoint;
  try {
    return std::make_shared<const Checkpoint>(local_weights(source));
  } catch (const Error&) {
    return nullptr;  // whatever needs the weights will say why
  }
}

// A model that is in the cache still opens when the hub cannot be reached.
bool has_adapter(const Location& location) {
  try {
    return !location.is_file() && find_file(location, kAdapterConfig);
  } catch (const Error&) {
    const std::shared_ptr<HubRepo>& repo = location.repo;
    if (repo && (repo->cached(kWeightsFile) || repo->cached(kShardIndexFile))) return false;
    throw;
  }
}

Path fetch_checkpoint(const Source& source) {
  const Location& location = source.origins.weights.value();
  const std::optional<Location>& adapter = source.origins.adapter;
  if (!(adapter && is_same_place(*adapter, location)) && has_adapter(location)) {
    fail(
        "{}: it holds a peft adapter ({}). Give it as [[adapter]], or to leave it out, give the "
        "base model's .safetensors file.",
        location.name(), kAdapterConfig);
  }
  const std::string named = named_weights(source, location);
  Path path = named.empty() ? fetch_weights(location) : fetch_named_weights(location, named);
  if (!std::filesystem::exists(path)) {
    fail("{}: its weights are no longer at {}. Say where they are with [[weights]].", source.name,
         path.string());
  }
  if (is_plan_folder(path)) {
    fail("{}: it is a plan, and [[weights]] takes a checkpoint. Give the plan as the model.",
         path.string());
  }
  return path;
}

}  // namespace

std::shared_ptr<const Checkpoint> open_checkpoint(const Source& source) {
  const std::scoped_lock lock(source.kept->mutex);
  if (source.kept->checkpoint) return source.kept->checkpoint;
  const QuantizationConfig quantization = quantization_of(source);  // before any download
  const auto checkpoint = std::make_shared<Checkpoint>(fetch_checkpoint(source));
  std::set<const StoredTensor*> read = add_quantized_weights(source, quantization, *checkpoint);
  if (source.origins.adapter) apply_adapter(source, *checkpoint);
  for (const NodeId id : nodes_of(source.graph(), Op::weight)) {
    const Node& node = source.graph()[id];
    stored_weight(source, *checkpoint, node);
    // One that an adapter replaces counts as read.
    if (const StoredTensor* own = checkpoint->find_stored(source.loaded.weight_names.at(node.name)))
      read.insert(own);
  }
  refuse_unread_weights(source, *checkpoint, read);
  return source.kept->checkpoint = checkpoint;
}

const StoredTensor& stored_weight(const Source& source, const Checkpoint& checkpoint,
                                  const Node& node) {
  return checkpoint.find(source.loaded.weight_names.at(node.name), node.type);
}

Path local_weights(const Source& source) {
  const Location& location = source.origins.weights.value();
  const Path place = location.repo ? location.repo->snapshot() : location.path;
  const std::string named = named_weights(source, location);
  return named.empty() ? place : place / named;
}

// Either the config or the weights can show it. A config may lack its dtype, and weights that were
// trained in bf16 keep their range when they are saved in f32.
bool has_bf16_weights(const Source& source) {
  const Graph& graph = source.graph();
  const auto is_bf16 = [&](NodeId id) { return graph[id].type.dtype == DType::bf16; };
  if (std::ranges::any_of(nodes_of(graph, Op::weight), is_bf16)) return true;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config_text(source, key) == "bfloat16") return true;
  }
  const std::shared_ptr<const Checkpoint> checkpoint = checkpoint_at_hand(source);
  return checkpoint && std::ranges::any_of(checkpoint->tensors(), [](const auto& entry) {
           return entry.second.dtype == DType::bf16;
         });
}

}  // namespace tinyfuse

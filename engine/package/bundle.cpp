// Reads and writes a bundle's prepared weights. weights.bin has no header: each architecture's
// weights.json says where its buffers start.
#include "engine/package/bundle.h"

#include "engine/load/special_tokens.h"
#include "engine/weights/weights.h"
#include "ir/plan/plan_json.h"
#include "passes/graph/rewrite.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/io/input_file.h"
#include "support/json.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

WeightOffsets read_offsets(const Manifest& manifest) {
  const std::string file = target_file(manifest, plan_file::kOffsets);
  const std::string text = read_checked(manifest, file);
  return with_error_context((manifest.folder / file).string() + ": the file is damaged",
                            [&] { return offsets_from_json(text); });
}

WeightSource migrated_weights(const Manifest& manifest,
                              const std::shared_ptr<const InputFile>& file, const Plan& rebuilt) {
  const std::string name = target_file(manifest, plan_file::kPlan);
  const std::string text = read_checked(manifest, name);
  const Graph saved =
      with_error_context((manifest.folder / name).string() + ": the file is damaged",
                         [&] { return weights_from_json(text); });
  const std::optional<Graph> work = work_from_stored(saved, rebuilt.weights);
  if (!work) {
    fail(
        "{}: these kernels need the weights in another form than the bundle's. Give the checkpoint "
        "with [[weights]].",
        manifest.folder.string());
  }
  std::map<std::string, size_t> sizes;
  for (const NodeId id : nodes_of(*work, Op::weight))
    sizes[(*work)[id].name] = evaluate(byte_count((*work)[id].type), {});
  const WeightSource read = weights_in_file(file, std::move(sizes), read_offsets(manifest));
  const LeafSource load = [read](const Node& node) {
    Tensor tensor = Tensor::zeros(node.type.dtype, evaluate(node.shape(), {}));
    read(node.name).read(0, {tensor.data.get(), tensor.bytes()});
    return tensor;
  };
  return prepare_weights({.weights = *work}, {load});
}

}  // namespace

std::optional<Graph> work_from_stored(const Graph& saved, const Graph& wanted) {
  Simplifier both;  // in which equal work is one node
  const auto add = [&](const Graph& graph) {
    std::vector<NodeId> ids;
    for (Node node : graph.nodes) {
      for (NodeId& input : node.inputs) input = ids[input];
      ids.push_back(both.add(std::move(node)));
    }
    std::vector<Output> outputs = graph.outputs;
    for (Output& output : outputs) output.node = ids[output.node];
    return outputs;
  };
  const std::vector<Output> stored = add(saved);
  Graph work{.outputs = add(wanted)};
  work.nodes = both.builder.graph.nodes;
  // The checkpoint's own weights are not to be had, unless one was stored as it is.
  for (const NodeId id : nodes_of(work, Op::weight)) work.nodes[id].op = Op::input;
  for (const auto& [name, id] : stored)
    work.nodes[id] = {.op = Op::weight, .type = work[id].type, .name = name};
  work = simplify(std::move(work));
  return nodes_of(work, Op::input).empty() ? std::optional(std::move(work)) : std::nullopt;
}

PreparedWeights open_prepared_weights(const Source& source, bool is_rebuilt) {
  if (!source.origins.bundle) {
    return [checkpoint = open_weights(source)](const Plan& plan) {
      return prepare_weights(plan, checkpoint);
    };
  }
  const Manifest& manifest = source.plan.value();
  const auto file = std::make_shared<const InputFile>(manifest.folder / plan_file::kWeights);
  verify_checksum(manifest, plan_file::kWeights, hash_hex(*file, 0, file->size()));
  return [manifest, file, is_rebuilt](const Plan& plan) {
    Manifest of_plan = manifest;
    of_plan.options = target_for(manifest, plan.target.arch());
    if (is_rebuilt) return migrated_weights(of_plan, file, plan);
    return weights_in_file(file, weight_sizes(plan, kEveryRole), read_offsets(of_plan));
  };
}

WeightOffsets WeightPacker::add(const Plan& plan, const WeightSource& weights) {
  std::vector<std::string> names;
  size_t most = 0;
  for (const auto& [name, bytes] : weight_sizes(plan, kEveryRole)) {
    names.push_back(name);
    most += bytes + kBufferAlignment;
  }
  std::vector<WeightBytes> prepared(names.size());
  parallel_for(names.size(), [&](size_t i) { prepared[i] = weights(names[i]); });
  bytes_.reserve(most);
  WeightOffsets offsets;
  for (size_t i = 0; i < names.size(); ++i) {
    const WeightBytes weight = std::move(prepared[i]);
    std::string bytes(weight.size, '\0');
    weight.read(0, std::as_writable_bytes(std::span(bytes)));
    const auto [entry, is_new] = offset_of_hash_.try_emplace(hash_hex(bytes), bytes_.size());
    offsets[names[i]] = entry->second;
    if (is_new) bytes_.append(bytes).append(-bytes.size() % kBufferAlignment, '\0');
  }
  return offsets;
}

Files text_files_of(const Source& source, const std::optional<Location>& tokenizer,
                    const Options& options) {
  if (!is_language_model(source.graph()) && !source.loaded.task) return {};
  if (!tokenizer)
    options.note(
        phrase("found no tokenizer, so the bundle takes only token ids. [[tokenizer]] adds one."));
  Files files;
  if (tokenizer) {
    for (const auto& [name, path] : find_tokenizer_files(*tokenizer)) files[name] = read_file(path);
    // The bundle's config.json is the model's, which may not be the one beside the tokenizer.
    const auto config = files.extract(plan_file::kConfig);
    if ((config ? config.mapped() : "") != source.text.config)
      files[Tokenizer::kOwnConfig] = config ? config.mapped() : "{}\n";
  }
  if (const std::optional<Path> file = find_generation_config(source))
    files[kGenerationConfig] = read_file(*file);
  return files;
}

}  // namespace tinyfuse

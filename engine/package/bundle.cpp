// Reads and writes a bundle's prepared weights. weights.bin has no header: each architecture's
// weights.json says where its buffers start.
#include "engine/package/bundle.h"

#include "engine/load/special_tokens.h"
#include "engine/weights/weights.h"
#include "ir/plan/plan_json.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/io/input_file.h"
#include "support/json.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

std::string_view as_text(const std::byte* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

WeightOffsets read_offsets(const Manifest& manifest) {
  const std::string file = target_file(manifest, plan_file::kOffsets);
  const std::string text = read_checked(manifest, file);
  return with_error_context((manifest.folder / file).string() + ": the file is damaged",
                            [&] { return offsets_from_json(text); });
}

// A plan that was rebuilt from the bundle's graph can take its weights if it prepares them alike.
void check_prepared_alike(const Manifest& manifest, const Plan& rebuilt) {
  const std::string saved = read_checked(manifest, target_file(manifest, plan_file::kPlan));
  if (prepares_weights_alike(saved, rebuilt)) return;
  fail(
      "{}: these kernels need the weights in another form than the bundle's. Give the checkpoint "
      "with [[weights]].",
      manifest.folder.string());
}

}  // namespace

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
    if (is_rebuilt) check_prepared_alike(of_plan, plan);
    return weights_in_file(file, plan, read_offsets(of_plan));
  };
}

std::string print_offsets(const WeightOffsets& offsets) {
  return to_string(json_of(offsets)) + "\n";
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
    const std::string_view bytes = as_text(weight.data.get(), weight.size);
    const auto [entry, is_new] = offset_of_hash_.try_emplace(hash_hex(bytes), bytes_.size());
    offsets[names[i]] = entry->second;
    if (is_new) bytes_.append(bytes).append(-bytes.size() % kBufferAlignment, '\0');
  }
  return offsets;
}

Files text_files_of(const Source& source, const std::optional<Location>& tokenizer,
                    const Options& options) {
  if (!is_language_model(source.graph())) return {};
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

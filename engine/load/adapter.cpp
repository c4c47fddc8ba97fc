// Checks an adapter's config, and sorts its tensors by the weights that they change.
#include "engine/load/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"
#include "text/hub/hub.h"
#include "text/tokenizer/pattern.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostModulePatterns = 4096;
constexpr const char* kHowToMerge =
    "Merge it with peft's merge_and_unload() and save_pretrained(NEW_FOLDER).";

struct AdapterConfig {
  std::string place;
  Json json;
};

AdapterConfig read_adapter_config(const Location& location) {
  if (!location.repo && !is_present(location.path))
    fail("the adapter is no longer at {}. Say where it is with [[adapter]].", location.name());
  if (location.is_file())
    fail("{}: an adapter is the folder that holds {}.", location.name(), kAdapterConfig);
  const std::optional<Path> file =
      location.repo ? location.repo->fetch(kAdapterConfig) : find_file(location, kAdapterConfig);
  if (!file) fail("{}: it has no {}, so it is no peft adapter.", location.name(), kAdapterConfig);
  const std::string text = read_text_file(*file);
  AdapterConfig config{file->string()};
  with_error_context(config.place, [&] { (config.json = parse_json(text)).object("the file"); });
  return config;
}

bool is_switched_off(const Json& value) {
  const std::string text = to_line(value);
  return text == "null" || text == "false" || text == "{}" || text == "[]";
}

// peft keeps gaining variants of LoRA, each behind a key of its own. So any key that is not known
// to be honoured or harmless must be off.
void refuse_variants(const Json& config) {
  static const std::set<std::string> known = {
      "peft_type", "init_lora_weights", "r", "lora_alpha", "rank_pattern", "alpha_pattern",
      "use_rslora", "base_model_name_or_path", "revision",
      // The tensors, or the graph, show what these chose.
      "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
      "modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying", "task_type",
      // These matter only in training, or beside a key that is refused.
      "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config",
      "eva_config", "megatron_core", "qalora_group_size"};
  const std::string& type = config.at("peft_type").text("\"peft_type\"");
  if (type != "LORA") fail("its peft_type is {}, and tinyfuse merges only LORA.", in_quotes(type));
  for (const auto& [key, value] : config.object("the file")) {
    if (!known.contains(key) && !is_switched_off(value))
      fail("{:.60} = {:.60} is not supported. {}", key, to_line(value), kHowToMerge);
  }
  // The others, such as PiSSA, also change the base weights.
  static const std::set<std::string> plain_starts = {"gaussian", "eva", "orthogonal"};
  const auto* start = config["init_lora_weights"].get_if<std::string>();
  if (start && !plain_starts.contains(*start))
    fail("init_lora_weights = {:.60} is not supported. {}", in_quotes(*start), kHowToMerge);
}

// A number of the config, which patterns may override for some modules.
class ModuleSetting {
 public:
  ModuleSetting(const Json& config, const char* key, const char* patterns_key)
      : usual_(config.find(key) ? number_in(config.at(key), key) : kPeftDefault) {
    if (config[patterns_key].is_null()) return;
    const Json::Object& patterns = config.object_at(patterns_key);
    if (patterns.size() > kMostModulePatterns)
      fail("{} is over the limit of {} patterns.", patterns_key, kMostModulePatterns);
    with_error_context(patterns_key, [&] {
      for (const auto& [pattern, value] : patterns) {
        overrides_.emplace_back(Pattern(fmt::format(R"(^(.*\.)?({})$)", pattern)),
                                number_in(value, in_quotes(pattern)));
      }
    });
  }

  double of(const std::string& module) const {
    for (const auto& [pattern, number] : overrides_) {
      bool matches = false;
      pattern.split(module, [&](size_t, size_t, bool is_match) { matches |= is_match; });
      if (matches) return number;
    }
    return usual_;
  }

 private:
  static constexpr double kPeftDefault = 8;

  static double number_in(const Json& json, std::string_view what) {
    const std::optional<double> number = json.number();
    if (!number) fail("{} must be a number, not {:.60}.", what, to_line(json));
    return *number;
  }

  double usual_;
  std::vector<std::pair<Pattern, double>> overrides_;
};

struct Scaling {
  ModuleSetting rank;
  ModuleSetting alpha;
  bool is_rank_stabilized;
};

Scaling read_scaling(const Json& config) {
  const Json& stabilized = config["use_rslora"];
  return {{config, "r", "rank_pattern"},
          {config, "lora_alpha", "alpha_pattern"},
          !stabilized.is_null() && stabilized.flag("use_rslora")};
}

LowRankUpdate make_update(const std::string& module, const StoredTensor& a, const StoredTensor& b,
                          const Scaling& scaling) {
  const double rank = scaling.rank.of(module);
  const auto fits = [&](const StoredTensor& factor, int rank_axis) {
    return is_float(factor.type().dtype) && factor.shape.size() == 2 &&
           static_cast<double>(factor.shape[rank_axis]) == rank;
  };
  if (rank < 1 || !fits(a, 0) || !fits(b, 1)) {
    fail("{} gives {} the rank {}, but its matrices are {} and {}.", kAdapterConfig,
         in_quotes(module), rank, to_string(a.type()), to_string(b.type()));
  }
  return {a, b, scaling.alpha.of(module) / (scaling.is_rank_stabilized ? std::sqrt(rank) : rank)};
}

// Removes the first `part` from `name`, and says whether there was one.
bool cut_out(std::string& name, std::string_view part) {
  const size_t at = name.find(part);
  if (at != std::string::npos) name.erase(at, part.size());
  return at != std::string::npos;
}

std::map<std::string, WeightChange> sort_tensors(StoredTensors tensors, const Scaling& scaling) {
  struct Factors {
    std::string_view a, b;
    bool is_embedding;
  };
  const auto in_model = [](std::string name) {
    constexpr std::string_view kWrapper = "base_model.model.";
    return name.starts_with(kWrapper) ? name.erase(0, kWrapper.size()) : name;
  };
  std::map<std::string, WeightChange> changes;
  for (const auto& [a, b, is_embedding] :
       {Factors{".lora_A.weight", ".lora_B.weight", false},
        Factors{".lora_embedding_A", ".lora_embedding_B", true}}) {
    for (const std::string& name : keys_of(tensors)) {
      if (!name.ends_with(a)) continue;
      const std::string stem = name.substr(0, name.size() - a.size());
      const auto first = tensors.extract(name);
      const auto second = tensors.extract(stem + std::string(b));
      if (!second) fail("it has {} but no {}.", in_quotes(name), in_quotes(stem + std::string(b)));
      LowRankUpdate update = make_update(in_model(stem), first.mapped(), second.mapped(), scaling);
      update.is_transposed = is_embedding;
      changes[in_model(stem) + ".weight"].update = std::move(update);
    }
  }
  for (const auto& [stored_name, tensor] : tensors) {
    std::string name = in_model(stored_name);
    const bool is_base = cut_out(name, ".base_layer") || cut_out(name, ".original_module");
    cut_out(name, ".modules_to_save");
    (is_base ? changes[name].base : changes[name].trained) = tensor;
  }
  return changes;
}

Path fetch_adapter_weights(const Location& location) {
  if (const std::optional<Path> file = find_file(location, kAdapterWeights)) return *file;
  if (location.repo && location.repo->is_offline()) return location.repo->fetch(kAdapterWeights);
  fail("{}: it has no {}. To convert an adapter_model.bin, load it with peft and save it again.",
       location.name(), kAdapterWeights);
}

}  // namespace

Adapter read_adapter(const Location& location) {
  const AdapterConfig config = read_adapter_config(location);
  const Scaling scaling = with_error_context(config.place, [&] {
    refuse_variants(config.json);
    return read_scaling(config.json);
  });
  const Path file = fetch_adapter_weights(location);
  return with_error_context(file.string(), [&] {
    Adapter adapter{file, sort_tensors(open_safetensors(file), scaling)};
    if (adapter.changes.empty()) fail("it holds no tensors, so it would change nothing.");
    return adapter;
  });
}

Location find_base_model(const Location& adapter) {
  const AdapterConfig config = read_adapter_config(adapter);
  try {
    const std::string& name = config.json.at("base_model_name_or_path").text("it");
    Location base = find_location(name);
    const auto* revision = config.json["revision"].get_if<std::string>();
    if (base.repo && revision) base.repo->set_revision(*revision);
    return base;
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    fail("{}: base_model_name_or_path: {}{} Give the base model, with this as its [[adapter]].",
         config.place, cause, cause.ends_with('.') ? "" : ".");
  }
}

}  // namespace tinyfuse

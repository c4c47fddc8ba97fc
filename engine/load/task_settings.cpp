// Reads the files of sentence-transformers. What they ask for and we lack is kept as a reason to
// refuse texts, and not thrown, since the model may be wanted only for its hidden states.
#include "engine/load/task_settings.h"

#include <algorithm>
#include <map>

#include "engine/load/manifest.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

constexpr const char* kModules = "modules.json";

void set_member(Json& object, const std::string& key, Json value) {
  if (!object.get_if<Json::Object>()) object = {Json::Object()};
  auto& members = std::get<Json::Object>(object.value);
  std::erase_if(members, [&](const Json::Member& member) { return member.key == key; });
  members.emplace_back(key, std::move(value));
}

// JSON's null if there is no such file.
Json read_settings_file(const Location& location, const std::string& name) {
  if (!is_inside_folder(name)) fail("{} names a file outside the checkpoint", kModules);
  const std::optional<Path> file = find_file(location, name);
  if (!file) return {};
  return with_error_context(name, [&] { return parse_json(read_text_file(*file)); });
}

bool is_set(const Json& json, const char* key) {
  return !json[key].is_null() && json[key].flag(key);
}

std::string pooling_mode(const Json& pooling) {
  constexpr std::array<std::pair<const char*, const char*>, 6> kFlags = {
      {{"pooling_mode_cls_token", "cls"},
       {"pooling_mode_max_tokens", "max"},
       {"pooling_mode_mean_tokens", "mean"},
       {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
       {"pooling_mode_weightedmean_tokens", "weightedmean"},
       {"pooling_mode_lasttoken", "lasttoken"}}};
  Names modes = pooling.names_at("pooling_mode");
  for (const auto& [flag, mode] : kFlags) {
    if (!pooling.find("pooling_mode") && is_set(pooling, flag)) modes.emplace_back(mode);
  }
  if (modes.size() > 1) fail("it joins the poolings {}", list_in_quotes(modes));
  if (modes.empty()) return "mean";
  if (std::ranges::none_of(kFlags, [&](const auto& known) { return known.second == modes[0]; }))
    fail("its pooling {} is unknown", in_quotes(modes[0]));
  return modes[0];
}

// A Transformer, and then perhaps Pooling and Normalize.
void read_modules(const Location& location, const Json::List& modules, Json& settings) {
  constexpr std::array<std::string_view, 3> kKinds = {".Transformer", ".Pooling", ".Normalize"};
  for (size_t i = 0; i < modules.size(); ++i) {
    const std::string& type = modules[i].at("type").text("a module's \"type\"");
    if (i >= kKinds.size() || !type.starts_with("sentence_transformers.") ||
        !type.ends_with(kKinds[i]))
      fail("its {} has the module {}", kModules, in_quotes(type));
    const std::string& path = modules[i].at("path").text("a module's \"path\"");
    if (i == 0 && !path.empty()) fail("its transformer is in the folder {}", in_quotes(path));
    if (i == 2) set_member(settings, "normalize", {true});
    if (i != 1) continue;
    const Json pooling = read_settings_file(location, path + "/config.json");
    if (pooling.is_null()) fail("its {}/config.json is missing", path);
    set_member(settings, "pooling", {pooling_mode(pooling)});
    set_member(settings, "include_prompt", pooling["include_prompt"]);
  }
}

Json read_transformer_file(const Location& location) {
  for (const char* family :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    Json file = read_settings_file(location, fmt::format("sentence_{}_config.json", family));
    if (!file.is_null()) return file;
  }
  return {Json::Object()};
}

// Any setting that is not known to be followed or harmless may change the result.
void check_transformer_settings(const Json& object, const std::string& outer = "") {
  static const Names kHarmless = {"max_seq_length",      "do_lower_case", "unpad_inputs",
                                  "trust_remote_code",   "dtype",         "torch_dtype",
                                  "attn_implementation", "padding_side"};
  static const std::map<std::string, Names> kUsual = {
      {"transformer_task", {"feature-extraction", "sequence-classification"}},
      {"module_output_name", {"token_embeddings", "scores"}},
      {"modality_config.text.method", {"forward"}},
      {"modality_config.text.method_output_name", {"last_hidden_state", "logits"}}};
  for (const auto& [key, value] : object.object("sentence_bert_config.json")) {
    const std::string name = outer + key;
    const auto* text = value.get_if<std::string>();
    const bool is_usual =
        text && kUsual.contains(name) && std::ranges::count(kUsual.at(name), *text) > 0;
    const bool is_followed = outer.empty() || (key != "max_seq_length" && key != "do_lower_case");
    if (value.is_null() || is_usual || (is_followed && std::ranges::count(kHarmless, key) > 0))
      continue;
    if (!value.get_if<Json::Object>())
      fail("its transformer sets {} to {:.60}", in_quotes(name), to_line(value));
    check_transformer_settings(value, name + ".");
  }
}

// What can be followed is read first, since the user may override what cannot.
void read_sentence_files(const Location& location, Json& settings) {
  const Json transformer = read_transformer_file(location);
  const Json model = read_settings_file(location, "config_sentence_transformers.json");
  const auto copy = [&](const Json& from, const char* key) {
    if (!from[key].is_null()) set_member(settings, key, from[key]);
  };
  for (const char* key : {"max_seq_length", "do_lower_case"}) copy(transformer, key);
  for (const char* key : {"truncate_dim", "activation_fn"}) copy(model, key);
  std::string prompt;
  if (const Json& name = model["default_prompt_name"]; !name.is_null()) {
    prompt = model.at("prompts").at(name.text("default_prompt_name")).text("a prompt");
    set_member(settings, "prompt", {prompt});
  }
  read_modules(location, read_settings_file(location, kModules).list(kModules), settings);
  check_transformer_settings(transformer);
  if (settings["pooling"].is_null() &&
      to_line(transformer["transformer_task"]) != R"("sequence-classification")")
    fail("its {} has no Pooling", kModules);
  if (!prompt.empty() && !settings["include_prompt"].is_null() &&
      !is_set(settings, "include_prompt"))
    fail("it leaves its default prompt out of the pooling");
}

}  // namespace

TaskConfig add_task_settings(const std::string& config, const Location& location) {
  Json json = parse_json(config);
  std::string unknown;
  bool has_modules = false;
  try {
    has_modules = find_file(location, kModules).has_value();
    if (!has_modules && location.repo && location.repo->is_offline() &&
        !location.repo->is_known_to_lack(kModules))
      unknown = "the hub is offline";
  } catch (const Error& error) {
    unknown = error.what();
  }
  if (!has_modules) return {config, unknown};
  Json settings = json[kSentenceSettings];
  try {
    read_sentence_files(location, settings);
  } catch (const Error& error) {
    set_member(
        settings, "unsupported",
        {fmt::format("its sentence-transformers files cannot be followed: {}", error.what())});
  }
  set_member(json, kSentenceSettings, std::move(settings));
  return {to_string(json)};
}

std::string refusing_texts(const std::string& config, const std::string& reason) {
  Json json = parse_json(config);
  Json settings = json[kSentenceSettings];
  set_member(settings, "unsupported", {reason});
  set_member(json, kSentenceSettings, std::move(settings));
  return to_string(json);
}

std::string why_texts_are_refused(const GraphSource& source) {
  if (source.config.empty() ||
      source.settings.contains(fmt::format("{}.pooling", kSentenceSettings)))
    return "";
  const Json config = parse_json(source.config);
  const auto* reason = config[kSentenceSettings]["unsupported"].get_if<std::string>();
  return reason ? *reason : "";
}

}  // namespace tinyfuse

// Reads the "model_type", "config", "let" and "require" parts of a graph.
#include "ir/read/read_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/read/read_limits.h"
#include "support/error.h"
#include "support/json.h"
#include "support/work.h"

namespace tinyfuse::reader {
namespace {

// "a.b" is the key b of the object under a.
const Json* find_nested(const Json& json, std::string_view key) {
  if (const auto* members = json.get_if<Json::Object>()) count_work(std::ssize(*members) / 16);
  const size_t dot = key.find('.');
  const Json* member = json.find(key.substr(0, dot));
  if (member == nullptr || dot == std::string::npos) return member;
  return find_nested(*member, key.substr(dot + 1));
}

// One value, or a list of them. An object gives the list of its keys.
Value given_value(const Json& json, const std::string& what) {
  if (const auto* object = json.get_if<Json::Object>())
    return given_value(json_of(keys_of(*object)), what);
  const auto* list = json.get_if<Json::List>();
  if (list == nullptr) return literal_value(json, what);
  count_work(4 * std::ssize(*list));
  Items items;
  for (const Json& item : *list)
    items.values.push_back(literal_value(item, "each item of " + what));
  return std::make_shared<const Items>(std::move(items));
}

// A value must be of the kind of its default. Null goes with every kind.
Value like_default(const Value& value, const Value& fallback, const std::string& what) {
  if (std::holds_alternative<std::monostate>(value)) return value;
  if (std::holds_alternative<bool>(fallback)) return to_bool(value, what);
  if (std::holds_alternative<int64_t>(fallback)) return to_integer(value, what);
  if (std::holds_alternative<double>(fallback)) return to_number(value, what);
  if (std::holds_alternative<std::string>(fallback) && value.index() != fallback.index()) {
    fail("{} must be a string, not {}.", what, describe(value));
  }
  return value;
}

// A setting is JSON, except that a string needs no quotes.
Value parse_setting(const std::string& text) {
  try {
    return given_value(parse_json(text), "");
  } catch (const Error&) {
    return text;
  }
}

Json parse_checkpoint_config(const Json& graph, const std::string& text) {
  if (text.empty()) return {};
  Json config = parse_json(text);
  config.object("the file");
  if (graph.find("model_type") && config.find("model_type")) {
    const Names served = graph.names_at("model_type");
    const std::string& type = config.at("model_type").text("\"model_type\"");
    if (std::find(served.begin(), served.end(), type) == served.end()) {
      fail("its model_type is {}, but this graph is for {}. Use a graph for that model type.",
           in_quotes(type), fmt::join(served, ", "));
    }
  }
  return config;
}

void check_requirement(const std::string& condition, const std::string& reason,
                       const Values& values) {
  std::set<std::string> used;
  const Value met = evaluate_expression(condition, [&](const std::string& name) {
    const Value& value = look_up(values, name);
    used.insert(fmt::format("{} = {}", name, describe(value)));
    return value;
  });
  if (!to_bool(met, "the requirement " + in_quotes(condition))) {
    fail("the config {} is not supported: {} (the graph requires {}).", fmt::join(used, ", "),
         reason, in_quotes(condition));
  }
}

// Finds keys in a config.json: after each of "config_prefixes", and under each name that a
// "first_of" gives to an object.
class Spellings {
 public:
  Spellings(const WholeGraph& graph, const Json& config)
      : config_(config), prefixes_(graph.json.names_at("config_prefixes")) {
    if (prefixes_.empty()) prefixes_ = {""};
    for (const Json::Member& member : graph.json.object_at("config")) {
      if (!member.value.get_if<Json::Object>()) continue;
      graph.in_file_of("config", member.key, [&] {
        with_error_context("config " + in_quotes(member.key), [&] {
          check_identifier(member.key);
          check_keys(member.value, "it", {"first_of"});
          add_object(member.key, member.value.at("first_of").names("\"first_of\""));
        });
      });
    }
  }

  const Json* find(const std::string& key) const {
    for (const std::string& prefix : prefixes_) {
      count_work(8);
      if (const Json* given = find_nested(config_, prefix + key)) return given;
    }
    return nullptr;
  }

  // The name itself, and then its others, starting with the one that the checkpoint uses.
  Names all_of(const std::string& name) const {
    Names names = {name};
    const size_t dot = name.find('.');
    const auto object = objects_.find(name.substr(0, dot));
    if (dot == std::string::npos || object == objects_.end()) return names;
    for (const std::string& other : object->second) {
      count_work(8 + std::ssize(other) / 8);
      names.push_back(other + name.substr(dot));
    }
    return names;
  }

  std::string in_checkpoint(const std::string& name) const {
    const Names names = all_of(name);
    return names[names.size() > 1 ? 1 : 0];
  }

  bool is_another_name(const std::string& name, const Values& values) const {
    return std::ranges::any_of(values, [&](const auto& value) {
      return std::ranges::count(all_of(value.first), name) > 0;
    });
  }

 private:
  void add_object(const std::string& name, Names others) {
    if (others.empty()) fail("\"first_of\" is empty. Name a key.");
    const auto used = std::ranges::find_if(others, [&](const std::string& key) {
      const Json* given = find(key);
      return given && !given->is_null() && !given->object(key + " in config.json").empty();
    });
    if (used != others.end()) std::iter_swap(others.begin(), used);
    objects_[name] = std::move(others);
  }

  const Json& config_;
  Names prefixes_;
  std::map<std::string, Names> objects_;
};

// Adds each `let` to the values, after those that it names.
class Lets {
 public:
  Lets(const WholeGraph& graph, Values& values) : graph_(graph), values_(values) {}

  void settle_all() {
    for (const Json::Member& let : graph_.json.object_at("let")) {
      in_context(let.key, [&] {
        check_identifier(let.key);
        if (values_.contains(let.key)) fail("a config value has this name. Rename one of them.");
      });
      written_[let.key] = &let.value;
    }
    for (const Json::Member& let : graph_.json.object_at("let")) settle(let.key);
  }

 private:
  void in_context(const std::string& name, const std::function<void()>& work) const {
    graph_.in_file_of("let", name, [&] { with_error_context("let " + in_quotes(name), work); });
  }

  void settle(const std::string& name) {
    if (values_.contains(name) || !written_.contains(name)) return;
    const Json& json = *written_.at(name);
    Names needed;
    in_context(name, [&] {
      if (const auto first = std::ranges::find(waiting_, name); first != waiting_.end())
        fail("it depends on itself: {} -> {}.", fmt::join(first, waiting_.end(), " -> "), name);
      if (waiting_.size() == kMaxDepth)
        fail("lets use later ones deeper than the limit of {}. Reorder them.", kMaxDepth);
      if (const auto* text = json.get_if<std::string>()) needed = names_in_expression(*text);
    });
    waiting_.push_back(name);
    for (const std::string& other : needed) settle(other);
    waiting_.pop_back();
    const Lookup lookup = [&](const std::string& other) { return look_up(values_, other); };
    in_context(name, [&] { values_.emplace(name, value_of(json, "it", lookup)); });
  }

  const WholeGraph& graph_;
  Values& values_;
  std::map<std::string, const Json*> written_;
  Names waiting_;
};

}  // namespace

const Value& look_up(const Values& values, const std::string& name) {
  const auto found = values.find(name);
  if (found == values.end()) {
    fail("unknown name {}. {}", in_quotes(name), suggest(name, keys_of(values)));
  }
  return found->second;
}

Values read_config(const WholeGraph& graph, const GraphSource& source) {
  const Json config = with_error_context(
      "config.json", [&] { return parse_checkpoint_config(graph.json, source.config); });
  const Spellings spellings(graph, config);
  Values values;
  std::set<std::string> settings_used;
  for (const Json::Member& member : graph.json.object_at("config")) {
    const std::string& name = member.key;
    if (member.value.get_if<Json::Object>()) continue;
    const Value fallback = graph.in_file_of("config", name, [&] {
      check_identifier(name, /*allow_dots=*/true);
      return literal_value(member.value, "the default of " + name);
    });
    for (const std::string& spelled : spellings.all_of(name)) {
      if (!source.settings.contains(spelled) || values.contains(name)) continue;
      const Value setting = parse_setting(source.settings.at(spelled));
      values[name] = like_default(setting, fallback, phrase("[[set={}]]", spelled));
      settings_used.insert(spelled);
    }
    if (values.contains(name)) continue;
    const std::string key = spellings.in_checkpoint(name);
    const std::string what = key + " in config.json";
    const Json* given = spellings.find(key);
    values[name] = given ? like_default(given_value(*given, what), fallback, what) : fallback;
  }
  for (const auto& [name, setting] : source.settings) {
    if (settings_used.contains(name)) continue;
    if (spellings.is_another_name(name, values))
      fail("[[set={}]]: that value is set under another of its names too. Give one.", name);
    fail("[[set={}]]: the graph has no such config value. {}", name,
         suggest(name, keys_of(values)));
  }
  Lets(graph, values).settle_all();
  for (const Json::Member& member : graph.json.object_at("require")) {
    graph.in_file_of("require", member.key, [&] {
      check_requirement(member.key, member.value.text("the reason for a requirement"), values);
    });
  }
  return values;
}

}  // namespace tinyfuse::reader

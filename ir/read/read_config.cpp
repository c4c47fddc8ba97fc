// Reads the "model_type", "config", "let" and "require" parts of a graph.
#include "ir/read/read_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "support/error.h"
#include "support/json.h"

namespace tinyfuse::reader {
namespace {

// "a.b" is the key b of the object under a.
const Json* find_nested(const Json& json, std::string_view key) {
  const size_t dot = key.find('.');
  const Json* member = json.find(key.substr(0, dot));
  if (member == nullptr || dot == std::string::npos) return member;
  return find_nested(*member, key.substr(dot + 1));
}

// One value, or a list of them.
Value given_value(const Json& json, const std::string& what) {
  const auto* list = json.get_if<Json::List>();
  if (list == nullptr) return literal_value(json, what);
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

}  // namespace

const Value& look_up(const Values& values, const std::string& name) {
  const auto found = values.find(name);
  if (found == values.end()) {
    fail("unknown name {}. {}", in_quotes(name), suggest(name, keys_of(values)));
  }
  return found->second;
}

Values read_config(const Json& graph, const GraphSource& source) {
  const Json config = with_error_context(
      "config.json", [&] { return parse_checkpoint_config(graph, source.config); });
  Values values;
  for (const auto& [name, written] : graph.object_at("config")) {
    check_identifier(name, /*allow_dots=*/true);
    const Value fallback = literal_value(written, "the default of " + name);
    if (source.settings.contains(name)) {
      const Value setting = parse_setting(source.settings.at(name));
      values[name] = like_default(setting, fallback, phrase("[[set={}]]", name));
    } else if (const Json* given = find_nested(config, name)) {
      const std::string what = name + " in config.json";
      values[name] = like_default(given_value(*given, what), fallback, what);
    } else {
      values[name] = fallback;
    }
  }
  for (const auto& setting : source.settings) {
    if (values.contains(setting.first)) continue;
    fail("[[set={}]]: the graph has no such config value. {}", setting.first,
         suggest(setting.first, keys_of(values)));
  }
  const Lookup lookup = [&](const std::string& name) { return look_up(values, name); };
  for (const auto& member : graph.object_at("let")) {
    with_error_context("let " + in_quotes(member.key), [&] {
      check_identifier(member.key);
      if (values.contains(member.key)) fail("a config value has this name. Rename one of them.");
      values.emplace(member.key, value_of(member.value, "it", lookup));
    });
  }
  for (const auto& [condition, reason] : graph.object_at("require")) {
    check_requirement(condition, reason.text("the reason for a requirement"), values);
  }
  return values;
}

}  // namespace tinyfuse::reader

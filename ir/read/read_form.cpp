// Checks a graph file's form in one walk, which expands no function or repeat.
#include "ir/read/read_form.h"

#include <algorithm>

#include "ir/read/read_limits.h"
#include "ir/read/read_ops.h"
#include "support/error.h"
#include "support/json.h"

namespace tinyfuse::reader {
namespace {

void check_lengths(const Json& json) {
  if (const auto* text = json.get_if<std::string>()) check_length(*text);
  if (const auto* list = json.get_if<Json::List>()) std::ranges::for_each(*list, check_lengths);
  if (const auto* object = json.get_if<Json::Object>()) {
    for (const auto& [key, value] : *object) {
      check_length(key);
      check_lengths(value);
    }
  }
}

void check_count(size_t count, size_t most, std::string_view what) {
  if (count > most) fail("{} {} are over the limit of {}.", count, what, most);
}

// Each member of the object under `key` is such a part.
void check_parts(const Json& json, std::string_view key, const std::string& part) {
  for (const Json::Member& member : json.object_at(key)) {
    with_error_context(part + " " + in_quotes(member.key),
                       [&] { check_keys(member.value, "it", keys_by_part().at(part)); });
  }
}

Names keys_of_call(const Json& function) {
  Names keys = {"op", "in", "out", "module"};
  const Names attributes = function.names_at("attributes");
  check_count(attributes.size(), kMaxAttributes, "attributes");
  for (const std::string& name : attributes) {
    check_identifier(name);
    if (std::ranges::count(keys, name) > 0)
      fail("the attribute {} is a key already. Rename it.", in_quotes(name));
    keys.push_back(name);
  }
  return keys;
}

class Checker {
 public:
  void check_file(const WholeGraph& graph) {
    const Json& file = graph.json;
    const auto each_function = [&](const auto& check) {
      for (const Json::Member& function : file.object_at("functions")) {
        graph.in_file_of("functions", function.key, [&] {
          with_error_context("function " + in_quotes(function.key), [&] { check(function); });
        });
      }
    };
    each_function(
        [&](const Json::Member& function) { keys_[function.key] = keys_of_call(function.value); });
    each_function([&](const Json::Member& function) {
      check_body(function.value);
      check_operand(function.value.at("return"));
    });
    check_body(file);
    if (const Json* task = file.find("task")) {
      with_error_context("\"task\"", [&] {
        check_keys(*task, "it", keys_by_part().at("task"));
        task->at("name").text("\"name\"");
        check_operand(task->at("return"));
      });
    }
  }

 private:
  // The "weights" and "nodes" of the file, a function or a repeat.
  void check_body(const Json& body) const {
    check_parts(body, "weights", "weight");
    int number = 0;
    for (const Json& node : body.list_at("nodes")) {
      const std::string out = with_error_context(fmt::format("node {}", ++number), [&] {
        node.object("it");
        return node.at("out").text("\"out\"");
      });
      check_node(node, "node " + in_quotes(out));
    }
  }

  void check_operand(const Json& json) const {
    if (!json.get_if<Json::Object>()) return;
    if (json.find("out"))
      fail("a node in place has no \"out\". Remove it, or move it to \"nodes\".");
    check_node(json, "a node in place");
  }

  void check_node(const Json& node, const std::string& place) const {
    const std::string op = with_error_context(place, [&] {
      const std::string& name = node.at("op").text("\"op\"");
      if (keys_.contains(name)) return name;
      fail("unknown op {}. {}", in_quotes(name), suggest(name, keys_of(keys_)));
    });
    with_error_context(fmt::format("{} ({})", place, op), [&] {
      check_keys(node, "a node", keys_.at(op), "attribute");
      for (const Json& operand : node.list_at("in")) check_operand(operand);
      // A function may have the name of either.
      if (keys_.at(op) == keys_by_op().at("repeat")) {
        check_body(node);
        check_operand(node.at("return"));
      } else if (keys_.at(op) == keys_by_op().at("choose")) {
        for (const Json::Member& each : node.object_at("cases")) check_operand(each.value);
        if (const Json* fallback = node.find("default")) check_operand(*fallback);
      }
    });
  }

  std::map<std::string, Names> keys_ = keys_by_op();  // and by function
};

}  // namespace

const std::map<std::string, Names>& keys_by_part() {
  static const std::map<std::string, Names> keys = {
      {"file",
       {"format", "inputs", "nodes", "outputs", "weights", "weight_prefixes", "ignored_weights",
        "symbols", "functions", "model_type", "config", "let", "require", "$schema", "import",
        "config_prefixes", "task"}},
      {"task", {"name", "return", "outputs"}},
      {"input", {"dtype", "shape"}},
      {"symbol", {"min", "max"}},
      {"weight", {"shape", "dtype", "aliases"}},
      {"function", {"in", "attributes", "weights", "nodes", "return"}}};
  return keys;
}

const std::map<std::string, Names>& keys_by_op() {
  static const std::map<std::string, Names> keys = [] {
    std::map<std::string, Names> all;
    for (const std::string& op : core_op_names()) all[op] = attributes_of(op);
    all["repeat"] = {"count", "as", "index", "weights", "nodes", "return", "module"};
    all["choose"] = {"on", "cases", "default"};
    for (auto& [op, names] : all) {
      names.insert(names.end(), {"op", "out"});
      if (op != "choose") names.emplace_back("in");
    }
    return all;
  }();
  return keys;
}

void check_imported_form(const Json& file) {
  check_format(file);
  check_lengths(file);
  const Names keys = {"format",  "$schema",   "import",          "config", "let",
                      "require", "functions", "ignored_weights", "task"};
  for (const Json::Member& member : file.object("the file")) {
    const auto is_in = [&](const Names& names) {
      return std::ranges::count(names, member.key) > 0;
    };
    if (!is_in(keys) && is_in(keys_by_part().at("file")))
      fail("an imported file cannot hold {}. Move it to the graph.", in_quotes(member.key));
  }
  check_keys(file, "the file", keys);
  for (const char* section : {"config", "let", "require"}) file.object_at(section);
  file.names_at("ignored_weights");
  check_parts(file, "functions", "function");
}

void check_form(const WholeGraph& graph) {
  const Json& file = graph.json;
  check_format(file);
  check_lengths(file);
  check_keys(file, "the file", keys_by_part().at("file"));
  check_count(file.object_at("config").size(), kMaxDeclared, "config values");
  check_count(file.object_at("symbols").size(), kMaxDeclared, "symbols");
  check_parts(file, "inputs", "input");
  check_parts(file, "symbols", "symbol");
  check_parts(file, "functions", "function");
  Checker().check_file(graph);
}

}  // namespace tinyfuse::reader

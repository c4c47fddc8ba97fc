// Reads a graph file from the top: its config, inputs, task and outputs. expand.cpp has its nodes.
#include "ir/read/read_graph.h"

#include <algorithm>
#include <set>

#include "ir/bind.h"
#include "ir/read/expand.h"
#include "ir/read/read_config.h"
#include "ir/read/read_form.h"
#include "ir/read/read_limits.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"
#include "support/work.h"

namespace tinyfuse {
namespace reader {
namespace {

bool are_inputs_of_texts(const std::vector<Declared>& inputs) {
  return !inputs.empty() && std::ranges::all_of(inputs, [&](const Declared& input) {
    const Shape& shape = input.type.shape;
    const bool is_known = input.name == kMaskInput || input.name == kTypesInput;
    return (&input == inputs.data()) != is_known && !is_float(input.type.dtype) &&
           shape.size() == 2 && shape == inputs[0].type.shape && shape[0] != shape[1] &&
           std::ranges::all_of(shape, is_symbol);
  });
}

class Reader : Expander {
 public:
  explicit Reader(const GraphSource& source) : Expander(source.name), source_(source) {}

  LoadedGraph read() {
    std::optional<std::string> whole_text;
    try {
      const WorkLimit limit(kMaxSteps);
      read_file();
      if (whole_.had_imports) {
        whole_text = to_string(file_) + "\n";
        check_file_size(whole_text->size(), kLargestJsonFile);
      }
    } catch (const Error& error) {
      fail("{}: {}", place(), error.what());
    }
    verify(builder_.graph);
    return {std::move(builder_.graph),   std::move(weight_names_),
            std::move(ignored_weights_), file_.find("model_type") != nullptr,
            std::move(whole_text),       task_,
            std::move(why_no_task_),     whole_.on_disk};
  }

 private:
  void read_file() {
    whole_ = read_with_imports(source_);
    check_form(whole_);
    globals_ = read_config(whole_, source_);
    if (const Json* prefixes = file_.find("weight_prefixes")) {
      prefixes_ = prefixes->names("\"weight_prefixes\"");
      if (prefixes_.empty()) fail("\"weight_prefixes\" is empty. Leave it out.");
    }
    if (const Json* patterns = file_.find("ignored_weights")) read_ignored_weights(*patterns);
    for (const auto& [name, function] : file_.object_at("functions")) functions_[name] = &function;
    Scope scope;
    read_inputs(scope);
    read_body(file_, scope);
    if (const Json* task = file_.find("task")) read_task(*task, scope);
    read_outputs(task_ && task_->gives_outputs ? file_["task"] : file_, scope);
  }

  void read_ignored_weights(const Json& patterns) {
    Names& ignored = ignored_weights_.emplace();
    for (const std::string& pattern : patterns.names("\"ignored_weights\"")) {
      for (const std::string& prefix : prefixes_)
        count_name(ignored.emplace_back(prefix + pattern));
    }
  }

  Size declare_symbol(const std::string& name) {
    check_identifier(name);
    const Json* symbols = file_.find("symbols");
    const Json* bounds = symbols ? symbols->find(name) : nullptr;
    if (bounds == nullptr) return Size::symbol(name);
    enter("symbol " + in_quotes(name));
    const auto bound = [&](const std::string& key, int64_t fallback) {
      const Json* written = bounds->find(key);
      if (written == nullptr) return fallback;
      return to_integer(value_of(*written, key, lookup_in(Scope{})), in_quotes(key));
    };
    const int64_t low = bound("min", 0);
    const int64_t high = std::min(bound("max", kLargestSize), kLargestSize);
    if (low < 0 || low > high) fail("the bounds {} and {} break 0 <= min <= max.", low, high);
    leave();
    return Size::symbol(name, low, high);
  }

  void read_inputs(Scope& scope) {
    Values symbols;
    const Lookup declaring = [&](const std::string& name) {
      if (!globals_.contains(name)) symbols[name] = globals_[name] = declare_symbol(name);
      if (symbols.size() > kMaxDeclared)
        fail("the symbols are over the limit of {}.", kMaxDeclared);
      return globals_.at(name);
    };
    for (const auto& [name, input] : file_.object_at("inputs")) {
      enter("input " + in_quotes(name));
      check_public_name(name);
      const NodeId node = add_leaf(Op::input, name,
                                   {read_dtype(input.at("dtype"), lookup_in(scope)),
                                    read_shape(input.at("shape"), declaring)});
      scope.tensors[name] = {node};
      leave();
    }
    for (const auto& bounds : file_.object_at("symbols")) {
      if (symbols.contains(bounds.key)) continue;
      fail("the symbol {} has bounds, but is in no input's shape. {}", in_quotes(bounds.key),
           suggest(bounds.key, keys_of(symbols)));
    }
    check_solvable(inputs_of(builder_.graph));
  }

  void read_task(const Json& task, const Scope& scope) {
    enter("\"task\"");
    const Names kinds = {"embed", "classify", "classify_tokens"};
    const std::string& written = task.at("name").text("\"name\"");
    const bool is_bare = std::ranges::count(kinds, written) > 0;
    const Value name = is_bare ? Value(written) : evaluate_expression(written, lookup_in(scope));
    if (std::holds_alternative<std::monostate>(name)) return leave();
    const auto* text = std::get_if<std::string>(&name);
    const auto kind = text ? std::ranges::find(kinds, *text) : kinds.end();
    if (kind == kinds.end())
      fail("its name is {}, but must be null or one of {}.", describe(name), list_in_quotes(kinds));
    // An imported task is no reason to refuse a graph that has more inputs.
    const std::vector<Declared> inputs = inputs_of(builder_.graph);
    if (!are_inputs_of_texts(inputs)) {
      why_no_task_ = fmt::format(
          "a graph's task takes token ids, and then perhaps \"{}\" and \"{}\". Each must be an "
          "integer [batch, tokens], with a symbol for both sizes.",
          kMaskInput, kTypesInput);
      return leave();
    }
    const Operand result = operand(task.at("return"), {*text, ""}, scope);
    task_ = {static_cast<Task>(kind - kinds.begin()),
             Call{builder_, file_, lookup_in(scope), place(), {result}}.tensor(0),
             task.find("outputs") != nullptr};
    const TensorType& type = builder_[task_->result].type;
    const int leading = task_->kind == Task::classify_tokens ? 2 : 1;
    if (!is_float(type.dtype) || type.rank() != leading + 1 || type.shape.back().constant() < 1 ||
        !std::equal(type.shape.begin(), type.shape.end() - 1, inputs[0].type.shape.begin())) {
      fail(
          "it gives {}, but must give floats of a fixed number for each {} of the first input, "
          "[batch, tokens].",
          to_string(type), leading == 1 ? "row" : "token");
    }
    leave();
  }

  void read_outputs(const Json& owner, const Scope& scope) {
    if (owner.at("outputs").list("\"outputs\"").empty())
      fail("\"outputs\" is empty. Name a value.");
    std::set<std::string> seen;
    for (const std::string& name : owner.at("outputs").names("\"outputs\"")) {
      enter("output " + in_quotes(name));
      check_public_name(name);
      const std::optional<Operand> value = find_tensor(name, scope);
      if (!value) fail("no value has this name. {}", suggest(name, tensor_names(scope)));
      builder_.name = name;
      const NodeId node = Call{builder_, file_, lookup_in(scope), place(), {*value}}.tensor(0);
      if (!seen.insert(name).second) fail("it is listed twice. Remove one.");
      builder_.graph.outputs.push_back({name, node});
      count_new_nodes();
      leave();
    }
  }

  const GraphSource& source_;
  const Json& file_ = whole_.json;
  std::optional<Names> ignored_weights_;
  std::optional<TaskResult> task_;
  std::string why_no_task_;
};

}  // namespace
}  // namespace reader

LoadedGraph read_graph(const GraphSource& source) { return reader::Reader(source).read(); }

std::vector<std::string> model_types_of(const std::string& graph_text) {
  return parse_json(graph_text).names_at("model_type");
}

}  // namespace tinyfuse

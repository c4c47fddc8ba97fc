// Walks a graph file: declares its inputs and weights, and expands functions, repeats and choices.
#include "ir/read/read_graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/bind.h"
#include "ir/read/read_config.h"
#include "ir/read/read_form.h"
#include "ir/read/read_limits.h"
#include "ir/read/read_ops.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"
#include "support/work.h"

namespace tinyfuse {
namespace reader {
namespace {

// Where a node stands: in the names of values, and in the names of a checkpoint's weights.
struct Position {
  std::string name;
  std::string module;
};

// The names that a list of nodes defines.
struct Scope {
  const Scope* outer = nullptr;  // of a repeat; a function sees no outer names
  Position position;
  std::map<std::string, Operand> tensors;
  std::map<std::string, const Json*> weights;  // each becomes a node when it is first used
  Values values;
  const Json* body = nullptr;  // whose nodes these are
  const Json* call = nullptr;  // of a function, the node that calls it
  const Scope* caller = nullptr;
};

std::string joined(const std::string& outer, const std::string& inner) {
  std::string name = outer.empty() || inner.empty() ? outer + inner : outer + "." + inner;
  check_length(name);
  return name;
}

// What the calls wrote for an attribute, which is likely a config key that the user knows.
std::string as_called(const std::string& name, const Scope& scope) {
  if (scope.call == nullptr || !scope.values.contains(name)) return name;
  const auto* written = scope.call->at(name).get_if<std::string>();
  return written ? as_called(*written, *scope.caller) : name;
}

// The work of defining, copying or looking up a name.
void count_name(std::string_view name) { count_work(12 + std::ssize(name) / 8); }

// Each 8 bytes that a node keeps count as a step, so that one limit bounds both time and memory.
void count_memory(const Node& node) {
  size_t bytes = sizeof(Node) + node.name.size() + node.viewed.size();
  for (const auto* sizes : {&node.shape(), &node.map}) {
    for (const Size& size : *sizes) {
      for (const Size::Term& term : size.terms()) {
        bytes += 2 * (sizeof(size) + sizeof(term));  // with what the allocator adds
        for (const auto& atom : term.factors)
          bytes +=
              atom->kind == Atom::Kind::symbol ? sizeof(atom) : sizeof(Atom) + atom->text.size();
      }
    }
  }
  count_work(static_cast<int64_t>(bytes / 8));
}

void check_public_name(const std::string& name) {
  if (name.starts_with('$')) fail("a name that starts with $ is reserved. Choose another.");
}

void append(Names& names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
}

bool are_inputs_of_texts(const std::vector<Declared>& inputs) {
  return !inputs.empty() && std::ranges::all_of(inputs, [&](const Declared& input) {
    const Shape& shape = input.type.shape;
    const bool is_known = input.name == kMaskInput || input.name == kTypesInput;
    return (&input == inputs.data()) != is_known && !is_float(input.type.dtype) &&
           shape.size() == 2 && shape == inputs[0].type.shape && shape[0] != shape[1] &&
           std::ranges::all_of(shape, is_symbol);
  });
}

class Reader {
 public:
  explicit Reader(const GraphSource& source) : source_(source) {}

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
  std::string place() const {
    return places_.empty() ? source_.name : source_.name + ": " + places_.back();
  }

  // An Error leaves the stack as it is, so that read() can name the innermost place.
  void enter(std::string place) {
    if (places_.size() == kMaxDepth) {
      fail("calls nest deeper than the limit of {}. Does a function call itself?", kMaxDepth);
    }
    count_name(place);
    places_.push_back(imported_.empty() ? std::move(place) : imported_ + ": " + place);
  }
  void leave() { places_.pop_back(); }

  // Also drops each new requirement that an earlier node has.
  void count_new_nodes() {
    Graph& graph = builder_.graph;
    if (graph.size() > kMaxNodes) fail("the graph expands past the limit of {} nodes.", kMaxNodes);
    for (; counted_ < graph.size(); ++counted_) count_memory(graph[counted_]);
    for (size_t k = required_.size(); k < graph.requirements.size(); ++k) {
      Requirement added = std::move(graph.requirements[k]);
      if (required_.insert(added.nonnegative).second)
        graph.requirements[required_.size() - 1] = std::move(added);
    }
    graph.requirements.resize(required_.size());
  }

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

  NodeId add_leaf(Op op, const std::string& name, const TensorType& type) {
    check_limits(type);
    for (const Size& size : type.shape) {
      if (range_of(size).max >= 0) continue;
      fail("the size {} is negative.{}", to_string(size),
           op == Op::input ? " For a size that varies, write a name such as \"rows\"." : "");
    }
    builder_.source_op = name_of(op);
    leaves_[name] = builder_.leaf(op, name, type);
    count_new_nodes();
    return leaves_[name];
  }

  // Two uses of one name in the checkpoint are one node.
  NodeId weight(const std::string& key, const Json& json, const Scope& scope) {
    const std::string name = joined(scope.position.module, key);
    enter("weight " + in_quotes(name));
    check_public_name(name);
    const Json* dtype = json.find("dtype");
    const TensorType type = {dtype ? read_dtype(*dtype, lookup_in(scope)) : DType::f32,
                             read_shape(json.at("shape"), lookup_in(scope))};
    if (!is_static(type.shape)) fail("its shape {} cannot hold a symbol.", to_string(type.shape));
    if (!leaves_.contains(name)) {
      add_leaf(Op::weight, name, type);
      Names keys = {key};
      append(keys, json.names_at("aliases"));
      for (const std::string& alias : keys) {
        for (const std::string& prefix : prefixes_) {
          weight_names_[name].push_back(prefix + joined(scope.position.module, alias));
          count_name(weight_names_[name].back());
        }
      }
    }
    const Node& leaf = builder_[leaves_.at(name)];
    if (leaf.op != Op::weight || leaf.type != type) {
      fail("it is {}, but the name is taken by the {} {}. Rename one of them.", to_string(type),
           name_of(leaf.op), to_string(leaf.type));
    }
    leave();
    return leaves_.at(name);
  }

  Values visible_values(const Scope& scope) const {
    Values values = scope.outer ? visible_values(*scope.outer) : globals_;
    for (const auto& [name, value] : scope.values) values[name] = value;
    return values;
  }

  const Value* find_value(const std::string& name, const Scope& scope) const {
    if (scope.values.contains(name)) return &scope.values.at(name);
    if (scope.outer) return find_value(name, *scope.outer);
    return globals_.contains(name) ? &globals_.at(name) : nullptr;
  }

  Lookup lookup_in(const Scope& scope) const {
    return [this, &scope](const std::string& name) -> Value {
      const Value* value = find_value(name, scope);
      return value ? *value : look_up(visible_values(scope), name);
    };
  }

  static Names tensor_names(const Scope& scope) {
    Names names = keys_of(scope.tensors);
    append(names, keys_of(scope.weights));
    if (scope.outer) append(names, tensor_names(*scope.outer));
    return names;
  }

  std::optional<Operand> find_tensor(const std::string& name, const Scope& scope) {
    if (scope.tensors.contains(name)) return scope.tensors.at(name);
    if (scope.weights.contains(name)) return Operand{weight(name, *scope.weights.at(name), scope)};
    return scope.outer ? find_tensor(name, *scope.outer) : std::nullopt;
  }

  static void check_unused(const std::string& name, const Scope& scope) {
    if (scope.tensors.contains(name) || scope.weights.contains(name)) {
      fail("the name {} is already defined. Give each value its own.", in_quotes(name));
    }
  }

  // The "weights" and "nodes" of the file, a function or a repeat.
  void read_body(const Json& body, Scope& scope) {
    scope.body = &body;
    for (const auto& [name, weight] : body.object_at("weights")) {
      enter("weight " + in_quotes(joined(scope.position.module, name)));
      check_unused(name, scope);
      scope.weights[name] = &weight;
      leave();
    }
    for (const Json& node : body.list_at("nodes")) {
      const std::string& out = node.at("out").text("\"out\"");
      const Position position = {joined(scope.position.name, out),
                                 joined(scope.position.module, out)};
      enter("node " + in_quotes(position.name));
      check_unused(out, scope);
      leave();
      Operand result = expand(node, position, scope);
      scope.tensors[out] = std::move(result);
    }
  }

  // What to say of an operand that names nothing.
  std::string unknown(const std::string& name, const Scope& scope) const {
    const std::string start = "unknown value " + in_quotes(name);
    for (const Scope* each = &scope; each != nullptr; each = each->outer) {
      for (const Json& node : each->body->list_at("nodes")) {
        if (node.at("out").text("\"out\"") == name)
          return start + ": the node that defines it does not come before this one.";
      }
    }
    Names known = tensor_names(scope);
    append(known, keys_of(visible_values(scope)));
    return fmt::format("{}: nothing before this node defines it. {}", start, suggest(name, known));
  }

  // A name, a number, an expression, or a node in place, which stands at `position`.
  Operand operand(const Json& json, const Position& position, const Scope& scope) {
    const auto* name = json.get_if<std::string>();
    count_name(name ? std::string_view(*name) : "");
    if (json.get_if<Json::Object>()) {
      Operand result = expand(json, position, scope);
      result.name = fmt::format("the {}", json.at("op").text("\"op\""));
      return result;
    }
    if (std::optional<Operand> found = name ? find_tensor(*name, scope) : std::nullopt) {
      found->name = *name;
      return *found;
    }
    // A name may be any text, so only brackets and spaces suggest that an expression was meant.
    if (const std::optional<std::string> error = name ? find_syntax_error(*name) : std::nullopt) {
      if (name->find_first_of("() ") == std::string::npos) fail("{}", unknown(*name, scope));
      fail("{} As an expression: {}", unknown(*name, scope), *error);
    }
    const Value number = value_of(json, "an operand", [&](const std::string& part) {
      if (const Value* value = find_value(part, scope)) return *value;
      if (std::ranges::count(tensor_names(scope), part) == 0) fail("{}", unknown(part, scope));
      const auto spaces = std::ranges::count_if(*name, [](unsigned char c) { return c <= ' '; });
      const bool is_only_padded = part.size() + spaces == name->size();
      if (is_only_padded) fail("{}", unknown(*name, scope));
      fail("{} is a tensor, which an expression cannot use. Write a node.", in_quotes(part));
    });
    if (std::holds_alternative<std::monostate>(number) ||
        std::holds_alternative<std::string>(number) || std::holds_alternative<List>(number)) {
      fail("an operand must be a tensor or a number, but {} is {}.", name ? *name : "one",
           describe(number));
    }
    return {-1, number, describe(number)};
  }

  Operand expand(const Json& node, const Position& position, const Scope& scope) {
    const std::string& op = node.at("op").text("\"op\"");
    enter(fmt::format("node {} ({})", in_quotes(position.name), op));
    std::vector<Operand> operands;
    for (const Json& json : node.list_at("in")) operands.push_back(operand(json, position, scope));
    Operand result;
    if (functions_.contains(op)) {
      result = call_function(node, operands, position, scope);
    } else if (op == "repeat") {
      result = repeat(node, operands, position, scope);
    } else if (op == "choose") {
      result = choose(node, position, scope);
    } else {
      builder_.name = position.name;
      builder_.source_op = op;
      result.node =
          lower_core_op(op, {builder_, node, lookup_in(scope), place(), std::move(operands)});
      count_new_nodes();
    }
    leave();
    return result;
  }

  static Position inside(const Json& node, Position position, const Scope& scope) {
    if (const Json* module = node.find("module")) {
      position.module = joined(scope.position.module, module->text("\"module\""));
    }
    return position;
  }

  Operand call_function(const Json& node, const std::vector<Operand>& operands,
                        const Position& position, const Scope& scope) {
    const std::string& op = node.at("op").text("\"op\"");
    const Json& function = *functions_.at(op);
    const Names parameters = function.names_at("in");
    Scope inner{.position = inside(node, position, scope), .call = &node, .caller = &scope};
    for (const std::string& name : function.names_at("attributes")) {
      count_name(name);
      inner.values[name] = value_of(node.at(name), in_quotes(name), lookup_in(scope));
    }
    if (operands.size() != parameters.size()) {
      fail("it takes [{}], but \"in\" has {}.", fmt::join(parameters, ", "), operands.size());
    }
    for (size_t k = 0; k < operands.size(); ++k) {
      count_name(parameters[k]);
      check_unused(parameters[k], inner);
      inner.tensors[parameters[k]] = operands[k];
    }
    std::string caller = std::exchange(imported_, whole_.file_of("functions", op));
    read_body(function, inner);
    Operand result = operand(function.at("return"), inner.position, inner);
    imported_ = std::move(caller);
    return result;
  }

  Operand repeat(const Json& node, const std::vector<Operand>& operands, const Position& position,
                 const Scope& scope) {
    if (operands.size() != 1) fail("it takes 1 operand, but \"in\" has {}.", operands.size());
    const Json& written = node.at("count");
    const std::string what =
        written.get_if<std::string>() ? "the count " + to_string(written) : "the count";
    const int64_t count = to_integer(value_of(written, "\"count\"", lookup_in(scope)), what);
    if (count < 0 || count > kMaxRepeats)
      fail("{} is {}, outside the limits of 0 and {}.", what, count, kMaxRepeats);
    const Position base = inside(node, position, scope);
    const std::string& as = node.at("as").text("\"as\"");
    const std::string index = node.find("index") ? node.at("index").text("\"index\"") : "";
    if (node.find("index")) check_identifier(index);
    Operand carried = operands[0];
    for (int64_t k = 0; k < count; ++k) {
      const std::string number = std::to_string(k);
      Scope inner{&scope, {joined(base.name, number), joined(base.module, number)}};
      count_name(as + index);
      inner.tensors[as] = carried;
      if (!index.empty()) inner.values[index] = k;
      read_body(node, inner);
      carried = operand(node.at("return"), inner.position, inner);
    }
    return carried;
  }

  Operand choose(const Json& node, const Position& position, const Scope& scope) {
    const std::string& on = node.at("on").text("\"on\"");
    const Value value = evaluate_expression(on, lookup_in(scope));
    if (std::holds_alternative<Size>(value)) fail("\"on\" cannot depend on a symbol. Use where.");
    const auto* text = std::get_if<std::string>(&value);
    const Json* chosen = node.at("cases").find(text ? *text : describe(value));
    count_work(std::ssize(node.object_at("cases")));
    if (chosen == nullptr) chosen = node.find("default");
    if (chosen == nullptr) {
      fail("{} = {} is not supported. The graph has cases for {}.", as_called(on, scope),
           describe(value), fmt::join(keys_of(node.object_at("cases")), ", "));
    }
    return operand(*chosen, position, scope);
  }

  const GraphSource& source_;
  WholeGraph whole_;
  const Json& file_ = whole_.json;
  std::string imported_;  // the file of the function being expanded, unless it is the graph's own
  Values globals_;        // config values, lets and symbols
  Names prefixes_ = {""};
  std::map<std::string, const Json*> functions_;
  std::map<std::string, NodeId> leaves_;
  std::map<std::string, Names> weight_names_;
  std::optional<Names> ignored_weights_;
  std::optional<TaskResult> task_;
  std::string why_no_task_;
  Builder builder_;
  Names places_;
  NodeId counted_ = 0;
  std::set<Size> required_;
};

}  // namespace
}  // namespace reader

LoadedGraph read_graph(const GraphSource& source) { return reader::Reader(source).read(); }

std::vector<std::string> model_types_of(const std::string& graph_text) {
  return parse_json(graph_text).names_at("model_type");
}

}  // namespace tinyfuse

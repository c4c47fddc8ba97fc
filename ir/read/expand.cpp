// Expands functions, repeats and choices into core ops, and declares weights as they are used.
#include "ir/read/expand.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ir/read/read_limits.h"
#include "support/error.h"
#include "support/work.h"

namespace tinyfuse::reader {
namespace {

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

void append(Names& names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
}

void check_unused(const std::string& name, const Scope& scope) {
  if (scope.tensors.contains(name) || scope.weights.contains(name)) {
    fail("the name {} is already defined. Give each value its own.", in_quotes(name));
  }
}

Position inside(const Json& node, Position position, const Scope& scope) {
  if (const Json* module = node.find("module")) {
    position.module = joined(scope.position.module, module->text("\"module\""));
  }
  return position;
}

}  // namespace

void count_name(std::string_view name) { count_work(12 + std::ssize(name) / 8); }

void check_public_name(const std::string& name) {
  if (name.starts_with('$')) fail("a name that starts with $ is reserved. Choose another.");
}

Names tensor_names(const Scope& scope) {
  Names names = keys_of(scope.tensors);
  append(names, keys_of(scope.weights));
  if (scope.outer) append(names, tensor_names(*scope.outer));
  return names;
}

std::string Expander::place() const {
  return places_.empty() ? name_ : name_ + ": " + places_.back();
}

void Expander::enter(std::string place) {
  if (places_.size() == kMaxDepth) {
    fail("calls nest deeper than the limit of {}. Does a function call itself?", kMaxDepth);
  }
  count_name(place);
  places_.push_back(imported_.empty() ? std::move(place) : imported_ + ": " + place);
}

void Expander::leave() { places_.pop_back(); }

void Expander::count_new_nodes() {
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

NodeId Expander::add_leaf(Op op, const std::string& name, const TensorType& type) {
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
NodeId Expander::weight(const std::string& key, const Json& json, const Scope& scope) {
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

Values Expander::visible_values(const Scope& scope) const {
  Values values = scope.outer ? visible_values(*scope.outer) : globals_;
  for (const auto& [name, value] : scope.values) values[name] = value;
  return values;
}

const Value* Expander::find_value(const std::string& name, const Scope& scope) const {
  if (scope.values.contains(name)) return &scope.values.at(name);
  if (scope.outer) return find_value(name, *scope.outer);
  return globals_.contains(name) ? &globals_.at(name) : nullptr;
}

Lookup Expander::lookup_in(const Scope& scope) const {
  return [this, &scope](const std::string& name) -> Value {
    const Value* value = find_value(name, scope);
    return value ? *value : look_up(visible_values(scope), name);
  };
}

std::optional<Operand> Expander::find_tensor(const std::string& name, const Scope& scope) {
  if (scope.tensors.contains(name)) return scope.tensors.at(name);
  if (scope.weights.contains(name)) return Operand{weight(name, *scope.weights.at(name), scope)};
  return scope.outer ? find_tensor(name, *scope.outer) : std::nullopt;
}

void Expander::read_body(const Json& body, Scope& scope) {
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
std::string Expander::unknown(const std::string& name, const Scope& scope) const {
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

Operand Expander::operand(const Json& json, const Position& position, const Scope& scope) {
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

Operand Expander::expand(const Json& node, const Position& position, const Scope& scope) {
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

Operand Expander::call_function(const Json& node, const std::vector<Operand>& operands,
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

Operand Expander::repeat(const Json& node, const std::vector<Operand>& operands,
                         const Position& position, const Scope& scope) {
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

Operand Expander::choose(const Json& node, const Position& position, const Scope& scope) {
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

}  // namespace tinyfuse::reader

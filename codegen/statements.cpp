// Prints instructions as expressions, and the statements that name them.
#include "codegen/statements.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "support/names.h"

namespace tinyfuse {
namespace {

// A value with one use joins its user's expression until that has about this many characters.
constexpr size_t kLongestInlined = 44;

// How tightly a pattern from the pointwise table binds.
Expression::Binding binding_of(std::string_view pattern) {
  using enum Expression::Binding;
  if (pattern.find('(') != std::string_view::npos) return primary;
  if (pattern.front() != '{') return unary;
  constexpr std::array<std::pair<std::string_view, Expression::Binding>, 7> kOperators = {
      {{"?", select},
       {"||", either},
       {"&&", both},
       {"+", sum},
       {"-", sum},
       {"*", product},
       {"/", product}}};
  for (const auto& [symbol, binding] : kOperators) {
    if (pattern.find(symbol) != std::string_view::npos) return binding;
  }
  return comparison;
}

// Whether a value is made of a square or a magnitude, whose sign is known unless it is NaN.
bool may_have_known_sign(const std::vector<Instruction>& body, ValueId value) {
  std::vector<bool> is_part(value + 1);
  is_part[value] = true;
  for (ValueId id = value; id >= 0; --id) {
    const Instruction& each = body[id];
    if (!is_part[id]) continue;
    if (each.code == Opcode::pointwise &&
        (each.function == Pointwise::abs ||
         (each.function == Pointwise::mul && each.operands[0] == each.operands[1])))
      return true;
    for (const ValueId operand : each.operands) is_part[operand] = true;
  }
  return false;
}

// ptxas takes `x * x > -1` and its like to be true, also for NaN. This gives such a left side.
std::optional<ValueId> compared_by_sign(const std::vector<Instruction>& body,
                                        const Instruction& comparison) {
  using enum Pointwise;
  if (std::ranges::count(std::array{lt, le, gt, ge}, comparison.function) == 0) return std::nullopt;
  for (const int side : {0, 1}) {
    const ValueId value = comparison.operands[side];
    if (is_float(body[value].dtype) &&
        body[comparison.operands[1 - side]].code == Opcode::constant &&
        may_have_known_sign(body, value))
      return value;
  }
  return std::nullopt;
}

}  // namespace

void append(Lines& lines, const Lines& more, int indent) {
  for (const std::string& line : more) {
    lines.push_back(line.empty() || line.starts_with('#') ? line : std::string(indent, ' ') + line);
  }
}

StatementPrinter::StatementPrinter(const Function& function, Namer namer,
                                   const std::vector<ValueId>& fetched, std::set<ValueId> requested)
    : function_(function),
      body_(function.body),
      namer_(std::move(namer)),
      is_fetched_(body_.size()),
      requested_(std::move(requested)),
      names_(body_.size()) {
  for (const ValueId id : fetched) is_fetched_[id] = true;
  name_stored_vectors();
  choose_names();
}

// Stores of one node's value share a vector. A kernel that takes columns in pairs has two a node.
void StatementPrinter::name_stored_vectors() {
  std::map<std::string, std::map<ValueId, std::string>> vectors;  // by node, then by value
  for (const Instruction& store : body_) {
    if (store.code == Opcode::store && store.whole_vector)
      vectors[store.name.text][store.operands[0]];
  }
  for (ValueId id = 0; id < body_.size(); ++id) {
    const Instruction& store = body_[id];
    if (store.code != Opcode::store) continue;
    if (!store.guard.empty() && !offset_names_.contains(store.parameter))
      offset_names_[store.parameter] = namer_.local(namer_.parameter(store.parameter), "_at");
    if (!store.whole_vector) continue;
    std::map<ValueId, std::string>& of_node = vectors[store.name.text];
    const bool is_first =
        std::ranges::all_of(of_node, [](auto& each) { return each.second.empty(); });
    const char* suffix = of_node.size() != 2 ? "_lanes" : is_first ? "_first" : "_second";
    std::string& name = of_node[store.operands[0]];
    if (name.empty()) name = namer_.local(store.name.text, suffix);
    names_[id] = name;
  }
}

void StatementPrinter::choose_names() {
  std::map<std::string, ValueId> last_of_label;
  std::set<std::string> members;  // of Fetched
  std::vector<std::vector<ValueId>> users(body_.size());
  for (ValueId id = 0; id < body_.size(); ++id) {
    for (const ValueId operand : body_[id].operands) users[operand].push_back(id);
    if (body_[id].code == Opcode::pointwise) last_of_label[body_[id].name.text] = id;
  }
  for (ValueId id = 0; id < body_.size(); ++id) {
    const Instruction& instruction = body_[id];
    const std::string& label = instruction.name.text;
    if (instruction.code == Opcode::constant || instruction.code == Opcode::argument ||
        instruction.code == Opcode::store)
      continue;
    if (is_fetched_[id]) {
      const bool is_array = function_.form == Function::Form::row;
      names_[id] = is_array ? namer_.local(label, "_row") : identifier_of(label, 1);
      if (!is_array)
        names_[id] =
            claim_name(is_reserved(names_[id]) ? names_[id] + "_value" : names_[id], members);
    } else if (instruction.whole_vector) {
      names_[id] = namer_.local(label, "_lanes");
    } else if (instruction.code == Opcode::lookup) {
      names_[id] = namer_.local(identifier_of(label, 1), "_at");
      namer_.bind(instruction.defines, names_[id]);
    } else if (instruction.code == Opcode::reduce) {
      std::string kind(name_of(instruction.reduction));
      kind = kind.substr(kind.find('_') + 1);
      accumulators_[id] = namer_.local("partial_" + kind);
      names_[id] = namer_.local("row_" + kind);
    } else if (instruction.code == Opcode::result) {
      names_[id] = "result";
    } else if (instruction.code == Opcode::kept) {
      names_[id] = namer_.local(identifier_of(label));
    } else if (instruction.gives_a_value()) {
      const Instruction& user = body_[users[id].empty() ? id : users[id][0]];
      const bool is_part =
          user.name.text == label || instruction.code != Opcode::pointwise || !user.gives_a_value();
      const bool same_loop = user.varies == instruction.varies || user.code == Opcode::reduce;
      if (users[id].size() == 1 && is_part && same_loop &&
          compute(id).text.size() <= kLongestInlined)
        continue;
      // The steps inside a composite op have no names of their own, so each takes its function's.
      const bool is_step = instruction.code == Opcode::pointwise && last_of_label[label] != id;
      const std::string name = identifier_of(label, 1);
      const std::string step(info_of(instruction.function).name);
      names_[id] = namer_.local(is_step                ? name + "_" + step
                                : namer_.is_free(name) ? name
                                                       : name + "_value");
    }
  }
}

std::string StatementPrinter::address(const Instruction& instruction) const {
  const std::string& pointer = namer_.parameter(instruction.parameter);
  return instruction.index == 0
             ? pointer
             : pointer + " + " + namer_.size(instruction.index).within(Expression::product);
}

Expression StatementPrinter::guarded(const Instruction& instruction, const Expression& value,
                                     const std::string& otherwise) const {
  if (instruction.guard.empty()) return value;
  return {fmt::format("{} ? {} : {}", namer_.all_hold(instruction.guard), value.text, otherwise),
          Expression::select};
}

std::string StatementPrinter::loaded_type(ValueId load) const {
  const std::string element = stored_type(body_[load].dtype);
  return body_[load].whole_vector ? fmt::format("Vector<{}, {}>", element, function_.width)
                                  : element;
}

std::string StatementPrinter::memory_read(ValueId load) const {
  const Instruction& instruction = body_[load];
  const std::string read = instruction.whole_vector
                               ? fmt::format("load<{}>({})", function_.width, address(instruction))
                               : fmt::format("{}[{}]", namer_.parameter(instruction.parameter),
                                             namer_.size(instruction.index).text);
  if (instruction.operands.empty() && !instruction.guard.empty() && instruction.whole_vector &&
      is_half(instruction.dtype) && function_.width > 1) {
    return fmt::format("load_if<{}>({}, {})", function_.width, namer_.all_hold(instruction.guard),
                       address(instruction));
  }
  if (instruction.operands.empty())
    return guarded(instruction, {read}, loaded_type(load) + "{}").text;
  const ValueId other = instruction.operands[0];
  return guarded(instruction, {read}, is_fetched_[other] ? fetched_name(other) : names_[other])
      .text;
}

std::string StatementPrinter::fetched_name(ValueId id) const {
  if (function_.form != Function::Form::row) return "fetched." + names_[id];
  return (fetches_ahead(function_) ? "fetched." : "") + names_[id] + "[step]";
}

Expression StatementPrinter::use(ValueId id) const {
  const Instruction& instruction = body_[id];
  if (names_[id].empty()) return compute(id);
  if (instruction.code == Opcode::reduce && function_.lanes_are_rows)
    return {names_[id] + "[lane]"};
  if (!is_fetched_[id] && !instruction.whole_vector) return {names_[id]};
  std::string element = is_fetched_[id] ? fetched_name(id) : names_[id];
  if (requested_.contains(id))
    element += instruction.whole_vector ? ".received()" : ".received()[0]";
  if (instruction.whole_vector) element += "[lane]";
  return {is_narrow(instruction.dtype) ? "widen(" + element + ")" : element};
}

Expression StatementPrinter::pointwise(const Instruction& instruction) const {
  const PointwiseInfo& info = info_of(instruction.function);
  std::string_view pattern =
      is_float(body_[instruction.operands.back()].dtype) ? info.float_cuda : info.integer_cuda;
  if (function_.approximate && instruction.function == Pointwise::tanh) pattern = "tanh_fast({0})";
  if (function_.approximate && instruction.function == Pointwise::erf) pattern = "erf_fast({0})";
  if (function_.approximate && instruction.function == Pointwise::silu) pattern = "silu_fast({0})";
  if (function_.fast_exp && instruction.function == Pointwise::exp) pattern = "exp_fast({0})";
  if (function_.fast_division && instruction.function == Pointwise::div &&
      is_float(instruction.dtype) && body_[instruction.operands[0]].code != Opcode::reduce)
    pattern = "divide_fast({0}, {1})";
  if (pattern == "{0}") return use(instruction.operands[0]);
  const Expression::Binding binding = binding_of(pattern);
  std::array<std::string, 3> operands;
  for (size_t i = 0; i < instruction.operands.size(); ++i) {
    const bool chains = i == 0 && (binding == Expression::sum || binding == Expression::product);
    const auto least = binding == Expression::primary
                           ? Expression::select
                           : static_cast<Expression::Binding>(binding + (chains ? 0 : 1));
    operands[i] = use(instruction.operands[i]).within(least);
  }
  const std::string text =
      fmt::format(fmt::runtime(pattern), operands[0], operands[1], operands[2]);
  if (const auto doubted = compared_by_sign(body_, instruction))
    return {fmt::format("is_number({}) && {}", use(*doubted).text, text), Expression::both};
  return {text, binding};
}

Expression StatementPrinter::cast(const Expression& value, DType from, DType to) const {
  if (to == DType::boolean)
    return {value.within(Expression::sum) + " != 0", Expression::comparison};
  if (is_float(from) && is_integer(to)) return {fmt::format("to_{}({})", name_of(to), value.text)};
  Expression converted =
      is_float(from) ? value : Expression{fmt::format("{}({})", computed_type(to), value.text)};
  if (is_narrow(to)) converted = {fmt::format("widen(to_{}({}))", name_of(to), converted.text)};
  return converted;
}

Expression StatementPrinter::compute(ValueId id) const {
  const Instruction& instruction = body_[id];
  switch (instruction.code) {
    case Opcode::constant:
      if (!instruction.guard.empty()) return {namer_.all_hold(instruction.guard), Expression::both};
      return literal(instruction.value, instruction.dtype);
    case Opcode::index:
      // An offset that goes straight back to the template stays an Index.
      if (id + 2 == body_.size() && function_.form == Function::Form::scalar &&
          is_integer(instruction.dtype))
        return namer_.size(instruction.index);
      return cast(namer_.size(instruction.index), DType::i64, instruction.dtype);
    case Opcode::argument:
      if (function_.form == Function::Form::scalar) return {"product"};
      if (function_.form == Function::Form::effect) return {"result"};
      return {"sums[" + namer_.size(instruction.index).text +
              (function_.form == Function::Form::row ? "][lane]" : "]")};
    case Opcode::kept:
      if (function_.form == Function::Form::scalar)
        return {is_narrow(instruction.dtype) ? "widen(in_tile)" : "in_tile"};
      return {"fetched.of_row[" + namer_.size(instruction.index).text + "]"};
    case Opcode::load:
      if (is_narrow(instruction.dtype)) return {"widen(" + memory_read(id) + ")"};
      return {memory_read(id),
              instruction.guard.empty() ? Expression::primary : Expression::select};
    case Opcode::lookup:
      if (instruction.parameter < 0) return use(instruction.operands[0]);
      return guarded(
          instruction,
          {fmt::format("checked_position{}({}, {}, {})", instruction.from_end ? "_from_end" : "",
                       use(instruction.operands[0]).text, namer_.size(instruction.index).text,
                       namer_.parameter(instruction.parameter))},
          "0");
    case Opcode::pointwise:
      return pointwise(instruction);
    case Opcode::cast:
      return cast(use(instruction.operands[0]), body_[instruction.operands[0]].dtype,
                  instruction.dtype);
    default:
      return use(instruction.operands[0]);
  }
}

// A long offset gets a name, from which further stores to that buffer count.
std::string StatementPrinter::named_address(Section& section, const Instruction& store) const {
  if (store.guard.empty() || store.index.terms().size() < 3) return address(store);
  const std::string& name = offset_names_.at(store.parameter);
  const auto [first, is_new] = section.offsets.try_emplace(store.parameter, store.index);
  if (is_new)
    section.lines.push_back(
        fmt::format("  const Index {} = {};", name, namer_.size(store.index).text));
  const std::optional<int64_t> further = (store.index - first->second).constant();
  if (!further || *further < 0) return address(store);
  const std::string& pointer = namer_.parameter(store.parameter);
  return *further == 0 ? pointer + " + " + name
                       : fmt::format("{} + ({} + {})", pointer, name, *further);
}

void StatementPrinter::add_write(Section& section, const Instruction& instruction,
                                 const std::string& value) const {
  if (instruction.code == Opcode::result) {
    if (function_.form == Function::Form::row)
      return section.add(fmt::format("store(staged + column, {});", value));
    const bool needs_braces = function_.form == Function::Form::vector && function_.width == 1;
    return section.add(
        fmt::format(fmt::runtime(needs_braces ? "return {{{}}};" : "return {};"), value));
  }
  if (instruction.code == Opcode::keep)
    return section.add(fmt::format("of_row[{}] = {};", namer_.size(instruction.index).text, value));
  std::string guard = namer_.all_hold(instruction.guard);
  // What holds for a whole row is stored by one of its team.
  if (function_.form == Function::Form::row && instruction.varies == Varies::never)
    guard = "team.rank == 0" + (guard.empty() ? "" : " && " + guard);
  const char* store = !instruction.combines                     ? "store"
                      : instruction.reduction == Reduction::sum ? "atomic_add"
                                                                : "atomic_max";
  if (guard.empty())
    return section.add(fmt::format("{}({}, {});", store, address(instruction), value));
  if (guard == section.guard) {
    section.lines.pop_back();
  } else {
    section.lines.push_back("if (" + guard + ") {");
    section.guard = guard;
    section.offsets.clear();
  }
  const std::string to = named_address(section, instruction);
  append(section.lines, {fmt::format("  {}({}, {});", store, to, value), "}"});
}

void StatementPrinter::add_statement(Section& section, ValueId id) const {
  const Instruction& instruction = body_[id];
  if (!instruction.gives_a_value()) return add_write(section, instruction, compute(id).text);
  if (instruction.code == Opcode::reduce) {
    const std::string column = instruction.reduction == Reduction::argmax
                                   ? ", " + namer_.size(instruction.index).text
                                   : "";
    return section.add(fmt::format("{}{}.add({}{});", accumulator(id),
                                   function_.lanes_are_rows ? "[lane]" : "",
                                   use(instruction.operands[0]).text, column));
  }
  if (names_[id].empty() || is_fetched_[id]) return;
  const std::string type =
      instruction.code == Opcode::lookup ? "Index" : computed_type(instruction.dtype);
  section.add(fmt::format("const {} {} = {};", type, names_[id], compute(id).text));
}

Lines StatementPrinter::block(const std::vector<ValueId>& ids) const {
  Section before;
  Section in_loop;
  Section after;
  std::set<std::string> vectors;
  for (const ValueId id : ids) {
    const Instruction& instruction = body_[id];
    const bool by_lane = instruction.varies == Varies::by_lane ||
                         (instruction.code == Opcode::reduce && function_.width > 1);
    if (instruction.code == Opcode::load && instruction.whole_vector) {
      if (!is_fetched_[id])
        before.add(fmt::format("const auto {} = {};", names_[id], memory_read(id)));
    } else if (instruction.whole_vector || (instruction.code == Opcode::result && by_lane)) {
      if (vectors.insert(names_[id]).second) {
        before.add(fmt::format("Vector<{}, {}> {};", computed_type(instruction.dtype),
                               function_.width, names_[id]));
        in_loop.add(fmt::format("{}[lane] = {};", names_[id], compute(id).text));
      }
      add_write(after, instruction, names_[id]);
    } else {
      add_statement(by_lane ? in_loop : before, id);
    }
  }
  Lines lines = std::move(before.lines);
  if (!in_loop.lines.empty()) {
    append(lines, {"#pragma unroll",
                   fmt::format("for (Index lane = 0; lane < {}; ++lane) {{", function_.width)});
    append(lines, in_loop.lines, 2);
    lines.emplace_back("}");
  }
  append(lines, after.lines);
  return lines;
}

}  // namespace tinyfuse

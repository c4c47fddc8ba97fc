// Walks and prints fused kernels.
#include "ir/plan/kernel.h"

#include <fmt/ranges.h>

#include <bit>
#include <map>

namespace tinyfuse {
namespace {

std::string describe(const Instruction& instruction, const Kernel& kernel) {
  const std::string operands = fmt::format("%{}", fmt::join(instruction.operands, ", %"));
  const auto element = [&] {
    const std::string lanes = instruction.whole_vector ? " + lanes" : "";
    return fmt::format("{}[{}{}]", kernel.parameters[instruction.parameter].name.text,
                       to_string(instruction.index), lanes);
  };
  switch (instruction.code) {
    case Opcode::constant:
      return to_string(instruction.value);
    case Opcode::index:
      return to_string(instruction.index);
    case Opcode::argument:
      return "argument";
    case Opcode::load:
      return element();
    case Opcode::lookup:
      return fmt::format("lookup({}){} as {} < {}", operands,
                         instruction.from_end ? " from_end" : "", instruction.defines,
                         to_string(instruction.index));
    case Opcode::pointwise:
      return fmt::format("{}({})", info_of(instruction.function).name, operands);
    case Opcode::cast:
      return fmt::format("cast({})", operands);
    case Opcode::reduce:
      return fmt::format("{}({})", name_of(instruction.reduction), operands);
    case Opcode::store:
      return instruction.combines ? fmt::format("atomic {}({}, {})", name_of(instruction.reduction),
                                                element(), operands)
                                  : fmt::format("{} = {}", element(), operands);
    case Opcode::keep:
      return fmt::format("of_row[{}] = {}", to_string(instruction.index), operands);
    case Opcode::kept:
      return fmt::format("of_row[{}]", to_string(instruction.index));
    case Opcode::result:
      break;
  }
  return "result " + operands;
}

}  // namespace

std::vector<std::vector<ValueId>> dependencies_of(const std::vector<Instruction>& body) {
  std::vector<std::vector<ValueId>> dependencies;
  std::map<std::string, ValueId> lookups;
  for (const Instruction& instruction : body) {
    std::vector<ValueId> reads = instruction.operands;
    for (const auto& [name, lookup] : lookups) {
      bool named = depends_on(instruction.index, name);
      for (const Size& condition : instruction.guard) named = named || depends_on(condition, name);
      if (named) reads.push_back(lookup);
    }
    if (instruction.code == Opcode::lookup)
      lookups[instruction.defines] = static_cast<ValueId>(dependencies.size());
    dependencies.push_back(std::move(reads));
  }
  return dependencies;
}

std::string to_string(const Kernel& kernel) {
  std::string text =
      fmt::format("kernel {}: {}, {}\n", kernel.name.text, kernel.kind, kernel.schedule);
  for (const std::string& line : kernel.description) text += "  # " + line + "\n";
  for (const NamedSize& size : kernel.sizes)
    text += fmt::format("  {} = {}\n", size.name, to_string(size.value));
  for (const Function& function : kernel.functions) {
    text += fmt::format("  {}({}), {} wide:\n", function.name, fmt::join(function.variables, ", "),
                        function.width);
    if (function.when) text += fmt::format("    if {} >= 0:\n", to_string(*function.when));
    for (size_t id = 0; id < function.body.size(); ++id) {
      const Instruction& instruction = function.body[id];
      text += instruction.gives_a_value()
                  ? fmt::format("    %{}: {} = ", id, name_of(instruction.dtype))
                  : "    ";
      text += describe(instruction, kernel);
      if (!instruction.guard.empty()) text += " if " + to_string(instruction.guard) + " >= 0";
      text += "\n";
    }
  }
  for (const Kernel& body : kernel.bodies) text += "\n" + to_string(body);
  return text;
}

bool Literal::operator==(const Literal& other) const {
  if (index() != other.index()) return false;
  if (const auto* integer = std::get_if<int64_t>(this)) return *integer == std::get<int64_t>(other);
  return std::bit_cast<uint64_t>(as_double(*this)) == std::bit_cast<uint64_t>(as_double(other));
}

}  // namespace tinyfuse

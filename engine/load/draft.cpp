// Lowers an importer's nodes through the graph reader, so that importers need no type rules.
#include "engine/load/draft.h"

#include <algorithm>

#include "ir/read/read_ops.h"
#include "passes/graph/rewrite.h"
#include "support/error.h"

namespace tinyfuse {

Size Draft::symbol(const std::string& name, int64_t min, int64_t max) {
  reader::check_identifier(name);
  return symbols_[name] = Size::symbol(name, min, std::min(max, kLargestSize));
}

void Draft::leaf(const std::string& name, const TensorType& type) {
  reader::check_limits(type);
  nodes_[name] = builder_.leaf(Op::input, name, type);
}

TensorType Draft::add(const std::string& text) {
  const Json node = parse_json(text);
  const reader::Lookup lookup = [&](const std::string& name) -> reader::Value {
    if (!symbols_.contains(name)) internal_error("there is no value \"{}\"", name);
    return symbols_.at(name);
  };
  std::vector<reader::Operand> operands;
  for (const Json& operand : node.list_at("in")) {
    const auto* name = operand.get_if<std::string>();
    operands.push_back(name && nodes_.contains(*name)
                           ? reader::Operand{nodes_.at(*name), {}, *name}
                           : reader::Operand{-1, reader::value_of(operand, "it", lookup)});
  }
  const std::string& out = node.at("out").text("out");
  const NodeId id = nodes_[out] = reader::lower_core_op(
      node.at("op").text("op"), {builder_, node, lookup, out, std::move(operands)});
  return builder_[id].type;
}

bool Draft::is_within(const std::string& name, const Size& low, const Size& high) const {
  constexpr int kSteps = 12;  // more than usual, since nothing is simplified yet
  const std::optional<Size> value = exact_integer(builder_.graph, nodes_.at(name), kSteps);
  return value && provably_le(low, *value) && provably_le(*value, high);
}

}  // namespace tinyfuse

// Gives the importers the graph reader's own sizes and type rules, a node at a time.
#include <algorithm>

#include "ir/read_ops.h"
#include "passes/rewrite.h"
#include "python/core/bindings.h"
#include "support/error.h"

namespace tinyfuse::python {
namespace {

// Python sees a constant size as an int.
using Extent = std::variant<int64_t, Size>;

Extent extent_of(const Size& size) {
  const std::optional<int64_t> constant = size.constant();
  return constant ? Extent(*constant) : Extent(size);
}

// Exporters write the largest integer for "to the end", which a Size cannot hold.
Size as_size(const Extent& extent) {
  constexpr int64_t kHuge = kUnbounded / 2;
  const auto* number = std::get_if<int64_t>(&extent);
  return number ? std::clamp(*number, -kHuge, kHuge) : std::get<Size>(extent);
}

bool is_at_most(const Extent& a, const Extent& b) {
  if (std::holds_alternative<int64_t>(a) && std::holds_alternative<int64_t>(b))
    return std::get<int64_t>(a) <= std::get<int64_t>(b);
  return provably_le(as_size(a), as_size(b));
}

Extent smaller(const Extent& a, const Extent& b) {
  return is_at_most(a, b) ? a : is_at_most(b, a) ? b : extent_of(min(as_size(a), as_size(b)));
}

Extent larger(const Extent& a, const Extent& b) {
  return is_at_most(a, b) ? b : is_at_most(b, a) ? a : extent_of(max(as_size(a), as_size(b)));
}

class Draft {
 public:
  Extent symbol(const std::string& name, int64_t min, int64_t max) {
    reader::check_identifier(name);
    return extent_of(symbols_[name] = Size::symbol(name, min, std::min(max, kLargestSize)));
  }

  void leaf(const std::string& name, const std::string& dtype, const Shape& shape) {
    const TensorType type{tensor_at({dtype, {}}, 0).dtype, shape};
    reader::check_limits(type);
    nodes_[name] = builder_.leaf(Op::input, name, type);
  }

  // `text` is a node of a core op, with no node in place. Gives the type of its result.
  std::pair<std::string, std::vector<Extent>> add(const std::string& text) {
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
    std::vector<Extent> shape;
    for (const Size& size : builder_[id].shape()) shape.push_back(extent_of(size));
    return {std::string(name_of(builder_[id].type.dtype)), shape};
  }

  // Whether every element of an integer tensor provably lies from `low` to `high`.
  bool is_within(const std::string& name, const Size& low, const Size& high) const {
    constexpr int kSteps = 12;  // more than usual, since nothing is simplified yet
    const std::optional<Size> value = exact_integer(builder_.graph, nodes_.at(name), kSteps);
    return value && provably_le(low, *value) && provably_le(*value, high);
  }

 private:
  Builder builder_;
  std::map<std::string, Size> symbols_;
  std::map<std::string, NodeId> nodes_;
};

using Arithmetic = Size (*)(const Size&, const Size&);

void bind_size(nb::module_& module) {
  nb::class_<Size> size(module, "Size");
  size.def(nb::init_implicit<int64_t>())
      .def("__neg__", [](const Size& a) { return extent_of(-a); })
      .def(
          "__eq__", [](const Size& a, const Size& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Size& a) { return std::hash<std::string>()(to_string(a)) / 2; })
      .def("__repr__", [](const Size& a) { return to_string(a); });
  const std::map<std::string, Arithmetic> operators = {
      {"add", operator+ },
       {"sub", operator- }, {"mul", operator* }, {"floordiv", floor_div}, {"mod", mod}};
  for (const auto& each : operators) {
    const Arithmetic apply = each.second;
    size.def(
        fmt::format("__{}__", each.first).c_str(),
        [apply](const Size& a, const Size& b) { return extent_of(apply(a, b)); },
        nb::is_operator());
    size.def(
        fmt::format("__r{}__", each.first).c_str(),
        [apply](const Size& b, const Size& a) { return extent_of(apply(a, b)); },
        nb::is_operator());
  }
  module.def("smaller", smaller);
  module.def("larger", larger);
  module.def("provably_le", is_at_most);
}

}  // namespace

void bind_draft(nb::module_& module) {
  bind_size(module);
  nb::class_<Draft>(module, "Draft")
      .def(nb::init<>())
      .def("symbol", &Draft::symbol)
      .def("leaf", &Draft::leaf)
      .def("add", &Draft::add)
      .def("is_within", &Draft::is_within);
}

}  // namespace tinyfuse::python

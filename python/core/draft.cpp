// Binds Size and Draft to Python, for the importers.
#include <algorithm>

#include "engine/load/draft.h"
#include "python/core/bindings.h"
#include "support/format.h"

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

std::pair<std::string, std::vector<Extent>> add_node(Draft& draft, const std::string& text) {
  const TensorType type = draft.add(text);
  std::vector<Extent> shape(type.rank());
  std::ranges::transform(type.shape, shape.begin(), extent_of);
  return {std::string(name_of(type.dtype)), shape};
}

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
      .def("symbol", [](Draft& self, const std::string& name, int64_t min,
                        int64_t max) { return extent_of(self.symbol(name, min, max)); })
      .def("leaf",
           [](Draft& self, const std::string& name, const std::string& dtype, const Shape& shape) {
             self.leaf(name, {tensor_at({dtype, {}}, 0).dtype, shape});
           })
      .def("add", add_node)
      .def("is_within", &Draft::is_within);
}

}  // namespace tinyfuse::python

// Solves the declared sizes of the inputs for their symbols, then checks every size.
#include "ir/bind.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/error.h"
#include "support/work.h"

namespace tinyfuse {
namespace {

struct Unknown {
  std::string name;
  Size slope;
};

// The symbol that `size` can be solved for: the only unbound one, if the size is linear in it.
std::optional<Unknown> unknown_of(const Size& size, const Bindings& bound) {
  std::vector<std::string> unbound;
  for (const auto& variable : variables_of(size)) {
    if (!bound.contains(variable.first)) unbound.push_back(variable.first);
  }
  if (unbound.size() != 1) return std::nullopt;
  const std::optional<Size> slope = stride_of(size, unbound[0]);
  return slope ? std::optional<Unknown>({unbound[0], *slope}) : std::nullopt;
}

// Binds the symbol of `declared` = `actual`. A remainder is left for check_sizes to report.
bool solve(const Size& declared, int64_t actual, Bindings& sizes) {
  const std::optional<Unknown> unknown = unknown_of(declared, sizes);
  if (!unknown) return false;
  const int64_t slope = evaluate(unknown->slope, sizes);
  if (slope == 0) return false;
  sizes[unknown->name] = 0;
  const int64_t offset = evaluate(declared, sizes);
  sizes[unknown->name] = (actual - offset) / slope;
  return true;
}

void check_bound(const Declared& input, const Bindings& sizes) {
  for (const Size& size : input.type.shape) {
    for (const auto& [name, symbol] : variables_of(size)) {
      if (sizes.contains(name)) continue;
      fail(
          "input \"{0}\": the size {1} does not tell the value of {2}. Make {2} the whole size of "
          "an axis of some input.",
          input.name, to_string(size), name);
    }
  }
}

// " (batch = 2, tokens = 7)", for the symbols of `expressions`.
std::string with_values(const std::vector<Size>& expressions, const Bindings& sizes) {
  std::map<std::string, Size> used;
  for (const Size& size : expressions) used.merge(variables_of(size));
  std::vector<std::string> parts;
  for (const auto& [name, value] : sizes) {
    if (used.contains(name)) parts.push_back(fmt::format("{} = {}", name, value));
  }
  return parts.empty() ? "" : fmt::format(" (with {})", fmt::join(parts, ", "));
}

[[noreturn]] void mismatch(const Declared& input, const Tensor& tensor, const Bindings& sizes) {
  fail("input \"{}\" is {}, but the graph takes {}{}.", input.name, to_string(tensor.type()),
       to_string(input.type), with_values(input.type.shape, sizes));
}

void check_present(const Declared& input, const Tensors& given) {
  const auto found = given.find(input.name);
  if (found == given.end()) {
    constexpr size_t kListed = 8;
    std::vector<std::string> names;
    for (const auto& tensor : given) {
      if (names.size() < kListed) names.push_back('"' + tensor.first + '"');
    }
    if (given.size() > kListed) names.emplace_back("...");
    fail("input \"{}\" ({}) is missing. The tensors given are [{}].", input.name,
         to_string(input.type), fmt::join(names, ", "));
  }
  const Tensor& tensor = found->second;
  if (tensor.dtype != input.type.dtype || tensor.shape.size() != input.type.shape.size()) {
    mismatch(input, tensor, {});
  }
}

void check_sizes(const Declared& input, const Tensor& tensor, const Bindings& sizes) {
  check_bound(input, sizes);
  for (const Size& size : input.type.shape) {
    for (const auto& [name, symbol] : variables_of(size)) {
      const Range bounds = range_of(symbol);
      const int64_t value = sizes.at(name);
      if (value >= bounds.min && value <= bounds.max) continue;
      fail("input \"{}\" is {}, so {} is {}, but it must be at {} {}.", input.name,
           to_string(tensor.type()), name, value, value < bounds.min ? "least" : "most",
           std::clamp(value, bounds.min, bounds.max));
    }
  }
  if (evaluate(input.type.shape, sizes) != tensor.shape) mismatch(input, tensor, sizes);
}

}  // namespace

std::vector<Declared> inputs_of(const Graph& graph) {
  std::vector<Declared> inputs;
  for (const NodeId id : nodes_of(graph, Op::input))
    inputs.push_back({graph[id].name, graph[id].type});
  return inputs;
}

std::vector<Declared> outputs_of(const Graph& graph) {
  std::vector<Declared> outputs;
  for (const Output& output : graph.outputs)
    outputs.push_back({output.name, graph[output.node].type});
  return outputs;
}

bool is_symbol(const Size& size) {
  return size.atom() != nullptr && size.atom()->kind == Atom::Kind::symbol;
}

void check_solvable(const std::vector<Declared>& inputs) {
  Bindings solved;
  for (bool solved_one = true; solved_one;) {
    solved_one = false;
    for (const Declared& input : inputs) {
      for (const Size& size : input.type.shape) {
        count_work(1 + std::ssize(size.terms()));
        const std::optional<Unknown> unknown = unknown_of(size, solved);
        if (!unknown) continue;
        solved[unknown->name] = 0;
        solved_one = true;
      }
    }
  }
  for (const Declared& input : inputs) check_bound(input, solved);
}

Bindings bind_sizes(const std::vector<Declared>& inputs,
                    const std::vector<Requirement>& requirements, const Tensors& given) {
  for (const Declared& input : inputs) check_present(input, given);
  Bindings sizes;
  for (bool solved_one = true; solved_one;) {
    solved_one = false;
    for (const Declared& input : inputs) {
      for (int axis = 0; axis < input.type.rank(); ++axis) {
        solved_one |= solve(input.type.shape[axis], given.at(input.name).shape[axis], sizes);
      }
    }
  }
  for (const Declared& input : inputs) check_sizes(input, given.at(input.name), sizes);
  for (const Requirement& requirement : requirements) {
    if (evaluate(requirement.nonnegative, sizes) >= 0) continue;
    std::string_view message = requirement.message;
    if (message.ends_with('.')) message.remove_suffix(1);
    fail("{}{}.", message, with_values({requirement.nonnegative}, sizes));
  }
  return sizes;
}

Bindings shrunk(const std::vector<Declared>& inputs, Bindings values, const Size& size,
                int64_t most) {
  for (const Declared& input : inputs) {
    for (const Size& extent : input.type.shape) {
      for (const auto& [name, symbol] : variables_of(extent)) {
        const int64_t least = std::max<int64_t>(range_of(symbol).min, 1);
        while (depends_on(size, name) && values[name] > least && evaluate(size, values) > most)
          values[name] = std::max(values[name] / 2, least);
      }
    }
  }
  return values;
}

}  // namespace tinyfuse

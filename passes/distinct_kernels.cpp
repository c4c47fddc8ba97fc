// Finds equal kernels, comparing each only with those that share its fingerprint.
#include "passes/distinct_kernels.h"

namespace tinyfuse {
namespace {

// Equal for equal kernels, and seldom for others.
size_t fingerprint(const Kernel& kernel) {
  size_t hash = 0;
  const auto mix = [&]<class Value>(const Value& value) {
    hash = hash * 1000003 + std::hash<Value>()(value);
  };
  const auto mix_size = [&](const Size& size) {
    for (const Size::Term& term : size.terms()) mix(term.coefficient);
  };
  for (const Constant& constant : kernel.constants) mix(constant.value);
  for (const NamedSize& size : kernel.sizes) mix_size(size.value);
  for (const Function& function : kernel.functions) {
    for (const Instruction& instruction : function.body) {
      mix(instruction.function);
      mix(as_double(instruction.value));
      mix_size(instruction.index);
    }
  }
  return hash;
}

}  // namespace

DistinctKernels::DistinctKernels(std::vector<Kernel>& list) : list_(list) {
  for (int place = 0; place < list.size(); ++place)
    places_.emplace(fingerprint(list[place]), place);
}

std::pair<int, bool> DistinctKernels::add(Kernel kernel) {
  const size_t hash = fingerprint(kernel);
  for (auto [alike, end] = places_.equal_range(hash); alike != end; ++alike) {
    if (list_[alike->second] == kernel) return {alike->second, false};
  }
  list_.push_back(std::move(kernel));
  return {places_.emplace(hash, list_.size() - 1)->second, true};
}

}  // namespace tinyfuse

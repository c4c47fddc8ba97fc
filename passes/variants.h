// Finds the kinds of call that deserve a forward program of their own, where sizes are symbols.
#pragma once

#include <string>
#include <vector>

#include "ir/bind.h"

namespace tinyfuse {

struct Variant {
  std::string name;              // of its program, after "forward"
  std::vector<Size> conditions;  // none of which is negative in its calls
  Bindings typical;
  Substitution known;  // what its kernels may take the symbols to be
};

// The most particular first. The last takes any call.
std::vector<Variant> variants_of(const Graph& graph, const Bindings& typical);

}  // namespace tinyfuse

// A value of a random graph: what the oracle makes of it, and how far a correct kernel may stray.
//
// Kernels keep 16-bit intermediates in f32, contract to FMA, sum in another order, and are an ulp
// or two off in transcendental functions. Each element carries an estimate of what that adds up to.
#pragma once

#include <string>
#include <vector>

#include "ir/tensor.h"

namespace tinyfuse::fuzz {

struct Value {
  std::string json;  // as an operand: a quoted name, or a number
  // Symbols whose names start with '?' are sizes that the graph has no way to write.
  Shape shape;
  Tensor data;
  Tensor error;                 // f32 and absolute; zero where an element is exact or not finite
  DType coarsest = DType::f32;  // of the types that rounded on the way here

  DType dtype() const { return data.dtype; }
  int rank() const { return static_cast<int>(shape.size()); }
  bool exact() const;
};

struct Operation {
  std::string op;
  std::vector<Value> operands;
  std::string attributes;  // JSON members, such as "axis": 1
};

// Thrown for an operation whose result a correct kernel might not reproduce.
struct Unsafe {};

Value exact_value(const Tensor& data);

// These leave the result's name and symbolic shape to the caller.
Value evaluate_only(const Operation& operation, const Bindings& sizes);
Value evaluate_with_error(const Operation& operation, const Bindings& sizes);

// Sets the error to a number of roundings, for a value whose steps the estimate would misjudge.
void assume_roundings(Value& value, double roundings, DType coarsest);

// Whether the estimate leaves a safe margin below the value's tolerance.
bool within_budget(const Value& value);

}  // namespace tinyfuse::fuzz

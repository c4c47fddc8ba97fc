// Gives the things in one kernel their C++ names, and prints the types and sizes that use them.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/plan/kernel.h"

namespace tinyfuse {

// C++ text, and how tightly its outermost operator binds.
struct Expression {
  enum Binding { select, either, both, comparison, sum, product, unary, primary };
  std::string text;
  Binding binding = primary;

  // The text as an operand, in brackets if it binds less tightly than `least`.
  std::string within(Binding least) const { return binding < least ? "(" + text + ")" : text; }
};

std::string stored_type(DType dtype);
std::string computed_type(DType dtype);  // 16-bit floats are computed as float
Expression literal(const Scalar& value, DType dtype);

// Whether C++ or generated code has a use of its own for a name.
bool is_reserved(const std::string& name);

class Namer {
 public:
  explicit Namer(const Kernel& kernel);

  const std::string& parameter(int index) const { return parameters_[index]; }
  // A fresh name from a user's text, which is no keyword and hides nothing that the kernel uses.
  std::string local(const std::string& text, const std::string& suffix = "");
  bool is_free(const std::string& name) const { return !taken_.contains(name); }
  void bind(const std::string& variable, const std::string& name) { variables_[variable] = name; }

  Expression size(const Size& size) const;
  std::string all_hold(const std::vector<Size>& nonnegative) const;
  // The declarations of a function's variables. Those that `code` does not use are left unnamed.
  static std::string declare(const std::vector<std::string>& variables, const std::string& code);

 private:
  Expression atom(const Atom& atom) const;

  std::set<std::string> taken_;
  std::vector<std::string> parameters_;
  std::map<std::string, std::string> variables_;
};

}  // namespace tinyfuse

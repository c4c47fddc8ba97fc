// Finds, replaces and binds the variables of a size.
#include <algorithm>

#include "ir/size/size_atoms.h"
#include "ir/size/size_cache.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Kind = Atom::Kind;

Size substitute_atom(const AtomPointer& atom, const Substitution& replacements) {
  if (atom->is_variable()) {
    if (const auto found = replacements.find(atom->text); found != replacements.end())
      return found->second;
    if (atom->kind == Kind::symbol || atom->left.constant()) return size_of(atom);
    return Size::index(atom->text, substitute(atom->left, replacements), atom->multiple);
  }
  const Size left = substitute(atom->left, replacements);
  const Size right = substitute(atom->right, replacements);
  if (atom->kind == Kind::floor_div) return floor_div(left, right);
  if (atom->kind == Kind::mod) return mod(left, right);
  return atom->kind == Kind::min ? min(left, right) : max(left, right);
}

int64_t evaluate_atom(const Atom& atom, const Bindings& values) {
  if (atom.is_variable()) {
    const auto found = values.find(atom.text);
    if (found == values.end()) fail("the size \"{}\" has no value", atom.text);
    return found->second;
  }
  const int64_t left = evaluate(atom.left, values);
  const int64_t right = evaluate(atom.right, values);
  if (atom.kind == Kind::floor_div) return floor_divide(left, right);
  if (atom.kind == Kind::mod) return right == 0 ? 0 : left - floor_divide(left, right) * right;
  return atom.kind == Kind::min ? std::min(left, right) : std::max(left, right);
}

void collect_variables(const Size& size, std::map<std::string, Size>& variables) {
  for (const Size::Term& term : size.terms()) {
    for (const AtomPointer& factor : term.factors) {
      if (factor->is_variable()) {
        variables.try_emplace(factor->text, size_of(factor));
      } else {
        collect_variables(factor->left, variables);
        collect_variables(factor->right, variables);
      }
    }
  }
}

Size substitute_terms(const Size& size, const Substitution& replacements) {
  if (size.atom() != nullptr) return substitute_atom(size.terms()[0].factors[0], replacements);
  Size sum;
  for (const Size::Term& term : size.terms()) {
    Size product = term.coefficient;
    for (const AtomPointer& factor : term.factors)
      product = product * substitute_atom(factor, replacements);
    sum = sum + product;
  }
  return sum;
}

}  // namespace

Size substitute(const Size& size, const Substitution& replacements) {
  return size.constant() ? size : cached(substitute_terms, size, replacements);
}

int64_t evaluate(const Size& size, const Bindings& values) {
  int64_t sum = 0;
  bool overflowed = false;
  for (const Size::Term& term : size.terms()) {
    int64_t product = term.coefficient;
    for (const AtomPointer& factor : term.factors) {
      overflowed |= __builtin_mul_overflow(product, evaluate_atom(*factor, values), &product);
    }
    overflowed |= __builtin_add_overflow(sum, product, &sum);
  }
  if (overflowed || sum < -kUnbounded)
    fail("the size {} is too large: it does not fit in 64 bits", to_string(size));
  return sum;
}

std::map<std::string, Size> variables_of(const Size& size) {
  std::map<std::string, Size> variables;
  collect_variables(size, variables);
  return variables;
}

bool depends_on(const Size& size, const std::string& variable) {
  for (const Size::Term& term : size.terms()) {
    for (const AtomPointer& factor : term.factors) {
      if (factor->is_variable()
              ? factor->text == variable
              : depends_on(factor->left, variable) || depends_on(factor->right, variable)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace tinyfuse

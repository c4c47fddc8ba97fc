// Caches results of the size algebra by hash, and compares the operands exactly.
#include "ir/size/size_cache.h"

#include <algorithm>
#include <utility>

#include "ir/size/size_atoms.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostEntries = 1 << 18;

thread_local SizeCache* current_cache = nullptr;

// Unlike ==, this tells apart variables that share a name but not their bounds.
bool is_identical(const Size& a, const Size& b) {
  const auto same_atom = [](const AtomPointer& x, const AtomPointer& y) {
    return x == y || (x->kind == y->kind && x->text == y->text && x->range.min == y->range.min &&
                      x->range.max == y->range.max && x->multiple == y->multiple &&
                      is_identical(x->left, y->left) && is_identical(x->right, y->right));
  };
  const auto same_term = [&](const Size::Term& x, const Size::Term& y) {
    return x.coefficient == y.coefficient && std::ranges::equal(x.factors, y.factors, same_atom);
  };
  return &a.terms() == &b.terms() || std::ranges::equal(a.terms(), b.terms(), same_term);
}

}  // namespace

SizeCache::SizeCache() : outer_(std::exchange(current_cache, this)) {}
SizeCache::~SizeCache() { current_cache = outer_; }

Size cached(SizeRule rule, const Size& a, const Size& b) {
  if (current_cache == nullptr) return rule(a, b);
  auto& entries = current_cache->entries_;
  const uint64_t hash = mix_hash(mix_hash(reinterpret_cast<uintptr_t>(rule), a.hash()), b.hash());
  if (const auto found = entries.find(hash); found != entries.end()) {
    const SizeCache::Entry& entry = found->second;
    if (entry.rule == rule && is_identical(entry.a, a) && is_identical(entry.b, b))
      return entry.result;
  }
  Size result = rule(a, b);
  if (entries.size() >= kMostEntries) entries.clear();
  entries.insert_or_assign(hash, SizeCache::Entry{rule, a, b, result});
  return result;
}

Size cached(SubstitutionRule rule, const Size& size, const Substitution& replacements) {
  constexpr size_t kMostReplacements = 8;  // as many as a tensor has axes
  if (current_cache == nullptr || replacements.size() > kMostReplacements)
    return rule(size, replacements);
  auto& entries = current_cache->substituted_;
  uint64_t hash = size.hash();
  for (const auto& [name, value] : replacements)
    hash = mix_hash(mix_hash(hash, std::hash<std::string>()(name)), value.hash());
  const auto is_same = [](const auto& x, const auto& y) {
    return x.first == y.first && is_identical(x.second, y.second);
  };
  const auto found = entries.find(hash);
  if (found != entries.end() && is_identical(found->second.size, size) &&
      std::ranges::equal(found->second.replacements, replacements, is_same))
    return found->second.result;
  Size result = rule(size, replacements);
  if (entries.size() >= kMostEntries) entries.clear();
  entries.insert_or_assign(hash, SizeCache::Substituted{size, replacements, result});
  return result;
}

}  // namespace tinyfuse

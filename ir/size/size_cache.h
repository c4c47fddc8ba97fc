// Remembers results of the size algebra. Equal layers ask the same questions, and those are most of
// the work of fusing and scheduling them.
#pragma once

#include <unordered_map>

#include "ir/size/size.h"

namespace tinyfuse {

using SizeRule = Size (*)(const Size&, const Size&);

// Gives rule(a, b), from this thread's SizeCache if it has one.
Size cached(SizeRule rule, const Size& a, const Size& b);

// The same for rule(size, replacements).
using SubstitutionRule = Size (*)(const Size&, const Substitution&);
Size cached(SubstitutionRule rule, const Size& size, const Substitution& replacements);

// Caches its thread's results for as long as it lives.
class SizeCache {
 public:
  SizeCache();
  SizeCache(const SizeCache&) = delete;
  SizeCache& operator=(const SizeCache&) = delete;
  ~SizeCache();

 private:
  friend Size cached(SizeRule rule, const Size& a, const Size& b);
  friend Size cached(SubstitutionRule rule, const Size& size, const Substitution& replacements);
  struct Entry {
    SizeRule rule;
    Size a;
    Size b;
    Size result;
  };
  struct Substituted {
    Size size;
    Substitution replacements;
    Size result;
  };

  std::unordered_map<uint64_t, Substituted> substituted_;
  std::unordered_map<uint64_t, Entry> entries_;  // by the hash of the first three
  SizeCache* outer_;
};

}  // namespace tinyfuse

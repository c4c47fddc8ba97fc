// Remembers results of the size algebra. Equal layers ask the same questions, and those are most of
// the work of fusing and scheduling them.
#pragma once

#include <unordered_map>

#include "ir/size/size.h"

namespace tinyfuse {

using SizeRule = Size (*)(const Size&, const Size&);

// Gives rule(a, b), from this thread's SizeCache if it has one.
Size cached(SizeRule rule, const Size& a, const Size& b);

// Serves its thread for as long as it lives.
class SizeCache {
 public:
  SizeCache();
  SizeCache(const SizeCache&) = delete;
  SizeCache& operator=(const SizeCache&) = delete;
  ~SizeCache();

 private:
  friend Size cached(SizeRule rule, const Size& a, const Size& b);
  struct Entry {
    SizeRule rule;
    Size a;
    Size b;
    Size result;
  };

  std::unordered_map<uint64_t, Entry> entries_;  // by the hash of the first three
  SizeCache* outer_;
};

}  // namespace tinyfuse

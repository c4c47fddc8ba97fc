// Sets the limits of a graph, which docs/graph-format.md lists. support/ has those of its JSON.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tinyfuse::reader {

inline constexpr size_t kMaxTextBytes = 1000;  // of a string, or of a scoped name
inline constexpr size_t kMaxDeclared = 1000;   // config values, and symbols
inline constexpr size_t kMaxAttributes = 100;
inline constexpr size_t kMaxImports = 100;
inline constexpr size_t kMaxDepth = 100;
inline constexpr int kMaxRepeats = 10'000;
inline constexpr int kMaxNodes = 500'000;
inline constexpr int kMaxRank = 16;
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 44;
inline constexpr size_t kMaxSizeTerms = 64;
inline constexpr size_t kMaxSizeText = 4000;

// This one bounds what the others let through together. See support/work.h.
inline constexpr int64_t kMaxSteps = 50'000'000;

}  // namespace tinyfuse::reader

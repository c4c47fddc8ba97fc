// Words lists and counts, and finds the name that a misspelling meant.
#include "support/phrases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>

namespace tinyfuse {
namespace {

// The edits that turn one name into another. Case is free, and a swap of neighbours is one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  };
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] = std::min(
          {cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + !same(a[i - 1], b[j - 1])});
      if (i > 1 && j > 1 && same(a[i - 1], b[j - 2]) && same(a[i - 2], b[j - 1])) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

}  // namespace

std::string list_in_quotes(const Names& names) {
  Names listed;
  for (const std::string& name : names) listed.push_back(in_quotes(name));
  return fmt::format("{}", fmt::join(listed, ", "));
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string suggest(std::string_view name, const Names& known) {
  constexpr size_t kCompared = 64;
  constexpr size_t kListed = 12;
  if (known.empty()) return "There are none to choose from.";
  const size_t tolerance = std::min(1 + name.size() / 3, name.size() / 2);
  const bool is_one_word = name.find_first_of("_-") == std::string_view::npos;
  const std::string* nearest = &known.front();
  size_t least = SIZE_MAX;
  int64_t pairs_left = 50'000'000;  // of characters, so that the error is never long in coming
  const std::string_view wanted = name.substr(0, kCompared);
  for (const std::string& candidate : known) {
    const std::string compared = candidate.substr(0, kCompared);
    pairs_left -= std::ssize(wanted) * std::ssize(compared);
    if (pairs_left < 0) break;
    size_t edits = edit_distance(wanted, compared);
    // "sum" is nearer to "reduce_sum" than to "sub", and "multiply" to "mul" than to "matmul".
    if (candidate.ends_with(fmt::format("_{}", name))) edits = 0;
    if (is_one_word && candidate.size() > 2 && name.starts_with(candidate))
      edits = std::min(edits, tolerance);
    if (edits < least) {
      least = edits;
      nearest = &candidate;
    }
  }
  if (least <= tolerance) return fmt::format("Did you mean {}?", in_quotes(*nearest));
  if (known.size() > kListed) return fmt::format("The nearest is {}.", in_quotes(*nearest));
  return fmt::format("Choose from {}.", list_in_quotes(known));
}

}  // namespace tinyfuse

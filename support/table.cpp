// Pads cells to their column's width, counted in characters rather than bytes.
#include "support/table.h"

#include <algorithm>

#include "support/names.h"
#include "support/utf8.h"

namespace tinyfuse {

std::string format_table(const Table& table) {
  const auto& [rows, right] = table;
  std::vector<size_t> widths(rows.empty() ? 0 : rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i)
      widths[i] = std::max(widths[i], count_characters(printable(row[i])));
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < widths.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::string padding(widths[i] - count_characters(cell), ' ');
      line += right.contains(i) ? padding + cell : cell + padding;
      line += "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace tinyfuse

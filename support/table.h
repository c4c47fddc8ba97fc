// Prints text in aligned columns.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace tinyfuse {

using Row = std::vector<std::string>;

struct Table {
  std::vector<Row> rows;   // each has as many cells as the first, which is the head
  std::set<size_t> right;  // the columns that are not aligned left
};

std::string format_table(const Table& table);

}  // namespace tinyfuse

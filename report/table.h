// Text in aligned columns.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace tinyfuse {

using Row = std::vector<std::string>;

// Every row has as many cells as the first. Columns are aligned left unless they are in `right`.
std::string format_table(const std::vector<Row>& rows, const std::set<size_t>& right = {});

}  // namespace tinyfuse

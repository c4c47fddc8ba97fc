// Gives the tables and sentences that the text report and the HTML page share.
#pragma once

#include <string>
#include <vector>

#include "report/report.h"
#include "support/table.h"

namespace tinyfuse {

// Three digits and a decimal prefix, such as "12.6 M", or with a unit, "12.6 MB".
std::string abbreviate(double value, const std::string& unit = "");

std::string heading_of(const Report& report);
// A row for each group, between a head and a total.
Table table_of_groups(const Report& report, const std::vector<Entry>& groups);
Table table_of_levels(const Report& report);
// What the tables' figures are.
std::vector<std::string> legend_of(const Report& report);
// Why a decode step has its schedule.
std::string choice_of_schedule(const Report& report);

// Its blocks and threads, and what they take of a multiprocessor.
std::string shape_of(const Report& report, const Entry& entry);

}  // namespace tinyfuse

// Draws the page's pictures in SVG. A group is known by its place in the grouping, counted from 1,
// and whatever stands for it links to "#kernel-N".
#pragma once

#include "report/markup.h"
#include "report/report.h"

namespace tinyfuse {

Markup draw_graph(const Report& report, const Grouping& grouping);
Markup draw_roofline(const Roofline& roofline, const std::vector<Entry>& groups);
Markup draw_memory(const Report& report, const Grouping& grouping);  // empty with no temporaries

}  // namespace tinyfuse

// Prints `explain`: the launches of one call, what each computes and costs, and why it exists.
#pragma once

#include <string>

#include "report/report.h"

namespace tinyfuse {

std::string explain_as_text(const Report& report);
std::string explain_as_json(const Report& report);
std::string explain_as_html(const Report& report);  // one page, which loads nothing else

}  // namespace tinyfuse

// Includes fmt::format and fmt::print, from the header that compiles fastest in each fmt version.
#pragma once

#include <fmt/core.h>
#if FMT_VERSION >= 110000
#include <fmt/format.h>
#endif

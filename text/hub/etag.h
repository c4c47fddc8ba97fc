// Checks a file against the hash by which the hub names it.
#pragma once

#include <string>

#include "support/io/files.h"

namespace tinyfuse {

// An etag is the SHA-256 of a large file, or the SHA-1 that Git gives a small one. A mirror's tag
// of any other form says nothing of the content, and matches every file.
bool matches_etag(const Path& file, const std::string& etag);

}  // namespace tinyfuse

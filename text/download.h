// Talking to the hub: asking what a file is, and downloading it.
#pragma once

#include <cstdint>
#include <string>

#include "text/hub.h"

namespace tinyfuse {

// What the hub says of a file. Nothing in it has been checked for use as a path.
struct RemoteFile {
  bool exists = false;
  std::string commit;  // May be empty if the file does not exist.
  std::string etag;    // The hash of its content, which names its blob.
  uint64_t size = 0;
};

RemoteFile describe_remote_file(const HubSettings& settings, const std::string& url);

// Continues whatever `partial` holds until it is exactly `size` bytes long, or fails.
// `label` names the file in the progress bar.
void download(const HubSettings& settings, const std::string& url, uint64_t size,
              const Path& partial, const std::string& label);

}  // namespace tinyfuse

// Asks the hub about a file, and downloads it.
#pragma once

#include <cstdint>
#include <string>

#include "text/hub/hub.h"

namespace tinyfuse {

// What the hub says of a file. Nothing in it has been checked for use as a path.
struct RemoteFile {
  bool exists = false;
  bool is_revision_unknown = false;
  std::string commit;  // May be empty if the file does not exist.
  std::string etag;    // The hash of its content, which names its blob.
  uint64_t size = 0;
};

RemoteFile describe_remote_file(const HubSettings& settings, const std::string& url);

// Whether the file has the size and the hash that the hub gave.
bool is_copy_of(const RemoteFile& remote, const Path& file);

// Continues whatever `partial` holds until it is a copy of `remote`, or fails.
// `label` names the file in the progress bar.
void download(const HubSettings& settings, const std::string& url, const RemoteFile& remote,
              const Path& partial, const std::string& label);

}  // namespace tinyfuse

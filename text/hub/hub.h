// Fetches a model's files from the Hugging Face hub, through the cache that Python's tools use.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/interruption.h"
#include "support/io/files.h"

namespace tinyfuse {

// Whether `name` is spelled like a repository: "openai-community/gpt2", or just "gpt2".
bool is_hub_name(std::string_view name);

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  Path cache;
  std::string token;      // Empty for none. It is sent only to the endpoint's own host and port.
  Path certificates;      // Empty for the system's.
  bool offline = false;   // Forbids the network.
  bool progress = false;  // Reports downloads on stderr.
  std::function<void(std::chrono::milliseconds)> sleep = sleep_interruptibly;  // Before a retry.

  // Reads HF_ENDPOINT, HF_HUB_CACHE, HF_HOME, HF_TOKEN, HF_HUB_OFFLINE, SSL_CERT_FILE and kin.
  static HubSettings from_environment();
};

// One commit of one repository. A file that is in the cache costs no request, so a branch stays
// at the commit that the cache last saw, for as long as that has the files that are required.
class HubRepo {
 public:
  // `revision` is a branch, a tag, or a whole commit hash, which pins the files for ever.
  explicit HubRepo(std::string name, std::string revision = "main",
                   HubSettings settings = HubSettings::from_environment());

  // In place of the constructor's, before any file is fetched.
  void set_revision(std::string revision);

  // The file's path in the cache, after downloading it if need be. Fails if there is no such file.
  Path fetch(const std::string& file);

  // The same, but gives nothing if the commit has no such file, or if it is not cached and the
  // network is forbidden. Any other failure is an Error.
  std::optional<Path> try_fetch(const std::string& file);

  // The file's path if it is in the cache already. Makes no request.
  std::optional<Path> cached(const std::string& file) const;

  // Whether the hub has said, now or earlier, that the commit has no such file. Makes no request.
  bool is_known_to_lack(const std::string& file) const;

  // For when the commit has none of `files`. Moves to the branch's newest commit if that has one,
  // and says whether it did. Fails if a file that was given out earlier is another there.
  bool update_for(const std::vector<std::string>& files);

  const std::string& name() const { return name_; }
  bool is_offline() const { return settings_.offline; }

  // The commit that every file comes from. Empty until a fetch has learned it.
  const std::string& commit() const { return commit_; }

  // The folder in which the fetched files lie side by side, like a checkpoint folder.
  Path snapshot() const { return folder_ / "snapshots" / commit_; }

 private:
  std::optional<Path> fetch_from_hub(const std::string& file);
  std::string url_of(const std::string& revision, const std::string& file) const;
  void adopt_commit(const std::string& commit);
  // Files in `awaited` may differ there from what callers were told.
  void move_to(const std::string& commit, const std::vector<std::string>& awaited);
  void save_ref(const std::string& commit) const;
  std::optional<Path> give_out(const std::string& file, std::optional<Path> path);
  Path absence_note(const std::string& file) const {
    return folder_ / ".no_exist" / commit_ / file;
  }

  std::string name_;
  std::string revision_;
  HubSettings settings_;
  Path folder_;  // This repository's part of the cache.
  std::string commit_;
  std::mutex mutex_;                                  // Guards given_.
  std::map<std::string, std::optional<Path>> given_;  // What callers were told of each file.
};

}  // namespace tinyfuse

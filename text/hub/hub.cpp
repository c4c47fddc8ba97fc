// Keeps the hub cache. Inside a repository's folder, models--OWNER--NAME:
//   refs/BRANCH            holds the commit at which the branch was last seen
//   blobs/ETAG             a file's content, which is blobs/ETAG.incomplete while it downloads
//   snapshots/COMMIT/FILE  a link to the blob, made only once that matches its hash
//   .no_exist/COMMIT/FILE  empty, and says that the commit has no such file
#include "text/hub/hub.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>

#include "support/error.h"
#include "text/hub/download.h"
#include "text/hub/http.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

// One component of a path that cannot lead anywhere else.
bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= 200 && name[0] != '.' && name[0] != '-' &&
         url_escape(name) == name;
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void check_commit(const std::string& commit) {
  if (!is_commit(commit)) fail("the hub gave \"{}\" as its commit. Check HF_ENDPOINT.", commit);
}

// File names may come from a downloaded index of shards.
bool stays_inside(const std::string& relative) {
  const Path path = relative;
  const auto leaves = [](const Path& part) { return part.empty() || part == "." || part == ".."; };
  return !path.empty() && path.is_relative() && relative.find('\0') == std::string::npos &&
         std::none_of(path.begin(), path.end(), leaves);
}

bool is_file(const Path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

void create_parent(const Path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) {
    fail("cannot create {}: {}. Set HF_HUB_CACHE to a folder that you can write to.",
         path.parent_path().string(), error.message());
  }
}

// The lock that Python's client takes too, so that one process at a time downloads a blob.
class BlobLock {
 public:
  explicit BlobLock(const Path& path) {
    create_parent(path);
    descriptor_ = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (descriptor_ < 0) fail_on(path, "open");
  }
  BlobLock(const BlobLock&) = delete;
  BlobLock& operator=(const BlobLock&) = delete;
  ~BlobLock() { ::close(descriptor_); }

  void acquire(bool announce) const {
    if (announce && !try_to_acquire())
      std::fputs("Waiting for another process that is downloading the same file.\n", stderr);
    while (!try_to_acquire()) sleep_interruptibly(std::chrono::milliseconds(100));
  }

 private:
  // A file system without locks gives another error, and the hash is then the only guard.
  bool try_to_acquire() const {
    return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  }

  int descriptor_;
};

void move_file(const Path& from, const Path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) fail("{}: cannot write: {}", to.string(), error.message());
}

void link_to_blob(const Path& link, const Path& blob) {
  create_parent(link);
  std::error_code error;
  fs::remove(link, error);  // A link whose blob was deleted.
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (error && !is_file(link)) move_file(blob, link);  // The file system has no links.
}

}  // namespace

bool is_hub_name(std::string_view name) {
  if (name.find("--") != std::string_view::npos || name.find("..") != std::string_view::npos)
    return false;
  const size_t slash = name.find('/');
  if (slash == std::string_view::npos) return is_plain_name(name);
  return is_plain_name(name.substr(0, slash)) && is_plain_name(name.substr(slash + 1));
}

HubRepo::HubRepo(std::string name, std::string revision, HubSettings settings)
    : name_(std::move(name)), settings_(std::move(settings)) {
  if (!is_hub_name(name_)) fail("\"{}\" is not a hub name, which looks like OWNER/MODEL", name_);
  while (settings_.endpoint.ends_with('/')) settings_.endpoint.pop_back();
  std::string folder = "models--" + name_;
  if (const size_t slash = folder.find('/'); slash != std::string::npos)
    folder.replace(slash, 1, "--");
  folder_ = settings_.cache / folder;
  set_revision(std::move(revision));
}

void HubRepo::set_revision(std::string revision) {
  if (!stays_inside(revision))
    fail("{}: \"{}\" is not a branch, a tag or a commit", name_, revision);
  revision_ = std::move(revision);
  std::string seen = revision_;
  if (!is_commit(revision_)) std::ifstream(folder_ / "refs" / revision_) >> seen;
  commit_ = is_commit(seen) ? seen : "";
}

std::optional<Path> HubRepo::cached(const std::string& file) const {
  if (!stays_inside(file))
    fail("{}: \"{}\" is not the name of a file in a repository", name_, file);
  if (commit_.empty() || !is_file(snapshot() / file)) return std::nullopt;
  return snapshot() / file;
}

Path HubRepo::fetch(const std::string& file) {
  std::optional<Path> path = cached(file);
  if (!path && settings_.offline) {
    fail(
        "{}: {} is not in the cache at {}, and HF_HUB_OFFLINE forbids downloading it. Unset that, "
        "or give a local folder.",
        name_, file, settings_.cache.string());
  }
  // This asks even if the file is noted as absent, so that a mirror's slip does not last for ever.
  if (!path) path = fetch_from_hub(file);
  if (!path && update_for({file})) path = fetch_from_hub(file);
  if (!path)
    fail("{}: {} has no {} for it. Check the name of the model.", name_, settings_.endpoint, file);
  give_out(file, path);
  return *path;
}

std::optional<Path> HubRepo::try_fetch(const std::string& file) {
  const std::optional<Path> path = cached(file);
  const bool is_known = path || settings_.offline || is_known_to_lack(file);
  return give_out(file, is_known ? path : fetch_from_hub(file));
}

bool HubRepo::is_known_to_lack(const std::string& file) const {
  return !commit_.empty() && is_file(absence_note(file));
}

std::optional<Path> HubRepo::give_out(const std::string& file, std::optional<Path> path) {
  const std::scoped_lock lock(mutex_);
  return given_[file] = std::move(path);
}

bool HubRepo::update_for(const std::vector<std::string>& files) {
  if (settings_.offline || commit_.empty() || is_commit(revision_)) return false;
  return std::ranges::any_of(files, [&](const std::string& file) {
    const RemoteFile remote = with_error_context(
        name_, [&] { return describe_remote_file(settings_, url_of(revision_, file)); });
    if (!remote.exists || remote.commit == commit_) return false;
    move_to(remote.commit, files);
    return true;
  });
}

void HubRepo::move_to(const std::string& commit, const std::vector<std::string>& awaited) {
  check_commit(commit);
  save_ref(commit);
  HubRepo newest(name_, commit, settings_);
  const std::scoped_lock lock(mutex_);
  for (const auto& [file, path] : given_) {
    if (std::ranges::count(awaited, file) > 0) continue;
    const std::optional<Path> now = newest.try_fetch(file);
    std::error_code ignored;
    if (path && now ? fs::equivalent(*path, *now, ignored) : path == now) continue;
    fail(
        "{}: the cached commit lacks {}, and the newest of {} has another {}, which was read "
        "already. The cache now points to the newest, so run this again.",
        name_, awaited.front(), revision_, file);
  }
  commit_ = commit;
}

std::string HubRepo::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, name_, url_escape(revision),
                     url_escape(file, "/"));
}

std::optional<Path> HubRepo::fetch_from_hub(const std::string& file) {
  const auto url = [&] { return url_of(commit_.empty() ? revision_ : commit_, file); };
  return with_error_context(name_ + ": " + file, [&]() -> std::optional<Path> {
    RemoteFile remote = describe_remote_file(settings_, url());
    if (remote.is_revision_unknown && !commit_.empty() && commit_ != revision_) {
      // The branch's history was rewritten, and the cached commit is gone.
      remote = describe_remote_file(settings_, url_of(revision_, file));
      if (!remote.commit.empty()) move_to(remote.commit, {file});
    }
    if (remote.is_revision_unknown) {
      fail("{} knows no such revision as \"{}\". Give a branch, a tag or a commit.",
           settings_.endpoint, revision_);
    }
    if (!remote.commit.empty()) adopt_commit(remote.commit);
    std::error_code error;
    if (!remote.exists) {
      // A bare 404 counts only for a commit that is known to exist.
      if (!remote.commit.empty() || (!commit_.empty() && fs::exists(snapshot(), error))) {
        // The note only saves a request, so a read-only cache does without.
        fs::create_directories(absence_note(file).parent_path(), error);
        std::ofstream(absence_note(file)).close();
      }
      return std::nullopt;
    }
    if (!is_plain_name(remote.etag))
      fail("the hub gave \"{}\" as its hash. Check HF_ENDPOINT.", remote.etag);

    const BlobLock lock(settings_.cache / ".locks" / folder_.filename() / (remote.etag + ".lock"));
    lock.acquire(settings_.progress);
    if (std::optional<Path> path = cached(file)) return path;  // Another process was quicker.
    const Path blob = folder_ / "blobs" / remote.etag;
    if (!is_copy_of(remote, blob)) {
      const Path partial = blob.string() + ".incomplete";
      create_parent(partial);
      download(settings_, url(), remote, partial, file);
      move_file(partial, blob);
    }
    link_to_blob(snapshot() / file, blob);
    fs::remove(absence_note(file), error);
    return snapshot() / file;
  });
}

void HubRepo::adopt_commit(const std::string& commit) {
  check_commit(commit);
  if (commit_ == commit) return;
  if (!commit_.empty()) {
    fail(
        "asked for commit {}, but was offered {}. Check HF_ENDPOINT, or remove {} to start afresh.",
        commit_, commit, folder_.string());
  }
  save_ref(commit);
  commit_ = commit;
}

void HubRepo::save_ref(const std::string& commit) const {
  const Path ref = folder_ / "refs" / revision_;
  create_parent(ref);
  write_file(ref, commit);
}

}  // namespace tinyfuse

// Speaks the hub's protocol: redirects, the headers that describe a file, and resuming by range.
#include "text/hub/download.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <memory>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "text/hub/etag.h"
#include "text/hub/http.h"

namespace tinyfuse {
namespace {

constexpr int redirect_limit = 10;
constexpr int fruitless_attempt_limit = 3;
constexpr int retry_limit = 5;
constexpr std::chrono::seconds longest_back_off(8);
constexpr std::chrono::seconds longest_wait(600);  // The hub's rate limits last five minutes.

// A bar that redraws itself on a terminal. Elsewhere it takes a line for each tenth.
class ProgressBar {
 public:
  ProgressBar(std::string label, uint64_t size, bool shown)
      : label_(std::move(label)), size_(size), shown_(shown && size >= 10'000'000) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (terminal_ && step_ >= 0) std::fputc('\n', stderr);
  }

  void update(uint64_t done) {
    if (!shown_) return;
    const double part = static_cast<double>(done) / static_cast<double>(size_);
    const int step = static_cast<int>(part * (terminal_ ? 500 : 10));
    if (std::exchange(step_, step) == step) return;
    const std::string line = fmt::format(
        "{} [{:<24}] {:3}% of {:.1f} MB", label_, std::string(static_cast<size_t>(part * 24), '#'),
        static_cast<int>(part * 100), static_cast<double>(size_) / 1e6);
    std::fputs((terminal_ ? "\r" + line : line + "\n").c_str(), stderr);
  }

 private:
  std::string label_;
  uint64_t size_;
  bool shown_;
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  int step_ = -1;
};

// Follows redirects. The reply carries the hub's own headers from the first hop that gave them,
// since the last hop is often a storage host that knows nothing of commits.
HttpReply ask_once(const HubSettings& settings, HttpRequest request) {
  const std::string hub =
      with_error_context("HF_ENDPOINT", [&] { return origin_of(settings.endpoint); });
  request.headers.emplace_back("Accept-Encoding: identity");  // Sizes are those of the file itself.
  const std::vector<std::string> headers = request.headers;
  request.certificates = settings.certificates;
  std::map<std::string, std::string> described;
  for (int hop = 0; hop <= redirect_limit; ++hop) {
    const std::string origin = origin_of(request.url);
    if (hub.starts_with("https:") && !origin.starts_with("https:")) {
      fail("refused a redirect from {} to {}, which is not encrypted", hub, origin);
    }
    request.headers = headers;
    if (origin == hub && !settings.token.empty())
      request.headers.push_back("Authorization: Bearer " + settings.token);
    HttpReply reply = send_request(request);
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (reply.headers.contains(name)) described.emplace(name, reply.header(name));
      if (described.contains(name)) reply.headers[name] = described[name];
    }
    const bool answered = !request.receive && described.size() == 3;
    if (reply.redirect.empty() || answered) return reply;
    request.url = reply.redirect;
  }
  fail("{} redirected more than {} times", hub, redirect_limit);
}

// The hub gives the end of a rate limit as `RateLimit: "resolvers";r=0;t=SECONDS`.
std::chrono::seconds wait_asked_for(const HttpReply& reply) {
  constexpr std::string_view used_up = ";r=0;t=";
  std::string limit = reply.header("ratelimit");
  std::erase(limit, ' ');
  uint32_t seconds = 0;
  if (const size_t at = limit.find(used_up); reply.status == 429 && at != std::string::npos)
    std::from_chars(limit.data() + at + used_up.size(), limit.data() + limit.size(), seconds);
  return std::max(reply.retry_after, std::chrono::seconds(seconds));
}

// Asks again, after a wait, while the server is busy or at fault.
HttpReply ask(const HubSettings& settings, const HttpRequest& request) {
  std::chrono::seconds back_off(1);
  for (int retry = 1;; ++retry) {
    HttpReply reply = ask_once(settings, request);
    const bool may_pass = reply.status == 408 || reply.status == 429 || reply.status / 100 == 5;
    if (!may_pass || retry > retry_limit) return reply;
    const std::chrono::seconds asked = wait_asked_for(reply);
    if (asked > longest_wait) {
      fail("{} answered HTTP {}, and asks for a wait of {} seconds. Try again after that.",
           settings.endpoint, reply.status, asked.count());
    }
    // A second more, since the server may have rounded down.
    const std::chrono::seconds wait = std::max(back_off, asked + std::chrono::seconds(1));
    if (settings.progress) {
      fmt::print(stderr, "The hub answered HTTP {}. Retry {} of {} follows in {} s.\n",
                 reply.status, retry, retry_limit, wait.count());
    }
    settings.sleep(wait);
    back_off = std::min(2 * back_off, longest_back_off);
  }
}

[[noreturn]] void fail_on_status(const HubSettings& settings, const HttpReply& reply) {
  if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
    fail(
        "{} has no such repository, or denies access to it (HTTP {}). Check the name; a private "
        "or gated model needs a valid token in HF_TOKEN.",
        settings.endpoint, reply.status);
  }
  fail("{} answered HTTP {}. Try again later.", settings.endpoint, reply.status);
}

std::string header_or(const HttpReply& reply, const char* name, const char* fallback) {
  return reply.header(reply.headers.contains(name) ? name : fallback);
}

uint64_t size_on_disk(const Path& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  return error ? 0 : size;
}

// One request for the rest of the file.
HttpReply download_rest(const HubSettings& settings, const std::string& url, uint64_t size,
                        const Path& partial, ProgressBar& bar) {
  const auto fail_to_write = [&] { fail_on(partial, "write"); };
  uint64_t done = size_on_disk(partial);
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(nullptr, std::fclose);
  HttpRequest request{url};
  if (done > 0) request.headers.push_back(fmt::format("Range: bytes={}-", done));
  request.receive = [&](const HttpReply& reply, std::string_view bytes) {
    if (!file) {
      if (reply.status != 206) {
        done = 0;  // A server may ignore the range, and send it all.
      } else if (!reply.header("content-range").starts_with(fmt::format("bytes {}-", done))) {
        fail("asked for the bytes from {} on, but was sent others. Remove {} and try again.", done,
             partial.string());
      }
      file.reset(std::fopen(partial.c_str(), done > 0 ? "abe" : "wbe"));
      if (!file) fail_to_write();
    }
    done += bytes.size();
    if (done > size) {
      std::remove(partial.c_str());
      fail("was sent more than the {} bytes that the hub announced. Try again later.", size);
    }
    if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size()) fail_to_write();
    bar.update(done);
  };
  HttpReply reply = ask(settings, request);
  if (file && std::fclose(file.release()) != 0) fail_to_write();
  return reply;
}

void download_to_size(const HubSettings& settings, const std::string& url, uint64_t size,
                      const Path& partial, const std::string& label) {
  if (size == 0 || size_on_disk(partial) > size) write_file(partial, "");
  ProgressBar bar(label, size, settings.progress);
  uint64_t furthest = size_on_disk(partial);
  for (int fruitless = 0; size_on_disk(partial) != size;) {
    const HttpReply reply = download_rest(settings, url, size, partial, bar);
    if (reply.status >= 400) fail_on_status(settings, reply);
    const uint64_t done = size_on_disk(partial);
    fruitless = done > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, done);
    if (fruitless == fruitless_attempt_limit) {
      fail("the download broke off at {} of {} bytes ({}). Run the command again to resume it.",
           done, size,
           reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure);
    }
  }
}

}  // namespace

RemoteFile describe_remote_file(const HubSettings& settings, const std::string& url) {
  const HttpReply reply = ask(settings, {url});
  if (!reply.failure.empty()) {
    fail(
        "cannot reach {}: {}. Check the network, or set HF_HUB_OFFLINE=1 to use only cached files.",
        settings.endpoint, reply.failure);
  }
  RemoteFile file{.commit = reply.header("x-repo-commit")};
  // Mirrors often give no code.
  const std::string code = reply.header("x-error-code");
  file.is_revision_unknown = code == "RevisionNotFound";
  if (file.is_revision_unknown) return file;
  if (reply.status == 404 && (code.empty() || code == "EntryNotFound")) return file;
  if (reply.status != 200 && reply.redirect.empty()) fail_on_status(settings, reply);

  file.exists = true;
  file.etag = header_or(reply, "x-linked-etag", "etag");
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = header_or(reply, "x-linked-size", "content-length");
  const bool sized =
      std::from_chars(size.data(), size.data() + size.size(), file.size).ec == std::errc();
  if (file.commit.empty() || file.etag.empty() || !sized) {
    fail(
        "{} did not give the file's commit, hash and size, as a hub does. Check HF_ENDPOINT and "
        "any proxy.",
        settings.endpoint);
  }
  return file;
}

bool is_copy_of(const RemoteFile& remote, const Path& file) {
  std::error_code error;
  return std::filesystem::file_size(file, error) == remote.size && !error &&
         matches_etag(file, remote.etag);
}

void download(const HubSettings& settings, const std::string& url, const RemoteFile& remote,
              const Path& partial, const std::string& label) {
  // A second attempt starts afresh, since the fault may lie in what an earlier run left.
  for (int attempt = 0; attempt < 2; ++attempt) {
    download_to_size(settings, url, remote.size, partial, label);
    if (is_copy_of(remote, partial)) return;
    std::remove(partial.c_str());
  }
  fail("what {} sent does not match its hash {}, twice over. Check HF_ENDPOINT and any proxy.",
       settings.endpoint, remote.etag);
}

}  // namespace tinyfuse

// A hub with one repository, on the loopback interface.
#pragma once

#include <map>

#include "support/hash.h"
#include "tests/testing.h"
#include "tests/text/hub/loopback_server.h"
#include "text/hub/hub.h"

namespace tinyfuse::testing {

inline constexpr const char* first_commit = "1111111111111111111111111111111111111111";
inline constexpr const char* second_commit = "2222222222222222222222222222222222222222";

inline Response ranged(const Request& request, const std::string& content) {
  const std::string range = request.header("Range");
  if (range.empty()) return {200, {}, content};
  const size_t from = std::stoul(range.substr(6));
  return {206,
          {fmt::format("Content-Range: bytes {}-{}/{}", from, content.size() - 1, content.size())},
          content.substr(from)};
}

// Serves the repository "owner/model", whose tag v2 is its second commit. A test plants a fault by
// setting `tamper`.
struct Hub {
  static constexpr const char* weights = "0123456789abcdefghijklmnopqrstuvwxyz";

  Response answer(const Request& request) {
    const std::string prefix = "/owner/model/resolve/";
    if (!request.path.starts_with(prefix)) return {401};
    const size_t slash = request.path.find('/', prefix.size());
    const std::string revision = request.path.substr(prefix.size(), slash - prefix.size());
    const std::string commit = revision == "main" ? head
                               : revision == "v2" ? second_commit
                                                  : revision;
    if (!commits.contains(commit)) return {404, {"X-Error-Code: RevisionNotFound"}};
    const auto file = commits[commit].find(request.path.substr(slash + 1));
    if (file == commits[commit].end())
      return {404, {"X-Error-Code: EntryNotFound", "X-Repo-Commit: " + commit}};
    Response response = ranged(request, file->second);
    response.headers.push_back("X-Repo-Commit: " + commit);
    const auto known = etags.find(file->second);
    const std::string etag = known != etags.end() ? known->second : hash_hex(file->second);
    response.headers.push_back("ETag: W/\"" + etag + "\"");
    return response;
  }

  HubRepo open(const std::string& revision = "main",
               const std::string& name = "owner/model") const {
    return HubRepo(name, revision, settings);
  }
  Path folder() const { return settings.cache / "models--owner--model"; }
  Path blob() const { return folder() / "blobs" / etags.at(weights); }
  std::string fetch_error() const {
    return error_of([&] { open().fetch("weights"); });
  }

  std::map<std::string, std::map<std::string, std::string>> commits = {
      {first_commit,
       {{"config.json", "old"}, {"weights", weights}, {"a/b%20c", "deep"}, {"empty", ""}}},
      {second_commit, {{"config.json", "new"}, {"weights", "retrained"}}}};
  // By content, from sha256sum and `git hash-object`. Other files get a tag that is neither.
  std::map<std::string, std::string> etags = {
      {weights, "74e7e5bb9d22d6db26bf76946d40fff3ea9f0346b884fd0694920fccfad15e33"},
      {"", "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"}};
  std::string head = first_commit;
  std::function<void(const Request&, Response&)> tamper;
  TemporaryFolder temporary;
  LoopbackServer server{[this](const Request& request) {
    Response response = answer(request);
    if (tamper) tamper(request, response);
    return response;
  }};
  std::vector<int64_t> waits;  // before each retry, in seconds
  HubSettings settings{
      .endpoint = server.url() + "/",
      .cache = temporary.path / "hub",
      .sleep = [this](std::chrono::milliseconds time) { waits.push_back(time.count() / 1000); }};
};

}  // namespace tinyfuse::testing

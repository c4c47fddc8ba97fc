// The hub client, against a hub that the test runs on the loopback interface.
#include "text/hub/hub.h"

#include "support/parallel.h"
#include "tests/text/hub/local_hub.h"
#include "text/tokenizer/tokenizer.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

TEST_CASE_FIXTURE(Hub, "a download has the layout of Python's cache") {
  HubRepo repo = open();
  const Path path = repo.fetch("weights");
  CHECK(path == folder() / "snapshots" / first_commit / "weights");
  CHECK(read_file(path) == weights);
  CHECK(fs::read_symlink(path) == "../../blobs/" + etags[weights]);
  CHECK(read_file(folder() / "refs/main") == first_commit);
  CHECK(repo.commit() == first_commit);
  CHECK(read_file(repo.fetch("a/b c")) == "deep");
  CHECK(read_file(repo.fetch("empty")).empty());
  for (const Request& request : server.take_requests())
    CHECK(request.header("Accept-Encoding") == "identity");
}

TEST_CASE_FIXTURE(Hub, "what is cached, present or absent, costs no request") {
  open().fetch("weights");
  CHECK(!open().try_fetch("absent.json"));
  CHECK(fs::exists(folder() / ".no_exist" / first_commit / "absent.json"));
  server.take_requests();
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(!open().try_fetch("absent.json"));
  CHECK(server.take_requests().empty());
  CHECK(contains(error_of([&] { open().fetch("absent.json"); }), "has no absent.json"));
}

TEST_CASE_FIXTURE(Hub, "a partial snapshot is completed from its own commit") {
  open().fetch("config.json");
  head = second_commit;
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(read_file(open(second_commit).fetch("weights")) == "retrained");
  CHECK(read_file(folder() / "refs/main") == first_commit);
  CHECK(contains(error_of([&] { open("v9").fetch("weights"); }), "no such revision"));
}

TEST_CASE_FIXTURE(Hub, "a file of another commit is refused") {
  tamper = [](const Request&, Response& response) {
    response.headers[0] = std::string("X-Repo-Commit: ") + second_commit;
  };
  CHECK(contains(error_of([&] { open(first_commit).fetch("weights"); }), "was offered 2222"));
}

TEST_CASE_FIXTURE(Hub, "a deleted blob is fetched again, and a kept one is not") {
  const Path path = open().fetch("weights");
  fs::remove(blob());
  CHECK(read_file(open().fetch("weights")) == weights);
  fs::remove(path);
  server.take_requests();
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(server.take_requests().back().method == "HEAD");
}

TEST_CASE_FIXTURE(Hub, "offline, only the cache is used") {
  open().fetch("config.json");
  server.take_requests();
  settings.offline = true;
  CHECK(read_file(open().fetch("config.json")) == "old");
  CHECK(!open().try_fetch("weights"));
  CHECK(contains(fetch_error(), "HF_HUB_OFFLINE"));
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(Hub, "a failure is not mistaken for an absent file") {
  open().fetch("config.json");
  for (const int status : {0, 403, 503}) {
    tamper = [=](const Request&, Response& response) { response = {status}; };
    CHECK(contains(error_of([&] { open().try_fetch("weights"); }),
                   status == 0 ? "cannot reach" : "HTTP " + std::to_string(status)));
  }
  CHECK(!fs::exists(folder() / ".no_exist"));
}

TEST_CASE_FIXTURE(Hub, "a busy or failing hub is asked again, after longer and longer waits") {
  std::map<std::string, std::vector<int>> statuses = {{"HEAD", {500, 429, 408}},
                                                      {"GET", {504, 502}}};
  tamper = [&](const Request& request, Response& response) {
    std::vector<int>& left = statuses[request.method];
    if (left.empty()) return;
    response = {left.back(), {}, "busy"};
    left.pop_back();
  };
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(std::exchange(waits, {}) == std::vector<int64_t>{1, 2, 4, 1, 2});

  statuses["GET"].assign(6, 503);
  CHECK(contains(error_of([&] { open().fetch("config.json"); }), "HTTP 503. Try again later"));
  CHECK(std::exchange(waits, {}) == std::vector<int64_t>{1, 2, 4, 8, 8});
  statuses["HEAD"] = {403};
  CHECK(contains(error_of([&] { open().fetch("config.json"); }), "HTTP 403"));
  CHECK(waits.empty());
}

TEST_CASE_FIXTURE(Hub, "a retry waits as long as the hub asks, within reason") {
  std::vector<std::string> headers = {"Retry-After: soon", "Retry-After: 30",
                                      R"(RateLimit: "resolvers";r=0;t=55)",
                                      "Retry-After: Fri, 01 Jan 1999 00:00:00 GMT"};
  tamper = [&](const Request&, Response& response) {
    if (headers.empty()) return;
    response = {429, {headers.back()}};
    headers.pop_back();
  };
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(waits == std::vector<int64_t>{1, 56, 31, 8});
  headers = {"Retry-After: 3600"};
  CHECK(contains(error_of([&] { open().fetch("config.json"); }), "a wait of 3600 seconds"));
}

TEST_CASE_FIXTURE(Hub, "an interruption ends a request or a wait, and harms nothing") {
  {
    const InterruptionScope scope([] { return false; });
    CHECK_THROWS_AS(open().fetch("weights"), Interrupted);
    CHECK_THROWS_AS(HubSettings().sleep(std::chrono::hours(1)), Interrupted);
  }
  CHECK(read_file(open().fetch("weights")) == weights);
}

TEST_CASE_FIXTURE(Hub, "a branch moves on for a required file that its cached commit lacks") {
  commits[second_commit] = {{"config.json", "old"}, {"later", "new"}};
  HubRepo repo = open();
  repo.fetch("config.json");
  head = second_commit;
  CHECK(!repo.try_fetch("later"));
  CHECK(contains(error_of([&] { repo.fetch("never"); }), "has no never"));
  CHECK(contains(error_of([&] { open(first_commit).fetch("later"); }), "has no later"));
  CHECK(read_file(folder() / "refs/main") == first_commit);
  SUBCASE("that is still there") {}
  SUBCASE("that is gone") { commits.erase(first_commit); }
  CHECK(read_file(repo.fetch("later")) == "new");
  CHECK(repo.commit() == second_commit);
  CHECK(read_file(repo.snapshot() / "config.json") == "old");
  CHECK(read_file(folder() / "refs/main") == second_commit);
}

TEST_CASE_FIXTURE(Hub, "files of two commits are never mixed") {
  commits[second_commit]["later"] = "new";
  HubRepo repo = open();
  repo.fetch("config.json");
  head = second_commit;
  CHECK(contains(error_of([&] { repo.fetch("later"); }), "has another config.json"));
  CHECK(repo.commit() == first_commit);
  CHECK(read_file(open().fetch("config.json")) == "new");
  CHECK(read_file(open().fetch("later")) == "new");
}

TEST_CASE_FIXTURE(Hub, "a mistyped name leaves nothing in the cache") {
  CHECK(contains(error_of([&] { open("main", "owner/modle").fetch("weights"); }),
                 "no such repository"));
  CHECK(!fs::exists(settings.cache));
}

TEST_CASE_FIXTURE(Hub, "a bare name follows a relative redirect, with its token") {
  settings.token = "secret";
  tamper = [](const Request& request, Response& response) {
    if (request.path.starts_with("/model/"))
      response = {307, {"Location: /owner" + request.path}, "moved"};
  };
  CHECK(read_file(open("main", "model").fetch("weights")) == weights);
  for (const Request& request : server.take_requests())
    CHECK(request.header("Authorization") == "Bearer secret");
}

TEST_CASE_FIXTURE(Hub, "the token does not follow a redirect to another server") {
  LoopbackServer storage([](const Request& request) { return ranged(request, weights); });
  settings.token = "secret";
  tamper = [&](const Request&, Response& response) {
    response = {
        302,
        {"Location: " + storage.url() + "/large", std::string("X-Repo-Commit: ") + first_commit,
         "X-Linked-Etag: \"" + etags[weights] + "\"", "X-Linked-Size: 36"},
        "moved"};
  };
  open().fetch("weights");
  CHECK(read_file(blob()) == weights);
  const std::vector<Request> requests = storage.take_requests();
  REQUIRE(requests.size() == 1);
  CHECK(!contains(requests[0].head, "secret"));
}

TEST_CASE_FIXTURE(Hub, "a redirect loop ends") {
  tamper = [](const Request& request, Response& response) {
    response = {302, {"Location: " + request.path}};
  };
  CHECK(contains(fetch_error(), "redirected more than"));
}

TEST_CASE_FIXTURE(Hub, "a download that keeps breaking is resumed") {
  tamper = [](const Request&, Response& response) { response.hang_up_after = 10; };
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(server.take_requests().back().header("Range") == "bytes=30-");
}

TEST_CASE_FIXTURE(Hub, "a cut-off file is never used, and the next run completes it") {
  tamper = [](const Request& request, Response& response) {
    response.hang_up_after = request.header("Range").empty() ? 10 : 0;
  };
  CHECK(contains(fetch_error(), "broke off at 10 of 36 bytes"));
  CHECK(!open().cached("weights"));
  CHECK(!fs::exists(blob()));
  server.take_requests();
  SUBCASE("by range") { tamper = nullptr; }
  SUBCASE("from a server that ignores ranges") {
    tamper = [](const Request& request, Response& response) {
      if (request.method == "GET") response = {200, {}, weights};
    };
  }
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(server.take_requests().back().header("Range") == "bytes=10-");
}

TEST_CASE_FIXTURE(Hub, "a body of the wrong size is refused") {
  for (const size_t size : {5, 50}) {
    tamper = [=](const Request& request, Response& response) {
      if (request.method == "GET") response = {200, {}, std::string(size, 'x')};
    };
    CHECK(contains(fetch_error(), "36 bytes"));
    CHECK(!open().cached("weights"));
  }
}

TEST_CASE_FIXTURE(Hub, "a download is used only if it matches its hash") {
  SUBCASE("SHA-256") {}
  SUBCASE("Git's SHA-1") { etags[weights] = "9c0c74386841357098b8550e41db0a04953a95ce"; }
  tamper = [](const Request&, Response& response) { response.body[20] ^= 1; };
  CHECK(contains(fetch_error(), "does not match its hash " + etags[weights]));
  CHECK(!open().cached("weights"));
  CHECK(fs::is_empty(folder() / "blobs"));
  tamper = nullptr;
  CHECK(read_file(open().fetch("weights")) == weights);
}

TEST_CASE_FIXTURE(Hub, "what an earlier run left damaged is downloaded again") {
  fs::create_directories(folder() / "blobs");
  for (const char* suffix : {".incomplete", ""}) {
    for (const size_t size : {10, 36, 50}) {
      fs::remove_all(folder() / "snapshots");
      fs::remove(blob());
      write_file(blob().string() + suffix, std::string(size, 'x'));
      CHECK(read_file(open().fetch("weights")) == weights);
    }
  }
}

TEST_CASE_FIXTURE(Hub, "a range other than the one asked for is not appended") {
  tamper = [](const Request& request, Response& response) {
    if (!request.header("Range").empty()) response.headers[0] = "Content-Range: bytes 9-35/36";
    response.hang_up_after = 10;
  };
  CHECK(contains(fetch_error(), "was sent others"));
  CHECK(read_file(blob().string() + ".incomplete") == "0123456789");
}

TEST_CASE_FIXTURE(Hub, "a cache that cannot note an absent file does without") {
  open().fetch("config.json");
  write_file(folder() / ".no_exist", "");
  CHECK(!open().try_fetch("absent.json"));
}

TEST_CASE_FIXTURE(Hub, "of several clients at once, one downloads") {
  parallel_for(4, [&](size_t) { open().fetch("weights"); });
  int downloads = 0;
  for (const Request& request : server.take_requests()) downloads += request.method == "GET";
  CHECK(downloads == 1);
  CHECK(read_file(blob()) == weights);
}

TEST_CASE_FIXTURE(Hub, "no name leads out of the cache") {
  for (const std::string& name : {std::string("../../../out"), std::string("a/../../../../out"),
                                  std::string(".."), (temporary.path / "out").string()}) {
    CAPTURE(name);
    for (const auto& [header, cause] : {std::pair("X-Repo-Commit: ", "as its commit"),
                                        {"ETag: ", "as its hash"},
                                        {"X-Linked-Etag: ", "as its hash"}}) {
      const std::string line = header + name;
      tamper = [&](const Request&, Response& response) { response.headers.push_back(line); };
      CHECK(contains(fetch_error(), cause));
    }
    tamper = [&](const Request&, Response& response) {
      response = {404, {"X-Repo-Commit: " + name}};
    };
    CHECK(contains(fetch_error(), "as its commit"));
    CHECK(contains(error_of([&] { open().fetch(name); }), "not the name of a file"));
    CHECK(contains(error_of([&] { open(name); }), "not a branch"));
    CHECK(contains(error_of([&] { open("main", name); }), "not a hub name"));
  }
  CHECK(std::distance(fs::directory_iterator(temporary.path), {}) == 1);
}

TEST_CASE_FIXTURE(Hub, "neither a ref nor a redirect leads to a local file") {
  write_file(temporary.path / "weights", "private");
  fs::create_directories(folder() / "refs");
  fs::create_directories(folder() / "snapshots");
  write_file(folder() / "refs/main", "../../..");
  CHECK(!open().cached("weights"));
  tamper = [&](const Request&, Response& response) {
    response = {302, {"Location: file://" + (temporary.path / "weights").string()}};
  };
  CHECK(contains(fetch_error(), "not an http or https address"));
  tamper = nullptr;
  CHECK(read_file(open().fetch("weights")) == weights);
  CHECK(read_file(folder() / "refs/main") == first_commit);
}

TEST_CASE_FIXTURE(Hub, "a repository with only the older tokenizer files loads") {
  commits[head]["config.json"] = "{}";
  commits[head]["vocab.json"] = R"({"a": 0, "b": 1, "ab": 2})";
  commits[head]["merges.txt"] = "a b\n";
  commits[head]["added_tokens.json"] = R"({"<new>": 3})";
  HubRepo repo = open();
  CHECK(Tokenizer::load(repo).encode("ab<new>") == std::vector<int32_t>{2, 3});
}

TEST_CASE_FIXTURE(Hub, "a repository with only a vocab.txt loads") {
  commits[head]["config.json"] = R"({"model_type": "bert"})";
  commits[head]["vocab.txt"] = "[UNK]\n[CLS]\n[SEP]\na\n";
  HubRepo repo = open();
  CHECK(Tokenizer::load(repo).encode("A") == std::vector<int32_t>{1, 3, 2});
}

TEST_CASE_FIXTURE(Hub, "the files beside a tokenizer.json are fetched with it") {
  commits[head]["tokenizer.json"] = R"({"model": {"vocab": {"a": 0}, "merges": []},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}})";
  commits[head]["config.json"] = R"({"model_type": "gpt2"})";
  commits[head]["special_tokens_map.json"] = R"({"pad_token": "<pad>"})";
  commits[head]["chat_template.jinja"] = "{{ messages }}";
  for (const bool offline : {false, true}) {
    settings.offline = offline;
    HubRepo repo = open();
    CHECK(Tokenizer::load(repo).encode("a<pad><|endoftext|>") == std::vector<int32_t>{0, 2, 1});
    CHECK(repo.cached("chat_template.jinja"));
  }
}

TEST_CASE("hub names") {
  for (const char* name : {"gpt2", "openai-community/gpt2", "Qwen/Qwen2.5-0.5B"})
    CHECK(is_hub_name(name));
  for (const char* name : {"", "./gpt2", "/gpt2", "a/b/c", "a/", "../a", "a--b", "a b"})
    CHECK(!is_hub_name(name));
}

TEST_CASE("settings follow the environment") {
  const TemporaryFolder home;
  for (const char* name : {"HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "XDG_CACHE_HOME",
                           "HF_HUB_OFFLINE", "SSL_CERT_FILE", "HUGGINGFACE_HUB_CACHE",
                           "HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN"})
    unsetenv(name);
  const auto with = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
    return HubSettings::from_environment();
  };
  CHECK(with("HOME", home.path).cache == home.path / ".cache/huggingface/hub");
  CHECK(with("HF_HOME", home.path).cache == home.path / "hub");
  write_file(home.path / "token", "saved\n");
  CHECK(with("HUGGINGFACE_HUB_CACHE", "older").cache == "older");
  CHECK(with("HF_HUB_CACHE", "~/models").cache == home.path / "models");
  CHECK(with("HF_TOKEN", "").token == "saved");
  CHECK(with("HUGGING_FACE_HUB_TOKEN", "older").token == "older");
  CHECK(with("HF_TOKEN", "given").token == "given");
  CHECK(with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").token.empty());
  CHECK(with("CURL_CA_BUNDLE", "curl.pem").certificates == "curl.pem");
  CHECK(with("SSL_CERT_FILE", "ssl.pem").certificates == "ssl.pem");
  CHECK(with("TRANSFORMERS_OFFLINE", "1").offline);
  CHECK(!with("HF_HUB_OFFLINE", "0").offline);
  CHECK(with("HF_HUB_OFFLINE", "true").offline);
}

}  // namespace
}  // namespace tinyfuse::testing

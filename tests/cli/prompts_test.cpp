// `generate --prompts` on the CPU: its input, its results, and resuming.
#include <sys/file.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

struct Prompts : Cpu {
  static Words command(Words words) {
    words.insert(words.begin(), {"generate", "tiny", "--device", "cpu", "--prompts"});
    return words;
  }

  std::map<int, json> results_of(const std::string& input, Words words = {}) const {
    words.insert(words.begin(), "-");
    return by_index(succeeds(command(words), input).out);
  }

  std::map<int, json> saved() const { return by_index(read_file(at("out.jsonl"))); }
};

void check_same(const std::map<int, json>& a, const std::map<int, json>& b) {
  REQUIRE(a.size() == b.size());
  for (const auto& [index, result] : a) check_same_completion(result, b.at(index));
}

TEST_CASE_FIXTURE(Prompts, "each prompt gets what it would alone, with its own settings") {
  const std::vector<std::pair<json, Words>> cases = {
      {{{"prompt", "a"}}, {"-n", "9"}},
      {{{"prompt", ""}, {"id", "é\"\n"}, {"max_tokens", 3.0}}, {"-n", "3"}},
      {{{"prompt", "two\nlines"}, {"id", 7}, {"max_tokens", 0}}, {"-n", "0"}},
      {{{"prompt", std::string(21, 'b')}, {"top_k", nullptr}}, {"-n", "9"}},
      {{{"prompt", std::string(24, 'c')}}, {"-n", "9"}},
      {{{"prompt", std::string(40, 'd')}, {"truncate", "left"}}, {"-n", "9", "--truncate", "left"}},
      {{{"prompt", "of"}, {"top_k", 9}, {"seed", 5}}, {"-n", "9", "--top-k", "9", "--seed", "5"}},
      {{{"prompt", "abab"}, {"repetition_penalty", 0.5}},
       {"-n", "9", "--repetition-penalty", "0.5"}}};
  std::string input;
  for (const auto& each : cases) input += each.first.dump() + "\n";
  const std::map<int, json> results = results_of(input, {"-n", "9", "--batch", "3"});
  REQUIRE(results.size() == cases.size());
  for (const auto& [index, result] : results) {
    auto [line, words] = cases[index];
    words.insert(words.begin(), {"generate", "tiny", line["prompt"].get<std::string>()});
    check_same_completion(result, result_of(words));
    CHECK(result.value("id", json()) == line.value("id", json()));
  }
  CHECK(results.at(3)["stop_reason"] == "context");
}

TEST_CASE_FIXTURE(Prompts, "texts end at a stop or an end token, also with no KV cache") {
  write_file(at("uncached.json"), kUncachedGraph);
  const std::map<int, json> results =
      by_index(succeeds({"generate", "uncached.json", "--tokenizer", "tiny", "--prompts", "-", "-n",
                         "4", "--stop", "cd"},
                        "a\nm\n")
                   .out);
  CHECK(results.at(0)["text"] == "b");
  CHECK(results.at(0)["stop_reason"] == "stop_text");
  CHECK(results.at(1)["text"] == "nopq");
  config["eos_token_id"] = results_of("a", {"-n", "1"}).at(0)["tokens"][0];
  write_file(at("tiny/config.json"), config.dump());
  CHECK(results_of("a").at(0)["stop_reason"] == "end_token");
}

TEST_CASE_FIXTURE(Prompts, "random numbers depend on the seed and the index, and on nothing else") {
  const auto drawn = [&](const std::string& input, const char* seed, const char* batch) {
    return results_of(input, {"--temperature", "1", "-n", "8", "--seed", seed, "--batch", batch});
  };
  const std::map<int, json> all = drawn("a\na\na\na\n", "1", "4");
  check_same(all, drawn("a\na\na\na\n", "1", "1"));
  check_same_completion(all.at(2), drawn("other\nneighbours\na\n", "1", "2").at(2));
  std::set<json> distinct;
  for (const auto& results : {all, drawn("a\na\na\na\n", "2", "4")}) {
    for (const auto& each : results) distinct.insert(each.second["tokens"]);
  }
  CHECK(distinct.size() == 8);
}

TEST_CASE_FIXTURE(Prompts, "line ends, blank lines and a byte-order mark change nothing") {
  for (const Words& lines :
       {Words{" a b", "c"}, Words{R"({"prompt": " a b"})", R"({"prompt": "c"})"}}) {
    const std::map<int, json> clean = results_of(" a b\nc\n", {"-n", "2"});
    for (const char* end : {"\n", "\r\n", "\r", "\n \t\n\n"})
      CHECK(results_of("\xEF\xBB\xBF" + lines[0] + end + lines[1], {"-n", "2"}) == clean);
  }
  for (const auto& [text, cause] :
       std::map<std::string, std::string>{{"\n\n", "empty"},
                                          {std::string("a\0\n\0", 4), "UTF-16"},
                                          {"\xFF\xFE\x2D\x4E", "UTF-16"},
                                          {"\x1F\x8B\x08", "gzip"},
                                          {"[\n  {\n    \"prompt\": \"a\"}]", "JSON array"}}) {
    write_file(at("in.txt"), text);
    refuses(command({"in.txt", "-o", "out.jsonl"}), {"in.txt", cause});
  }
}

TEST_CASE_FIXTURE(Prompts, "JSON Lines under a title get a note") {
  const Outcome outcome = succeeds(command({"-", "-n", "1"}), "title\n{\"prompt\": \"a\"}\n");
  CHECK(contains(outcome.err, "line 2 looks like JSON"));
}

TEST_CASE_FIXTURE(Prompts, "a bad line is reported by number, and is done once it is mended") {
  const std::vector<std::pair<std::string, std::string>> bad = {
      {R"({"prompt": "a)", "column"},
      {R"({"text": "a"})", "this one has \"text\""},
      {R"(["a"])", "array"},
      {R"({"prompt": 1})", "must be a string"},
      {R"({"prompt": "a", "prompt": "b"})", "duplicate key"},
      {R"({"prompt": "a", "id": [1]})", "\"id\" is an array"},
      {R"({"prompt": "a", "id": 123456789012345678901234567890})", "as a string"},
      {std::string("{\0}", 3), "NUL"},
      {R"({"prompt": "a", "max_tokens": -1})", "whole number"},
      {R"({"prompt": "a", "top_k": 1.5})", "whole number"},
      {R"({"prompt": "a", "temperature": "hot"})", "must be a number"},
      {R"({"prompt": "a", "top_p": 0})", "top_p is 0"},
      {R"({"prompt": "a", "min_p": 2})", "min_p is 2"},
      {R"({"prompt": "a", "stop": [1]})", "array of strings"},
      {"{\"prompt\": \"\xFF\"}", "UTF-8"},
      {json{{"prompt", std::string(25, 'a')}}.dump(), "25 tokens"}};
  const std::string good = "{\"prompt\": \"a\", \"temprature\": 1}\n";
  std::string text = "\n" + good;
  std::string mended = text;
  for (const auto& each : bad) {
    text += each.first + "\n" + good;
    mended += good + good;
  }
  write_file(at("in.jsonl"), text);
  const Words words = command({"in.jsonl", "-o", "out.jsonl", "-n", "1", "--resume"});
  const Outcome outcome = tinyfuse(words);
  CHECK(outcome.status == 1);
  CHECK(contains(outcome.err, "16 of 33 prompts"));
  CHECK(contains(outcome.err, "ignoring \"temprature\""));
  for (int i = 0; i < bad.size(); ++i) {
    const size_t start = outcome.err.find(fmt::format("in.jsonl: line {}: ", 3 + 2 * i));
    REQUIRE(start != std::string::npos);
    CHECK(
        contains(outcome.err.substr(start, outcome.err.find('\n', start) - start), bad[i].second));
    CHECK(saved().contains(2 * i + 2));
  }
  CHECK(saved().size() == bad.size() + 1);
  write_file(at("in.jsonl"), mended);
  succeeds(words);
  CHECK(saved().size() == 2 * bad.size() + 1);
}

TEST_CASE_FIXTURE(Prompts, "a line over the limit is bad, and the next is read") {
  write_file(at("long.txt"), "a\n");
  std::filesystem::resize_file(at("long.txt"), 3 + (64 << 20));
  std::ofstream(at("long.txt"), std::ios::app) << "\nb\n";
  const Outcome outcome = tinyfuse(command({"long.txt", "-o", "out.jsonl", "-n", "1"}));
  CHECK(contains(outcome.err, "line 2: the line is longer than 64 MiB"));
  CHECK(saved().contains(2));
}

TEST_CASE_FIXTURE(Prompts, "--resume finishes a file that was cut off anywhere") {
  write_file(at("in.jsonl"), varied_prompts(20));
  const Words words = command({"in.jsonl", "-o", "out.jsonl", "--seed", "1", "--resume"});
  succeeds(words);
  const std::string whole = read_file(at("out.jsonl"));
  const size_t line = whole.find('\n', whole.size() / 2) + 1;
  for (const std::string& start :
       {whole.substr(0, 0), whole.substr(0, 4), whole.substr(0, line - 1), whole.substr(0, line),
        whole.substr(0, line + 30), whole.substr(0, line) + std::string(9, '\0'), whole}) {
    write_file(at("out.jsonl"), start);
    succeeds(words);
    CHECK(read_file(at("out.jsonl")).starts_with(start.substr(0, start.rfind('\n') + 1)));
    check_same(saved(), by_index(whole));
  }
}

TEST_CASE_FIXTURE(Prompts, "after Ctrl-C or kill -9, --resume gives every prompt once") {
  constexpr int kCount = 1500;
  write_file(at("in.jsonl"), varied_prompts(kCount));
  const Words words = command({"in.jsonl", "-o", "out.jsonl", "--resume"});
  const auto previous = std::signal(SIGINT, SIG_DFL);  // a shell's background job ignores it
  for (const size_t bytes : {1, 25'000, 50'000}) {
    const int signal = bytes == 25'000 ? SIGINT : SIGKILL;
    meanwhile = [&](pid_t child) {
      siginfo_t ended{};
      while ((!has("out.jsonl") || std::filesystem::file_size(at("out.jsonl")) < bytes) &&
             waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0)
        std::this_thread::yield();
      kill(child, signal);
    };
    const Outcome outcome = tinyfuse(words);
    if (contains(outcome.err, "finished: ")) continue;  // before the signal came
    CHECK(outcome.status == 128 + signal);
    CHECK(contains(outcome.err, "--resume to go on") == (signal == SIGINT));
  }
  std::signal(SIGINT, previous);
  meanwhile = [](pid_t) {};
  CHECK(contains(succeeds(words).err, "of them in an earlier run"));
  const std::map<int, json> results = saved();
  CHECK(results.size() == kCount);
  CHECK(results.rbegin()->first == kCount - 1);
}

TEST_CASE_FIXTURE(Prompts, "a file of results is never replaced, nor resumed with other prompts") {
  write_file(at("in.txt"), "a\nb\n");
  const Words words = command({"in.txt", "-n", "1", "-o", "out.jsonl", "--resume"});
  succeeds(words);
  const std::string results = read_file(at("out.jsonl"));
  refuses(command({"in.txt", "-o", "out.jsonl"}), {"--resume"});
  refuses(command({"in.txt", "-o", "in.txt", "--resume"}), {"file of prompts"});
  refuses(command({"in.txt", "-o", "absent/out.jsonl"}), {"cannot write"});
  for (const auto& [other, where] : std::map<std::string, std::string>{
           {"b\na\n", "line 1"}, {"a\n", "too few"}, {"a\n\nnew\nb\n", "line 3"}}) {
    write_file(at("in.txt"), other);
    refuses(words, {"not all for the prompts", where});
  }
  write_file(at("in.txt"), "a\nb\nc\n");
  const int holder = open(at("out.jsonl").c_str(), O_RDONLY | O_CLOEXEC);
  REQUIRE(flock(holder, LOCK_EX) == 0);
  refuses(words, {"another process"});
  close(holder);
  CHECK(read_file(at("out.jsonl")) == results);
  succeeds(words);
  CHECK(saved().size() == 3);

  for (const std::string& foreign :
       {std::string("my notes"), results + results, "{}\n" + results}) {
    write_file(at("out.jsonl"), foreign);
    refuses(words, {"out.jsonl: line ", "cannot be resumed"});
    CHECK(read_file(at("out.jsonl")) == foreign);
  }
}

TEST_CASE_FIXTURE(Prompts, "a full disk is an error, and a closed pipe is not") {
  write_file(at("in.jsonl"), varied_prompts(200));
  refuses(command({"in.jsonl", "-o", "/dev/full"}), {"/dev/full", "No space"});
  CHECK(tinyfuse(command({"in.jsonl"}), "", true).status == 0);
}

TEST_CASE_FIXTURE(Prompts, "flags that do not go together are bad usage") {
  refuses({"generate", "tiny"}, {"PROMPT or --prompts"}, 2);
  refuses({"generate", "tiny", "a", "--prompts", "in.txt"}, {"--prompts"}, 2);
  refuses({"generate", "tiny", "a", "--batch", "2"}, {"--prompts"}, 2);
  refuses({"generate", "tiny", "a", "--devices", "0"}, {"--prompts"}, 2);
  refuses(command({"in.txt", "--resume"}), {"--output"}, 2);
  refuses(command({"in.txt", "--batch", "0"}), {"--batch"}, 2);
  refuses(command({"in.txt", "--devices", "0"}), {"--device"}, 2);
  for (const char* list : {"0,", "cpu", "-1", "0,all"})
    refuses({"score", "tiny", "in.txt", "--devices", list}, {"--devices"}, 2);
  write_file(at("in.txt"), "a b");
  refuses({"score", "tiny", "in.txt", "--devices", "all"}, {"CUDA driver"});
}

}  // namespace
}  // namespace tinyfuse::testing

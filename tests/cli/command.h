// Runs the built binary in a folder of its own, and writes small models for it.
#pragma once

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "engine/weights/random.h"
#include "ir/read/read_graph.h"
#include "runtime/weights/safetensors.h"
#include "tests/testing.h"
#include "text/tokenizer/bpe.h"

namespace tinyfuse::testing {

using Words = std::vector<std::string>;
using nlohmann::json;

struct Outcome {
  int status;  // or 128 and the signal
  std::string out;
  std::string err;
};

inline std::vector<json> json_lines(const std::string& text) {
  std::vector<json> lines;
  for (size_t start = 0; start < text.size(); start = text.find('\n', start) + 1)
    lines.push_back(json::parse(text.substr(start, text.find('\n', start) - start)));
  return lines;
}

// The results of `generate --prompts`, of which none may come twice.
inline std::map<int, json> by_index(const std::string& text) {
  std::map<int, json> results;
  for (const json& line : json_lines(text)) CHECK(results.emplace(line["index"], line).second);
  return results;
}

// JSON Lines whose prompts and settings all differ, some of which fill a context of 24.
inline std::string varied_prompts(int count) {
  const std::vector<json> settings = {json::object(),
                                      {{"top_k", 20}},
                                      {{"repetition_penalty", 1.5}},
                                      {{"temperature", 0.7}, {"top_p", 0.9}, {"stop", "e"}}};
  std::string lines;
  for (int i = 0; i < count; ++i) {
    json line = settings[i % settings.size()];
    line["prompt"] =
        (std::to_string(i) + " of shoes and ships, and sealing wax").substr(0, 1 + i * 7 % 24);
    line["max_tokens"] = 1 + i * 5 % 11;
    lines += line.dump() + "\n";
  }
  return lines;
}

// Two results of `generate --json` in f32, which may have rounded differently.
inline void check_same_completion(const json& a, const json& b) {
  for (const char* key : {"text", "tokens", "stop_reason"}) CHECK(a[key] == b[key]);
  REQUIRE(a["logprobs"].size() == b["logprobs"].size());
  for (size_t i = 0; i < a["logprobs"].size(); ++i)
    CHECK(std::abs(a["logprobs"][i].get<double>() - b["logprobs"][i].get<double>()) < 1e-4);
}

inline constexpr const char* kIdentityGraph = R"({
  "format": 1,
  "inputs": {"x": {"dtype": "f32", "shape": ["rows", 8]}},
  "nodes": [
    {"out": "s", "op": "sin", "in": ["x"]},
    {"out": "c", "op": "cos", "in": ["x"]},
    {"out": "s2", "op": "mul", "in": ["s", "s"]},
    {"out": "c2", "op": "pow", "in": ["c", 2]},
    {"out": "y", "op": "add", "in": ["s2", "c2"]}
  ],
  "outputs": ["y"]
})";

// It continues with the token after the largest so far, which no KV cache can give.
inline constexpr const char* kUncachedGraph = R"({
  "format": 1,
  "inputs": {"ids": {"dtype": "i64", "shape": ["batch", "tokens"]}},
  "nodes": [
    {"out": "top", "op": "reduce_max", "in": ["ids"], "keepdims": true},
    {"out": "next", "op": "add", "in": ["top", 1]},
    {"out": "each", "op": "broadcast", "in": ["next"], "shape": ["batch", "tokens"]},
    {"out": "column", "op": "reshape", "in": ["each"], "shape": ["batch", "tokens", 1]},
    {"out": "count", "op": "iota", "size": 257},
    {"out": "token", "op": "cast", "in": ["count"], "dtype": "i64"},
    {"out": "chosen", "op": "eq", "in": ["column", "token"]},
    {"out": "logits", "op": "cast", "in": ["chosen"], "dtype": "f32"}
  ],
  "outputs": ["logits"]
})";

struct Sandbox {
  // Writes identity.json with its input x.safetensors, and the checkpoint folder `tiny`: a GPT-2
  // with one token for each byte, and a context of 24.
  Sandbox() {
    write_file(at("identity.json"), kIdentityGraph);
    write_safetensors(at("x.safetensors"), {{"x", random_floats("x", DType::f32, {3, 8}, 0, 1)}});
    std::filesystem::create_directory(at("tiny"));
    write_file(at("tiny/config.json"), config.dump());
    const Path file = Path(TINYFUSE_SOURCE_DIR) / "models/gpt2.json";
    const LoadedGraph loaded = read_graph({file, read_file(file), config.dump()});
    for (const NodeId id : nodes_of(loaded.graph, Op::weight)) {
      weights[loaded.weight_names.at(loaded.graph[id].name).back()] =
          random_weight(loaded.graph, id);
    }
    write_safetensors(at("tiny/model.safetensors"), weights);
    json vocabulary = {{"<|endoftext|>", 256}};
    for (int byte = 0; byte < 256; ++byte) {
      vocabulary[spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
    }
    write_file(at("tiny/vocab.json"), vocabulary.dump());
    write_file(at("tiny/merges.txt"), "#version: 0.2\n");
  }

  Path at(const std::string& name) const { return folder.path / name; }
  bool has(const std::string& name) const { return std::filesystem::exists(at(name)); }
  void hide(const char* library_variable) { variables[library_variable] = at("absent.so"); }

  Outcome tinyfuse(Words words, const std::string& input = "", bool closed_pipe = false) const {
    const TemporaryFolder streams;
    write_file(streams.path / "in", input);
    words.insert(words.begin(), TINYFUSE_BINARY);
    std::vector<char*> argv;
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    const Path in = streams.path / "in";
    const Path out = streams.path / "out";
    const Path err = streams.path / "err";
    Words settings;
    for (const auto& [name, value] : variables) settings.push_back(name + "=" + value);
    std::vector<char*> environment;
    for (std::string& setting : settings) environment.push_back(setting.data());
    for (char** each = environ; *each != nullptr; ++each) {
      if (!variables.contains({*each, std::strcspn(*each, "=")})) environment.push_back(*each);
    }
    environment.push_back(nullptr);
    // The child must not allocate: under a sanitizer, another thread may have held the lock.
    const pid_t child = fork();
    if (child == 0) {
      dup2(open(in.c_str(), O_RDONLY), 0);
      dup2(creat(out.c_str(), 0600), 1);
      dup2(creat(err.c_str(), 0600), 2);
      if (std::array<int, 2> ends{}; closed_pipe && pipe(ends.data()) == 0) {
        close(ends[0]);
        dup2(ends[1], 1);
      }
      if (chdir(folder.path.c_str()) == 0) execve(argv[0], argv.data(), environment.data());
      std::_Exit(127);
    }
    meanwhile(child);
    int status = 0;
    waitpid(child, &status, 0);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(out),
            read_file(err)};
  }

  Outcome succeeds(const Words& words, const std::string& input = "") const {
    Outcome outcome = tinyfuse(words, input);
    REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
    return outcome;
  }

  json result_of(Words words) const {
    words.emplace_back("--json");
    return json::parse(succeeds(words).out);
  }

  // One message that has each of the parts, nothing on stdout, and no file added or removed.
  void refuses(const Words& words, const Words& parts, int status = 1) const {
    const std::set<Path> before = files();
    const Outcome outcome = tinyfuse(words);
    INFO(json(words).dump(-1, ' ', false, json::error_handler_t::replace), " said: ", outcome.err);
    CHECK(outcome.status == status);
    CHECK(outcome.out.empty());
    CHECK(contains(outcome.err, "error: "));
    CHECK(outcome.err.find("error: ") == outcome.err.rfind("\nerror: ") + 1);
    for (const std::string& part : parts) CHECK(contains(outcome.err, part));
    CHECK(files() == before);
  }

  std::set<Path> files() const {
    using Walk = std::filesystem::recursive_directory_iterator;
    return {Walk(folder.path), Walk()};
  }

  TemporaryFolder folder;
  json config = {{"model_type", "gpt2"}, {"vocab_size", 257},
                 {"n_positions", 24},    {"n_embd", 64},
                 {"n_head", 1},          {"n_layer", 1},
                 {"eos_token_id", 256},  {"tie_word_embeddings", false}};
  Tensors weights;
  std::function<void(pid_t)> meanwhile = [](pid_t) {};  // is called while the binary runs
  std::map<std::string, std::string> variables = {{"HF_HUB_OFFLINE", "1"},
                                                  {"HF_HUB_CACHE", at("hub")}};
};

// A machine with neither a driver nor NVRTC.
struct Cpu : Sandbox {
  Cpu() {
    hide("TINYFUSE_DRIVER");
    hide("TINYFUSE_NVRTC");
  }
};

}  // namespace tinyfuse::testing

// Small models through the public library, on the CPU and on the simulator or a GPU.
#pragma once

#include "tests/cli/command.h"
#include "tests/device_testing.h"
#include "tinyfuse/tinyfuse.h"

namespace tinyfuse::testing {

using Ints = std::vector<int32_t>;

struct Loading : Sandbox {
  // The tokenizer gets merges, so that one more letter can change the last token.
  Loading() {
    require_gpu();
    json vocabulary = json::parse(read_file(at("tiny/vocab.json")));
    for (const char byte : {1, 2}) vocabulary.erase(spell_bytes(std::string(1, byte)));
    vocabulary.update({{"th", 1}, {"the", 2}});
    write_file(at("tiny/vocab.json"), vocabulary.dump());
    write_file(at("tiny/merges.txt"), "#version: 0.2\nt h\nth e\n");
  }

  Model load(const std::string& device, const std::string& model = "tiny") const {
    return Model::load(at(model), {.device = device, .dtype = DType::f32});
  }
};

inline void check_same(const Completion& a, const Completion& b) {
  CHECK(a.text == b.text);
  CHECK(a.stop_reason == b.stop_reason);
  REQUIRE(a.tokens.size() == b.tokens.size());
  for (size_t i = 0; i < a.tokens.size(); ++i) {
    CHECK(a.tokens[i].id == b.tokens[i].id);
    CHECK(std::abs(a.tokens[i].logprob - b.tokens[i].logprob) < 1e-4);
  }
}

}  // namespace tinyfuse::testing

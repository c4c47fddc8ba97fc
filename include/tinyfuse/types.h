// The plain values that go into tinyfuse and come out. Later releases may add members at the end.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

// A bool takes one byte. i8 and f8 hold only quantized operands, so no input or output has them.
enum class DType { f32, f16, bf16, i32, i64, boolean, i8, f8 };

// A dense, row-major tensor in memory that the caller owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::vector<int64_t> shape = {};
};
using TensorViews = std::map<std::string, TensorView>;  // by their names in the graph

struct Score {
  double logprob = 0;  // the sum over the scored tokens, in nats
  int64_t count = 0;   // of those tokens
  bool greedy = true;  // whether each was the most likely
};

// Neighbouring tokens that have one label, such as a person's name.
struct Span {
  std::string label;  // without its "B-" or "I-"
  float score = 0;    // the mean of its tokens' probabilities
  int64_t start = 0;  // in bytes of the text
  int64_t end = 0;
};

// A classifier of texts fills the first two, and one of tokens the last.
struct Classification {
  std::string label;          // the likeliest
  std::vector<float> scores;  // one for each of Model::labels
  std::vector<Span> spans = {};
};

struct RankedText {
  int64_t index = 0;  // among the texts that were given
  float score = 0;
};

// Stands for 1 where top_k, top_p or min_p is set, and else for 0.
inline constexpr float kDefaultTemperature = std::numeric_limits<float>::lowest();

struct GenerateOptions {
  int64_t max_tokens = 64;
  float temperature = kDefaultTemperature;  // 0 is greedy, whatever the limits below say
  int32_t top_k = 0;                        // 0 keeps every token
  float top_p = 1;
  uint64_t seed = 0;
  float repetition_penalty = 1;        // above 1, tokens that the text has become less likely
  std::vector<std::string> stop = {};  // the text ends before whichever is complete first
  bool truncate_left = false;          // drops a long prompt's start, to leave room for new tokens
  float min_p = 0;  // keeps the tokens whose probability is at least this share of the largest
};

struct Token {
  int32_t id = 0;
  float logprob = 0;  // the model's own: before the temperature, any limit and any penalty

  bool operator==(const Token&) const = default;
};

enum class StopReason {
  length,     // max_tokens were made
  context,    // the text filled the context
  end_token,  // the model made one of its end tokens
  stop_text,  // one of GenerateOptions::stop appeared
  cancelled,  // the callback declined
};

struct Completion {
  std::string text;           // without the prompt, and without a stop text
  std::vector<Token> tokens;  // without an end token, but with those that made a stop text
  StopReason stop_reason = StopReason::length;
  int64_t prompt_tokens = 0;   // after any truncation
  int64_t reused_tokens = 0;   // of those, the ones that the cache held already
  int64_t guessed_tokens = 0;  // that were looked up in the text, and checked several in a step
  int64_t kept_guesses = 0;    // of those, the ones that the model went on to choose
};

// What a completion has grown by, valid during the callback. Text waits while it could be the start
// of a character or of a stop text, so either part may be empty.
struct Piece {
  std::string_view text;
  std::span<const Token> tokens;
};
using PieceCallback = std::function<bool(const Piece&)>;  // false cancels

}  // namespace tinyfuse

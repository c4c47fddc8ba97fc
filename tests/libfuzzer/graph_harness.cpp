// A graph, and after a NUL the config.json that it is read with.
#include <random>

#include "ir/bind.h"
#include "ir/read/read_graph.h"
#include "ir/read/read_ops.h"
#include "support/io/files.h"
#include "support/names.h"
#include "support/work.h"
#include "tests/libfuzzer/harness.h"

namespace tinyfuse::harness {
namespace {

// What the shipped graphs leave out: sizes with arithmetic, and the rarer ops and attributes.
constexpr const char* kSizes = R"json({"format": 1,
"config": {"a.list": null, "step": -2},
"symbols": {"n": {"min": 1, "max": 4096}},
"inputs": {"x": {"dtype": "f16", "shape": ["2 * n + 1", "m", "a.list[1] ** 2"]}},
"nodes": [
{"out": "s", "op": "slice", "in": ["x"], "start": "n - 3", "stop": -9, "step": "step"},
{"out": "t", "op": "transpose", "in": ["s"], "perm": [2, 0, 1]},
{"out": "r", "op": "reshape", "in": ["t"], "shape": [-1, 3]},
{"out": "c", "op": "concat", "in": ["r", {"op": "log_softmax", "in": ["r"], "axis": 0}]},
{"out": "i", "op": "argmax", "in": ["c"], "axis": 1, "keepdims": true},
{"out": "g", "op": "gather", "in": ["x", "min(n, m) // 2 % 5"], "axis": 1},
{"out": "b", "op": "broadcast", "in": [{"op": "iota", "size": "max(m - n, 0)"}], "shape": [2, "max(m - n, 0)"]},
{"out": "y", "op": "reduce_mean", "in": [{"op": "cast", "in": ["b"], "dtype": "bf16"}]}],
"outputs": ["i", "g", "y"]})json";

constexpr const char* kTask = R"json({"format": 1,
"inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
"weights": {"w": {"shape": [9, 4]}},
"nodes": [
{"out": "x", "op": "gather", "in": ["w", "ids"], "from_end": true},
{"out": "a", "op": "scatter", "in": ["w", "ids", "x"], "accumulate": true, "any_order": true},
{"out": "b", "op": "scatter", "in": ["a", "ids", 1], "axis": 1, "from_end": false},
{"out": "c", "op": "cumsum", "in": ["x"], "axis": -2}],
"task": {"name": "classify", "outputs": ["c"], "return": {"op": "reduce_max", "in": ["c"], "axis": 1}},
"outputs": ["b"]})json";

std::string shipped(const char* file) { return read_file(Path(TINYFUSE_SOURCE_DIR) / file); }

// The start and the length of a name or a number in the text.
std::pair<size_t, size_t> any_word(const std::string& text, std::minstd_rand& random) {
  size_t start = random() % text.size();
  while (start + 1 < text.size() && !is_word_character(text[start])) ++start;
  while (start > 0 && is_word_character(text[start - 1])) --start;
  size_t end = start;
  while (end < text.size() && is_word_character(text[end])) ++end;
  return {start, end - start};
}

// Changes a word to one of its kind, which nearly always leaves valid JSON.
void change_a_word(std::string& text, std::minstd_rand& random) {
  static const Names ops = reader::core_op_names();
  static const Names numbers = {"0",
                                "1",
                                "-1",
                                "2",
                                "-3",
                                "0.5",
                                "2147483648",
                                "1099511627776",
                                "4611686018427387904",
                                "-9223372036854775808"};
  static const Names operators = {" + ", " - ", " * ", " // ", " % ", " in "};
  const auto any_of = [&](const Names& names) { return names[random() % names.size()]; };
  const auto [start, length] = any_word(text, random);
  const auto [other_start, other_length] = any_word(text, random);
  std::string word = text.substr(start, length);
  const std::string other =
      random() % 3 == 0 ? any_of(numbers) : text.substr(other_start, other_length);
  if (word.find_first_not_of("0123456789") == std::string::npos) {
    word = any_of(numbers);
  } else if (text.substr(0, start).ends_with(R"("op": ")")) {
    word = any_of(ops);
  } else {
    word = random() % 2 == 0 ? other : "(" + word + any_of(operators) + other + ")";
  }
  text.replace(start, length, word);
}

}  // namespace

std::vector<std::string> seeds() {
  return {std::string(kSizes) + '\0' + R"({"a": {"list": [1, 3]}})",
          kTask,
          shipped("examples/attention.json"),
          shipped("examples/layer_norm.json"),
          shipped("examples/linear.json") + '\0' + R"({"gelu": true, "dtype": "bf16"})",
          shipped("models/gpt2.json") + '\0' + R"({"model_type": "gpt2", "n_layer": 1})",
          shipped("models/llama.json") + '\0' + R"({"num_hidden_layers": 1, "head_dim": 8})",
          shipped("models/phi3.json") + '\0' + R"({"num_hidden_layers": 1, "head_dim": 4,
            "rope_scaling": {"type": "longrope", "short_factor": [1, 2.5]}})"};
}

void read(std::string_view bytes) {
  // Less than the reader's own, so that a runaway graph takes little of the fuzzer's time.
  const WorkLimit limit(200'000);
  const size_t end = std::min(bytes.find('\0'), bytes.size());
  const std::string config(bytes.substr(std::min(end + 1, bytes.size())));
  const Graph graph = read_graph({"graph.json", std::string(bytes.substr(0, end)), config}).graph;
  to_string(graph);
  // As a run with the smallest inputs would.
  Bindings sizes;
  for (const Declared& input : inputs_of(graph)) {
    for (const Size& size : input.type.shape) {
      for (const auto& [name, symbol] : variables_of(size)) sizes[name] = range_of(symbol).min;
    }
  }
  for (const Requirement& requirement : graph.requirements)
    evaluate(requirement.nonnegative, sizes);
  for (const Node& node : graph.nodes) evaluate(node.shape(), sizes);
}

}  // namespace tinyfuse::harness

extern "C" [[gnu::weak]] size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// libFuzzer's own changes, to bytes, seldom get past the parser.
extern "C" [[gnu::visibility("default")]] size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                                                         size_t most,
                                                                         unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || random() % 4 == 0) return LLVMFuzzerMutate(data, size, most);
  std::string text(data, data + size);
  tinyfuse::harness::change_a_word(text, random);
  return text.copy(reinterpret_cast<char*>(data), most);
}

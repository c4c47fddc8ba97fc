// Attention's backward pass, from the forward pass's own log-sum-exp, on each template.
#include <fmt/ranges.h>

#include <array>

#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// Two heads of attention, and then its gradients, as one graph.
struct Training {
  int queries = 150;
  int keys = 150;
  int depth = 16;
  int columns = 16;
  DType dtype = DType::f16;
  std::string mask = node("keep", "le", "`j`, `i`");  // from "i", "j" and "pads"
  bool is_capped = false;
  std::vector<std::string> outputs = {"of_q", "of_k", "of_v"};

  std::string text() const {
    const std::string type(name_of(dtype));
    std::string nodes = fmt::format(
        "{{`out`: `j`, `op`: `iota`, `size`: {}}}, {{`out`: `row`, `op`: `iota`, `size`: {}}}",
        keys, queries);
    const auto add = [&](const char* out, const char* op, const std::string& in,
                         const std::string& more = "") { nodes += ", " + node(out, op, in, more); };
    const std::string turn = "`perm`: [0, 2, 1]";
    const std::string keep = "`keepdims`: true";
    const std::string narrow = "`dtype`: `" + type + "`";
    add("i", "reshape", "`row`", "`shape`: [-1, 1]");
    nodes += ", " + mask;
    for (const std::string name : {"q", "k", "v", "g"})
      add((name + "32").c_str(), "cast", "`" + name + "`", "`dtype`: `f32`");
    add("kt", "transpose", "`k32`", turn);
    add("s", "matmul", "`q32`, `kt`");
    add("scaled", "mul", "`s`, 0.25");
    add("capped", "tanh", "`scaled`");
    add("logits", "where", fmt::format("`keep`, `{}`, `-inf`", is_capped ? "capped" : "scaled"));
    add("softmax", "softmax", "`logits`");
    add("top", "reduce_max", "`logits`", keep);
    add("is_masked", "eq", "`top`, `-inf`");
    add("p32", "where", "`is_masked`, 0.0, `softmax`");
    add("p", "cast", "`p32`", narrow);
    add("y", "matmul", "`p`, `v`");
    add("shifted", "sub", "`logits`, `top`");
    add("raised", "exp", "`shifted`");
    add("total", "reduce_sum", "`raised`", keep);
    add("log_total", "log", "`total`");
    add("unguarded", "add", "`top`, `log_total`");
    add("log_sums", "where", "`is_masked`, `-inf`, `unguarded`");

    add("is_empty", "eq", "`log_sums`, `-inf`");
    add("origin", "where", "`is_empty`, `inf`, `log_sums`");
    add("below", "sub", "`logits`, `origin`");
    add("w", "exp", "`below`");
    add("y32", "cast", "`y`", "`dtype`: `f32`");
    add("gy", "mul", "`g32`, `y32`");
    add("delta", "reduce_sum", "`gy`", keep);
    add("vt", "transpose", "`v32`", turn);
    add("of_w", "matmul", "`g32`, `vt`");
    add("centred", "sub", "`of_w`, `delta`");
    add("of_logits", "mul", "`w`, `centred`");
    add("square", "mul", "`capped`, `capped`");
    add("flatness", "sub", "1.0, `square`");
    add("slope", "mul", "`flatness`, 0.25");
    add("of_s32", "mul", is_capped ? "`of_logits`, `slope`" : "`of_logits`, 0.25");
    add("of_s", "cast", "`of_s32`", narrow);
    add("of_q", "matmul", "`of_s`, `k`");
    add("of_st", "transpose", "`of_s`", turn);
    add("of_k", "matmul", "`of_st`, `q`");
    add("w16", "cast", "`w`", narrow);
    add("wt", "transpose", "`w16`", turn);
    add("of_v", "matmul", "`wt`, `g`");
    const auto rows = [&](const char* name, int count, int size) {
      return input(name, fmt::format("2, {}, {}", count, size), type) + ", ";
    };
    std::string text = graph_text(rows("q", queries, depth) + rows("k", keys, depth) +
                                      rows("v", keys, columns) + rows("g", queries, columns) +
                                      input("pads", fmt::format("2, 1, {}", keys), "bool"),
                                  nodes);
    return text.replace(text.rfind("\"y\""), 3,
                        fmt::format("\"{}\"", fmt::join(outputs, "\", \"")));
  }

  // Gives the templates that were used.
  std::set<std::string> check(const std::function<void(Tensors&)>& amend = {},
                              const std::string& tile = "") const {
    const Graph graph = read(text());
    Tensors inputs = random_inputs(graph, {});
    if (amend) amend(inputs);
    const Tensors expected =
        evaluate(graph, {}, [&](const Node& leaf) { return inputs.at(leaf.name); });
    std::vector<Target> targets = targets_of(require_gpu());
    TileSettings tiles;
    if (!tile.empty()) {
      targets.resize(1);
      add_tile_setting(tiles.by_hand, tile);
    }
    std::set<std::string> reached;
    for (const Target& target : targets) {
      const Tensors found =
          load_on(require_gpu(), graph, {.target = target, .tiles = tiles}, {}, &reached)
              .run(inputs);
      for (const std::string& name : outputs) {
        const Difference difference = compare(found.at(name), expected.at(name));
        CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(dtype), name, " on the ",
                      name_of(target.tier), " tier: ", difference.description);
      }
    }
    // No matmul is left to store its scores.
    CHECK(std::ranges::none_of(reached, [](auto& name) { return name.starts_with("matmul"); }));
    return reached;
  }
};

TEST_CASE("the gradients of causal attention, on each template") {
  const auto reached = Training{}.check();
  CHECK(reached.contains("attention_backward_plain"));
  CHECK(reached.contains("attention_backward_mma") == (require_gpu().capability >= 80));
  CHECK(reached.contains("attention_backward_wgmma") == is_hopper());
}

TEST_CASE("gradients for each width of head") {
  Training{.queries = 70, .keys = 90, .depth = 72, .columns = 128, .dtype = DType::bf16}.check();
  Training{.queries = 20, .keys = 20, .depth = 256, .columns = 256}.check();
  Training{.queries = 20, .keys = 20, .depth = 72, .columns = 136}.check();
  Training{.queries = 33, .keys = 33, .depth = 7, .columns = 6, .dtype = DType::f32}.check();
  Training{.queries = 70, .keys = 40, .dtype = DType::f32}.check();
}

TEST_CASE("gradients under a window, with the derivative of a capped score") {
  Training{.queries = 300,
           .keys = 230,
           .mask = node("gap", "sub", "`i`, `j`") + ", " + node("size", "abs", "`gap`") + ", " +
                   node("keep", "lt", "`size`, 66"),
           .is_capped = true}
      .check();
}

TEST_CASE("gradients under a padding mask") {
  const Training padded{.queries = 20, .keys = 280, .mask = node("keep", "not", "`pads`")};
  // In each head, the keys from the first number up to the second are padding.
  for (const auto& ranges : {std::array{70, 280, 0, 141}, std::array{100, 260, 0, 280}}) {
    padded.check([&](Tensors& inputs) {
      for (int i = 0; i < 2 * 280; ++i) {
        const int first = i / 280 * 2;
        inputs.at("pads").set(i, int64_t{i % 280 >= ranges[first] && i % 280 < ranges[first + 1]});
      }
    });
  }
}

TEST_CASE("the keys' and the values' gradients may each be wanted alone") {
  Training{.queries = 70, .keys = 70, .outputs = {"of_k"}}.check();
  Training{.queries = 70, .keys = 70, .outputs = {"of_v", "y", "log_sums"}}.check();
}

TEST_CASE("gradients on each tile of wgmma") {
  if (!is_hopper()) return;
  for (const char* tile : {"of_k=192x64", "of_k=128x128,stages=2", "of_q=64x128"})
    Training{.queries = 270, .keys = 270}.check({}, tile);
}

}  // namespace
}  // namespace tinyfuse::testing

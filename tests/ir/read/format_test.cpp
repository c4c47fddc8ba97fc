// The file around the ops: syntax, expressions, config, weights, functions, limits, and GPT-2.
#include "ir/read/read_expression.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

std::string gpt2_text() { return read_file(TINYFUSE_SOURCE_DIR "/models/gpt2.json"); }

LoadedGraph gpt2(const std::string& config, const std::string& key = "n_layer",
                 const std::string& value = "2") {
  return read_graph({"gpt2.json", gpt2_text(), config, {{key, value}}});
}

TEST_CASE("a byte-order mark, CRLF and comments change nothing") {
  const std::string plain = graph_text(input("x", "2"), node("y", "sin", "`x`"));
  CHECK(to_string(read("\xef\xbb\xbf// note\r\n/* more */\r\n" + plain)) == to_string(read(plain)));
}

TEST_CASE("a bad file is refused with its place and the nearest name") {
  const std::string x = input("hidden", "2");
  check_refused("{\r\n  \"format\": 1,\r\n}", "my.json: line 3, column 1: invalid JSON");
  check_refused("{\"format\": 1,\n \"format\": 1}", "line 2, column 9: duplicate key \"format\"");
  check_refused(std::string("\xff\xfe{\0}\0", 6), "UTF-16");
  check_refused("", "empty");
  check_refused("[]", "must be an object");
  check_refused(R"({"format": 2, "novelty": 1})", "format 2 is newer");
  check_refused(R"({"format": 1, "ouputs": []})", "Did you mean \"outputs\"?");
  check_refused(graph_text(x, node("y", "sofmax", "`hidden`")), "Did you mean \"softmax\"?");
  check_refused(graph_text(x, node("y", "sum", "`hidden`")), "Did you mean \"reduce_sum\"?");
  check_refused(graph_text(x, node("y", "sin", "`hiden`")), "Did you mean \"hidden\"?");
  check_refused(graph_text(x, node("y", "softmax", "`hidden`", "`axes`: 0")),
                "Did you mean \"axis\"?");
  check_refused(graph_text(x, node("y", "softmax", "`hidden`", "`dim`: 0")), "Choose from");
  check_refused(graph_text(x, node("y", "gelu", "`hidden`", "`approximate`: `tanh`")),
                "\"approximate\": unknown name");
  check_refused(graph_text(input("y", "`width`"), "", "`config`: {`width`: null}"),
                "the size \"width\" must be");
  check_refused(graph_text(x, node("hidden", "sin", "`hidden`")),
                R"(node "hidden": the name "hidden" is already defined)");
  check_refused(graph_text(x, node("y", "sin", "`y`")), "unknown value \"y\"");
  check_refused(graph_text(x, ""), "output \"y\": no value has this name");
  check_refused(graph_text(input("$ids", "2"), ""), "reserved");
  check_refused(graph_text(input("y", "-1"), ""), "write a name");
}

TEST_CASE("a slip in the JSON is told apart from its like") {
  check_refused("{\r\"format\": 1,\r}", "line 3, column 1");
  check_refused("{\"format\":\u00A01}", "column 11: invalid JSON: invalid literal. The character");
  check_refused("{\u201Cformat\u201D: 1}", "straight double quotes");
  check_refused("{\u2018format\u2019: 1}", "straight double quotes");
  check_refused("{# note\n}", "A comment starts with //");
  check_refused(R"({"format": .5})", "a digit before its point");
  check_refused(std::string("\xff\xfe\0\0{\0\0\0", 8), "UTF-32");
  check_refused(graph_text(input("x", "2"), "{`out`: `y`, `opp`: `sin`}"),
                R"("op" is missing. The keys are "out", "opp".)");
}

TEST_CASE("a slip in an operand or a size is told apart from its like") {
  const std::string x = input("x", "2");
  check_refused(graph_text(x, node("y", "multiply", "`x`, 2")), "Did you mean \"mul\"?");
  check_refused(graph_text(x, node("y", "expand_dims", "`x`")), "The nearest is");
  check_refused(graph_text(x, node("y", "logsoftmax", "`x`")), "Did you mean \"log_softmax\"?");
  check_refused(graph_text(x, node("y", "mul", "`x`, `1 / sqr(64)`")), "Did you mean \"sqrt\"?");
  check_refused(graph_text(x, node("y", "mul", "`x`, `sqrt(64`")), "expected \")\"");
  check_refused(graph_text(x, node("y", "sin", "`x `")), "unknown value \"x \"");
  check_refused(graph_text(x, node("y", "sin", "`2 * x`")), "\"x\" is a tensor");
  check_refused(graph_text(x, node("y", "sin", "`z`") + "," + node("z", "sin", "`x`")),
                "does not come before this one");
  check_refused(graph_text(input("y", "`строки`"), ""), "not ASCII");
  check_refused(graph_text(input("y", "`n * n`"), ""), "my.json: input \"y\": the size n * n does");
  CHECK(output_type(read(graph_text(input("y", "`n * m`, `m`"), ""))) == "f32[m * n, m]");
}

TEST_CASE("names may be any text, and an input may be an output") {
  CHECK(output_type(read(graph_text(input("é */ 1", "2"), node("y", "neg", "`é */ 1`")))) ==
        "f32[2]");
  CHECK(read(graph_text(input("y", "2"), "")).size() == 1);
}

TEST_CASE("expressions") {
  const auto value = [](const std::string& text) {
    return reader::describe(reader::evaluate_expression(
        text, [](const std::string& name) -> reader::Value { return Size::symbol(name); }));
  };
  CHECK(value("1 + 2 * 3 - 4 - 1") == "2");
  CHECK(value("-7 // 2") == "-4");
  CHECK(value("-2 ** 2 + 2 ** -1") == "-3.5");
  CHECK(value("null ?? 4 * 2") == "8");
  CHECK(value("1 // 0 if not 2 >= 2.0 or 'a' != 'a' else 1 / sqrt(16)") == "0.25");
  CHECK(value("(n + n) // 2") == "n");
  check_error([&] { value("1 +"); }, "found the end");
  check_error([&] { value("1 % 0"); }, "divides by zero");
  check_error([&] { value("n / 2"); }, "Sizes take");
  check_error([&] { value("9223372036854775807 * 2"); }, "in \"9223372036854775807 * 2\"");
}

TEST_CASE("--set wins over the config, which wins over the default") {
  const std::string text = graph_text(
      input("y", "`size`"), "", "`config`: {`a.b`: null, `c`: 1}, `let`: {`size`: `a.b ?? c`}");
  CHECK(output_type(read(text)) == "f32[1]");
  CHECK(output_type(read_graph({"", text, R"({"a": null, "c": 2})"}).graph) == "f32[2]");
  CHECK(output_type(read_graph({"", text, R"({"a": {"b": 3}})"}).graph) == "f32[3]");
  CHECK(output_type(read_graph({"", text, R"({"a": {"b": 3}})", {{"a.b", "4"}}}).graph) ==
        "f32[4]");
}

TEST_CASE("a config value may be a list") {
  const auto read_with = [](const std::string& size, const std::string& config) {
    const std::string text = graph_text(input("y", size), "", "`config`: {`a`: null, `b`: 1}");
    return output_type(read_graph({"", text, config}).graph);
  };
  CHECK(read_with("`2 * a[b]`", R"({"a": [3, 5]})") == "f32[10]");
  check_error([&] { read_with("`a[2]`", R"({"a": [3, 5]})"); }, "has no item 2");
  check_error([&] { read_with("`a[-1]`", R"({"a": [3, 5]})"); }, "has no item -1");
  check_error([&] { read_with("`a[0]`", "{}"); }, "a must be a list, not null");
  check_error([&] { read_with("`a`", R"({"a": [3]})"); }, "not a list of 1");
  check_error([&] { read_with("1", R"({"b": [3]})"); }, "b in config.json must be a whole number");
  check_error([&] { read_with("1", R"({"a": [[3]]})"); }, "each item of a in config.json");
}

TEST_CASE("a type may come from the config") {
  const std::string text = graph_text(input("y", "2", "type"), "", "`config`: {`type`: `f16`}");
  CHECK(output_type(read(text)) == "f16[2]");
  CHECK(output_type(read_graph({"", text, "", {{"type", "i64"}}}).graph) == "i64[2]");
  check_error([&] { read_graph({"", text, "", {{"type", "f8"}}}); }, "unknown dtype \"f8\"");
  check_refused(graph_text(input("y", "2", "float"), ""), "unknown dtype \"float\"");
}

TEST_CASE("a repeat carries a value and counts its turns") {
  const std::string repeat =
      node("y", "repeat", "`x`",
           "`count`: 4, `as`: `sum`, `index`: `k`, `return`: {`op`: `add`, `in`: [`sum`, `k`]}");
  CHECK(numbers_of(run(read(graph_text(input("x", "2"), repeat)), {{"x", counting({2})}})) ==
        Numbers{6, 7});
}

TEST_CASE("weights of one name are one node, and an unused one is not loaded") {
  const std::string function =
      "`functions`: {`f`: {`in`: [`x`], `weights`: {`unused`: {`shape`: []},"
      "`w`: {`shape`: [2], `aliases`: [`gamma`]}}, `return`: {`op`: `mul`, `in`: [`x`, `w`]}}}";
  const std::string nodes = node("a", "f", "`x`") + "," + node("y", "f", "`a`", "`module`: `a`");
  const LoadedGraph loaded = read_graph({"", graph_text(input("x", "2"), nodes, function)});
  CHECK(nodes_of(loaded.graph, Op::weight).size() == 1);
  CHECK(loaded.weight_names.at("a.w") == Names{"a.w", "a.gamma"});
}

TEST_CASE("the ignored weights take each prefix, and an empty list is not a missing one") {
  const auto ignored = [](const std::string& keys) {
    return read_graph({"", graph_text(input("y", "2"), "", keys)}).ignored_weights;
  };
  CHECK(ignored("`weight_prefixes`: [`m.`, ``], `ignored_weights`: [`h.*`]") ==
        Names{"m.h.*", "h.*"});
  CHECK(ignored("`ignored_weights`: []") == Names{});
  CHECK(!ignored(""));
  check_error([&] { ignored("`ignored_weights`: [1]"); }, "ignored_weights");
}

TEST_CASE("a misspelt op or key is refused even where it is never expanded") {
  const auto in_function = [](const std::string& body) {
    return graph_text(input("y", "2"), "", "`functions`: {`unused`: {" + body + "}}");
  };
  check_refused(in_function("`return`: {`op`: `sofmax`}"),
                "function \"unused\": a node in place: unknown op \"sofmax\". Did you mean");
  check_refused(in_function("`return`: {`op`: `unusde`}"), "Did you mean \"unused\"?");
  check_refused(in_function("`return`: 1, `weights`: {`w`: {`shap`: []}}"), "\"shape\"?");
  check_refused(in_function("`return`: 1, `attributes`: [`in`]"), "is a key already");
  const std::string wrong = "{`op`: `gelu`, `in`: [1], `aproximate`: true}";
  for (const std::string& around :
       {"`choose`, `on`: `1`, `cases`: {`1`: 1, `2`: " + wrong + "}",
        "`choose`, `on`: `1`, `cases`: {`1`: 1}, `default`: " + wrong,
        "`repeat`, `in`: [1], `as`: `x`, `count`: 0, `return`: " + wrong}) {
    check_refused(graph_text("", "{`out`: `y`, `op`: " + around + "}"),
                  "(gelu): unknown attribute \"aproximate\". Did you mean \"approximate\"?");
  }
}

TEST_CASE("a function hides a built-in op") {
  const std::string hiding =
      "`functions`: {`repeat`: {`attributes`: [`count`], `return`: `count`}}";
  CHECK(numbers_of(run(read(graph_text("", node("y", "repeat", "", "`count`: 7"), hiding)))) ==
        Numbers{7});
}

TEST_CASE("with no config, gpt2.json is the 124M model") {
  const LoadedGraph loaded = read_graph({"gpt2.json", gpt2_text()});
  Size parameters;
  for (const NodeId id : nodes_of(loaded.graph, Op::weight)) {
    parameters = parameters + element_count(loaded.graph[id].shape());
  }
  CHECK(parameters.constant() == 124'439'808);
  CHECK(output_type(loaded.graph) == "f32[batch, tokens, 50257]");
  CHECK(loaded.graph.requirements.empty());
  CHECK(loaded.weight_names.at("h.3.mlp.c_fc.bias") ==
        Names{"transformer.h.3.mlp.c_fc.bias", "h.3.mlp.c_fc.bias"});
  CHECK(model_types_of(gpt2_text()) == Names{"gpt2"});
  Names matmuls;
  for (const NodeId id : nodes_of(loaded.graph, Op::matmul))
    matmuls.push_back(loaded.graph[id].name);
  matmuls.erase(matmuls.begin() + 6, matmuls.end() - 1);
  CHECK(matmuls == Names{"h.0.attn.qkv", "h.0.attn.scores", "h.0.attn.mix", "h.0.attn.out",
                         "h.0.mlp.up", "h.0.mlp.down", "logits"});
}

TEST_CASE("gpt2.json honours each config key or refuses it by name") {
  const std::string usual = to_string(gpt2("{}").graph);
  for (const std::string setting :
       {R"("n_inner": 100)", R"("activation_function": "gelu")", R"("layer_norm_epsilon": 0.001)",
        R"("scale_attn_weights": false)", R"("scale_attn_by_inverse_layer_idx": true)",
        R"("tie_word_embeddings": false)"}) {
    CHECK_MESSAGE(to_string(gpt2("{" + setting + "}").graph) != usual, setting);
  }
  check_error([] { gpt2(R"({"add_cross_attention": true})"); }, "add_cross_attention = true");
  check_error([] { gpt2(R"({"activation_function": "mish"})"); }, "activation_function = \"mish\"");
  check_error([] { gpt2(R"({"n_head": 7})"); }, "n_embd = 768, n_head = 7");
  check_error([] { gpt2(R"({"n_embd": "768"})"); }, "n_embd in config.json must be a whole number");
  check_error([] { gpt2(R"({"model_type": "bert"})"); }, "model_type is \"bert\"");
  check_error([] { gpt2("{"); }, "config.json: line 1");
  check_error([] { gpt2("", "n_layers", "2"); }, "Did you mean \"n_layer\"?");
}

}  // namespace
}  // namespace tinyfuse::testing

// A graph imports other files, and its config may have several spellings.
#include "support/json.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

struct Importing : TemporaryFolder {
  void write(const std::string& name, const std::string& keys) const {
    std::string text = "{`format`: 1, " + keys + "}";
    std::ranges::replace(text, '`', '"');
    std::filesystem::create_directories((path / name).parent_path());
    write_file(path / name, text);
  }
  // Its output has the size `n`.
  GraphSource graph(const std::string& keys, const std::string& config = "",
                    const std::string& nodes = node("y", "iota", "", "`size`: `n`")) const {
    const std::string text = graph_text("", nodes, keys);
    write_file(path / "my.json", text);
    return {"my.json", text, config, {}, path / "my.json"};
  }
  std::string type_with(const std::string& keys, const std::string& config = "") const {
    return output_type(read_graph(graph(keys, config)).graph);
  }
  void refuses(const std::string& keys, const std::string& part) const {
    check_error([&] { type_with(keys); }, part);
  }
  GraphSource calling(const std::string& keys) const { return graph(keys, "", node("y", "f", "")); }
};

TEST_CASE_FIXTURE(Importing, "the importer's values win, and lets feed each other both ways") {
  write("parts/a.json", "`import`: [`b.json`], `let`: {`n`: `twice + 1`, `base`: `size`}");
  write("parts/b.json", "`config`: {`size`: 3}, `require`: {`size < 9`: `too large`}");
  const std::string keys = "`import`: [`parts/a.json`], `let`: {`twice`: `2 * base`";
  CHECK(type_with(keys + "}") == "i32[7]");
  CHECK(type_with(keys + "}", R"({"size": 4})") == "i32[9]");
  CHECK(type_with(keys + "}, `config`: {`size`: 5}") == "i32[11]");
  CHECK(type_with(keys + ", `size`: 1}", R"({"size": 4})") == "i32[3]");
  CHECK(type_with(keys + "}, `config`: {`base`: 6}") == "i32[13]");
  refuses(keys + ", `size`: 9}", "parts/b.json: the config size = 9 is not supported: too large");
  refuses(keys + ", `base`: `n`}", "depends on itself: twice -> base -> n -> twice");
}

TEST_CASE_FIXTURE(Importing, "a file that two others import counts once, before both") {
  write("base.json", "`let`: {`n`: 1}, `ignored_weights`: [`a`]");
  write("left.json", "`import`: [`base.json`], `let`: {`n`: 2}");
  write("right.json", "`import`: [`./base.json`], `ignored_weights`: [`b`]");
  const LoadedGraph loaded = read_graph(graph("`import`: [`left.json`, `right.json`]"));
  CHECK(output_type(loaded.graph) == "i32[2]");
  CHECK(loaded.ignored_weights == Names{"b", "a"});
}

TEST_CASE_FIXTURE(Importing,
                  "imported functions call the importer's, and the whole text is enough") {
  write("a.json", R"(`config`: {`rate`: 2.0}, `functions`: {
    `f`: {`return`: {`op`: `g`}}, `g`: {`return`: {`op`: `iota`, `size`: 1}},
    `idle`: {`return`: {`op`: `never_defined`}}})");
  CHECK(output_type(read_graph(calling("`import`: [`a.json`]")).graph) == "i32[1]");
  const LoadedGraph loaded = read_graph(
      calling("`import`: [`a.json`], `functions`: {`g`: {`return`: {`op`: `iota`, `size`: 5}}}"));
  CHECK(output_type(loaded.graph) == "i32[5]");
  const LoadedGraph again = read_graph({"", loaded.whole_text.value_or(""), R"({"rate": 0.5})"});
  CHECK(to_string(again.graph) == to_string(loaded.graph));
  CHECK(!again.whole_text);
}

TEST_CASE_FIXTURE(Importing, "the library is built in, and a file beside the graph comes first") {
  const std::string keys = "`import`: [`lib/checkpoint.json`], `config`: {`n`: 1}";
  const std::string own_code = R"({"auto_map": {"AutoModel": "own.Model"}})";
  check_error([&] { type_with(keys, own_code); }, "my.json: lib/checkpoint.json: the config");
  write("lib/checkpoint.json", "`let`: {}");
  CHECK(type_with(keys, own_code) == "i32[1]");
  // A built-in file imports only built-in ones.
  const std::string decoder = "`import`: [`lib/decoder.json`], `let`: {`n`: 1, `hidden_size`: 1}";
  check_error([&] { type_with(decoder, own_code); }, "own.Model");
}

TEST_CASE_FIXTURE(Importing, "a fault in an import names its file") {
  const std::string keys = "`import`: [`a.json`]";
  refuses("`import`: [`lib/rotery.json`]", R"(Did you mean "lib/rotary.json"?)");
  refuses("`import`: [`/a.json`]", "must be a path from");
  refuses("`import`: [`.`]", "is not a file");
  refuses("`import`: [1]", "must be a string");
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"`import`: [`gone.json`]", R"(a.json: the import "gone.json" is neither)"},
      {"`import`: [`my.json`]", R"(a.json: the import "my.json" leads back)"},
      {"`import`: [`a.json`]", R"(a.json: the import "a.json" leads back)"},
      {"`nodes`: []", R"(a.json: an imported file cannot hold "nodes")"},
      {"`lets`: {}", R"(a.json: unknown key "lets")"},
      {"`let`: []", R"(a.json: "let" must be an object)"},
      {"`let`", "a.json: line 1"},
      {"`let`: {`n`: `m`}", R"(a.json: let "n": unknown name "m")"},
      {"`config`: {`n`: []}", "a.json: the default of n"}};
  for (const auto& [held, message] : faults) {
    write("a.json", held);
    refuses(keys, message);
  }
  write("a.json", "`functions`: {`f`: {`return`: {`op`: `iotta`}}}");
  check_error([&] { read_graph(calling(keys)); }, R"(a.json: function "f")");
  write("a.json", "`functions`: {`f`: {`return`: {`op`: `iota`, `size`: `m`}}}");
  check_error([&] { read_graph(calling(keys)); }, R"(a.json: node "y" (iota))");
}

TEST_CASE_FIXTURE(Importing, "imports and lets have limits") {
  std::string lets;
  for (int k = 0; k <= 100; ++k) {
    write(fmt::format("{}.json", k), fmt::format("`import`: [`{}.json`]", k + 1));
    lets += fmt::format("`n{}`: `n{}`, ", k, k + 1);
  }
  refuses("`import`: [`0.json`]", "over the limit of 100");
  refuses("`let`: {" + lets + "`n101`: 1}", "deeper than the limit of 100");
}

TEST_CASE_FIXTURE(Importing, "a config's object may have several names, and its keys a prefix") {
  const std::string keys = R"(`config_prefixes`: [`text.`, ``], `let`: {`n`: `part.a + part.b`},
    `config`: {`part`: {`first_of`: [`old`, `new`]}, `part.a`: 1, `part.b`: 10})";
  CHECK(type_with(keys) == "i32[11]");
  CHECK(type_with(keys, R"({"old": {"a": 2}, "new": {"b": 20}})") == "i32[12]");
  CHECK(type_with(keys, R"({"old": null, "new": {"b": 20}})") == "i32[21]");
  CHECK(type_with(keys, R"({"text": {"new": {"a": 3}}, "new": {"a": 4}})") == "i32[13]");
  check_error([&] { type_with(keys, R"({"new": {"a": "x"}})"); }, "new.a in config.json");
  check_error([&] { type_with(keys, R"({"old": 3})"); }, "old in config.json must be an object");
  GraphSource source = graph(keys, R"({"new": {"b": 20}})");
  source.settings = {{"old.a", "5"}};
  CHECK(output_type(read_graph(source).graph) == "i32[25]");
  source.settings["new.a"] = "6";
  check_error([&] { read_graph(source); }, "under another of its names");
}

TEST_CASE_FIXTURE(Importing, "expressions have lists, and an object gives its keys") {
  const auto size = [&](const std::string& expression) {
    return type_with("`config`: {`labels`: null, `in`: 2}, `let`: {`n`: `" + expression + "`}",
                     R"({"labels": {"0": "no", "1": "yes", "2": {}}})");
  };
  CHECK(size("len(labels)") == "i32[3]");
  CHECK(size("1 if '2' in labels and not 'no' in labels else 0") == "i32[1]");
  CHECK(size("1 if in in [null, 'x', 2.0] and 'bc' in 'abcd' else 0") == "i32[1]");
  check_error([&] { size("1 in 'a'"); }, "the right side of in must be a list");
  check_error([&] { size("len([[1]])"); }, "a list cannot hold a list");
}

}  // namespace
}  // namespace tinyfuse::testing

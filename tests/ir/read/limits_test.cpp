// A graph past a limit is refused under a cap on memory and time, and real ones are far within.
#include <sys/wait.h>

#include "ir/read/read_limits.h"
#include "support/io/text_file.h"
#include "support/work.h"
#include "tests/caps.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

// Reads in a child process, which has 10 seconds and so much more memory.
void check_refused_within(int mebibytes, const GraphSource& source, const std::string& part) {
  const TemporaryFolder folder;
  const pid_t child = fork();
  if (child == 0) {
    cap_process(getpid(), mapped_mebibytes() + mebibytes, 10);
    [&]() noexcept { write_file(folder.path / "said", error_of([&] { read_graph(source); })); }();
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  INFO(source.text.substr(0, 300));
  REQUIRE(status == 0);
  const std::string said = read_file(folder.path / "said");
  CHECK_MESSAGE(contains(said, part), said);
}

// Copies of a pattern, in which # stands for the copy's number and @ for the next one's.
std::string many(int count, const std::string& pattern, const char* between = ", ") {
  std::string text;
  for (int k = 0; k < count; ++k) {
    if (k > 0) text += between;
    for (const char c : pattern)
      text += c == '#' ? std::to_string(k) : c == '@' ? std::to_string(k + 1) : std::string(1, c);
  }
  return text;
}

std::string repeated(const std::string& count, const std::string& body) {
  return "{`op`: `repeat`, `in`: [`x`], `as`: `x`, `count`: " + count + ", `return`: " + body + "}";
}

std::string graph_of(const std::string& operand, const std::string& shape = "2",
                     const std::string& more = "") {
  return graph_text(input("x", shape), node("y", "neg", operand), more);
}

std::string without_end(const std::string& body, const std::string& shape = "2",
                        const std::string& more = "") {
  return graph_of(repeated("10000", repeated("10000", body)), shape, more);
}

TEST_CASE("each limit is named") {
  const std::string long_text(1001, 'a');
  const std::vector<std::pair<std::string, std::string>> cases = {
      {std::string(100000, '['), "limit of 64 levels"},
      {graph_of("{`op`: `f`}", "2", "`functions`: {`f`: {`return`: {`op`: `f`}}}"), "call itself"},
      {graph_of(repeated("10001", "1")), "limits of 0 and 10000"},
      {graph_of(repeated("-1", "1")), "limits of 0 and 10000"},
      {graph_of("1", many(17, "1")), "rank 17"},
      {graph_of("1", "4194304, 1048577"), "16 TiB"},
      {graph_of("1", "4294967296, 4294967296, 0"), "16 TiB"},
      {graph_of("1", "9223372036854775807"), "64 bits"},
      {graph_of("1", "1e30"), "64 bits"},
      {graph_of("1", "`2 ** 2 ** 2 ** 2 ** 2 ** 2`"), "64 bits"},
      {graph_of("{`op`: `concat`, `in`: [`x`, `x`]}", "4398046511104"), "16 TiB"},
      {graph_of("{`op`: `iota`, `size`: 2147483649}"), "2^31"},
      {graph_of("1", "`" + many(12, "(a# + 1)", " * ") + "`"), "64 terms"},
      {graph_of("{`op`: `reshape`, `in`: [`x`], `shape`: [-1]}", many(12, "`a# + 1`")), "64 terms"},
      {graph_of("`" + long_text + "`"), "1000 bytes"},
      {graph_text(input(long_text, "2"), ""), "1000 bytes"},
      {graph_text(many(1001, input("x#", "`n#`")), ""), "symbols are over the limit of 1000"},
      {graph_of("1", "2", "`config`: {" + many(1001, "`c#`: 1") + "}"), "1001 config values"},
      {graph_of("1", "2", "`functions`: {`f`: {`attributes`: [" + many(101, "`a#`") + "]}}"),
       "101 attributes"},
      // A let sees only those before it, so none can be circular.
      {graph_of("1", "2", "`let`: {`a`: `b`, `b`: `a`}"), "let \"a\": it depends on itself"},
      {graph_of("1", "2", "`let`: {`a0`: 3, " + many(99, "`a@`: `a# * a#`") + "}"), "64 bits"},
  };
  for (const auto& [text, part] : cases) check_refused_within(32, {"", text}, part);
  check_refused_within(
      32, {"", graph_of("1", "2", "`config`: {`c`: null}"), "{\"c\": \"" + long_text + "\"}"},
      "c in config.json: the text that starts");
}

TEST_CASE("a pipe with no end is read only up to the limit") {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> endless(popen("yes", "r"), pclose);
  check_error([&] { read_text_file(endless.get(), "stdin", 1 << 20); },
              "stdin: the file is over the limit of 1 MiB");
}

TEST_CASE("whatever makes a graph run away, it stops in time and memory that its steps bound") {
  const std::string name(900, 'n');
  const std::string sum = "`" + many(60, "a#", " + ") + "`";
  const std::string twice = "{`op`: `f@`, `in`: [{`op`: `f@`, `in`: [`x`]}]}";
  const std::string shuffled =
      "{`op`: `reshape`, `shape`: [6, 35], `in`: [{`op`: `transpose`, `in`: [`x`]}]}";
  const std::string required =
      "{`op`: `add`, `in`: [`x`, {`op`: `gather`, `in`: [`x`, `10000 * j + k`]}]}";
  const std::vector<std::string> texts = {
      without_end("`x`"),
      without_end("{`op`: `softmax`, `in`: [`x`]}", many(16, "`a#`")),
      graph_text(
          input("x", many(16, sum)) + ", " + many(60, input("tells#", "`a#`")),
          node("y", "neg", repeated("10000", repeated("10000", "{`op`: `neg`, `in`: [`x`]}")))),
      without_end("`" + std::string(999, '-') + "1`"),
      without_end("`" + many(30, "(a + #) // (b + @)", " % ") + "`", "`a`, `b`"),
      without_end("{`op`: `choose`, `on`: `0`, `cases`: {" + many(5000, "`@`: 1") +
                  "}, `default`: 1}"),
      without_end("{`op`: `f`, " + many(100, "`a#`: 1") + "}", "2",
                  "`functions`: {`f`: {`attributes`: [" + many(100, "`a#`") + "], `return`: 1}}"),
      without_end("{`op`: `f`}", "2",
                  "`weight_prefixes`: [" + many(1000, "`" + name + "#`") +
                      "], `functions`: {`f`: {`return`: `w`, `weights`: {`w`: {`shape`: [], "
                      "`aliases`: [" +
                      many(1000, "`a#`") + "]}}}}"),
      graph_text(
          input("x", "2"),
          node(name, "neg", repeated("10000", repeated("10000", "{`op`: `neg`, `in`: [`x`]}")))),
      graph_of("{`op`: `f0`, `in`: [`x`]}", "2",
               "`functions`: {" + many(40, "`f#`: {`in`: [`x`], `return`: " + twice + "}") +
                   ", `f40`: {`in`: [`x`], `return`: `x`}}"),
      // Each turn adds a new requirement.
      graph_of(repeated("10000, `index`: `j`", repeated("10000, `index`: `k`", required)), "`n`"),
      without_end("{`op`: `add`, `in`: [`x`, " + repeated("4", shuffled) + "]}", "6, 35"),
  };
  // A twentieth of the steps keeps the test short, and must take about that share of the memory.
  const WorkLimit limit(reader::kMaxSteps / (kIsSanitized ? 200 : 20));
  for (const std::string& text : texts) check_refused_within(48, {"", text}, "steps. Look for");
}

TEST_CASE("too many nodes or values are refused within 640 MiB" * doctest::skip(kIsSanitized)) {
  check_refused_within(640, {"", "[" + many(9'000'000, "0", ",") + "]"}, "8000000 values");
  check_refused_within(640, {"", without_end("{`op`: `gelu`, `in`: [`x`]}", "")}, "500000 nodes");
}

TEST_CASE("480 layers, or a chain of 10,000 ops, take under a quarter of the steps" *
          doctest::skip(kIsSanitized)) {
  const WorkLimit limit(reader::kMaxSteps / 4);
  const std::string gpt2 = read_file(TINYFUSE_SOURCE_DIR "/models/gpt2.json");
  CHECK(read_graph({"", gpt2, "", {{"n_layer", "480"}}}).graph.size() < reader::kMaxNodes / 5);
  const std::string chain = many(10000, node("x@", "sin", "`x#`"));
  CHECK(
      read(graph_text(input("x0", "`n`, 8"), chain + ", " + node("y", "neg", "`x10000`"))).size() ==
      10002);
}

}  // namespace
}  // namespace tinyfuse::testing

// Long graphs: no kernel and no recursion grows with them.
#include <pthread.h>

#include <functional>
#include <utility>

#include "codegen/cuda.h"
#include "ir/read/read_graph.h"
#include "tests/caps.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

// `step` makes NEXT from LAST, `count` times from `first` on. In `after`, LAST is the last of them.
std::string chain(std::string first, const std::string& step, int count,
                  const std::string& after = "y = neg LAST;") {
  std::string text;
  for (int i = 0; i < count; ++i) {
    const std::string next = fmt::format("v{}", i);
    text += replaced(replaced(step, "LAST", std::exchange(first, next)), "NEXT", next);
  }
  return text + replaced(after, "LAST", first);
}

// On a thirteenth of the usual stack, or more where a sanitizer widens each frame. The libraries'
// thread-local storage comes out of it too.
Compilation compile_on_small_stack(const Graph& graph) {
  const size_t stack_bytes = kIsSanitized ? 4 << 20 : 640 << 10;
  Compilation compiled;
  std::function<void()> work = [&] {
    CHECK_NOTHROW(compiled = compile(graph, {}));
    CHECK_NOTHROW(print_kernels(compiled.plan, compiled.kernels));
  };
  const auto start = [](void* job) -> void* {
    (*static_cast<std::function<void()>*>(job))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  pthread_t thread;
  REQUIRE(pthread_create(&thread, &attributes, start, &work) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return compiled;
}

Compilation check_bounded(const std::string& statements) {
  CAPTURE(statements.substr(0, 200));
  const Graph graph = graph_of(statements);
  Compilation compiled = compile_on_small_stack(graph);
  for (const Kernel& kernel : compiled.kernels) {
    CHECK(kernel.parameters.size() * 8 <= 4096);  // the bytes that any driver passes
    for (const Function& function : kernel.functions) {
      CHECK(function.body.size() <= 600);
      CHECK(std::ranges::count(function.body, Opcode::reduce, &Instruction::code) <= 10);
    }
  }
  CHECK(error_against(graph, compiled, {}) < 1e-5);
  return compiled;
}

const std::string kInput = "input x f32 8, 8;";
const std::string kCasts =
    "NEXT_ = cast LAST | `dtype`: `f16`; NEXT = cast NEXT_ | `dtype`: `f32`;";

TEST_CASE("a long chain is cut into kernels, most of which are the same") {
  const Compilation compiled = check_bounded(kInput + chain("x", "NEXT = sin LAST;", 1000));
  const std::vector<Launch>& launches = compiled.plan.programs[0].launches;
  CHECK(launches.size() > 10);
  CHECK(launches.size() < 150);
  CHECK(compiled.kernels.size() <= 3);
  CHECK(contains(launches[1].boundary, "is full"));
}

TEST_CASE("a chain of any kind leaves kernels short and the stack shallow") {
  check_bounded(kInput + chain("x", "NEXT_ = mul LAST LAST; NEXT = min NEXT_ LAST;", 500));
  check_bounded(kInput + chain("x", kCasts, 1000));
  check_bounded(kInput + chain("x", "NEXT_ = transpose LAST; NEXT = neg NEXT_;", 700));
  check_bounded(kInput + chain("x", "NEXT = softmax LAST;", 40));
  check_bounded(kInput + chain("x", "weight NEXT_ f32 8; NEXT = add LAST NEXT_;", 700));
  check_bounded(kInput + "m = matmul x x;" + chain("m", kCasts, 500));
  check_bounded(kInput + chain("x", kCasts, 1000,
                               "k = transpose x; s = matmul x k; l = add s LAST; p = softmax l;"
                               "y = matmul p x;"));
  check_bounded(kInput + "weight u f32 8, 8; weight w f32 8, 8; a = matmul x u;" +
                chain("w", kCasts, 1500, "b = matmul x LAST; y = add a b;"));
}

TEST_CASE("a concat of very many parts is made a few at a time") {
  std::string statements;
  std::string parts;
  for (int i = 0; i < 600; ++i) {
    statements += fmt::format("input x{} f32 {};", i, 1 + i % 2);
    parts += fmt::format(" x{}", i);
  }
  check_bounded(statements + "y = concat" + parts + ";");
}

TEST_CASE("calls within calls that each read their operand twice keep a short formula") {
  std::string nested = "`x`";
  for (int depth = 0; depth < 25; ++depth) nested = "{`op`: `square`, `in`: [" + nested + "]}";
  const std::string text =
      "{`format`: 1, `inputs`: {`x`: {`dtype`: `f32`, `shape`: [8]}}, `functions`: {`square`: "
      "{`in`: [`a`], `return`: {`op`: `mul`, `in`: [`a`, `a`]}}}, `nodes`: [{`out`: `y`, `op`: "
      "`neg`, `in`: [" +
      nested + "]}], `outputs`: [`y`]}";
  const Plan plan = compile(read_graph({"nested.json", replaced(text, "`", "\"")}).graph, {}).plan;
  CHECK(plan.programs[0].launches[0].nodes.back().formula.size() < 2000);
}

TEST_CASE("more layers add launches and no kernels, and too many kinds are not persistent") {
  const auto compiled = [](const char* layers, const char* all_differ) {
    return compile(
               small_gpt2({{"n_layer", layers}, {"scale_attn_by_inverse_layer_idx", all_differ}}),
               {.max_context = 8, .scores = false})
        .plan;
  };
  CHECK(compiled("12", "false").kernels.size() == compiled("4", "false").kernels.size());
  const Plan plan = compiled("64", "true");
  CHECK(std::ranges::count(plan.programs, DecodeMode::persistent, &Program::schedule) == 0);
  CHECK(contains(std::ranges::find(plan.programs, Role::decode, &Program::role)->reason,
                 "kinds of stage"));
}

}  // namespace
}  // namespace tinyfuse::testing

// The core ops follow NumPy, and what they refuse is said clearly.
#include <cmath>

#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

std::string one_op(const std::string& inputs, const std::string& op, const std::string& in,
                   const std::string& attributes = "") {
  return graph_text(inputs, node("y", op, in, attributes));
}

// Python's range(n)[start:stop:step].
Numbers python_slice(int n, std::optional<int> start, std::optional<int> stop, int step) {
  const int low = step > 0 ? 0 : -1;
  const int high = low + n;
  const auto clamped = [&](int end) { return std::clamp(end < 0 ? end + n : end, low, high); };
  const int last = stop ? clamped(*stop) : step > 0 ? high : low;
  Numbers numbers;
  for (int k = start ? clamped(*start) : step > 0 ? low : high; (last - k) * step > 0; k += step) {
    numbers.push_back(k);
  }
  return numbers;
}

TEST_CASE("a slice is Python's, on fixed and symbolic axes") {
  const std::vector<std::optional<int>> ends = {std::nullopt, -7, -2, -1, 0, 1, 3, 7};
  const auto text = [](std::optional<int> end) { return end ? std::to_string(*end) : "null"; };
  for (const auto start : ends) {
    for (const auto stop : ends) {
      for (const int step : {-2, -1, 1, 3}) {
        const std::string attributes =
            fmt::format("`start`: {}, `stop`: {}, `step`: {}", text(start), text(stop), step);
        CAPTURE(attributes);
        const Graph symbolic = read(one_op(input("x", "`n`"), "slice", "`x`", attributes));
        for (const int n : {0, 1, 5}) {
          const Graph fixed =
              read(one_op(input("x", std::to_string(n)), "slice", "`x`", attributes));
          const Numbers expected = python_slice(n, start, stop, step);
          CHECK(numbers_of(run(symbolic, {{"x", counting({n})}})) == expected);
          CHECK(numbers_of(run(fixed, {{"x", counting({n})}})) == expected);
        }
      }
    }
  }
}

TEST_CASE("a symbolic end of a slice may turn out negative") {
  for (const int back : {1, 3}) {
    const Graph graph = read(one_op(input("x", "`n`"), "slice", "`x`",
                                    fmt::format("`start`: `n - {}`, `stop`: {}", back, INT64_MAX)));
    for (int n = 0; n < 6; ++n) {
      CHECK(numbers_of(run(graph, {{"x", counting({n})}})) == python_slice(n, n - back, {}, 1));
    }
  }
}

TEST_CASE("a slice of a table meets the symbol that it was cut to") {
  const std::string inputs = input("x", "`n`") + "," + input("table", "4");
  const std::string nodes =
      node("part", "slice", "`table`", "`stop`: `n`") + "," + node("y", "add", "`part`, `x`");
  CHECK(read(graph_text(inputs, nodes, "`symbols`: {`n`: {`max`: 4}}")).requirements.empty());
  const Graph graph = read(graph_text(inputs, nodes));
  CHECK(output_type(graph) == "f32[n]");
  CHECK(numbers_of(run(graph, {{"x", counting({3})}, {"table", counting({4})}})) ==
        Numbers{0, 2, 4});
  check_error(
      [&] {
        run(graph, {{"x", counting({5})}, {"table", counting({4})}});
      },
      "node \"y\" (add)");
}

TEST_CASE("the last element of a symbolic axis broadcasts") {
  const Graph graph =
      read(graph_text(input("x", "`n`"), node("last", "slice", "`x`", "`start`: -1") + "," +
                                             node("y", "sub", "`x`, `last`")));
  CHECK(numbers_of(run(graph, {{"x", counting({3})}})) == Numbers{-2, -1, 0});
  CHECK(run(graph, {{"x", counting({0})}}).count() == 0);
}

TEST_CASE("result types") {
  struct Case {
    std::string a, b, op, attributes, type;
  };
  const std::vector<Case> cases = {
      {"1, 3", "0, 1", "add", "", "f32[0, 3]"},
      {"`n`, 1", "4", "lt", "", "bool[n, 4]"},
      {"3", "3", "matmul", "", "f32[]"},
      {"3", "2, 3, 4", "matmul", "", "f32[2, 4]"},
      {"2, 4, 3", "3", "matmul", "", "f32[2, 4]"},
      {"5, 1, 4, 3", "`n`, 3, 2", "matmul", "", "f32[5, n, 4, 2]"},
      {"2, 3", "2, 4", "concat", "`axis`: -1", "f32[2, 7]"},
      {"2, 3, 4", "", "transpose", "", "f32[4, 3, 2]"},
      {"2, 3, 4", "", "transpose", "`perm`: [0, -1, 1]", "f32[2, 4, 3]"},
      {"`b`, `n`, 6", "", "reshape", "`shape`: [`b`, -1, 3]", "f32[b, 2 * n, 3]"},
      {"3, 1", "", "broadcast", "`shape`: [2, 3, `2 * 2`]", "f32[2, 3, 4]"},
      {"2, 3", "", "reduce_mean", "`axis`: 0, `keepdims`: true", "f32[1, 3]"},
      {"2, 3", "", "argmax", "", "i64[2]"},
      {"2, 0", "", "softmax", "", "f32[2, 0]"},
  };
  for (const Case& c : cases) {
    const std::string inputs = input("a", c.a) + "," + input("b", c.b);
    CHECK(output_type(read(one_op(inputs, c.op, c.b.empty() ? "`a`" : "`a`, `b`", c.attributes))) ==
          c.type);
  }
}

TEST_CASE("gather is numpy.take") {
  const Tensor indices = counting({2, 1}, DType::i32);
  indices.set(0, int64_t{-1});
  const Tensor y = run(read(one_op(input("x", "2, 3") + "," + input("i", "2, 1", "i32"), "gather",
                                   "`x`, `i`", "`axis`: 1")),
                       {{"x", counting({2, 3})}, {"i", indices}});
  CHECK(y.shape == std::vector<int64_t>{2, 2, 1});
  CHECK(numbers_of(y) == Numbers{2, 1, 5, 4});
  CHECK(numbers_of(run(read(one_op(input("x", "`n`"), "gather", "`x`, `n - 1`")),
                       {{"x", counting({4})}})) == Numbers{3});
}

TEST_CASE("a number takes the type of the tensor beside it") {
  const Tensor exact = run(read(one_op(input("x", "1", "i64"), "add", "`x`, 9007199254740993")),
                           {{"x", counting({1}, DType::i64)}});
  CHECK(std::get<int64_t>(exact.get(0)) == 9007199254740993);
  CHECK(output_type(read(one_op(input("c", "2", "bool"), "where", "`c`, 1, `-inf`"))) == "f32[2]");
  CHECK(output_type(read(one_op(input("c", "2", "bool"), "where", "`c`, true, false"))) ==
        "bool[2]");
  CHECK(numbers_of(run(read(one_op(input("x", "`n`"), "div", "`x`, `n`")),
                       {{"x", counting({2})}})) == Numbers{0, 0.5});
}

TEST_CASE("a running sum rounds each result once") {
  const auto sums = [](const std::string& shape, const Tensor& x, const std::string& attributes) {
    const std::string declared = input("x", shape, std::string(name_of(x.dtype)));
    return numbers_of(run(read(one_op(declared, "cumsum", "`x`", attributes)), {{"x", x}}));
  };
  CHECK(sums("2, 3", counting({2, 3}), "") == Numbers{0, 1, 3, 3, 7, 12});
  CHECK(sums("2, 3", counting({2, 3}, DType::i32), "`axis`: 0") == Numbers{0, 1, 2, 3, 5, 7});
  CHECK(sums("129", counting({129}, DType::bf16), "").back() == 8256);
}

TEST_CASE("a scatter keeps the last update at an index, or adds them all") {
  const std::string declared =
      input("x", "2, 3") + "," + input("at", "2, 2", "i32") + "," + input("new", "2, 2");
  const Tensors given{
      {"x", counting({2, 3})}, {"at", counting({2, 2}, DType::i32)}, {"new", counting({2, 2})}};
  for (int64_t k = 0; const int64_t index : {0, 2, -1, 0}) given.at("at").set(k++, index);
  const auto scatter = [&](const std::string& in, const std::string& attributes) {
    return numbers_of(run(read(one_op(declared, "scatter", in, attributes)), given));
  };
  CHECK(scatter("`x`, `at`, `new`", "`axis`: 1") == Numbers{3, 1, 2, 3, 4, 2});
  CHECK(scatter("`x`, `at`, `new`", "`axis`: 1, `accumulate`: true") == Numbers{3, 1, 5, 6, 4, 8});
  CHECK(scatter("`x`, -1, 9", "") == Numbers{0, 1, 2, 9, 9, 9});
  check_error([&] { scatter("`x`, `at`, 9", "`axis`: 1, `from_end`: false"); },
              "position -1 is out");
  const Graph any_table = read(
      one_op(input("x", "`n`") + "," + input("at", "2, 2", "i32"), "scatter", "`x`, `at`, 9", ""));
  check_error(
      [&] {
        run(any_table, {{"x", counting({0})}, {"at", given.at("at")}});
      },
      "out of range");
}

TEST_CASE("composite ops compute their definitions") {
  const auto last = [](const std::string& op, const std::string& in,
                       const std::string& attributes) {
    return doctest::Approx(numbers_of(
        run(read(one_op(input("x", "3"), op, in, attributes)), {{"x", counting({3})}}))[2]);
  };
  const double share = std::exp(2) / (1 + std::exp(1) + std::exp(2));
  CHECK(last("softmax", "`x`", "") == share);
  CHECK(last("log_softmax", "`x`", "") == std::log(share));
  CHECK(last("layer_norm", "`x`, `x`, 1", "`eps`: 0.5") == 2 / std::sqrt(2.0 / 3 + 0.5) + 1);
  CHECK(last("rms_norm", "`x`, 3", "`eps`: 0.5") == 6 / std::sqrt(5.0 / 3 + 0.5));
  CHECK(last("gelu", "`x`", "") == 1.9544997);
  CHECK(last("gelu", "`x`", "`approximate`: true") == 1.9545977);
}

TEST_CASE("a norm's squares do not overflow f16") {
  const Tensor y = run(read(one_op(input("x", "1000", "f16"), "rms_norm", "`x`, 1", "`eps`: 0")),
                       {{"x", counting({1000}, DType::f16)}});
  CHECK(y.dtype == DType::f16);
  CHECK(numbers_of(y).back() == doctest::Approx(std::sqrt(3)).epsilon(0.002));
}

TEST_CASE("what cannot be proved is required of each run") {
  const Graph pairs = read(one_op(input("x", "`n`"), "reshape", "`x`", "`shape`: [-1, 2]"));
  CHECK(run(pairs, {{"x", counting({6})}}).shape == std::vector<int64_t>{3, 2});
  check_error([&] { run(pairs, {{"x", counting({5})}}); }, "(with n = 5)");
  const Graph largest = read(one_op(input("x", "`n`"), "reduce_max", "`x`"));
  check_error([&] { run(largest, {{"x", counting({0})}}); }, "must not be empty");
}

TEST_CASE("ops refuse what does not fit") {
  const std::string inputs = input("x", "`n`, 4") + "," + input("z", "`m`, 4") + "," +
                             input("i", "4", "i32") + "," + input("e", "0");
  const std::vector<std::vector<std::string>> cases = {
      {"matmul", "`x`, `z`", "",
       "my.json: node \"y\" (matmul): inner sizes differ: x is f32[n, 4] and z is f32[m, 4]. "
       "Transpose the last two axes of z."},
      {"add", "`x`, `z`", "", "shapes do not broadcast"},
      {"add", "`x`, `i`", "", "types differ: x is f32[n, 4] and i is i32[4]"},
      {"concat", "`x`, `i`", "", "types differ"},
      {"mul", "`i`, 0.5", "", "0.5 is not a value of type i32"},
      {"add", "`i`, 3000000000", "", "not a value of type i32"},
      {"sin", "`i`", "", "does not take i32"},
      {"softmax", "`i`", "", "takes floats"},
      {"where", "`x`, `x`, `x`", "", "condition must be bool"},
      {"add", "`x`", "", "takes 2 operands"},
      {"concat", "`x`, `z`", "`axis`: 1", "may differ only along axis 1"},
      {"gather", "`i`, `x`", "", "indices must be i32 or i64"},
      {"gather", "`i`, 4", "", "out of range"},
      {"scatter", "`x`, `i`, `i`", "", "types differ"},
      {"scatter", "`x`, `x`, `x`", "", "indices must be i32 or i64"},
      {"scatter", "`x`, `i`, `z`", "", "z is f32[m, 4], which does not broadcast to [4, 4]"},
      {"scatter", "{`op`: `lt`, `in`: [`i`, 0]}, 0, true", "`accumulate`: true", "adds numbers"},
      {"cumsum", "{`op`: `lt`, `in`: [`i`, 0]}", "", "takes numbers"},
      {"reshape", "`x`", "`shape`: [`n`, 5]", "numbers of elements differ"},
      {"reshape", "`i`", "`shape`: [-1, 3]", "numbers of elements differ"},
      {"reshape", "`x`", "`shape`: [-1, -1]", "only one size may be -1"},
      {"broadcast", "`x`", "`shape`: [1, 4]", "does not broadcast"},
      {"transpose", "`x`", "`perm`: [0, 0]", "axes once"},
      {"slice", "`x`", "`step`: 0", "must not be 0"},
      {"reduce_sum", "`x`", "`axis`: 2", "axis 2 is out of range"},
      {"argmax", "`e`", "", "must not be empty"},
      {"layer_norm", "`x`, 1, 0", "", "\"eps\" is missing"},
      {"iota", "", "`size`: -1", "must not be negative"},
      {"broadcast", "1", "`shape`: [4294967296, 4294967296]", "over the limit"},
  };
  for (const auto& c : cases) check_refused(one_op(inputs, c[0], c[1], c[2]), c[3]);
}

TEST_CASE("symbols are solved from the inputs") {
  const Graph graph = read(graph_text(input("y", "`2 * n + 1`, `n * m`") + "," + input("z", "`m`"),
                                      "", "`symbols`: {`n`: {`max`: 8}}"));
  const auto bind = [&](const Tensors& given) { return bind_sizes(inputs_of(graph), {}, given); };
  const Tensor z = counting({2});
  CHECK(bind({{"y", counting({7, 6})}, {"z", z}, {"extra", z}}) == Bindings{{"m", 2}, {"n", 3}});
  check_error([&] { bind({{"y", counting({8, 6})}, {"z", z}}); }, "input \"y\" is f32[8, 6]");
  check_error(
      [&] {
        bind({{"y", counting({19, 18})}, {"z", z}});
      },
      "n is 9, but it must be at most 8");
  check_error([&] { bind({{"y", counting({7, 6}, DType::f16)}, {"z", z}}); }, "is f16[7, 6]");
  check_error([&] { bind({{"y", counting({7, 6})}}); }, "input \"z\" (f32[m]) is missing");
}

}  // namespace
}  // namespace tinyfuse::testing

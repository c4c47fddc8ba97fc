// The evaluator, against values worked out by hand and against plain loops.
#include "ir/eval/evaluate.h"

#include <algorithm>

#include "ir/builder.h"
#include "tests/ir/eval/tensors.h"

namespace tinyfuse::testing {
namespace {

using enum DType;

// A graph under construction, with the tensors of its leaves.
struct Bench : Builder {
  Tensors tensors;
  Bindings sizes;
  std::vector<std::string> asked;

  NodeId given(const Tensor& value, Op op = Op::input) {
    const std::string leaf_name = "leaf" + std::to_string(tensors.size());
    tensors[leaf_name] = value;
    return leaf(op, leaf_name, value.type());
  }
  Tensor run(NodeId id, const std::map<NodeId, Tensor>& known = {}) {
    const auto leaves = [&](const Node& node) {
      asked.push_back(node.name);
      return tensors.at(node.name);
    };
    return evaluate_nodes(graph, sizes, leaves, {id}, known)[0];
  }
  NodeId attention(std::vector<NodeId> inputs, const Band& band, bool zero_if_masked = false) {
    Node node{Op::attention, graph[inputs[0]].type, std::move(inputs)};
    node.type.shape.back() = graph[node.inputs[1]].shape().back();
    node.band = band;
    node.zero_if_masked = zero_if_masked;
    return add(node);
  }
};

TEST_CASE("pointwise ops round every result to its type") {
  Bench b;
  const auto sum = [&](DType dtype, double x, double y) {
    const NodeId left = b.given(tensor(dtype, {}, {x}));
    return b.run(b.pointwise(Pointwise::add, {left, b.constant(y, {dtype, {}})}));
  };
  check_values(sum(f32, 2048, 1), {2049});
  check_values(sum(f16, 2048, 1), {2048});
  check_values(sum(f16, 60000, 60000), {kInf});
  check_values(sum(bf16, 256, 3), {260});
  check_values(sum(i32, 2147483647, 1), {-2147483648.0});
}

TEST_CASE("every pointwise op agrees with the table in every type") {
  const Values values = {-7, 0, 2.5, 3, kNan, -kInf};
  for (const PointwiseInfo& info : pointwise_table()) {
    for (const DType dtype : {f32, f16, bf16, i32, i64, boolean}) {
      if (!accepts(info.op, dtype)) continue;
      Bench b;
      std::vector<NodeId> operands;
      for (int k = 0; k < info.arity; ++k) {
        const DType type = info.op == Pointwise::where && k == 0 ? boolean : dtype;
        const NodeId line = b.given(tensor(type, {6}, values));
        operands.push_back(b.view(line, {6, 6, 6}, {identity_index({6, 6, 6})[k]}));
      }
      const Tensor result = b.run(b.pointwise(info.op, operands));
      const Tensor expected = Tensor::zeros(result.dtype, result.shape);
      for (int i = 0; i < 216; ++i) {
        const std::vector<int> at = {i / 36, i / 6 % 6, i % 6};
        std::vector<Scalar> scalars;
        for (const auto& entry : b.tensors) scalars.push_back(entry.second.get(at[scalars.size()]));
        expected.set(i, fold(info.op, scalars, result.dtype));
      }
      CHECK_MESSAGE(compare(result, expected).error == 0, std::string(info.name));
    }
  }
}

TEST_CASE("casts truncate, saturate and wrap") {
  const Tensor floats = tensor(f32, {5}, {-2.7, 2.7, 1e20, -kInf, kNan});
  check_values(convert(floats, i32), {-2, 2, 2147483647, -2147483648.0, 0});
  check_values(convert(floats, boolean), {1, 1, 1, 1, 1});
  check_values(convert(tensor(i64, {1}, {4294967297.0}), i32), {1});
  CHECK(convert(floats, f32).data == floats.data);
}

TEST_CASE("a cast of a transpose is right across the edges of tiles") {
  Bench b;
  const NodeId turned = b.transpose(b.given(counting(f32, {3, 70, 131})), {2, 0, 1});
  Values expected;
  for (int i = 0; i < 131; ++i) {
    for (int j = 0; j < 210; ++j) expected.push_back(j * 131 + i);
  }
  check_values(b.run(turned), expected);
  check_values(b.run(b.cast(turned, bf16)), expected);
}

TEST_CASE("views follow any index map") {
  Bench b;
  const NodeId x = b.given(counting(i32, {2, 3}));
  check_values(b.run(b.reshape(b.transpose(x, {1, 0}), {2, 3})), {0, 3, 1, 4, 2, 5});
  CHECK(b.run(b.reshape(x, {3, 2})).data == b.tensors["leaf0"].data);

  const Size n = Size::symbol("n", 0, 9);
  b.sizes["n"] = 5;
  const Size i = identity_index({n})[0];
  check_values(b.run(b.view(x, {n}, {mod(i, 2), max(2 - i, 0)})), {2, 4, 0, 3, 0});
  check_values(b.run(b.index(floor_div(i - 3, 2) * n, {f32, {n}})), {-10, -5, -5, 0, 0});
  CHECK(contains(error_of([&] { b.run(b.view(x, {n}, {0, i})); }), "out of range"));
  b.sizes["n"] = 0;
  CHECK(b.run(b.view(x, {n}, {0, i})).count() == 0);
}

TEST_CASE("gather counts from the end, and names the node for a position out of range") {
  Bench b;
  b.name = "embedding";
  const NodeId table = b.given(counting(f32, {3, 2}));
  const auto rows = [&](const Values& positions) {
    const NodeId at = b.broadcast(b.given(tensor(i64, {2, 1}, positions)), {2, 2});
    return b.run(b.gather(table, {0, identity_index({2, 2})[1]}, {0}, {at}));
  };
  check_values(rows({-1, 0}), {4, 5, 0, 1});
  CHECK(contains(error_of([&] { rows({0, 3}); }), "\"embedding\" (gather): position 3"));
  CHECK(contains(error_of([&] { rows({-4, 0}); }), "position -4"));
}

TEST_CASE("a huge broadcast is never stored") {
  Bench b;
  const int64_t huge = int64_t{1} << 38;
  const NodeId wide = b.broadcast(b.given(counting(f32, {3})), {huge, 3});
  const NodeId table = b.cast(b.pointwise(Pointwise::neg, {wide}), f16);
  const NodeId row = b.constant(huge - 1, {i64, {2}});
  const NodeId column = b.given(tensor(i32, {2}, {2, 1}));
  check_values(b.run(b.gather(table, {0, 0}, {0, 1}, {row, column})), {-2, -1});
}

TEST_CASE("concat takes empty and strided parts") {
  Bench b;
  const NodeId turned = b.transpose(b.given(counting(f16, {2, 2})), {1, 0});
  const NodeId none = b.given(Tensor::zeros(f16, {2, 0}));
  const NodeId nines = b.constant(9.0, {f16, {2, 1}});
  check_values(b.run(b.concat({turned, none, nines}, 1)), {0, 2, 9, 1, 3, 9});
}

TEST_CASE("reductions at their edges") {
  Bench b;
  const auto reduce = [&](Reduction reduction, const Tensor& x) {
    return b.run(b.reduce(reduction, b.given(x), 1));
  };
  const Tensor x = tensor(f32, {3, 3}, {1, 5, 5, kInf, kNan, kNan, -kInf, -kInf, -kInf});
  check_values(reduce(Reduction::max, x), {5, kNan, -kInf});
  check_values(reduce(Reduction::min, x), {1, kNan, -kInf});
  check_values(reduce(Reduction::argmax, x), {1, 1, 0});
  check_values(b.run(b.reduce(Reduction::argmax, b.transpose(b.given(x), {1, 0}), 1)), {1, 1, 1});

  check_values(reduce(Reduction::sum, tensor(f32, {1, 3}, {1e8, 1, -1e8})), {1});
  check_values(reduce(Reduction::sum, tensor(i32, {1, 2}, {2147483647, 2})), {-2147483647});
  check_values(reduce(Reduction::argmax, counting(i32, {1, 1500})), {1499});
  check_values(reduce(Reduction::min, tensor(boolean, {2, 2}, {1, 0, 1, 1})), {0, 1});

  check_values(reduce(Reduction::sum, Tensor::zeros(f16, {1, 0})), {0});
  check_values(reduce(Reduction::max, Tensor::zeros(f32, {1, 0})), {-kInf});
  check_values(reduce(Reduction::min, Tensor::zeros(i32, {1, 0})), {2147483647});
  check_values(reduce(Reduction::max, Tensor::zeros(boolean, {1, 0})), {0});
  check_values(reduce(Reduction::argmax, Tensor::zeros(f32, {1, 0})), {0});
}

TEST_CASE("matmul equals plain loops for every layout") {
  for (const DType dtype : {f32, bf16, i32}) {
    for (int variant = 0; variant < 48; ++variant) {
      const int m = variant % 2 == 0 ? 1 : 3;
      const int n = variant / 2 % 2 == 0 ? 1 : 5;
      const int k = std::vector{0, 1, 4}[variant / 4 % 3];
      Bench b;
      const auto operand = [&](int rows, int columns, bool turned) {
        if (!turned) return b.given(counting(dtype, {2, rows, columns}));
        return b.transpose(b.given(counting(dtype, {columns, 2, rows})), {1, 2, 0});
      };
      const NodeId left = operand(m, k, variant / 12 % 2 == 1);
      const NodeId right = operand(k, n, variant / 24 == 1);
      const Tensor x = b.run(left);
      const Tensor y = b.run(right);
      Values expected(size_t{2} * m * n, 0);
      for (int i = 0; i < expected.size(); ++i) {
        for (int j = 0; j < k; ++j) {
          expected[i] +=
              as_double(x.get(i / n * k + j)) * as_double(y.get((i / (m * n) * k + j) * n + i % n));
        }
      }
      check_values(b.run(b.matmul(left, right)), expected);
    }
  }
}

TEST_CASE("matmul keeps zero times infinity, and wraps integers") {
  Bench b;
  const NodeId odd = b.given(tensor(f32, {2, 2}, {kInf, 1, 1, kNan}));
  for (const NodeId right : {odd, b.transpose(odd, {1, 0})}) {
    check_values(b.run(b.matmul(b.constant(0.0, {f32, {1, 2}}), right)), {kNan, kNan});
    check_values(b.run(b.matmul(b.constant(0.0, {f32, {1, 2, 2}}), right)), Values(4, kNan));
  }
  const NodeId big = b.given(tensor(i32, {1, 1}, {65537}));
  check_values(b.run(b.matmul(big, big)), {131073});
}

TEST_CASE("attention ignores keys outside its band, finite or not") {
  Bench b;
  const NodeId logits = b.given(tensor(f32, {3, 3}, {0, kNan, kNan, 0, 0, kInf, 0, 0, 0}));
  const NodeId values = b.given(tensor(f32, {3, 1}, {2, 4, kNan}));
  check_values(b.run(b.attention({logits, values}, {{}, 0})), {2, 3, kNan});
  check_values(b.run(b.attention({logits, values}, {-1, -1})), {kNan, 2, 4});
  check_values(b.run(b.attention({logits, values}, {-1, -1}, true)), {0, 2, 4});

  const NodeId masked = b.constant(-kInf, {f32, {1, 3}});
  check_values(b.run(b.attention({masked, values}, {0, 1})), {kNan});
  check_values(b.run(b.attention({masked, values}, {0, 1}, true)), {0});
  const NodeId no_values = b.constant(0.0, {f32, {0, 1}});
  check_values(b.run(b.attention({b.constant(0.0, {f32, {1, 0}}), no_values}, {})), {0});
}

TEST_CASE("attention starts each row's queries at its own position") {
  Bench b;
  const NodeId queries = b.constant(0.0, {f32, {2, 200, 4}});
  const NodeId keys = b.given(counting(f32, {2, 300, 4}));
  const NodeId logits = b.add({Op::scores, {f32, {2, 200, 300}}, {queries, keys}});
  const NodeId values = b.broadcast(b.given(counting(f32, {300, 1})), {2, 300, 1});
  const NodeId starts = b.given(tensor(i32, {2}, {0, 100}));
  Values means;
  for (const int start : {0, 100}) {
    for (int p = start; p < start + 200; ++p) means.push_back((std::max(p - 9, 0) + p) / 2.0);
  }
  check_values(b.run(b.attention({logits, values, starts}, {-9, 0})), means, 1e-6);
}

TEST_CASE("cache_write changes the state in place, and earlier results keep their values") {
  Bench b;
  const Tensor cache = Tensor::zeros(f32, {2, 3, 2});
  const Tensor position = tensor(i32, {1, 1}, {2});
  const Index at = identity_index({1, 2});
  const NodeId slot = b.constant(int64_t{1}, {i32, {1, 2}});
  Node write{Op::cache_write, cache.type()};
  write.inputs = {b.given(cache, Op::state), b.given(tensor(f32, {1, 2}, {7, 8})), slot,
                  b.broadcast(b.given(position), {1, 2})};
  write.map = {0, 0, at[1]};
  write.axes = {0, 1};
  const NodeId row = b.gather(b.add(write), {0, 0, at[1]}, {0}, {slot});
  const Tensor before = b.run(row);
  position.set(0, int64_t{0});
  check_values(b.run(row), {7, 8});
  check_values(before, {0, 0});
  check_values(cache, {0, 0, 0, 0, 0, 0, 7, 8, 0, 0, 7, 8});
  position.set(0, int64_t{3});
  CHECK(contains(error_of([&] { b.run(row); }), "position 3"));
}

TEST_CASE("only what is needed is asked for, once, and known nodes are taken as given") {
  Bench b;
  b.given(counting(f32, {2}));
  const NodeId x = b.given(counting(f32, {2}));
  const NodeId twice = b.pointwise(Pointwise::add, {x, x});
  const NodeId negated = b.pointwise(Pointwise::neg, {twice});
  check_values(b.run(negated), {0, -2});
  check_values(b.run(negated, {{twice, tensor(f32, {2}, {5, 6})}}), {-5, -6});
  CHECK(b.asked == std::vector<std::string>{"leaf1"});
}

TEST_CASE("a leaf is released before the next is asked for") {
  Builder b;
  for (const char* name : {"a", "b"}) {
    const NodeId weight = b.leaf(Op::weight, name, {f32, {4}});
    b.graph.outputs.push_back({name, b.cast(weight, f16)});
  }
  std::weak_ptr<std::byte> previous;
  const Tensors outputs = evaluate(b.graph, {}, [&](const Node&) {
    CHECK(previous.expired());
    Tensor weight = counting(f32, {4});
    previous = weight.data;
    return weight;
  });
  check_values(outputs.at("b"), {0, 1, 2, 3});
}

TEST_CASE("a tensor that cannot be held is an error") {
  CHECK(contains(error_of([] { Tensor::zeros(f32, {kLargestSize, kLargestSize}); }), "memory"));
}

TEST_CASE("compare") {
  const Tensor expected = tensor(f32, {2, 2}, {3, kNan, 4, -kInf});
  const Difference near = compare(tensor(f16, {2, 2}, {3, kNan, 4.5, -kInf}), expected);
  CHECK(near.error == doctest::Approx(0.1));
  CHECK(near.description == "element [1, 0] is 4.5 and should be 4");
  CHECK(compare(expected, expected).error == 0);
  CHECK(compare(tensor(f32, {2, 2}, {3, 0, 4, -kInf}), expected).error == kInf);
  CHECK(compare(tensor(f32, {2, 2}, {3, kNan, 4, kInf}), expected).error == kInf);
  CHECK(compare(tensor(f32, {4}, {3, kNan, 4, -kInf}), expected).error == kInf);
  CHECK(compare(tensor(f32, {1}, {0.5}), Tensor::zeros(f32, {1})).error == 0.5);
  const Tensor large = tensor(i64, {1}, {0x1p60});
  const Tensor next = Tensor::zeros(i64, {1});
  next.set(0, (int64_t{1} << 60) + 1);
  CHECK(compare(next, large).error == kInf);
}

}  // namespace
}  // namespace tinyfuse::testing

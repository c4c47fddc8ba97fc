// Work around matmuls: a linear layer, and projections that are siblings, gated or rotated.
#include <cmath>

#include "tests/fuzz/draft.h"

namespace tinyfuse::fuzz {
namespace {

using enum DType;

int64_t random_width(Random& random) {
  return random.chance(0.5) ? random.choose({32, 64, 96, 128, 160, 256})
                            : random.choose({1, 7, 8, 24, 40, 50, 72, 129});
}

// [rows, depth] or [batch, rows, depth], perhaps normalised.
Value random_activations(Draft& draft) {
  Random& random = draft.random;
  const DType dtype = random.choose({f32, f16, f16, bf16});
  int rows = random.choose({random.between(1, 8), random.between(129, 200)});
  if (random.chance(0.25)) rows = random.choose({1, 1, 9, 31, 64, 128});
  if (is_half(dtype) && rows <= 8) draft.cover("matmul: few 16-bit rows");
  if (is_half(dtype) && rows > 128) draft.cover("matmul: many 16-bit rows");
  const int batch = random.choose({0, 0, 0, 1, 2});
  if (batch == 2) rows = (rows + 1) / 2;
  // Few rows have a template of their own only if the compiler can tell that they are few.
  Shape shape{rows <= 8 && random.chance(0.6) ? rows : draft.sometimes_symbol(rows)};
  if (batch > 0) shape.insert(shape.begin(), batch);
  shape.emplace_back(random.chance(0.85) ? random.choose({8, 16, 24, 64, 64, 72, 128, 200, 320})
                                         : random.choose({1, 5, 33, 67}));
  Value x = draft.input(dtype, shape);
  maybe(draft, 0.25, x, add_row_function);
  return x;
}

// Projections of one input. Either all have a bias, or none has, or some have.
struct Projector {
  explicit Projector(Draft& draft)
      : draft(draft),
        x(random_activations(draft)),
        bias_probability(draft.random.choose({0.0, 0.0, 0.5, 1.0})) {}

  Value operator()(int64_t width) {
    const Value y = add_linear(draft, x, width, 0.93);
    const bool biased = draft.random.chance(bias_probability);
    if (++count > 1) draft.cover(biased ? "siblings: with a bias" : "siblings: with no bias");
    return biased ? draft.apply("add", {y, draft.parameter(0.9, y.dtype(), {width})}) : y;
  }

  Draft& draft;
  Value x;
  double bias_probability;
  int count = 0;
};

Value columns(Draft& draft, const Value& x, int64_t start, int64_t stop, int64_t step = 1) {
  return draft.slice(x, x.rank() - 1, start, stop, step);
}

// How a mixing of two sets of columns falls short of pairing them, if it does.
std::string random_miss(Draft& draft, const std::string& kind) {
  if (!draft.random.chance(0.3)) return "";
  std::string miss = draft.random.choose({"odd size", "half as output", "three ways"});
  draft.cover("near miss: " + kind + ", " + miss);
  return miss;
}

Value add_gated(Draft& draft, Projector& project) {
  Random& random = draft.random;
  const std::string miss = random_miss(draft, "gate");
  const std::string form = random.choose({"siblings", "siblings", "halves", "interleaved"});
  draft.cover("gate: " + form);
  const int64_t ways = miss == "three ways" ? 3 : 2;
  const int64_t width = miss == "odd size" ? random.choose({1, 7, 33}) : random_width(random);
  // An odd column between the halves, or after them, is no part of either.
  const int64_t spare = miss == "odd size" ? random.between(0, 1) : 0;
  std::optional<Value> whole;
  if (form != "siblings") whole = project(ways * width + spare);
  std::vector<Value> parts;
  for (int64_t k = 0; k < ways; ++k) {
    if (form == "siblings") {
      parts.push_back(project(width));
    } else if (form == "halves") {
      parts.push_back(columns(draft, *whole, k * (width + spare), k * (width + spare) + width));
    } else {
      parts.push_back(columns(draft, *whole, k, ways * width, ways));
    }
  }
  if (random.chance(0.3)) std::swap(parts[0], parts[1]);
  if (miss == "half as output") draft.state.outputs.push_back(parts[random.between(0, 1)]);
  const Value gate =
      random.chance(0.6) ? draft.apply("silu", {parts[0]}) : add_activation(draft, parts[0]);
  const Value y = draft.apply("mul", {gate, parts[1]});
  return ways == 3 ? draft.apply("add", {y, parts[2]}) : y;
}

struct Rotation {
  std::string form;
  std::string miss;
  int64_t size;    // of a head
  int64_t turned;  // how many of a head's columns take part
  bool heads_first;
  Value cos;
  Value sin;
};

Rotation random_rotation(Draft& draft, const Value& x) {
  Random& random = draft.random;
  Rotation rotation{random.choose({"negated half", "negated half", "halves", "interleaved"}),
                    random_miss(draft, "rotary")};
  rotation.size = random.choose({2, 6, 8, 16, 32, 64, 64});
  if (rotation.miss == "odd size") rotation.size = random.choose({3, 9, 33});
  if (rotation.miss == "three ways") rotation.size = random.choose({6, 24, 48});
  if (rotation.miss == "three ways") rotation.form = "negated half";
  draft.cover("rotary: " + rotation.form);
  const bool whole = rotation.form == "negated half";
  rotation.turned = whole ? rotation.size : rotation.size / 2 * 2;
  if (rotation.size % 16 == 0 && rotation.miss.empty() && random.chance(0.2)) rotation.turned /= 2;
  rotation.heads_first = random.chance(0.5);

  const Size rows = x.shape[x.rank() - 2];
  Shape shape{rows, whole ? rotation.turned : rotation.turned / 2};
  if (!rotation.heads_first) shape.insert(shape.begin() + 1, 1);
  if (random.chance(0.7)) {
    rotation.cos = draft.parameter(0.4, x.dtype(), shape, {}, 0.7);
    rotation.sin = draft.parameter(0.4, x.dtype(), shape, {}, 0.7);
    return rotation;
  }
  draft.cover("rotary: computed angles");
  const Value rates = draft.parameter(0.8, f32, {shape.back()}, Contents::positive, 0x1p-7);
  shape.back() = 1;
  const Value positions = draft.reshape(draft.cast(draft.iota(rows), f32), shape);
  const Value angles = draft.apply("mul", {positions, rates});
  const auto table = [&](const std::string& op) {
    const Value values = draft.apply(op, {angles});
    return x.dtype() == f32 ? values : draft.cast(values, x.dtype());
  };
  rotation.cos = table("cos");
  rotation.sin = table("sin");
  return rotation;
}

// From [..., rows, heads * size] to [..., rows, heads, size], or with the heads before the rows.
Value into_heads(Draft& draft, const Value& x, const Rotation& rotation) {
  Shape shape = x.shape;
  shape.back() = floor_div(shape.back(), rotation.size);
  shape.emplace_back(rotation.size);
  const Value split = draft.add({"reshape", {x}, R"("shape": )" + json_of(shape)}, shape);
  if (!rotation.heads_first) return split;
  return draft.transpose(split, x.rank() == 2 ? std::vector{1, 0, 2} : std::vector{0, 2, 1, 3});
}

// The elements of `even` and `odd` in turn.
Value interleave(Draft& draft, const Value& even, const Value& odd) {
  Shape shape = even.shape;
  shape.emplace_back(1);
  const auto reshaped = [&](const Value& x) {
    return draft.add({"reshape", {x}, R"("shape": )" + json_of(shape)}, shape);
  };
  const Value pairs = draft.concat({reshaped(even), reshaped(odd)}, even.rank());
  shape.pop_back();
  shape.back() = shape.back() * 2;
  return reshaped(pairs);
}

Value add_rotated(Draft& draft, const Value& projection, const Rotation& rotation) {
  const Value heads = into_heads(draft, projection, rotation);
  const int last = heads.rank() - 1;
  const int64_t end = rotation.turned;
  const Value x = end == rotation.size ? heads : columns(draft, heads, 0, end);
  const bool interleaved = rotation.form == "interleaved";
  const int64_t cut = rotation.miss == "three ways" ? end / 3 : end / 2;
  const Value low = interleaved ? columns(draft, x, 0, end, 2) : columns(draft, x, 0, cut);
  const Value high = interleaved ? columns(draft, x, 1, end, 2) : columns(draft, x, cut, end);
  if (rotation.miss == "half as output") draft.state.outputs.push_back(high);
  const auto mix = [&](const std::string& op, const Value& a, const Value& b) {
    return draft.apply(
        op, {draft.apply("mul", {a, rotation.cos}), draft.apply("mul", {b, rotation.sin})});
  };
  Value y;
  if (rotation.form == "negated half") {
    y = mix("add", x, draft.concat({draft.apply("neg", {high}), low}, last));
  } else {
    const Value first = mix("sub", low, high);
    const Value second = mix("add", high, low);
    y = interleaved ? interleave(draft, first, second) : draft.concat({first, second}, last);
  }
  if (end == rotation.size) return y;
  draft.cover("rotary: part of a head");
  return draft.concat({y, columns(draft, heads, end, rotation.size)}, last);
}

// Queries, and sometimes keys and values: as siblings, or as parts of one projection.
void add_rotary(Draft& draft, Projector& project) {
  Random& random = draft.random;
  const Rotation rotation = random_rotation(draft, project.x);
  std::vector<int64_t> widths{random.between(1, 4) * rotation.size};
  widths.resize(random.choose({1, 1, 2, 3}), random.between(1, 2) * rotation.size);
  std::optional<Value> packed;
  if (widths.size() == 3 && random.chance(0.4)) packed = project(widths[0] + 2 * widths[1]);
  int64_t start = 0;
  for (size_t k = 0; k < widths.size(); start += widths[k++]) {
    const Value y = packed ? columns(draft, *packed, start, start + widths[k]) : project(widths[k]);
    if (k == 0 || (k == 1 && random.chance(0.7))) add_rotated(draft, y, rotation);
  }
}

}  // namespace

Value add_linear(Draft& draft, const Value& x, int64_t width, double weight_probability) {
  const Size inner = x.shape.back();
  const double scale = 1 / std::sqrt(static_cast<double>(draft.extent(inner)));
  const bool transposed = draft.random.chance(0.3);
  const Shape shape = transposed ? Shape{width, inner} : Shape{inner, width};
  const Value matrix = draft.parameter(weight_probability, x.dtype(), shape, {}, scale);
  if (transposed) draft.cover("matmul: transposed");
  return draft.matmul(x, transposed ? draft.swap_last_axes(matrix) : matrix);
}

Value add_activation(Draft& draft, const Value& x) {
  if (draft.random.chance(0.4)) return add_gelu(draft, x);
  return draft.apply(draft.random.choose({"relu", "silu", "tanh", "sigmoid"}), {x});
}

void add_layer(Draft& draft) {
  Random& random = draft.random;
  const Value x = random_activations(draft);
  const int64_t width = random_width(random);
  Value y = add_linear(draft, x, width);
  const auto plus = [&](const Shape& of, double weight_probability) {
    return [&draft, of, weight_probability](Draft&, const Value& sum) {
      return draft.apply("add", {sum, draft.parameter(weight_probability, sum.dtype(), of)});
    };
  };
  maybe(draft, 0.6, y, plus({width}, 0.6));
  maybe(draft, 0.5, y, add_activation);
  maybe(draft, 0.25, y,
        [&](Draft&, const Value& h) { return add_linear(draft, h, random_width(random)); });
  maybe(draft, 0.2, y, [&](Draft&, const Value& sum) { return draft.cast(sum, f32); });
  maybe(draft, 0.35, y, plus(y.shape, 0));
  maybe(draft, 0.15, y, add_row_function);
  maybe(draft, 0.15, y, add_reduction);
}

void add_projections(Draft& draft) {
  Random& random = draft.random;
  Projector project(draft);
  const int kind = random.between(0, 9);
  if (kind < 4) return add_rotary(draft, project);
  if (kind < 8) {
    Value y = add_gated(draft, project);
    maybe(draft, 0.4, y,
          [&](Draft&, const Value& h) { return add_linear(draft, h, random_width(random)); });
    return;
  }
  for (int more = random.between(2, 4); more > 0; --more) {
    Value y = project(random_width(random));
    maybe(draft, 0.3, y, add_activation);
    maybe(draft, 0.3, y, add_any);
  }
}

}  // namespace tinyfuse::fuzz

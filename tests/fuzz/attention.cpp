// Attention in many spellings, and near misses that must not be taken for it.
//
// The general estimate cannot see that errors common to a row cancel in a softmax. So these nodes
// are sealed, their logits are kept near unit size, and the result's error is stated outright.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/fuzz/draft.h"

namespace tinyfuse::fuzz {
namespace {

using enum DType;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr double kRoundings = 2.5;

struct Form {
  DType dtype;
  bool has_heads;  // operands are [batch, heads, length, size]; otherwise just [length, size]
  Size batch;
  int64_t heads;
  int64_t key_heads;
  Size queries;
  Size keys;
  int64_t head_size;
  int64_t value_size;
  bool merges_heads;  // the matmuls see [batch * heads, rows, columns]
  std::string miss;   // how it falls short of attention, if it does
};

struct Operands {
  Value q;
  Value k;
  Value v;
};

bool feature(Draft& draft, double probability, const std::string& name) {
  const bool chosen = draft.random.chance(probability);
  if (chosen) draft.cover("attention: " + name);
  return chosen;
}

Form random_form(Draft& draft) {
  Random& random = draft.random;
  Form form{random.choose({f32, f16, f16, bf16}), random.chance(0.8), 1, 1, 1};
  form.head_size = random.choose({8, 16, 24, 32, 32, 40, 64, 64, 64, 64, 80, 96, 128, 128});
  form.value_size = feature(draft, 0.1, "narrower values") ? 8 : form.head_size;
  if (random.chance(0.22)) {
    form.miss = random.choose({"other axis", "other max", "other sum", "second user", "output"});
    draft.cover("near miss: " + form.miss);
  }
  const auto length = [&] { return random.choose({2, 3, 7, 16, 17, 33, 64, 65, 127, 129, 200}); };
  form.keys = random.chance(0.03) ? draft.symbol(1) : draft.sometimes_symbol(length());
  form.queries = form.keys;
  if (form.miss.empty() && feature(draft, 0.15, "one query")) {
    form.queries = 1;
  } else if (feature(draft, 0.2, "cross")) {
    form.queries = draft.sometimes_symbol(length());
  }
  if (form.has_heads) {
    const bool is_long = std::max(draft.extent(form.keys), draft.extent(form.queries)) > 33;
    form.batch = draft.sometimes_symbol(is_long ? 1 : random.between(1, 3));
    form.heads = is_long ? random.between(1, 2) : random.choose({1, 2, 3, 4, 6});
    const bool groups = form.heads % 2 == 0 && feature(draft, 0.5, "grouped heads");
    form.key_heads = groups ? form.heads / 2 : form.heads;
    form.merges_heads = feature(draft, 0.15, "merged heads");
  }
  return form;
}

// The scores, and each of Q, K and V, then have up to so many elements.
void enlarge(Draft& draft, int64_t elements, Form& form) {
  const int64_t batch = draft.extent(form.batch);
  const int64_t queries = draft.extent(form.queries);
  const int64_t keys = draft.extent(form.keys);
  const int64_t each = elements / (batch * form.heads);
  const auto grow = [&](Size& size, int64_t wanted) {
    const int64_t value = std::max(draft.extent(size), wanted);
    if (size.constant()) {
      size = value;
    } else {
      draft.state.sizes.at(to_string(size)) = value;
    }
  };
  if (form.has_heads && draft.random.chance(0.4)) {
    const int64_t largest = std::max(queries * keys, std::max(queries, keys) * form.head_size);
    grow(form.batch, batch * (each / largest));
  } else if (form.queries == form.keys) {
    grow(form.keys, std::min<int64_t>(std::llround(std::sqrt(each)), each / form.head_size));
    form.queries = form.keys;
  } else if (queries == 1 || draft.random.chance(0.6)) {
    grow(form.keys, each / std::max(queries, form.head_size));
  } else {
    grow(form.queries, each / std::max(keys, form.head_size));
  }
}

// From [batch, length, heads * size].
Value split_heads(Draft& draft, const Value& x, int64_t heads) {
  const Shape shape{x.shape[0], x.shape[1], heads, floor_div(x.shape[2], heads)};
  return draft.transpose(draft.reshape(x, shape), {0, 2, 1, 3});
}

Value repeat_heads(Draft& draft, const Form& form, const Value& x) {
  if (form.key_heads == form.heads) return x;
  // A matmul broadcasts one head.
  if (form.key_heads == 1 && !form.merges_heads && draft.random.chance(0.5)) return x;
  Shape shape{form.batch, form.key_heads, 1, x.shape[2], x.shape[3]};
  const Value spaced = draft.reshape(x, shape);
  shape[2] = form.heads / form.key_heads;
  return draft.reshape(draft.broadcast(spaced, shape),
                       {form.batch, form.heads, shape[3], shape[4]});
}

Value multiply(Draft& draft, const Form& form, const Value& a, const Value& b) {
  if (!form.merges_heads) return draft.matmul(a, b);
  const auto merged = [&](const Value& x) {
    return draft.reshape(x, {form.batch * form.heads, x.shape[2], x.shape[3]});
  };
  const Value left = merged(a);
  return draft.reshape(draft.matmul(left, merged(b)),
                       {form.batch, form.heads, a.shape[2], b.shape[3]});
}

Operands random_operands(Draft& draft, const Form& form, double query_scale) {
  const int64_t q_end = form.heads * form.head_size;
  const int64_t k_end = q_end + form.key_heads * form.head_size;
  const int64_t v_end = k_end + form.key_heads * form.value_size;
  if (form.has_heads && form.queries == form.keys && query_scale == 1 &&
      draft.extent(form.batch * form.keys) * v_end < 90'000 && feature(draft, 0.35, "packed")) {
    const bool projects = feature(draft, 0.4, "projected");
    Value all = draft.input(form.dtype, {form.batch, form.keys, projects ? 16 : v_end});
    if (projects) all = draft.matmul(all, draft.parameter(0.6, form.dtype, {16, v_end}, {}, 0.2));
    return {split_heads(draft, draft.slice(all, 2, 0, q_end), form.heads),
            split_heads(draft, draft.slice(all, 2, q_end, k_end), form.key_heads),
            split_heads(draft, draft.slice(all, 2, k_end, v_end), form.key_heads)};
  }
  const bool tokens_first = draft.random.chance(0.3);
  const auto operand = [&](int64_t heads, const Size& length, int64_t size, double scale) {
    if (!form.has_heads) return draft.input(form.dtype, {length, size}, {}, scale);
    if (!tokens_first) return draft.input(form.dtype, {form.batch, heads, length, size}, {}, scale);
    const Value x = draft.input(form.dtype, {form.batch, length, heads, size}, {}, scale);
    return draft.transpose(x, {0, 2, 1, 3});
  };
  return {operand(form.heads, form.queries, form.head_size, query_scale),
          operand(form.key_heads, form.keys, form.head_size, 1),
          operand(form.key_heads, form.keys, form.value_size, 1)};
}

Value scaled(Draft& draft, const Value& x, double scale) {
  if (draft.random.chance(0.4)) return draft.apply("div", x, 1 / scale);
  if (draft.random.chance(0.3)) return draft.apply("mul", {number(scale, x.dtype()), x});
  return draft.apply("mul", x, scale);
}

Value query_positions(Draft& draft, const Form& form) {
  return draft.reshape(draft.iota(form.queries), {form.queries, 1});
}

Value add_bias(Draft& draft, const Form& form, const Value& logits) {
  if (draft.random.chance(0.5)) {
    const Shape shape(logits.shape.begin() + (form.has_heads ? 1 : 0), logits.shape.end());
    return draft.apply("add", {logits, draft.parameter(0.4, logits.dtype(), shape, {}, 0.5)});
  }
  const Value distance = draft.apply("sub", {draft.iota(form.keys), query_positions(draft, form)});
  return draft.apply("add",
                     {logits, draft.apply("mul", draft.cast(distance, logits.dtype()), 0x1p-7)});
}

struct Mask {
  Value holds;
  bool keeps = true;  // whether `holds` marks the keys to keep, or those to drop
  bool empties_a_row = false;
};

Mask positional_mask(Draft& draft, const Form& form) {
  Random& random = draft.random;
  Value i = query_positions(draft, form);
  const Value j = draft.iota(form.keys);
  const int64_t earlier = (form.keys - form.queries).constant().value_or(-1);
  if (earlier > 0 && feature(draft, 0.7, "shifted diagonal")) {
    i = draft.apply("add", i, static_cast<double>(earlier));
  }
  if (earlier >= 0 && feature(draft, 0.3, "window")) {
    const Value back = draft.apply("sub", {i, j});
    const double width = random.choose({1, 2, 5, 32, 70});
    if (random.chance(0.25)) return {draft.apply("le", draft.apply("abs", {back}), width)};
    return {draft.apply("and", {draft.apply("le", {j, i}), draft.apply("lt", back, width)})};
  }
  draft.cover("attention: causal");
  switch (random.between(0, 5)) {
    case 0:
      return {draft.apply("lt", {j, i}), true, true};
    case 1:
      return {draft.apply("gt", {j, i}), false};
    case 2:
      return {draft.apply("ge", draft.apply("sub", {i, j}), 0)};
    case 3:
      return {draft.apply("ge", {i, j})};
    default:
      return {draft.apply("le", {j, i})};
  }
}

// A mask that is an input, with holes: bools, or the zeros and fills to add.
Value given_mask(Draft& draft, const Form& form, const Value& kept, const Value& dropped,
                 bool empties_a_row) {
  Shape shape{empties_a_row || draft.random.chance(0.5) ? form.queries : 1, form.keys};
  if (form.has_heads && draft.random.chance(0.5)) shape.insert(shape.begin(), {form.batch, 1});
  const Tensor data = Tensor::zeros(kept.dtype(), evaluate(shape, draft.state.sizes));
  const int64_t keys = data.shape.back();
  for (int64_t row = 0; row < data.count() / keys; ++row) {
    // Padding on the left can leave whole tiles of a row with no key.
    const auto first = static_cast<int64_t>(draft.random.next() % keys);
    for (int64_t j = 0; j < keys; ++j) {
      const bool keep = j == first || (j > first && draft.random.chance(0.7));
      data.set(row * keys + j,
               (keep && !(empties_a_row && row % 5 == 1) ? kept : dropped).data.get(0));
    }
  }
  return draft.input(shape, data);
}

Value add_mask(Draft& draft, const Form& form, const Value& logits) {
  Random& random = draft.random;
  const DType dtype = logits.dtype();
  double fill = kMinusInfinity;
  if (feature(draft, 0.35, "finite fill"))
    fill = random.choose({-1e4, dtype == f16 ? -3e4 : -1e9, dtype == f16 ? -6e4 : -3.38e38, -2.0});
  const Value zero = number(0, dtype);
  const Value filler = number(fill, dtype);
  // Added to a whole row, a large fill would leave only the rounding of the logits.
  const bool may_add_everywhere = std::isinf(fill) || fill == -2;

  Mask mask;
  if (random.chance(0.65)) {
    mask = positional_mask(draft, form);
  } else if (feature(draft, 0.4, "additive input")) {
    const bool empties = may_add_everywhere && feature(draft, 0.4, "fully masked row");
    return draft.apply("add", {logits, given_mask(draft, form, zero, filler, empties)});
  } else {
    draft.cover("attention: boolean input");
    mask.empties_a_row = random.chance(0.4);
    mask.holds =
        given_mask(draft, form, number(1, boolean), number(0, boolean), mask.empties_a_row);
  }
  if (mask.empties_a_row) draft.cover("attention: fully masked row");
  const bool adds = (may_add_everywhere || !mask.empties_a_row) && feature(draft, 0.3, "additive");
  // With no tensor beside them, numbers would be f32.
  const Value kept = !adds ? logits : dtype == f32 ? zero : draft.cast(zero, dtype);
  const Value chosen = mask.keeps ? draft.apply("where", {mask.holds, kept, filler})
                                  : draft.apply("where", {mask.holds, filler, kept});
  return adds ? draft.apply("add", {logits, chosen}) : chosen;
}

// Makes the weights of a fully masked row 0 rather than NaN.
Value add_guard(Draft& draft, const Value& logits, const Value& weights) {
  const int last = logits.rank() - 1;
  const Value zero = number(0, weights.dtype());
  if (feature(draft, 0.3, "NaN guard"))
    return draft.apply("where", {draft.apply("ne", {weights, weights}), zero, weights});
  if (draft.random.chance(0.5)) {
    const Value open = draft.apply("ne", logits, kMinusInfinity);
    return draft.apply("where", {draft.reduce("reduce_max", open, last, true), weights, zero});
  }
  const Value largest = draft.reduce("reduce_max", logits, last, true);
  return draft.apply("where", {draft.apply("eq", largest, kMinusInfinity), zero, weights});
}

struct Weights {
  Value values;
  std::optional<Value> divisor;  // if it is left until after the second matmul
};

Weights add_softmax(Draft& draft, const Form& form, const Value& logits, DType value_type) {
  const int last = logits.rank() - 1;
  const int axis = form.miss == "other axis" ? last - 1 : last;
  Value weights;
  if (form.miss == "other max" || form.miss == "other sum" || feature(draft, 0.4, "spelled out")) {
    const Value largest =
        draft.reduce("reduce_max", logits, form.miss == "other max" ? last - 1 : axis, true);
    const Value powers = draft.apply("exp", {draft.apply("sub", {logits, largest})});
    const Value summed = form.miss == "other sum" ? draft.apply("add", powers, 0.25) : powers;
    const Value total = draft.reduce("reduce_sum", summed, axis, true);
    if (form.miss.empty() && !form.merges_heads && logits.dtype() == value_type &&
        feature(draft, 0.3, "late division"))
      return {powers, total};
    weights = draft.apply("div", {powers, total});
  } else {
    weights = draft.softmax("softmax", logits, axis);
  }
  if (form.miss.empty() && feature(draft, 0.3, "guard"))
    weights = add_guard(draft, logits, weights);
  return {weights.dtype() == value_type ? weights : draft.cast(weights, value_type)};
}

}  // namespace

Value add_attention(Draft& draft, int64_t elements) {
  Random& random = draft.random;
  draft.sealed = true;
  Form form = random_form(draft);
  if (elements > 0) enlarge(draft, elements, form);
  const double scale =
      random.choose({1.0, 1.0, 0.6}) / std::sqrt(static_cast<double>(form.head_size));
  const std::string place = random.choose({"q", "k", "both", "scores", "scores", "nothing"});
  draft.cover("attention: scale on " + place);

  Operands in = random_operands(draft, form, place == "nothing" ? scale : 1);
  const bool widens = form.dtype != f32 && feature(draft, 0.15, "operands cast to f32");
  if (widens) in = {draft.cast(in.q, f32), draft.cast(in.k, f32), draft.cast(in.v, f32)};
  if (place == "q") in.q = scaled(draft, in.q, scale);
  if (place == "k") in.k = scaled(draft, in.k, scale);
  in.k = draft.swap_last_axes(repeat_heads(draft, form, in.k));
  in.v = repeat_heads(draft, form, in.v);
  if (place == "both") {
    in.q = scaled(draft, in.q, std::sqrt(scale));
    in.k = scaled(draft, in.k, std::sqrt(scale));
  }

  Value logits = multiply(draft, form, in.q, in.k);
  if (logits.dtype() != f32 && feature(draft, 0.3, "f32 softmax")) logits = draft.cast(logits, f32);
  if (place == "scores") logits = scaled(draft, logits, scale);
  if (feature(draft, 0.12, "tanh cap")) {
    logits = draft.apply("mul", draft.apply("tanh", {draft.apply("div", logits, 2)}), 2);
  }
  if (feature(draft, 0.15, "bias")) logits = add_bias(draft, form, logits);
  // Along another axis, a mask would leave little but NaN.
  const bool masks = form.miss != "other axis" && form.miss != "other max" && random.chance(0.75);
  if (masks) logits = add_mask(draft, form, logits);
  auto [weights, divisor] = add_softmax(draft, form, logits, in.v.dtype());
  Value result = multiply(draft, form, weights, in.v);
  if (divisor) result = draft.apply("div", {result, *divisor});
  if (widens) result = draft.cast(result, form.dtype);

  if (form.miss == "second user" || form.miss == "output") {
    if (form.miss == "second user") weights = draft.apply("mul", weights, 2);
    assume_roundings(weights, kRoundings, form.dtype);
    draft.state.outputs.push_back(weights);
  }
  assume_roundings(result, kRoundings, form.dtype);
  draft.sealed = false;
  draft.state.offered.push_back(result);
  draft.fuses_attention = form.miss.empty();
  draft.cover("attention: " + std::string(name_of(form.dtype)));
  return result;
}

}  // namespace tinyfuse::fuzz

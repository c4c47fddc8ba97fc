// A random graph while it is being written.
#pragma once

#include <functional>
#include <initializer_list>

#include "tests/fuzz/random_graph.h"
#include "tests/fuzz/value.h"

namespace tinyfuse::fuzz {

// splitmix64, since the standard distributions differ between libraries. For a seed to mean the
// same to every compiler, at most one argument of a call or an operator may draw from it.
struct Random {
  uint64_t state;

  uint64_t next();
  int between(int low, int high) { return low + static_cast<int>(next() % (high - low + 1)); }
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  bool chance(double probability) { return uniform() < probability; }
  template <class T>
  T choose(std::initializer_list<T> options) {
    return options.begin()[next() % options.size()];
  }
};

// What an input holds. `whole` makes ties; `wild` has NaN, infinities and the limits of the type.
enum class Contents { normal, positive, whole, wild };

struct Draft {
  explicit Draft(uint64_t seed) : random{seed} {}

  // Sizes.
  Size symbol(int64_t value);
  Size sometimes_symbol(int64_t value) { return random.chance(0.5) ? symbol(value) : value; }
  int64_t extent(const Size& size) const { return evaluate(size, state.sizes); }

  // Operands.
  Value input(const Shape& shape, const Tensor& data);
  Value input(DType dtype, const Shape& shape, Contents contents = Contents::normal,
              double scale = 1);
  // A weight with this probability, if its shape is static; otherwise an input.
  Value parameter(double weight_probability, DType dtype, const Shape& shape,
                  Contents contents = Contents::normal, double scale = 1);

  // Nodes. Where a size of `shape` is kUnwritten, the result has a new size of its own.
  static constexpr int64_t kUnwritten = -1;
  Value add(const Operation& operation, Shape shape);
  Value apply(const std::string& op, const std::vector<Value>& operands);  // broadcasts
  Value apply(const std::string& op, const Value& x, double number);
  Value cast(const Value& x, DType dtype);
  Value iota(const Size& size);
  Value reshape(const Value& x, const Shape& shape);
  Value broadcast(const Value& x, const Shape& shape);
  Value transpose(const Value& x, const std::vector<int>& permutation);
  Value swap_last_axes(const Value& x);
  // Forwards, within a constant size.
  Value slice(const Value& x, int axis, int64_t start, int64_t stop, int64_t step = 1);
  Value concat(const std::vector<Value>& parts, int axis);
  Value reduce(const std::string& op, const Value& x, int axis, bool keepdims);
  Value softmax(const std::string& op, const Value& x, int axis);
  Value matmul(const Value& a, const Value& b);

  // Runs `step`, and undoes it if it turns out to be Unsafe.
  bool attempt(const std::function<void()>& step);
  void cover(const std::string& feature) { state.covers.insert(feature); }
  RandomCase finish();

  Random random;
  int64_t most_elements = 100'000;  // of a tensor. The simulator runs these graphs too.
  // While this is set, nodes get no estimate, and nothing added is offered to later steps.
  bool sealed = false;
  std::optional<bool> fuses_attention;
  struct State {
    Bindings sizes;
    Tensors inputs;
    Tensors weights;
    std::vector<std::string> input_lines;
    std::vector<std::string> weight_lines;
    std::vector<std::string> node_lines;
    std::vector<Value> offered;  // what later steps may use, oldest first
    std::vector<Value> outputs;  // besides the offered values that nothing uses
    std::set<std::string> used;
    std::set<std::string> covers;
  } state;

 private:
  Tensor random_tensor(DType dtype, const Shape& shape, Contents contents, double scale);
  Value leaf(bool is_weight, const Shape& shape, const Tensor& data);
};

Value number(double value, DType dtype);
bool is_written(const Size& size);
std::string json_of(const Size& size);  // Unsafe for a size that cannot be written
std::string json_of(const Shape& shape);
std::optional<Shape> broadcast_together(Shape a, const Shape& b);

// With this probability, replaces `x` by a step on it, if one of a few tries is safe.
void maybe(Draft& draft, double probability, Value& x,
           const std::function<Value(Draft&, const Value&)>& step);

// steps.cpp. Each adds a node or a few to `x`, and returns the last.
Value random_input(Draft& draft);
Value add_pointwise(Draft& draft, const Value& x);
Value add_reduction(Draft& draft, const Value& x);
Value add_row_function(Draft& draft, const Value& x);  // a softmax or a norm
Value add_gelu(Draft& draft, const Value& x);
Value add_any(Draft& draft, const Value& x);

// layers.cpp.
Value add_linear(Draft& draft, const Value& x, int64_t width, double weight_probability = 0.6);
Value add_activation(Draft& draft, const Value& x);
void add_layer(Draft& draft);
void add_projections(Draft& draft);  // siblings of one input, a gated product or rotary positions

// attention.cpp. Adds attention or a near miss, and says which in `fuses_attention`. With a
// number of `elements`, its keys, its queries or its batch grow until a tensor has about so many.
Value add_attention(Draft& draft, int64_t elements = 0);

// large.cpp. Adds a few ops on tensors of up to half of `most_elements`.
void add_large(Draft& draft);

}  // namespace tinyfuse::fuzz

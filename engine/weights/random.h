// Makes tensors for --weights random and `check`. Each is seeded by its name, on every machine.
#pragma once

#include <string>
#include <vector>

#include "ir/encoding.h"
#include "ir/plan/plan.h"
#include "ir/tensor.h"

namespace tinyfuse {

// Uniform values with this mean and standard deviation.
Tensor random_floats(const std::string& name, DType dtype, std::vector<int64_t> shape, float mean,
                     float deviation);

// From 0 up to, and without, `bound`.
Tensor random_integers(const std::string& name, DType dtype, std::vector<int64_t> shape,
                       int64_t bound);

// Scaled so that activations stay near 1 through many layers.
Tensor random_weight(const Graph& graph, NodeId weight);

// The parts of such a weight for a plan that was compiled for its encoding, and their values.
class RandomQuantized {
 public:
  RandomQuantized(const Node& weight, StoredEncoding encoding);

  Tensor codes() const;
  Tensor scales() const;
  Tensor zeros() const;
  Tensor order() const;
  Tensor values() const;  // in f32

 private:
  std::string name_;
  StoredEncoding encoding_;
  int64_t columns_;
  int64_t depth_;
  int64_t groups_;
};

// Every input of the graph. Integers are in range of whatever they index.
Tensors random_inputs(const Graph& graph, const Bindings& sizes);

// The ids of step::kBatch texts for an encode program. With `are_even` each has kContext tokens,
// and otherwise only the first.
std::vector<std::vector<int32_t>> random_texts(const Graph& source, const Bindings& sizes,
                                               bool are_even);

// The targets of a score program.
Tensor random_targets(const Plan& plan, const Bindings& sizes);

}  // namespace tinyfuse

// Grows a few texts through an instance's cache with no scheduler, to get at their logits.
#pragma once

#include "engine/run/instance.h"

namespace tinyfuse {

// It takes the instance's whole pool.
class Appender {
 public:
  explicit Appender(Instance& model) : model_(model) {}

  int64_t length() const { return texts_.empty() ? 0 : std::ssize(texts_.front()); }
  void reset() { texts_.clear(); }

  // Adds a row of ids[batch, tokens] to each text, and gives the logits after their last tokens:
  // f32[batch, vocabulary]. The batch stays the same until `reset`, and all must fit the model.
  Tensor append(const Tensor& ids);

 private:
  Instance& model_;
  std::vector<std::vector<int32_t>> texts_;
};

}  // namespace tinyfuse

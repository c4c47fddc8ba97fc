// Checks and times variants of one program, on seeded inputs of its typical sizes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace tinyfuse {

// Programs are given by their places in the plan.
class Trial {
 public:
  // `source` is the graph as it was read, and `graph` the program's. Throws an Error if the program
  // cannot run at its typical sizes.
  Trial(std::shared_ptr<LoadedPlan> loaded, int program, const Graph& source, const Graph& graph);

  // Compares what a variant's first matmul or attention of this name writes with what the program's
  // own does. Empty if they agree; otherwise it completes "it ...".
  std::string find_fault(int variant, const std::string& launch);

  // The microseconds of one call of each.
  std::vector<double> time(const std::vector<int>& variants);

 private:
  BoundProgram bind(const Program& program);
  void rewind() const;
  std::vector<Tensor> written_by(const Program& program, size_t launch);

  Executor executor_;
  const Program& program_;
  Bindings sizes_;
  CallAddresses call_;
  double bound_;
  size_t expected_launch_ = 0;
  std::vector<Tensor> expected_;
};

}  // namespace tinyfuse

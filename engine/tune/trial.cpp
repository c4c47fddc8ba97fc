// Checks and times variants of a program. Each is timed as a whole call, since a kernel timed alone
// would find its weights in L2, and would not overlap its neighbours.
#include "engine/tune/trial.h"

#include <algorithm>
#include <cstring>

#include "engine/tune/check_launches.h"
#include "engine/tune/seeded_step.h"
#include "engine/tune/timer.h"
#include "ir/eval/compare.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int64_t kMostBytes = 512 << 20;  // of a forward call, whose sizes may have no bound
constexpr int kRounds = 7;
constexpr double kSampleMicroseconds = 1000;
constexpr double kMostCallsInASample = 32;

Bindings sizes_for(const Plan& plan, const Program& program) {
  if (program.role != Role::forward) return program.typical;
  Size bytes = program.arena_bytes;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.storage == Storage::input || buffer.storage == Storage::output)
      bytes = bytes + byte_count(buffer.type);
  }
  return shrunk(plan.inputs, program.typical, bytes, kMostBytes);
}

bool write_the_same(const Program& a, const Launch& of_a, const Program& b, const Launch& of_b) {
  return std::ranges::equal(of_a.writes, of_b.writes, [&](int x, int y) {
    return a.buffers[x].name == b.buffers[y].name && a.buffers[x].type == b.buffers[y].type;
  });
}

// A kernel that works on a matmul's result can have its name too.
size_t find_launch(const Plan& plan, const Program& program, const std::string& name) {
  const auto found = std::ranges::find_if(program.launches, [&](const Launch& launch) {
    const std::string& kind = plan.kernels[launch.kernel].kind;
    return launch.name == name && (kind == "matmul" || kind == "attention");
  });
  return found - program.launches.begin();
}

}  // namespace

Trial::Trial(std::shared_ptr<LoadedPlan> loaded, int program, const Graph& source,
             const Graph& graph)
    : executor_(std::move(loaded)),
      program_(executor_.plan().programs[program]),
      sizes_(executor_.complete(sizes_for(executor_.plan(), program_))),
      bound_(launch_bound(narrowest_float(graph))) {
  const Tensors inputs = seeded_inputs(executor_.plan(), program_.role, source, sizes_);
  call_ = executor_.stage(program_, sizes_, inputs);
  bind(program_).launch(executor_.stream());
  rewind();
  executor_.finish();
}

BoundProgram Trial::bind(const Program& program) { return executor_.bind(program, sizes_, call_); }

// A decode step advances its rows' lengths.
void Trial::rewind() const {
  if (program_.role != Role::decode) return;
  executor_.stream().zero(call_.inputs.at(step::kLengths),
                          sizeof(int32_t) * sizes_.at(step::kBatch));
}

std::vector<Tensor> Trial::written_by(const Program& program, size_t launch) {
  const BoundProgram bound = bind(program);
  const Stream& stream = executor_.stream();
  for (size_t i = 0; i < launch; ++i) bound.launch_one(stream, i);
  // An earlier run left the right answer here, which a kernel that wrote nothing would pass on.
  for (const int buffer : program.launches[launch].writes) {
    if (program.buffers[buffer].storage != Storage::input)
      stream.zero(bound.address(buffer),
                  evaluate(byte_count(program.buffers[buffer].type), sizes_));
  }
  bound.launch_one(stream, launch);
  rewind();
  executor_.finish();
  std::vector<Tensor> written;
  for (const int buffer : program.launches[launch].writes)
    written.push_back(executor_.read(bound.address(buffer), program.buffers[buffer].type, sizes_));
  return written;
}

std::string Trial::find_fault(int variant, const std::string& launch) {
  const Plan& plan = executor_.plan();
  const Program& program = plan.programs[variant];
  // A split changes what is stored, so the two may next agree on that a launch or two later.
  for (size_t theirs = find_launch(plan, program, launch); theirs < program.launches.size();
       ++theirs) {
    for (size_t ours = find_launch(plan, program_, launch); ours < program_.launches.size();
         ++ours) {
      if (!write_the_same(program, program.launches[theirs], program_, program_.launches[ours]))
        continue;
      if (expected_.empty() || expected_launch_ != ours) expected_ = written_by(program_, ours);
      expected_launch_ = ours;
      const std::vector<Tensor> actual = written_by(program, theirs);
      for (size_t i = 0; i < actual.size(); ++i) {
        if (std::memcmp(actual[i].data.get(), expected_[i].data.get(), actual[i].bytes()) == 0)
          continue;
        const Difference difference = compare(actual[i], expected_[i]);
        if (!(difference.error <= bound_))
          return fmt::format("gives another result, by {:.3g}", difference.error);
      }
      return "";
    }
  }
  return "writes nothing that can be compared";
}

std::vector<double> Trial::time(const std::vector<int>& variants) {
  const Stream& stream = executor_.stream();
  const std::vector<Program>& programs = executor_.plan().programs;
  // Memory grows to fit the largest first, since growing would undo what has been captured.
  for (const int variant : variants) bind(programs[variant]);
  const auto capture = [&](const Program& program, int calls) {
    const BoundProgram bound = bind(program);
    return stream.capture([&] {
      for (int call = 0; call < calls; ++call) {
        bound.launch(stream);
        rewind();
      }
    });
  };
  // The first replay keeps the GPU busy while the host queues the second.
  const auto sample = [&](const CudaGraph& graph) {
    stream.replay(graph);
    return stream.time([&] { stream.replay(graph); });
  };
  const auto calls = static_cast<int>(
      std::clamp(kSampleMicroseconds / sample(capture(program_, 1)), 1.0, kMostCallsInASample));
  std::vector<CudaGraph> graphs;
  graphs.reserve(variants.size());
  for (const int variant : variants) graphs.push_back(capture(programs[variant], calls));

  // They take turns, so that a card that slows as it warms favours none.
  std::vector<std::vector<double>> samples(variants.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < graphs.size(); ++i) samples[i].push_back(sample(graphs[i]) / calls);
  }
  executor_.finish();
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace tinyfuse

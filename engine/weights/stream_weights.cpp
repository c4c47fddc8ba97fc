// Compiles each kind of weight piece as any other graph, and runs it for every layer that has it.
#include "engine/weights/stream_weights.h"

#include <atomic>

#include "codegen/cuda.h"
#include "passes/compile.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/executor.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

// The buffers that one graph makes.
struct Kind {
  std::map<std::string, WeightPiece> pieces;
  std::shared_ptr<LoadedPlan> loaded;
};

struct Streamer {
  const Graph& work;
  const Weights& weights;
  StagedCopier& copier;

  // Sends some rows of an input, or else all of it. Says whether what it read of a file is finite.
  bool send(cuda::Address to, const WeightPiece::Input& input, int64_t first, int64_t rows) const {
    const Node& node = work[input.node];
    const auto stored =
        node.op == Op::weight ? weights.stored.find(node.name) : weights.stored.end();
    std::atomic<bool> are_finite = true;
    const auto read_file = [&](size_t offset, std::span<std::byte> chunk) {
      stored->second.file->read(stored->second.offset + offset, chunk);
      if (!is_finite(stored->second.dtype.value(), chunk)) are_finite = false;
    };
    const WeightBytes all = stored != weights.stored.end()
                                ? WeightBytes{stored->second.bytes, read_file}
                                : bytes_of(evaluate_nodes(work, {}, weights.load, {input.node})[0]);
    const size_t row_bytes = input.is_sliced ? all.size / evaluate(node.shape()[0], {}) : 0;
    const auto read = [&](size_t at, std::span<std::byte> chunk) {
      all.read(first * row_bytes + at, chunk);
    };
    copier.upload(to, {input.is_sliced ? rows * row_bytes : all.size, read});
    return are_finite;
  }

  // Says whether the buffer is finite.
  bool make(Executor& executor, const WeightPiece& piece, cuda::Address to,
            int64_t all_rows) const {
    const Program& program = executor.plan().programs.back();
    for (int64_t first = 0; first < all_rows; first += piece.slice_rows) {
      const int64_t rows = std::min(piece.slice_rows, all_rows - first);
      const Bindings sizes = executor.complete({{WeightPiece::kRows, rows}});
      CallAddresses call{.outputs = {{WeightPiece::kResult, to}}};
      for (const Buffer& buffer : program.buffers) {
        if (buffer.storage != Storage::input && buffer.storage != Storage::output) continue;
        const size_t bytes = evaluate(byte_count(buffer.type), sizes);
        if (buffer.name == WeightPiece::kResult) {
          to += bytes;
          continue;
        }
        const bool is_input = buffer.storage == Storage::input;
        const cuda::Address address = executor.scratch(buffer.storage, buffer.name, bytes);
        (is_input ? call.inputs : call.outputs)[buffer.name] = address;
        if (is_input && !send(address, piece.inputs[std::stoul(buffer.name)], first, rows))
          return false;
      }
      executor.finish_after([&] { executor.bind(program, sizes, call).launch(executor.stream()); });
      if (!is_finite(executor.read(call.outputs[WeightPiece::kLargest], {DType::f32, {rows}}, {})))
        return false;
    }
    return true;
  }
};

// A saved plan may run where there is no NVRTC.
void load(Kind& kind, const Target& target, const Gpu& gpu) try {
  Compilation compiled = compile(kind.pieces.begin()->second.graph, {.target = target});
  print_kernels(compiled.plan, compiled.kernels);
  kind.loaded = std::make_shared<LoadedPlan>(std::move(compiled.plan), gpu,
                                             Preload{{Role::forward}, {0}}, nullptr, build_cubins);
} catch (const Error&) {
  kind.loaded = nullptr;
}

}  // namespace

WeightStreamer stream_weights(Weights weights, PieceSizes sizes, int64_t worth_kernels) {
  return [=, weights = std::move(weights)](const LoadedPlan& loaded, StagedCopier& copier,
                                           std::set<std::string>& lacking) {
    const Graph& work = loaded.plan().weights;
    const Streamer streamer{work, weights, copier};
    std::map<std::string, DType> stored;
    for (const auto& [name, tensor] : weights.stored) stored[name] = tensor.dtype.value();
    std::map<std::string, Kind> kinds;
    std::map<std::string, int64_t> rows;
    int64_t elements = 0;
    for (const auto& [name, id] : work.outputs) {
      auto piece = lacking.contains(name) ? cut_piece(work, id, stored, sizes) : std::nullopt;
      if (!piece) continue;
      rows[name] = evaluate(work[id].shape()[0], {});
      if (!piece->is_copy) {
        elements += evaluate(element_count(work[id].shape()), {});
        const std::string text = to_string(piece->graph);
        kinds[text].pieces[name] = std::move(*piece);
      } else if (streamer.send(loaded.weight(name), piece->inputs[0], 0, rows[name])) {
        lacking.erase(name);
      }
    }
    if (elements < worth_kernels) return;
    parallel_for(kinds.size(), [&](size_t i) {
      Kind& kind = std::next(kinds.begin(), static_cast<ptrdiff_t>(i))->second;
      load(kind, loaded.plan().target, loaded.device().gpu());
    });
    for (const auto& [text, kind] : kinds) try {
        if (!kind.loaded) continue;
        Executor executor(kind.loaded);  // which holds the inputs of one piece at a time
        for (const auto& [name, piece] : kind.pieces) {
          if (streamer.make(executor, piece, loaded.weight(name), rows[name])) lacking.erase(name);
        }
      } catch (const OutOfMemory&) {  // the CPU needs none
      }
  };
}

}  // namespace tinyfuse

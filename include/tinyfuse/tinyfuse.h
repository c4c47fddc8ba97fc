// The tinyfuse library. Bad input and failures throw a tinyfuse::Error, after which every object
// can still be used. A fault in tinyfuse itself throws a std::logic_error. An object that was moved
// from can only be assigned to or destroyed.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>

#include "tinyfuse/error.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// As the command line's options of the same names. Anything unset has its default there, except
// that the context is the model's own, and that up to 32 sequences share a step.
struct LoadOptions {
  std::string device = "auto";  // or cpu, cuda or cuda:N
  std::string weights = {};
  std::string tokenizer = {};
  std::optional<DType> dtype = {};
  std::optional<int64_t> max_batch = {};
  std::optional<int64_t> max_context = {};
  // Hears what the command line prints as a note, such as that the model runs on the CPU. Any
  // thread that uses the model may call it. Without it, notes go to stderr.
  std::function<void(const std::string&)> note = {};
  std::string revision = {};
  std::optional<int64_t> cache_memory = {};  // in bytes
  std::string adapter = {};                  // a peft LoRA to merge into the weights
  std::string speculate = "auto";            // or off
  std::optional<DType> cache_dtype = {};     // f8 halves a 16-bit KV cache, and is lossy
};

// A model's kernels, weights and tokenizer. Copies share them, as do its sequences and runners,
// which may outlive it. Any number of threads may use one at once.
class TINYFUSE_API Model {
 public:
  // `model` is a bundle or other plan folder, a checkpoint folder, a hub name or a graph file.
  // Every program is ready when this returns.
  static Model load(const std::string& model, const LoadOptions& options = {});

  std::string device() const;  // "cpu" or "cuda:N"

  // The type and shape of each output for such inputs. No data is read, and none is given.
  TensorViews outputs_for(const TensorViews& inputs) const;

  // For an encoder, or a decoder that was trained for one of these. A text that is too long is cut,
  // with a note. A bad one fails the call.
  std::vector<std::vector<float>> embed(const std::vector<std::string>& texts) const;
  std::vector<Classification> classify(const std::vector<std::string>& texts) const;
  std::vector<std::string> labels() const;
  // The best first.
  std::vector<RankedText> rerank(std::string_view query,
                                 const std::vector<std::string>& texts) const;

  // The ids include what the tokenizer puts around every text, such as Llama 3's first token.
  std::vector<int32_t> tokenize(std::string_view text) const;
  std::string detokenize(std::span<const int32_t> ids) const;  // an unknown id has no text

  // The rest is for language models.
  int64_t max_context() const;

  // How likely the continuation is after the context. The two are tokenized as one text, and a
  // token that spans both is scored.
  Score score(std::string_view context, std::string_view continuation) const;

 private:
  friend class Runner;
  friend class Sequence;
  struct State;
  explicit Model(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

// A text that is being continued, and which keeps its pages of the model's KV cache. One thread
// uses it at a time. Sequences that other threads use meanwhile share steps with it.
class TINYFUSE_API Sequence {
 public:
  explicit Sequence(const Model& model);
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  // Continues the prompt, which is the whole text each time. The cache keeps the tokens that it
  // starts with, and only the rest are read. `on_piece` is called on this thread after each token.
  Completion generate(std::string_view prompt, const GenerateOptions& options = {},
                      const PieceCallback& on_piece = {});
  // The same from token ids. If the model has no tokenizer, the text stays empty.
  Completion generate(std::span<const int32_t> prompt, const GenerateOptions& options = {},
                      const PieceCallback& on_piece = {});
  // Without this, braces such as {0, 5} would make a string_view.
  Completion generate(std::initializer_list<int32_t> prompt, const GenerateOptions& options = {},
                      const PieceCallback& on_piece = {}) {
    return generate(std::span<const int32_t>(prompt), options, on_piece);
  }

  void clear();  // forgets the cached tokens, apart from those that other texts share

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Runs a model's graph as it is written, on the caller's buffers and stream. It owns the memory for
// intermediate results, so one thread uses it at a time.
class TINYFUSE_API Runner {
 public:
  // `stream` is a cudaStream_t or CUstream of the GPU's primary context, which the CUDA runtime
  // uses. Null is the default stream. A model on the CPU ignores it.
  explicit Runner(const Model& model, void* stream = nullptr);
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  // Queues the work on the stream. `outputs` are as Model::outputs_for gives them, with memory. All
  // memory is the GPU's, on multiples of 256 bytes; or the host's, if the model is on the CPU.
  void run(const TensorViews& inputs, const TensorViews& outputs);

  // Waits for the stream. Throws if a run since the last call met an index that is out of range.
  // That run's float outputs are NaN.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tinyfuse

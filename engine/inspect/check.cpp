// Compares whole runs with the oracle. check_launches.cpp compares their parts.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine/generate/scheduler.h"
#include "engine/inspect/check_calls.h"
#include "engine/inspect/inspect.h"
#include "engine/load/build.h"
#include "engine/load/capacity.h"
#include "engine/run/appender.h"
#include "engine/run/gpu_instance.h"
#include "engine/run/read_call.h"
#include "engine/tune/check_launches.h"
#include "engine/weights/random.h"
#include "engine/weights/weights.h"
#include "ir/eval/compare.h"
#include "runtime/cuda/kernel_cache.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// tensor[:, start:stop], of a tensor with at least two axes.
Tensor columns(const Tensor& tensor, int64_t start, int64_t stop) {
  std::vector<int64_t> shape = tensor.shape;
  shape[1] = stop - start;
  Tensor part = Tensor::zeros(tensor.dtype, shape);
  const size_t column_bytes = tensor.bytes() / tensor.shape[0] / tensor.shape[1];
  for (int64_t row = 0; row < shape[0]; ++row) {
    std::memcpy(part.data.get() + row * shape[1] * column_bytes,
                tensor.data.get() + (row * tensor.shape[1] + start) * column_bytes,
                shape[1] * column_bytes);
  }
  return part;
}

// Along the last axis. Raw logits share a large offset that would hide errors.
Tensor log_softmax(const Tensor& logits) {
  const Tensor given = convert(logits, DType::f32);
  Tensor result = Tensor::zeros(DType::f32, logits.shape);
  const int64_t vocabulary = logits.shape.back();
  for (int64_t at = 0, end = logits.count(); at < end; at += vocabulary) {
    const std::span<const float> row(given.as<float>() + at, vocabulary);
    const double largest = *std::ranges::max_element(row);
    double sum = 0;
    for (const double value : row) sum += std::exp(value - largest);
    const double shift = largest + std::log(sum);
    std::ranges::transform(row, result.as<float>() + at,
                           [&](float value) { return static_cast<float>(value - shift); });
  }
  return result;
}

// In f32 this is the largest difference. In 16 bits, where outliers occur, the root mean square.
double log_probability_error(const Tensor& actual, const Tensor& expected, DType narrowest) {
  const int64_t count = expected.count();
  double largest = 0;
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double a = actual.as<float>()[i];
    const double b = expected.as<float>()[i];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::isnan(a - b)) return INFINITY;
    largest = std::max(largest, std::abs(a - b));
    squares += (a - b) * (a - b);
  }
  return narrowest == DType::f32 || count == 0 ? largest
                                               : std::sqrt(squares / static_cast<double>(count));
}

struct Checker {
  const Source& source;
  const std::optional<CallInputs>& call;
  const LeafSource& weights;
  const std::shared_ptr<LoadedPlan>& loaded;
  const std::function<void(const Agreement&)>& report;
  const Selection& selection;
  const Graph& graph;  // the program's

  const Plan& plan() const { return loaded->plan(); }

  // The oracle has the weights as they were, and int8 holds about as much of them as bf16 does.
  DType coarsest() const { return plan().quantize ? DType::bf16 : narrowest_float(graph); }

  std::string title() const {
    std::string text = plan().programs[selection.program].name;
    for (const auto& size : plan().programs[selection.program].typical) {
      if (size.first.starts_with('$')) continue;
      text += fmt::format(" {}={}", size.first, selection.sizes.at(size.first));
    }
    return text;
  }

  Bindings source_sizes(const Tensors& inputs) const {
    return bind_sizes(inputs_of(source.graph()), source.graph().requirements, inputs);
  }

  LeafSource leaves(const Tensors& inputs) const {
    return [&](const Node& node) {
      return node.op == Op::input ? inputs.at(node.name) : weights(node);
    };
  }

  Tensors oracle(const Tensors& inputs) const {
    return evaluate(source.graph(), source_sizes(inputs), leaves(inputs));
  }

  Tensors forward_inputs() const {
    return call ? call->inputs : random_inputs(source.graph(), selection.sizes);
  }

  void judge(const std::string& subject, const std::string& measure, const Difference& difference,
             double bound) const {
    if (!(difference.error <= bound)) {
      fail(
          "{} differs from the oracle by {:.3g} ({}), and the bound is {:g}, though each launch "
          "alone agrees. {}",
          subject, difference.error, measure, bound, difference.description);
    }
    report({title(), subject, measure, difference.error, bound});
  }

  void judge_logits(const std::string& subject, const Tensor& actual,
                    const Tensor& expected) const {
    judge_log_probabilities(subject, log_softmax(actual), log_softmax(expected));
  }

  void judge_log_probabilities(const std::string& subject, const Tensor& actual,
                               const Tensor& expected) const {
    const DType type = coarsest();
    const double half_bound = type == DType::f16 ? 0.05 : 0.4;
    judge(subject, type == DType::f32 ? "largest log-probability" : "RMS log-probability",
          {log_probability_error(actual, expected, type), ""},
          type == DType::f32 ? 2e-3 : half_bound);
  }

  void launches(const Selection& call_of, const Tensors& inputs) const {
    const double worst = check_launches(loaded, call_of, graph, inputs, weights);
    const std::vector<Launch>& all = plan().programs[selection.program].launches;
    const std::string subject = all.size() != 1 ? fmt::format("each of {} launches", all.size())
                                : all[0].stages.empty()
                                    ? "its launch"
                                    : fmt::format("each of {} stages", all[0].stages.size());
    report({title(), subject, "relative L2", worst, launch_bound(narrowest_float(graph))});
  }

  void forward() const {
    const Tensors inputs = forward_inputs();
    const Tensors expected = oracle(inputs);
    launches(selection, inputs);
    const Tensors actual = GpuInstance(loaded).run(inputs);
    for (const auto& [name, tensor] : expected) {
      const std::string subject = fmt::format("output \"{}\"", name);
      if (plan().language_model && name == step::kLogits) {
        judge_logits(subject, actual.at(name), tensor);
      } else {
        const double bound = 4 * launch_bound(coarsest());
        judge(subject, "relative L2", compare(actual.at(name), tensor), bound);
      }
    }
  }

  void step_launches() const {
    Selection varied = selection;
    const Tensors inputs =
        varied_step_inputs(plan(), varied, ids(selection.sizes.at(step::kTokens)));
    launches(varied, inputs);
  }

  // Through the scheduler, each row with its last three quarters as targets.
  void score() const {
    const Declared& input = plan().inputs.front();
    Tensors inputs = has_cache(plan())
                         ? Tensors{{input.name, ids(selection.sizes.at(step::kTokens))}}
                         : forward_inputs();
    const Tensor text = convert_ids(inputs.at(input.name), DType::i32);
    const int64_t length = text.shape[1];
    const int64_t scored = (length * 3 + 3) / 4;
    const Tensor all =
        log_softmax(columns(oracle(inputs).at(step::kLogits), length - scored, length));
    if (has_cache(plan())) {
      step_launches();
    } else {
      inputs[step::kTargets] = random_targets(plan(), selection.sizes);
      launches(selection, inputs);
    }
    GpuInstance model(loaded);
    Scheduler scheduler(model, std::nullopt);
    const Tensor expected = Tensor::zeros(DType::f32, {text.shape[0], scored});
    for (int64_t row = 0; row < text.shape[0]; ++row) {
      const int32_t* first = text.as<int32_t>() + row * length;
      Request request{.text = {first, first + length}, .scored = scored};
      request.text.push_back(*first);
      for (int64_t i = 0, at = row * scored; i < scored; ++i, ++at)
        expected.set(at, all.get(at * all.shape.back() + request.text[length + 1 - scored + i]));
      scheduler.add(row + 1, std::move(request));
    }
    const Tensor actual = Tensor::zeros(DType::f32, expected.shape);
    std::vector<int64_t> filled(text.shape[0]);
    for (int64_t ended = 0; ended < text.shape[0]; scheduler.advance()) {
      for (const Update& update : scheduler.take_updates()) {
        if (update.failure) std::rethrow_exception(update.failure);
        if (!update.error.empty()) throw Error(update.error);
        const int64_t row = update.request - 1;
        for (const Token& token : update.tokens)
          actual.set(row * scored + filled[row]++, token.logprob);
        ended += update.has_ended ? 1 : 0;
      }
    }
    judge_log_probabilities("the targets", actual, expected);
  }

  // Texts of several lengths, each against the graph as it is written, on that text alone.
  void encode() const {
    const std::vector<std::vector<int32_t>> all =
        random_texts(source.graph(), selection.sizes, false);
    const TextCall packed = pack_texts(all);
    Selection varied = selection;
    varied.sizes[step::kPacked] = packed.sizes.at(step::kPacked);
    launches(varied, packed.inputs);
    const Tensor actual = Executor(loaded)
                              .run(plan().programs[varied.program], varied.sizes, packed.inputs)
                              .at(texts::kResult);
    const Tensor expected = Tensor::zeros(DType::f32, actual.shape);
    std::byte* next = expected.data.get();
    for (const std::vector<int32_t>& text : all) {
      Tensors inputs;
      for (const auto& [name, type] : plan().inputs) {
        const std::vector<int32_t> others(text.size(), name == kMaskInput ? 1 : 0);
        const Tensor values = make_ids(inputs.empty() ? text : others, {1, std::ssize(text)});
        inputs[name] = convert(values, type.dtype);
      }
      const Tensor own =
          convert(evaluate_nodes(source.graph(), source_sizes(inputs), leaves(inputs),
                                 {source.loaded.task.value().result})[0],
                  DType::f32);
      next = std::copy_n(own.data.get(), own.bytes(), next);
    }
    judge("the texts' results", "relative L2", compare(actual, expected),
          4 * launch_bound(coarsest()));
  }

  // The user's ids as far as they go, or seeded ones.
  Tensor ids(int64_t tokens) const {
    const Declared& input = plan().inputs.front();
    if (call)
      return columns(call->inputs.at(input.name), 0,
                     std::min(tokens, call->inputs.at(input.name).shape[1]));
    const Tensor shaped =
        Tensor::zeros(input.type.dtype, {selection.sizes.at(step::kBatch), tokens});
    return random_inputs(source.graph(), source_sizes({{input.name, shaped}})).at(input.name);
  }

  // A prompt, and then two tokens one at a time.
  void cached() const {
    const LanguageModel& language = plan().language_model.value();
    const int64_t tokens = selection.sizes.at(step::kTokens);
    step_launches();
    const Tensor text = ids(std::min((tokens == 1 ? 5 : tokens) + 2, language.capacity));
    const Tensor expected = oracle({{language.input, text}}).at(step::kLogits);
    GpuInstance instance(
        loaded, [](const std::string&) {}, plan().programs[selection.program].schedule);
    Appender model(instance);
    for (int64_t end = std::max<int64_t>(text.shape[1] - 2, 1); end <= text.shape[1]; ++end) {
      const std::string subject = fmt::format(
          "token {}, {}", end, model.length() == 0 ? "in prefill" : "through the cache");
      const Tensor logits = model.append(columns(text, model.length(), end));
      judge_logits(subject, logits, columns(expected, end - 1, end));
    }
  }
};

}  // namespace

void check_model(const Source& source, const Options& options, const std::optional<Path>& input,
                 const Bindings& dims, const std::function<void(const Agreement&)>& report) {
  const Gpu gpu = require_gpu(options, "check");
  const std::optional<CallInputs> call =
      input ? std::optional(read_call(source, *input)) : std::nullopt;
  const Weights checkpoint = open_weights(source);
  const Bindings& fixed = call ? call->sizes : dims;
  const Compilation compilation = build(
      source, compile_options(source, with_capacity_for(options, source, fixed), gpu), options);
  const Plan& plan = compilation.plan;
  check_symbol_names(plan, dims);

  std::vector<Selection> selections;
  Preload preload{kEveryRole};
  for (int index = 0; index < plan.programs.size(); ++index) {
    if (const std::optional<Selection> selection = sizes_for(plan, index, fixed, gpu)) {
      selections.push_back(*selection);
      preload.programs.push_back(index);
    } else {
      options.note(
          fmt::format("{} is not checked, since it serves other sizes", plan.programs[index].name));
    }
  }
  if (selections.empty()) fail("no program was checked. Give every size with [[dim]].");
  const auto loaded = std::make_shared<LoadedPlan>(plan, gpu, preload,
                                                   prepare_weights(plan, checkpoint), build_cubins);
  const LeafSource weights = remember(checkpoint);
  for (const Selection& selection : selections) {
    const Checker checker{
        source, call, weights, loaded, report, selection, compilation.graphs[selection.program]};
    const Role role = plan.programs[selection.program].role;
    with_error_context(checker.title(), [&] {
      role == Role::forward  ? checker.forward()
      : role == Role::score  ? checker.score()
      : role == Role::encode ? checker.encode()
                             : checker.cached();
    });
  }
}

}  // namespace tinyfuse

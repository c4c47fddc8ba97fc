// Binds LoadedModel to Python. Whatever takes time runs without the GIL.
#include <fmt/ranges.h>

#include "cli/command_line.h"
#include "engine/inspect/inspect.h"
#include "engine/model/loaded_model.h"
#include "python/core/bindings.h"
#include "python/core/interruptions.h"
#include "support/error.h"

namespace tinyfuse::python {
namespace {

using Flags = std::vector<std::string>;
using Types = std::map<std::string, Type>;

Options options_of(const Flags& flags) {
  Options options = cli::parse_flags(flags).options;
  // A model that is explained does not repeat itself. The GIL guards the set.
  options.note = [told = std::make_shared<std::set<std::string>>()](const std::string& note) {
    const nb::gil_scoped_acquire held;
    if (!told->insert(note).second) return;
    nb::module_::import_("logging")
        .attr("getLogger")("tinyfuse")
        .attr("warning")("tinyfuse: %s", decoded(note));
  };
  return options;
}

Tensors without_data(const Types& types) {
  Tensors tensors;
  for (const auto& [name, type] : types) tensors[name] = tensor_at(type, 0);
  return tensors;
}

// A server compiles its kernels at once, since every request would wait for one that came late.
std::unique_ptr<LoadedModel> load_with(const std::string& model, Options options, bool serves) {
  Source source = resolve_source(model, options);
  const Workload workload{.run = !serves || is_language_model(source.graph()),
                          .score = true,
                          .finds_best = serves,
                          .encode = true,
                          .compiles_ahead = serves};
  return std::make_unique<LoadedModel>(std::move(source), std::move(options), workload,
                                       std::nullopt, kLargestUsualBatch);
}

std::unique_ptr<LoadedModel> load(const std::string& model, const Flags& flags) {
  return load_with(model, options_of(flags), false);
}

std::unique_ptr<LoadedModel> load_to_serve(const std::string& model, const Flags& flags) {
  return load_with(model, options_of(flags), true);
}

std::unique_ptr<LoadedModel> load_for(const cli::PythonCommand& command) {
  return load_with(command.model, command.options, command.name == "serve");
}

// A GPU copies the weights. The CPU goes on reading them where they are.
std::unique_ptr<LoadedModel> load_text(const std::string& name, const std::string& text,
                                       const std::map<std::string, Memory>& weights,
                                       const Flags& flags, const Types& first_call,
                                       const std::vector<std::string>& donated) {
  Source source{name, {name, text}};
  source.loaded = read_graph(source.text);
  source.origins.in_memory = tensors_at(weights);
  const Graph& graph = source.graph();
  const Workload workload{
      .score = true,
      .run_sizes = bind_sizes(inputs_of(graph), graph.requirements, without_data(first_call))};
  Options options = options_of(flags);
  options.donated = {donated.begin(), donated.end()};
  return std::make_unique<LoadedModel>(std::move(source), options, workload, std::nullopt, 1);
}

std::vector<std::tuple<std::string, std::string, Flags>> describe(
    const std::vector<Declared>& tensors) {
  std::vector<std::tuple<std::string, std::string, Flags>> described;
  for (const auto& [name, type] : tensors) {
    Flags shape;
    for (const Size& size : type.shape) shape.push_back(to_string(size));
    described.emplace_back(name, name_of(type.dtype), shape);
  }
  return described;
}

std::vector<Type> output_types(const CheckedCall& call) {
  std::vector<Type> types;
  types.reserve(call.outputs.size());
  for (const Tensor& output : call.outputs) types.emplace_back(name_of(output.dtype), output.shape);
  return types;
}

void make_options(FullOptions* place, int64_t max_tokens, float temperature, int32_t top_k,
                  float top_p, uint64_t seed, float repetition_penalty, Flags stop,
                  bool truncate_left, float min_p, float frequency_penalty, float presence_penalty,
                  std::map<int32_t, float> logit_bias, int32_t top_logprobs, bool ignores_end) {
  new (place) FullOptions({max_tokens, temperature, top_k, top_p, seed, repetition_penalty,
                           std::move(stop), truncate_left, min_p});
  place->steering = {frequency_penalty, presence_penalty, std::move(logit_bias), top_logprobs};
  place->ignores_end = ignores_end;
}

// Whichever thread drives the scheduler calls `allowed`, and may be the last to hold it.
void constrain(FullOptions& options, const nb::callable& allowed) {
  if (!options.stop.empty() || options.ignores_end) {
    fail("{} would break a reply that is kept to a schema. Leave it out.",
         options.ignores_end ? "ignore_eos" : "stop");
  }
  const std::shared_ptr<PyObject> shared(allowed.inc_ref().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire held;
    Py_DECREF(object);
  });
  options.steering.allowed = [shared](std::span<const int32_t> generated) {
    const nb::gil_scoped_acquire held;
    try {
      const auto bits = nb::cast<nb::bytes>(
          nb::handle(shared.get())(generated.size(), generated.empty() ? 0 : generated.back()));
      return std::vector<uint8_t>(bits.c_str(), bits.c_str() + bits.size());
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      throw Error(nb::str(error.value()).c_str());
    }
  };
}

nb::tuple to_tuple(const FullCompletion& completion) {
  const auto [ids, logprobs] = as_lists(completion.tokens);
  return nb::make_tuple(
      decoded(completion.text), ids, logprobs, std::string(name_of(completion.stop_reason)),
      as_pairs(completion.likeliest), completion.guessed_tokens, completion.kept_guesses);
}

// Of Python or of NumPy. None and 0, which many callbacks give by chance, are not.
bool is_false(const nb::object& answer) {
  if (answer.is_none() || nb::isinstance<nb::bool_>(answer)) return answer.is(nb::bool_(false));
  return answer.is(nb::module_::import_("numpy").attr("False_"));
}

nb::tuple generate(LoadedModel& model, const LoadedModel::Prompt& prompt,
                   const FullOptions& options, const nb::object& on_text) {
  Interruptions interruptions;
  const bool streams = !on_text.is_none();
  const auto on_piece = [&](const Piece& piece) {
    if (!streams || piece.text.empty()) return interruptions.check();
    return interruptions.call([&] { return !is_false(on_text(decoded(piece.text))); });
  };
  return to_tuple(
      interruptions.without_gil([&] { return model.generate(prompt, options, on_piece); }));
}

nb::list generate_many(LoadedModel& model, std::vector<LoadedModel::ListItem> items,
                       std::optional<int64_t> batch, bool is_strict, const nb::object& on_text) {
  Interruptions interruptions;
  LoadedModel::ListCallback on_piece;
  if (!on_text.is_none()) {
    on_piece = [&](int64_t index, const Piece& piece) {
      return piece.text.empty() ||
             interruptions.call([&] { return !is_false(on_text(index, decoded(piece.text))); });
    };
  }
  const std::vector<LoadedModel::Outcome> outcomes = interruptions.without_gil([&] {
    return model.generate_many(std::move(items), batch, is_strict, on_piece,
                               [&] { return interruptions.check(); });
  });
  nb::list results;
  for (const LoadedModel::Outcome& outcome : outcomes) {
    const auto* fault = std::get_if<std::string>(&outcome);
    results.append(fault ? nb::object(decoded(*fault))
                         : to_tuple(std::get<FullCompletion>(outcome)));
  }
  return results;
}

std::string explain_model(const LoadedModel& model, const Flags& call, const std::string& format,
                          bool measures) {
  const Report report =
      explain(model.source(), model.options(), cli::parse_flags(call).call, measures);
  return format == "json"   ? explain_as_json(report)
         : format == "html" ? explain_as_html(report)
                            : explain_as_text(report);
}

std::string dump_model(const LoadedModel& model, const Flags& call, const std::string& stage) {
  const std::vector<std::string> stages = dump_stages();
  if (std::ranges::count(stages, stage) == 0)
    fail("the stage \"{}\" is not one of {}", stage, fmt::join(stages, ", "));
  std::string text;
  for (const TextFile& file :
       dump(model.source(), model.options(), stage, cli::parse_flags(call).call)) {
    if (!file.only_in_folder) text += (text.empty() ? "" : "\n") + file.text;
  }
  return text;
}

void run_on_host(LoadedModel& model, const CheckedCall& call,
                 const std::vector<uintptr_t>& addresses) {
  model.run_on_host(call, addresses);
}

std::vector<std::tuple<double, int64_t, bool>> score(
    LoadedModel& model, const std::vector<LoadedModel::ScoreItem>& items) {
  std::vector<std::tuple<double, int64_t, bool>> scores;
  for (const Score& each : model.score(items))
    scores.emplace_back(each.logprob, each.count, each.greedy);
  return scores;
}

std::vector<int32_t> tokenize(const LoadedModel& model, const std::string& text) {
  return model.tokenizer().encode(text);
}

std::vector<int32_t> tokenize_escaped(const LoadedModel& model, const std::string& text,
                                      const std::string& escape) {
  return model.tokenizer().encode_escaped(text, escape);
}

// By its text, each one's id and whether it is special.
std::map<std::string, std::pair<int32_t, bool>> added_tokens(const LoadedModel& model) {
  std::map<std::string, std::pair<int32_t, bool>> tokens;
  for (const auto& [text, token] : model.tokenizer().added_tokens())
    tokens[text] = {token.id, token.special};
  return tokens;
}

std::optional<nb::bytes> chat_file(const LoadedModel& model, const std::string& name) {
  const Files& files = model.vocabulary().chat_files;
  const auto file = files.find(name);
  if (file == files.end()) return std::nullopt;
  return nb::bytes(file->second.data(), file->second.size());
}

std::optional<nb::bytes> generation_config(const LoadedModel& model) {
  const std::optional<Path> file = find_generation_config(model.source());
  if (!file) return std::nullopt;
  const std::string text = read_file(*file);
  return nb::bytes(text.data(), text.size());
}

nb::bytes token_bytes(const LoadedModel& model, int32_t token) {
  const std::string bytes = model.tokenizer().bytes_of(token);
  return nb::bytes(bytes.data(), bytes.size());
}

void bind_language_model(nb::class_<LoadedModel>& model) {
  model
      .def_prop_ro("max_context",
                   [](const LoadedModel& self) { return self.language_model().capacity; })
      .def_prop_ro("is_language_model",
                   [](const LoadedModel& self) { return is_language_model(self.source().graph()); })
      .def_prop_ro("is_encoder",
                   [](const LoadedModel& self) { return self.source().loaded.task.has_value(); })
      .def_prop_ro("vocabulary_size",
                   [](const LoadedModel& self) { return self.language_model().vocabulary; })
      .def_prop_ro("end_tokens",
                   [](const LoadedModel& self) { return self.vocabulary().special.ends; })
      .def("generation_config", generation_config)
      .def("token_bytes", token_bytes)
      .def("generate", generate, nb::arg(), nb::arg(), nb::arg().none())
      .def("generate_many", generate_many, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("score", interruptible(score))
      .def("tokenize", interruptible(tokenize))
      .def("tokenize_escaped", interruptible(tokenize_escaped))
      .def("detokenize",
           [](const LoadedModel& self, const std::vector<int32_t>& ids) {
             return decoded(self.tokenizer().decode(ids));
           })
      .def_prop_ro("added_tokens", added_tokens)
      .def_prop_ro("named_tokens",
                   [](const LoadedModel& self) { return self.tokenizer().named_tokens(); })
      .def("chat_file", chat_file);
}

}  // namespace

nb::str decoded(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

Alternatives as_pairs(std::span<const std::vector<Token>> likeliest) {
  Alternatives all;
  for (const std::vector<Token>& tokens : likeliest) {
    all.emplace_back();
    for (const Token& token : tokens) all.back().emplace_back(token.id, token.logprob);
  }
  return all;
}

void bind_model(nb::module_& module) {
  nb::class_<FullOptions>(module, "GenerateOptions")
      .def("__init__", make_options)
      .def("constrain", constrain)
      .def("check", check_options);
  nb::class_<CheckedCall>(module, "Call").def_prop_ro("outputs", output_types);
  nb::class_<LoadedModel> model(module, "Model");
  model.def_prop_ro("device", [](const LoadedModel& self) { return self.device(); })
      .def_prop_ro("inputs", [](const LoadedModel& self) { return describe(self.inputs()); })
      .def_prop_ro("outputs", [](const LoadedModel& self) { return describe(self.outputs()); })
      .def("check", [](const LoadedModel& self,
                       const Types& types) { return self.check(without_data(types)); })
      .def("run_on_host", interruptible(run_on_host))
      .def("run_on_gpu", &LoadedModel::run_on_gpu, WithoutGil())
      .def("explain", interruptible(explain_model))
      .def("dump", interruptible(dump_model));
  bind_language_model(model);
  bind_texts(model);
  module.def("seed_at", seed_at);
  module.def("load", interruptible(load));
  module.def("load_to_serve", interruptible(load_to_serve));
  nb::class_<cli::PythonCommand>(module, "Command")
      .def_ro("name", &cli::PythonCommand::name)
      .def_ro("model", &cli::PythonCommand::model)
      .def_ro("given", &cli::PythonCommand::given)
      .def("load", interruptible(load_for));
  module.def("load_text", interruptible(load_text));
}

}  // namespace tinyfuse::python

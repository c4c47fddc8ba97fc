// Tells the kinds of MODEL apart, and picks the built-in graph for a checkpoint.
#include "engine/load/source.h"

#include <algorithm>

#include "engine/load/apply_adapter.h"
#include "engine/load/build.h"
#include "engine/load/manifest.h"
#include "engine/load/task_settings.h"
#include "support/embedded.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {

std::span<const EmbeddedFile> embedded_models();

namespace {

struct Config {
  std::string place;
  std::string text;  // empty if there is none
  Json json;
  std::string unknown;  // as in TaskConfig
};

// An adapter's files of sentence-transformers win over its base's.
Config find_config(const std::vector<Location>& checkpoints,
                   const std::optional<Location>& adapter) {
  for (const Location& location : checkpoints) {
    // Only the hub can fail here.
    const std::optional<Path> file = with_error_context(
        location.how_name_was_taken(), [&] { return find_file(location, "config.json"); });
    if (!file) continue;
    Config config{file->string(), read_text_file(*file)};
    with_error_context(config.place,
                       [&] { (config.json = parse_json(config.text)).object("the file"); });
    TaskConfig whole = add_task_settings(config.text, adapter.value_or(location));
    if (adapter && whole.text == config.text && whole.unknown.empty())
      whole = add_task_settings(config.text, location);
    config.text = std::move(whole.text);
    config.unknown = std::move(whole.unknown);
    return config;
  }
  return {};
}

const EmbeddedFile& built_in_graph(const Config& config) {
  const std::string type = with_error_context(
      config.place, [&] { return config.json.at("model_type").text("\"model_type\""); });
  std::string known;
  for (const EmbeddedFile& file : embedded_models()) {
    for (const std::string& served : model_types_of(std::string(file.text))) {
      if (type == served) return file;
      known += (known.empty() ? "" : ", ") + served;
    }
  }
  fail(
      "{}: there is no built-in graph for the model_type {}, only for {}. Import the model with "
      "tinyfuse.from_torch in Python, or write its graph as docs/adding-a-model.md shows, and give "
      "that file as the model and the checkpoint as [[weights]].",
      config.place, in_quotes(type), known);
}

void check_against_plan(const Manifest& plan, const Options& options, const Graph& graph) {
  const CompileOptions& made = plan.options;
  const auto require = [&](bool agrees, std::string_view option) {
    if (agrees) return;
    fail(
        "{}: the plan was compiled with another {}. Leave the option out, or compile the model "
        "again with it.",
        plan.folder.string(), option);
  };
  const bool is_language = is_language_model(graph);
  const std::optional<DType> dtype = is_language ? made.dtype.value_or(DType::f16) : made.dtype;
  require(!options.tier || options.tier == made.target.tier, phrase("[[tier]]"));
  require(!options.dtype || options.dtype == dtype, phrase("[[dtype]]"));
  require(!options.quantize || options.quantize == made.quantize, phrase("[[quantize]]"));
  require(!options.has_fp8_cache || made.has_fp8_cache, phrase("[[cache_dtype]]"));
  require(!options.max_batch || options.max_batch == made.max_batch, phrase("[[max_batch]]"));
  require(!options.max_context || options.max_context == made.max_context,
          phrase("[[max_context]]"));
  for (const auto& [name, value] : options.settings) {
    const auto found = plan.graph.settings.find(name);
    require(found != plan.graph.settings.end() && found->second == value,
            phrase("[[set={}]]", name));
  }
  require(options.tiles.empty() || options.tiles == made.tiles.by_hand, phrase("[[tile]]"));
  for (const std::string& pass : options.disabled)
    require(made.disabled.contains(pass), phrase("[[disable]]"));
}

// By --arch, else the newest that the GPU runs, else the first.
CompileOptions choose_target(const Manifest& plan, const Options& options) {
  if (options.arch) return target_for(plan, *options.arch);
  if (plan.targets.size() == 1) return plan.targets[0];
  Options any = options;
  if (any.device == DeviceKind::cuda)
    any.device = DeviceKind::automatic;  // a later step says why not
  const std::optional<Gpu> gpu = choose_gpu(any, false).gpu;
  return plan.targets[gpu ? best_target(plan.targets, *gpu) : 0];
}

// Kernels do not depend on weight values, so a plan takes any weights whose config gives its graph.
void adopt_config(Source& source, const Config& config) {
  if (config.text.empty() || config.text == source.text.config) return;
  source.text.config = config.text;
  LoadedGraph loaded = read_graph(source.text);
  if (to_string(loaded.graph) != to_string(source.graph())) {
    fail("{}: {} describes another model than the plan's. Compile a plan for those weights.",
         source.name, config.place);
  }
  source.loaded = std::move(loaded);
}

Source resolve_plan(const std::string& model, const Options& options) {
  Manifest plan = read_manifest(model);
  plan.options = choose_target(plan, options);
  Source source{model, plan.graph, read_graph(plan.graph), plan.origins, plan};
  check_against_plan(plan, options, source.graph());
  apply_options(source.origins, options);
  // A commit on the hub never changes, but a folder may hold another model by now.
  const std::optional<Location>& weights = source.origins.weights;
  if (weights && (!options.weights.empty() || !weights->repo)) {
    adopt_config(source, find_config({*weights}, source.origins.adapter));
  }
  return source;
}

// Refuses a checkpoint's or a plan's file given as a graph, and notes a missing config.json.
void check_graph_file(const Source& source, const Options& options) {
  const Path path = source.name;
  const Json graph = with_error_context(source.name, [&] { return parse_json(source.text.text); });
  const bool is_part = is_plan_folder(path.parent_path()) || path.filename() == "config.json";
  if (is_part && !graph.find("nodes") && !graph.find("outputs")) {
    fail("{}: it is not a graph, but part of a checkpoint or a plan. Give its folder as the model.",
         source.name);
  }
  if (graph.find("model_type") && source.origins.weights && source.text.config.empty()) {
    options.note(fmt::format("found no config.json for {}, so the graph's defaults apply",
                             source.origins.weights->name()));
  }
}

}  // namespace

Source resolve_source(const std::string& model, const Options& options) {
  if (is_plan_folder(model)) return resolve_plan(model, options);
  Location location = find_location(model);
  if (location.path.extension() == ".onnx" && is_graph_file(location))
    fail("{}: an ONNX file is imported first, with tinyfuse.from_onnx in Python", model);
  Source source{.name = model, .origins = origins_of(location, options)};
  Config config = find_config(source.origins.checkpoints, source.origins.adapter);
  if (!is_graph_file(location)) {
    location = follow_adapter(source.origins, location, options);
    if (source.origins.adapter)
      config = find_config(source.origins.checkpoints, source.origins.adapter);
  }
  if (is_graph_file(location)) {
    source.text = {model, read_text_file(model), config.text, options.settings, model};
    check_graph_file(source, options);
  } else if (const Path own =
                 (source.origins.adapter ? location.path : Path(model)) / plan_file::kGraph;
             !location.repo && is_present(own)) {
    source.text = {own.string(), read_text_file(own), config.text, options.settings, own};
  } else {
    if (config.text.empty()) {
      refuse_gguf_in(location.path);
      if (location.repo) {  // it fails and says why, unless the branch has gained the file
        with_error_context(location.how_name_was_taken(),
                           [&] { location.repo->fetch("config.json"); });
        if (location.repo->cached("config.json")) return resolve_source(model, options);
      }
      fail(
          "{}: there is no config.json to say what model this is. Give a graph file as the model "
          "and the weights as [[weights]].",
          model);
    }
    const EmbeddedFile& file = built_in_graph(config);
    source.text = {fmt::format("{} (built-in {})", model, file.name), std::string(file.text),
                   config.text, options.settings};
  }
  source.loaded = read_graph(source.text);
  if (source.loaded.task && source.loaded.task->kind == Task::embed && !config.unknown.empty()) {
    source.text.config = refusing_texts(
        config.text,
        "its modules.json would say how to pool tokens, but whether it has one is unknown: " +
            config.unknown);
  }
  // From here on no imported file is needed, so a plan holds its whole graph.
  if (source.loaded.whole_text) source.text.text = *source.loaded.whole_text;
  if (source.origins.adapter) untie_for_adapter(source);
  return source;
}

Source for_device(Source source, const Options& options) {
  if (source.plan) source.plan->options = choose_target(*source.plan, options);
  return source;
}

Origins resolve_origins(const std::string& model, const Options& options) {
  if (!is_plan_folder(model)) {
    const Location location = find_location(model);
    Origins origins = origins_of(location, options);
    if (!is_graph_file(location) && !find_tokenizer(origins))
      follow_adapter(origins, location, options);
    return origins;
  }
  Origins origins = read_manifest(model).origins;
  apply_options(origins, options);
  return origins;
}

void require_language_model(const Source& source, std::string_view command) {
  if (is_language_model(source.graph())) return;
  if (const std::optional<TaskResult>& task = source.loaded.task) {
    fail("{}: {} needs a language model, and this one is for `{}`.", source.name, command,
         task->kind == Task::embed ? "embed" : "classify");
  }
  fail("{}: {} needs a language model: {}. Use `run` for any other graph.", source.name, command,
       what_a_language_model_is(inputs_of(source.graph()), outputs_of(source.graph())));
}

std::string what_a_language_model_is(const std::vector<Declared>& inputs,
                                     const std::vector<Declared>& outputs) {
  const auto listed = [](const std::vector<Declared>& tensors) {
    constexpr size_t kListed = 4;
    std::string text;
    for (size_t i = 0; i < std::min(tensors.size(), kListed); ++i)
      text +=
          fmt::format("{}{} {}", i > 0 ? ", " : "", tensors[i].name, to_string(tensors[i].type));
    return tensors.size() > kListed ? text + ", ..." : text;
  };
  return fmt::format(
      "a graph with one integer [batch, tokens] input and an output named \"logits\", for every "
      "token. This one takes ({}) and gives ({})",
      listed(inputs), listed(outputs));
}

}  // namespace tinyfuse

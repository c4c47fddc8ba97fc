// Defines every command's flags, and parses them.
#include "cli/command_line.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <limits>
#include <random>

#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/values.h"
#include "engine/package/export.h"
#include "support/error.h"
#include "support/io/files.h"
#include "support/phrases.h"

namespace tinyfuse::cli {
namespace {

using Command = void (*)(const Arguments&);
using Setter = std::function<void(const std::string&)>;

// An Error from `set` is bad usage.
CLI::Option* add(CLI::App& app, const std::string& names, const std::string& value,
                 const std::string& help, const Setter& set) {
  const auto set_all = [names, set](const CLI::results_t& texts) {
    try {
      for (const std::string& text : texts) {
        if (text.empty()) fail("the value is empty");
        set(text);
      }
    } catch (const Error& error) {
      throw CLI::ValidationError(names, error.what());
    }
    return true;
  };
  return app.add_option(names, set_all, help)->type_name(value);
}

void repeatable(CLI::Option* option) {
  option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

std::string list_passes() {
  std::string text =
      "Passes, in order. --disable skips one that has a star, and `dump --stage` shows the IR\n"
      "after one that is not part of another:";
  for (const PassInfo& pass : pass_list())
    text += fmt::format("\n  {:<12} {} {}", pass.name, pass.is_optional ? '*' : ' ', pass.summary);
  return text;
}

// Newer versions of CLI11 would run the columns of a footer together.
void keep_footers_as_written(auto& formatter) {
  if constexpr (requires { formatter.enable_footer_formatting(false); })
    formatter.enable_footer_formatting(false);
}

void add_model_options(CLI::App& app, Arguments& arguments) {
  Options& options = arguments.options;
  const auto shared = [&](const char* name, const char* value, const std::string& help,
                          const Setter& set) {
    return add(app, name, value, help, set)->group("Model options");
  };
  shared("--weights", "WHERE", "A folder, .safetensors file, hub name, or `random`",
         [&](const std::string& text) { options.weights = text; });
  shared("--tokenizer", "WHERE", "A folder, tokenizer.json or hub name",
         [&](const std::string& text) { options.tokenizer = text; });
  shared("--adapter", "WHERE", "A peft LoRA to merge into the weights: a folder or hub name",
         [&](const std::string& text) { options.adapter = text; });
  shared("--revision", "REVISION",
         "A branch, tag or commit of the hub's checkpoint (default: main)",
         [&](const std::string& text) { options.revision = text; });
  shared("--device", "DEVICE", "auto (default), cpu, cuda or cuda:N",
         [&](const std::string& text) { set_device(options, text); });
  const auto is_one_of = [&](const Names& commands) {
    return std::ranges::count(commands, app.get_name()) > 0;
  };
  if (is_one_of({"", "generate", "score", "embed", "classify", "rerank", "serve"})) {
    shared("--devices", "LIST", "A replica on each of these GPUs, such as 0,1,2, or on all",
           [&](const std::string& text) { set_devices(options, text); })
        ->excludes("--device");
  }
  if (is_one_of({"", "generate", "score", "chat", "serve"})) {
    shared(
        "--cache-memory", "SIZE",
        "The most that the KV cache may take on each device, such as 8GB (default: what is free)",
        [&](const std::string& text) { options.cache_memory = parse_bytes(text); });
  }
  if (is_one_of({"", "generate", "chat", "serve"})) {
    shared("--speculate", "WHEN",
           "Guess tokens from the text so far, and check several in a step: auto (default) or off",
           [&](const std::string& text) {
             options.speculates = parse_choice<bool>(text, {{"auto", true}, {"off", false}});
           });
  }
  if (app.get_name() == "compile") {
    repeatable(shared("--arch", "ARCH",
                      "Such as sm_86; repeatable (default: the GPU's, else sm_90a)",
                      [&](const std::string& text) {
                        arguments.plan.architectures.push_back(make_target(text).arch());
                      }));
  } else {
    shared("--arch", "ARCH", "Such as sm_86 (default: the GPU's, else sm_90a)",
           [&](const std::string& text) { options.arch = make_target(text).arch(); });
  }
  shared("--tier", "TIER", "The newest kernel templates to use: plain, mma or wgmma",
         [&](const std::string& text) {
           options.tier = parse_choice<Tier>(
               text, {{"plain", Tier::plain}, {"mma", Tier::mma}, {"wgmma", Tier::wgmma}});
         });
  shared("--dtype", "TYPE",
         "Of weights, matmul operands and the cache: f32, f16 or bf16 (default for text: "
         "bf16 if its checkpoint is stored so, else f16)",
         [&](const std::string& text) {
           options.dtype = parse_choice<DType>(
               text, {{"f32", DType::f32}, {"f16", DType::f16}, {"bf16", DType::bf16}});
         });
  shared("--quantize", "TYPE",
         "int8 or fp8 stores matmul weights in 8 bits, except a language model's head",
         [&](const std::string& text) {
           options.quantize = parse_choice<Code>(text, {{"int8", Code::int8}, {"fp8", Code::fp8}});
         });
  shared("--cache-dtype", "TYPE", "fp8 stores the KV cache in 8 bits (default: as --dtype)",
         [&](const std::string& text) {
           options.has_fp8_cache = parse_choice<bool>(text, {{"fp8", true}});
         });
  shared("--schedule", "HOW", "Of a decode step: auto (default), persistent or launches",
         [&](const std::string& text) {
           options.schedule = find_schedule(text);
           if (!options.schedule) fail("\"{}\" is not one of auto, persistent, launches", text);
         });
  shared("--max-batch", "N",
         "Rows in a language model's step or batch (default: what the call needs)",
         [&](const std::string& text) { options.max_batch = parse_count(text, 1); });
  shared("--max-context", "N",
         "Tokens in a language model's context (default: the model's, up to 4096 or what the call "
         "needs), or in a text that is embedded or classified",
         [&](const std::string& text) { options.max_context = parse_count(text, 1); });
  repeatable(shared("--set", "NAME=VALUE", "Override a config value", [&](const std::string& text) {
    const auto [name, value] = parse_assignment(text);
    options.settings[name] = value;
  }));
  repeatable(shared("--disable", "PASS",
                    fmt::format("Skip one of: {}", fmt::join(optional_passes(), ", ")),
                    [&](const std::string& text) {
                      options.disabled.insert(parse_name(text, optional_passes()));
                    }));
  repeatable(shared("--tile", "[NAME=]TILE",
                    "Set a kernel's tile, such as mlp.up=128x192,ping-pong",
                    [&](const std::string& text) { add_tile_setting(options.tiles, text); }));
}

void add_model(CLI::App& app, Arguments& arguments) {
  app.add_option("MODEL", arguments.model,
                 "A graph file, plan folder, checkpoint folder or hub name")
      ->required()
      ->type_name("");
  add_model_options(app, arguments);
}

CLI::Option* add_path(CLI::App& app, const std::string& names, const std::string& value,
                      const std::string& help, std::optional<std::string>& path) {
  return add(app, names, value, help, [&](const std::string& text) { path = text; });
}

CLI::Option* add_dims(CLI::App& app, Bindings& dims) {
  CLI::Option* option =
      add(app, "--dim", "NAME=N", "Set a size, such as tokens=128", [&](const std::string& text) {
        const auto [name, value] = parse_assignment(text);
        dims[name] = parse_number<int64_t>(value, 0, kLargestSize, "a size from 0 to 2^40");
      });
  repeatable(option);
  return option;
}

void add_call(CLI::App& app, CallChoice& call) {
  add_dims(app, call.dims);
  add(app, "--program", "KIND", "The kind of call: forward, prefill, decode, score or encode",
      [&](const std::string& text) {
        call.role = parse_choice<Role>(text, {{"forward", Role::forward},
                                              {"prefill", Role::prefill},
                                              {"decode", Role::decode},
                                              {"score", Role::score},
                                              {"encode", Role::encode}});
      });
}

void add_sampling(CLI::App& app, GenerateOptions& sampling) {
  std::random_device entropy;
  sampling.seed = uint64_t{entropy()} << 32 | entropy();
  add(app, "--temperature", "T", "0 is greedy (default: 0, or 1 with --top-k, --top-p or --min-p)",
      [&](const std::string& text) {
        sampling.temperature = parse_number(text, 0.0F, std::numeric_limits<float>::max(),
                                            "a number that is 0 or more");
      });
  add(app, "--top-k", "K", "Draw from the K likeliest tokens; 0 keeps all",
      [&](const std::string& text) { sampling.top_k = parse_count(text, 0); });
  add(app, "--top-p", "P", "Draw from the fewest likeliest tokens whose probability reaches P",
      [&](const std::string& text) {
        sampling.top_p = parse_number(text, std::numeric_limits<float>::min(), 1.0F,
                                      "a number above 0 and at most 1");
      });
  add(app, "--min-p", "P", "Draw from the tokens that are at least P times as likely as the best",
      [&](const std::string& text) {
        sampling.min_p = parse_number(text, 0.0F, 1.0F, "a number from 0 to 1");
      });
  add(app, "--repetition-penalty", "R",
      "Above 1, makes tokens that the text has less likely (default 1)",
      [&](const std::string& text) {
        sampling.repetition_penalty =
            parse_number(text, std::numeric_limits<float>::min(), std::numeric_limits<float>::max(),
                         "a number above 0");
      });
  add(app, "--seed", "S", "Makes sampling repeatable (default: a random one)",
      [&](const std::string& text) {
        sampling.seed = parse_number<uint64_t>(text, 0, std::numeric_limits<uint64_t>::max(),
                                               "a whole number from 0 to 2^64 - 1");
      });
}

CLI::Option* add_text(CLI::App& app, const char* name, std::string& text) {
  return app.add_option(name, text, "Text, or - to read it from stdin")->type_name("");
}

void add_generating(CLI::App& app, Arguments& arguments) {
  GenerateOptions& options = arguments.generating;
  CLI::Option* prompt = add_text(app, "PROMPT", arguments.text);
  add(app, "-n,--max-tokens", "N", "The most tokens to add (default 64)",
      [&](const std::string& text) { options.max_tokens = parse_count(text, 0); });
  repeatable(add(app, "--stop", "TEXT", "End before this text; repeatable",
                 [&](const std::string& text) { options.stop.push_back(text); }));
  add(app, "--truncate", "SIDE", "left drops the start of a prompt that leaves no room",
      [&](const std::string& text) {
        options.truncate_left = parse_choice<bool>(text, {{"left", true}});
      });
  add_sampling(app, options);

  CLI::Option* file =
      add_path(app, "--prompts", "FILE", "A prompt on each line, plain or as JSON. - reads stdin",
               arguments.input)
          ->excludes(prompt);
  app.get_option("--devices")->needs(file);
  CLI::Option* output =
      add_path(app, "-o,--output", "FILE",
               "Where to write the results, as JSON Lines (default: stdout)", arguments.output)
          ->needs(file);
  CLI::Option* batch = add(app, "--batch", "N",
                           "Texts at once on each device (default: up to 512, as memory allows)",
                           [&](const std::string& text) { arguments.batch = parse_count(text, 1); })
                           ->needs(file);
  CLI::Option* resume =
      app.add_flag("--resume", arguments.resumes, "Skip the prompts that the output has already")
          ->needs(output);
  for (CLI::Option* option : {file, output, batch, resume}) option->group("Many prompts");
  app.footer(
      "A JSON line has prompt, and may have id, max_tokens, temperature, top_k, top_p, min_p,\n"
      "seed, repetition_penalty, stop and truncate.");

  app.callback([&, prompt, file] {
    if (prompt->empty() && file->empty()) throw CLI::RequiredError("PROMPT or --prompts");
    if (arguments.output == "-" && arguments.resumes)
      throw CLI::ValidationError("--resume", "it needs a file as the output, and not stdout");
    if (arguments.output == "-") arguments.output.reset();
    arguments.has_temperature = app.count("--temperature") > 0;
    arguments.has_seed = app.count("--seed") > 0;
    const bool filters = app.count("--top-k") + app.count("--top-p") + app.count("--min-p") > 0;
    if (filters && !arguments.has_temperature) options.temperature = 1;
  });
}

// Python reads these options from their words.
void add_chatting(CLI::App& app, GenerateOptions& checked) {
  add(app, "--system", "TEXT", "The system message", [](const std::string&) {});
  add(app, "-n,--max-tokens", "N", "The most tokens in an answer (default: half of the context)",
      [](const std::string& text) { parse_count(text, 1); });
  add_sampling(app, checked);
  app.get_option("--temperature")->description("0 is greedy (default: the checkpoint's, else 1)");
}

void add_serving(CLI::App& app) {
  const Setter any = [](const std::string&) {};
  add(app, "--host", "ADDRESS", "Where to listen (default: 127.0.0.1)", any);
  add(app, "--port", "N", "0 takes any that is free (default: 8000)",
      [](const std::string& text) { parse_number(text, 0, 65535, "a port from 0 to 65535"); });
  add(app, "--name", "NAME", "What clients call the model (default: MODEL)", any);
  CLI::Option* key =
      add(app, "--api-key", "KEY",
          "A key that clients may give; repeatable (default: $TINYFUSE_API_KEY)", any);
  repeatable(key);
  app.add_flag("--no-api-key")
      ->description("Serve whoever can reach the address, under any host name")
      ->disable_flag_override()
      ->excludes(key);
  repeatable(add(app, "--allow-origin", "ORIGIN",
                 "Let the pages of this origin call it, by CORS; repeatable", any));
  add(app, "--max-queue", "N", "Answers that may be running or waiting at once (default: 1024)",
      [](const std::string& text) { parse_count(text, 1); });
}

std::map<const CLI::App*, Command> add_commands(CLI::App& app, Arguments& arguments) {
  std::map<const CLI::App*, Command> commands;
  const auto add_command = [&](const char* name, Command command, const char* help) -> CLI::App& {
    CLI::App* subcommand = app.add_subcommand(name, help);
    commands[subcommand] = command;
    if (command != doctor_command) add_model(*subcommand, arguments);
    return *subcommand;
  };

  CLI::App& compile = add_command("compile", compile_command, "Compile a model to a plan folder");
  add_path(compile, "-o,--output", "PLAN", "The folder to write", arguments.output)->required();
  CLI::Option* tune = compile.add_flag("--tune", arguments.plan.tunes,
                                       "Time tiles on the GPU, and keep the fastest");
  compile.add_flag("--candidates", arguments.candidates, "Print each tile that was timed")
      ->needs(tune);
  compile.add_flag("--bundle", arguments.plan.bundles,
                   "Put the weights and the tokenizer into the plan");

  CLI::App& exporting =
      add_command("export", export_command, "Write a CUDA project that needs only nvcc");
  add_path(exporting, "-o,--output", "DIR", "The folder to write", arguments.output)->required();
  add(exporting, "--name", "NAME",
      "Of the C library, and the prefix of its functions (default: model)",
      [&](const std::string& text) { check_library_name(arguments.name = text); });

  CLI::App& dump = add_command("dump", dump_command, "Print a model at one stage of the compiler");
  add(dump, "--stage", "STAGE",
      "lowered, fused, cuda (default) or ptx; a pass, for the IR after it; or passes, for them all",
      [&](const std::string& text) { arguments.stage = parse_name(text, dump_stages()); });
  dump.add_flag("--generated", arguments.only_generated,
                "Print only the generated code, and #include the templates");
  add_call(dump, arguments.call);
  add_path(dump, "-o,--output", "DIR", "Write files into this folder", arguments.output);

  CLI::App& explain = add_command("explain", explain_command,
                                  "Show a call's kernels: what each computes and costs, and why");
  add_call(explain, arguments.call);
  explain.add_flag("--measure", arguments.measure, "Also time them on the GPU");
  add_path(explain, "--html", "FILE", "Write the report as one web page", arguments.output);
  for (CLI::App* command : {&app, &dump, &explain}) command->footer(list_passes());

  CLI::App& check =
      add_command("check", check_command, "Compare each kernel on the GPU with the CPU");
  add_path(check, "--input", "FILE", "Inputs, as safetensors (default: seeded ones)",
           arguments.input)
      ->excludes(add_dims(check, arguments.call.dims));

  CLI::App& run = add_command("run", run_command, "Run a model on tensors");
  add_path(run, "--input", "FILE", "The inputs, as safetensors", arguments.input)->required();
  add_path(run, "-o,--output", "FILE", "Where to write the outputs, as safetensors",
           arguments.output)
      ->required();

  CLI::App& generate =
      add_command("generate", generate_command, "Continue a text, or each of a file's");
  add_generating(generate, arguments);

  add_chatting(add_command("chat", nullptr, "Talk with a model in the terminal"),
               arguments.generating);
  add_serving(add_command("serve", nullptr, "Serve a model over HTTP, with OpenAI's API"));

  CLI::App& score = add_command("score", score_command, "Give the log-probability of text");
  add_path(score, "FILE", "",
           "Plain text, or JSON Lines with text or with context and continuation. - reads stdin",
           arguments.input)
      ->required();
  add(score, "--stride", "N", "Tokens from one window to the next (default: half the context)",
      [&](const std::string& text) { arguments.stride = parse_count(text, 1); });

  CLI::App& embed = add_command("embed", embed_command, "Give a vector for each text of a file");
  add_path(embed, "-o,--output", "FILE",
           "JSON Lines, or an array if it ends in .npy (default: stdout)", arguments.output);
  CLI::App& classify =
      add_command("classify", classify_command, "Label each text of a file, or spans of it");
  CLI::App& rerank =
      add_command("rerank", rerank_command, "Order a file's texts by how well they answer a query");
  rerank.add_option("QUERY", arguments.text, "Text")->type_name("")->required();
  for (CLI::App* command : {&embed, &classify, &rerank}) {
    command->footer(
        "A JSON line has text, and may have id and text_pair. A text that is too long is cut.\n"
        "The checkpoint's files say how tokens are pooled, unless "
        "--set\nsentence_transformers.pooling=MODE does.");
    add_path(*command, "FILE", "", "A text on each line, or JSON Lines with text. - reads stdin",
             arguments.input)
        ->required();
  }

  CLI::App& tokenize = add_command("tokenize", tokenize_command, "Print a text's token ids");
  add_text(tokenize, "TEXT", arguments.text)->required();

  add_command("doctor", doctor_command, "Show the driver, GPUs, NVRTC and caches");
  for (CLI::App* command : {&explain, &generate, &score, &classify, &rerank, &tokenize}) {
    command->add_flag("--json", arguments.json, "Print the result as JSON");
  }
  return commands;
}

std::string explain_unknown_option(const CLI::App& command, const std::string& name) {
  Names known;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& each : option->get_lnames()) known.push_back("--" + each);
  }
  return fmt::format("unknown option {}. {}", in_quotes(name),
                     name.starts_with("--") ? suggest(name, known)
                                            : "Put -- before a text that starts with a dash.");
}

// What is wrong with the first word that nothing took, if there is one. CLI11 would list them all,
// last first, or else name what is missing for want of it.
std::optional<std::string> explain_leftover(const CLI::App& app) {
  Names words = app.remaining(/*recurse=*/true);
  const bool is_text = !words.empty() && words.front() == "--";
  std::erase(words, "--");
  if (words.empty()) return std::nullopt;
  const std::string& word = words.front();
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  if (!is_text && word.size() > 1 && word.starts_with('-')) {
    const std::string name = word.substr(0, word.find('='));
    if (chosen.empty()) return explain_unknown_option(app, name);
    if (app.remaining_size() > 0) return "options go after the command.";
    return explain_unknown_option(*chosen.front(), name);
  }
  if (!chosen.empty())
    return in_quotes(word) + " was not expected. Put quotes around a text or a path with spaces.";
  Names commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  return fmt::format("unknown command {}. {}", in_quotes(word), suggest(word, commands));
}

void hand_to_python(const CLI::App& command, const Arguments& arguments, PythonCommand* to) {
  if (to == nullptr) {
    fail(
        "`{}` is in the Python package's tinyfuse command. In the source folder, run: pip install "
        "\".[serve]\"",
        command.get_name());
  }
  *to = {command.get_name(), arguments.model, arguments.options};
  for (const CLI::Option* option : command.get_options()) {
    if (!option->empty()) to->given[option->get_name()] = option->results();
  }
}

int parse_and_run(int argc, const char* const* argv, PythonCommand* for_python) {
  Arguments arguments;
  arguments.options.note = [](const std::string& note) { tell("note", note); };
  arguments.options.progress = show_progress;
  CLI::App app("Compiles a transformer graph to a few fused CUDA kernels, and runs them.",
               "tinyfuse");
  app.set_version_flag("--version", "tinyfuse " TINYFUSE_VERSION);
  app.require_subcommand(0, 1);
  keep_footers_as_written(*app.get_formatter());
  const std::map<const CLI::App*, Command> commands = add_commands(app, arguments);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::Success& request) {
    return app.exit(request);  // --help or --version
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    const std::string cause = explain_leftover(app).value_or(error.what());
    const bool is_ended = cause.ends_with('.') || cause.ends_with('?');
    tell("error", fmt::format("{}{} See `tinyfuse {}--help`.", cause, is_ended ? "" : ".",
                              chosen.empty() ? "" : chosen.front()->get_name() + " "));
    return 2;
  }
  const CLI::App* chosen = app.get_subcommands().front();
  const Command command = commands.at(chosen);
  command ? command(arguments) : hand_to_python(*chosen, arguments, for_python);
  return 0;
}

}  // namespace

Arguments parse_flags(std::vector<std::string> flags) {
  Arguments arguments;
  CLI::App app;
  add_model_options(app, arguments);
  add_call(app, arguments.call);
  std::reverse(flags.begin(), flags.end());  // as CLI11 takes them
  try {
    app.parse(flags);
  } catch (const CLI::ParseError& error) {
    // CLI11's message names flags, which the caller knows by other spellings.
    std::string cause = error.what();
    for (const CLI::Option* option : app.get_options()) {
      const std::string flag = option->get_name();
      std::string name = flag.substr(2);
      std::ranges::replace(name, '-', '_');
      const size_t at = (cause + " ").find(flag + (cause.starts_with(flag + ":") ? ":" : " "));
      if (at != std::string::npos)
        cause.replace(at, flag.size(), spell_options("[[" + name + "]]"));
    }
    throw Error(cause);
  }
  return arguments;
}

int run_command_line(int argc, const char* const* argv, PythonCommand* for_python) {
  // A closed pipe and a limit on file sizes show as failed writes instead.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  finish_writes_before_signals();
  set_option_speller(as_flag);
  try {
    return parse_and_run(argc, argv, for_python);
  } catch (const std::bad_alloc&) {
    tell("error", "out of host memory. Use a smaller input, --max-batch or --max-context.");
  } catch (const std::runtime_error& error) {
    tell("error", error.what());
  } catch (const std::exception& error) {
    tell("internal error", error.what());
  }
  return 1;
}

}  // namespace tinyfuse::cli

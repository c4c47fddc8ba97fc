// Implements the commands: each calls the engine and prints the result.
#include "cli/commands/commands.h"

#include <fmt/ranges.h>

#include <cstdio>
#include <system_error>

#include "cli/commands/generate_file.h"
#include "cli/commands/generate_text.h"
#include "cli/commands/results_file.h"
#include "cli/commands/score_text.h"
#include "cli/commands/summaries.h"
#include "cli/console.h"
#include "engine/load/build.h"
#include "engine/model/loaded_model.h"
#include "engine/package/export.h"
#include "engine/package/own_files.h"
#include "engine/package/plan_folder.h"
#include "engine/run/read_call.h"
#include "runtime/weights/safetensors.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse::cli {
namespace {

constexpr size_t kLargestText = size_t{1} << 30;

Source source_of(const Arguments& arguments) {
  return resolve_source(arguments.model, arguments.options);
}

void generate_from_file(const Arguments& arguments) {
  const FileRequest request{arguments.input.value(),
                            {arguments.generating, arguments.has_temperature, arguments.has_seed},
                            arguments.batch,
                            arguments.output,
                            arguments.resumes,
                            print,
                            [](const std::string& fault) { tell("bad line", fault); }};
  if (arguments.output)
    tell_if_interrupted("\ninterrupted: run the same command with --resume to go on.\n");
  const FileSummary summary = generate_file(source_of(arguments), arguments.options, request);
  if (summary.finished + summary.earlier > 0) tell("finished", summarise(summary));
  if (summary.bad == 0) return;
  fail("{} of {} had a bad line, and got no result.{}", summary.bad,
       counted(summary.prompts, "prompt"),
       arguments.output ? " Mend those where they stand, or the option that they name, and run "
                          "again with --resume."
                        : "");
}

}  // namespace

std::string text_of(const Arguments& arguments) {
  if (arguments.text != "-") return arguments.text;
  return std::string(without_byte_order_mark(read_text_file(stdin, "stdin", kLargestText)));
}

void compile_command(const Arguments& arguments) {
  const std::string& folder = arguments.output.value();
  const WrittenPlan written =
      compile_to_folder(source_of(arguments), arguments.options, folder, arguments.plan);
  if (arguments.candidates) print(list_candidates(written.tuned));
  if (arguments.plan.tunes) tell("tuned", summarise(written.tuned));
  tell("wrote", fmt::format("{}, {}with {}", folder, written.is_bundle ? "a bundle " : "",
                            summarise(written.plans)));
}

void export_command(const Arguments& arguments) {
  const std::string& folder = arguments.output.value();
  const Plan plan =
      export_to_folder(source_of(arguments), arguments.options, folder, arguments.name);
  tell("wrote", fmt::format("{}, with {}. Its README.md says how to build it.", folder,
                            summarise(std::span(&plan, 1))));
}

void dump_command(const Arguments& arguments) {
  const Source source = source_of(arguments);
  const std::vector<TextFile> files =
      dump(source, arguments.options, arguments.stage, arguments.call, arguments.only_generated);
  if (!arguments.output) {
    for (const TextFile& file : files) {
      if (file.only_in_folder) continue;
      if (!print(file.text)) return;
      end_line();
    }
    return;
  }
  for (const TextFile& file : files) {
    const Path path = Path(*arguments.output) / file.name;
    std::error_code error;
    std::filesystem::create_directories(path.parent_path(), error);
    if (error)
      fail("{}: cannot create the folder: {}", path.parent_path().string(), error.message());
    refuse_to_replace(source, path);
  }
  for (const TextFile& file : files) {
    const Path path = Path(*arguments.output) / file.name;
    write_file(path, file.text);
    tell("wrote", path.string());
  }
}

void explain_command(const Arguments& arguments) {
  const Source source = source_of(arguments);
  if (arguments.output) refuse_to_replace(source, *arguments.output);
  const Report report = explain(source, arguments.options, arguments.call, arguments.measure);
  if (arguments.output) {
    write_file(*arguments.output, explain_as_html(report));
    tell("wrote", *arguments.output);
  }
  if (arguments.json || !arguments.output)
    print(arguments.json ? explain_as_json(report) : explain_as_text(report));
}

void check_command(const Arguments& arguments) {
  std::string program;
  const auto show = [&](const Agreement& agreement) {
    if (program != agreement.program) print(agreement.program + "\n");
    program = agreement.program;
    print(fmt::format("  {:<32}{:>9.2e} <= {:<8g}{}\n", agreement.subject, agreement.error,
                      agreement.bound, agreement.measure));
  };
  const std::optional<Path> input = arguments.input;
  check_model(source_of(arguments), arguments.options, input, arguments.call.dims, show);
  print("The GPU agrees with the CPU.\n");
}

// The inputs are checked before any weight is downloaded, and only their kernels compile.
void run_command(const Arguments& arguments) {
  const Source source = source_of(arguments);
  const Path input = arguments.input.value();
  const Path output = arguments.output.value();
  refuse_to_replace(source, output);
  refuse_to_replace(input, output, "the file of inputs");
  const CallInputs call = read_call(source, input);
  LoadedModel model(source, with_capacity_for(arguments.options, source, call.sizes),
                    {.generate = false, .run_sizes = call.sizes});
  write_safetensors(output,
                    with_error_context(source.name, [&] { return model.run(call.inputs); }));
}

void generate_command(const Arguments& arguments) {
  if (arguments.input) return generate_from_file(arguments);
  const std::string prompt = text_of(arguments);
  const auto stream = [&](const Piece& piece) {
    const bool is_first = piece.text.empty() && piece.tokens.empty();
    return arguments.json || print(is_first ? prompt : piece.text);
  };
  const Completion completion =
      generate_text(source_of(arguments), arguments.options, prompt, arguments.generating, stream);
  if (arguments.json) print(to_json(completion));
  end_line();
}

void score_command(const Arguments& arguments) {
  const Passages passages = read_passages(arguments.input.value());
  const Scoring scoring =
      score_passages(source_of(arguments), arguments.options, passages.all, arguments.stride);
  std::string lines;
  for (size_t i = 0; arguments.json && i < scoring.scores.size(); ++i) {
    const Score& score = scoring.scores[i];
    Json::Object line = {
        {"logprob", score.logprob}, {"count", score.count}, {"greedy", score.greedy}};
    if (scoring.errors.contains(i)) line = {{"error", scoring.errors.at(i)}};
    lines += to_line({line}) + "\n";
  }
  print(lines);
  if (scoring.errors.size() == 1) throw Error(scoring.errors.begin()->second);
  for (const auto& error : scoring.errors) tell("bad line", error.second);
  if (!scoring.errors.empty()) fail("{} of the passages got no score.", scoring.errors.size());
  const std::string summary = summarise(passages, scoring);
  if (arguments.json) std::fputs(summary.c_str(), stderr);
  if (!arguments.json) print(summary);
}

void tokenize_command(const Arguments& arguments) {
  const Tokenizer tokenizer = load_tokenizer(resolve_origins(arguments.model, arguments.options));
  const std::vector<int32_t> tokens = tokenizer.encode(text_of(arguments));
  print(arguments.json ? to_line({Json::Object{{"tokens", tokens}}}) + "\n"
                       : fmt::format("{}\n", fmt::join(tokens, " ")));
}

void doctor_command(const Arguments& /*arguments*/) {
  print(fmt::format("{:<14}{}\n{}", "tinyfuse", TINYFUSE_VERSION, describe_machine()));
}

}  // namespace tinyfuse::cli

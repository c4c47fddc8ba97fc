// Each command calls the engine and prints what it gives.
#include "cli/commands.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <system_error>

#include "engine/build.h"
#include "engine/check.h"
#include "engine/doctor.h"
#include "engine/generate.h"
#include "engine/open.h"
#include "engine/plan_folder.h"
#include "engine/room.h"
#include "report/explain.h"
#include "runtime/safetensors.h"
#include "support/error.h"
#include "support/text_file.h"

namespace tinyfuse::cli {
namespace {

bool line_is_open = false;

// False if the reader has gone, as `head` does, which is no failure.
bool print(std::string_view text) {
  if (text.empty()) return true;
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    line_is_open = text.back() != '\n';
    return true;
  }
  line_is_open = false;
  if (errno == EPIPE) return false;
  fail("cannot write to stdout: {}", std::generic_category().message(errno));
}

void end_line() {
  if (line_is_open) print("\n");
}

std::string text_of(const Arguments& arguments) {
  if (arguments.text != "-") return arguments.text;
  return std::string(without_byte_order_mark(read_stdin()));
}

Source source_of(const Arguments& arguments) {
  return resolve_source(arguments.model, arguments.options);
}

}  // namespace

void tell(std::string_view label, std::string_view message) {
  if (line_is_open) {
    std::fputc('\n', stdout);
    std::fflush(stdout);
    line_is_open = false;
  }
  std::fputs(fmt::format("{}: {}\n", label, message).c_str(), stderr);
}

void compile_command(const Arguments& arguments) {
  const std::string& folder = arguments.output.value();
  const Plan plan = compile_to_folder(source_of(arguments), arguments.options, folder);
  const std::optional<LanguageModel>& model = plan.language_model;
  const std::string limits = model ? fmt::format(", at --max-batch {} and --max-context {}",
                                                 model->max_batch, model->capacity)
                                   : "";
  tell("wrote", fmt::format("{}, with {} kernel{} for {}{}", folder, plan.kernels.size(),
                            plan.kernels.size() == 1 ? "" : "s", plan.target.arch(), limits));
}

void dump_command(const Arguments& arguments) {
  const std::vector<TextFile> files =
      dump(source_of(arguments), arguments.options, arguments.stage);
  if (!arguments.output) {
    for (const TextFile& file : files) {
      if (!print(file.text)) return;
      end_line();
    }
    return;
  }
  const Path folder = *arguments.output;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("{}: cannot create the folder: {}", folder.string(), error.message());
  for (const TextFile& file : files) {
    write_file(folder / file.name, file.text);
    tell("wrote", (folder / file.name).string());
  }
}

void explain_command(const Arguments& arguments) {
  const Source source = source_of(arguments);
  Options options = with_room_for(arguments.options, source, arguments.dims);
  options.note = [](const std::string&) {};  // the report holds the plan's notes
  const Plan plan = source.plan ? read_plan(*source.plan, options) : build(source, options).plan;
  const Selection selection =
      in_place(source.name, [&] { return select_to_explain(plan, arguments.dims); });
  print(arguments.json ? explain_as_json(plan, selection) : explain_as_text(plan, selection));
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
  check_model(source_of(arguments), arguments.options, input, arguments.dims, show);
  print("The GPU agrees with the CPU.\n");
}

void run_command(const Arguments& arguments) {
  const Source source = source_of(arguments);
  const CallInputs call = read_call(source, arguments.input.value());
  const Options options = with_room_for(arguments.options, source, call.sizes);
  const auto model = open_model(source, options, {.generate = false, .run_sizes = call.sizes});
  const Tensors outputs = in_place(source.name, [&] { return model->run(call.inputs); });
  write_safetensors(arguments.output.value(), outputs);
}

void generate_command(const Arguments& arguments) {
  const std::string prompt = text_of(arguments);
  const auto stream = [&](const std::string& text) {
    return arguments.json || print(text.empty() ? prompt : text);
  };
  const Generation generation = generate_text(source_of(arguments), arguments.options, prompt,
                                              arguments.count, arguments.sampling, stream);
  if (arguments.json) {
    print(nlohmann::json{{"text", generation.text}, {"tokens", generation.tokens}}.dump());
  }
  end_line();
}

void tokenize_command(const Arguments& arguments) {
  const Tokenizer tokenizer = load_tokenizer(resolve_origins(arguments.model, arguments.options));
  const std::vector<int32_t> tokens = tokenizer.encode(text_of(arguments));
  print(arguments.json ? nlohmann::json{{"tokens", tokens}}.dump() + "\n"
                       : fmt::format("{}\n", fmt::join(tokens, " ")));
}

void doctor_command(const Arguments& /*arguments*/) {
  print(fmt::format("{:<14}{}\n{}", "tinyfuse", TINYFUSE_VERSION, describe_machine()));
}

}  // namespace tinyfuse::cli

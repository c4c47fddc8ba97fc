// Fills in the files of export/templates, and copies the runtime's source as it is.
#include "export/project.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "export/exported_model.h"
#include "ir/plan/plan_json.h"
#include "ir/plan/select_program.h"
#include "support/embedded.h"
#include "support/error.h"
#include "support/json.h"
#include "support/names.h"

namespace tinyfuse {

std::span<const EmbeddedFile> project_templates();
std::span<const EmbeddedFile> runtime_sources();

namespace {

using Values = std::map<std::string, std::string>;

// Replaces each @KEY@ in one pass, so a value that holds one stays as it is.
std::string fill(std::string_view name, const Values& values) {
  const std::span<const EmbeddedFile> files = project_templates();
  std::string_view rest = std::ranges::find(files, name, &EmbeddedFile::name)->text;
  std::string text;
  for (size_t at = rest.find('@'); at != std::string_view::npos; at = rest.find('@')) {
    const size_t end = rest.find('@', at + 1);
    text.append(rest.substr(0, at))
        .append(values.at(std::string(rest.substr(at + 1, end - at - 1))));
    rest.remove_prefix(end + 1);
  }
  return text.append(rest);
}

// A C string literal.
std::string string_literal(std::string_view text) {
  if (text.find('\0') != std::string_view::npos)
    fail("the name \"{}\" holds a NUL character, which C cannot. Rename it.", printable(text));
  std::string literal = "\"";
  for (const unsigned char byte : text) {
    if (byte < ' ' || byte > '~') {
      literal += fmt::format("\\{:03o}", byte);
      continue;
    }
    if (byte == '"' || byte == '\\' || byte == '?') literal += '\\';
    literal += static_cast<char>(byte);
  }
  return literal + '"';
}

// The pieces of text about `run`, which takes each size, then each input, then each output.
class RunPrinter {
 public:
  RunPrinter(const Plan& plan, Values& values) : values_(values) {
    // The example takes the smallest call that the plan was tuned for.
    example_ = std::ranges::find(plan.programs, Role::forward, &Program::role)->typical;
    std::set<std::string> added;
    for (const Declared& input : plan.inputs) {
      for (const Size& extent : input.type.shape) {
        for (const auto& [name, symbol] : variables_of(extent)) {
          if (added.insert(name).second) add_size(name, range_of(symbol));
        }
      }
    }
  }

  void add_tensor(const Declared& tensor, bool is_input) {
    const std::string parameter =
        declare(is_input ? "const void* " : "void* ", is_input ? "in_" : "out_", tensor.name,
                to_string(tensor.type));
    append(is_input ? "INPUTS" : "OUTPUTS", ", ",
           fmt::format("{{{}, address({})}}", string_literal(tensor.name), parameter));
    const int64_t bytes = evaluate(byte_count(tensor.type), example_);
    append("EXAMPLE_ARGUMENTS", ", ", parameter);
    append("EXAMPLE_BUFFERS", "\n", fmt::format("  void* {} = zeros({});", parameter, bytes));
    if (!is_input) {
      const int64_t count = bytes / size_of(tensor.type.dtype);
      append("EXAMPLE_RESULTS", "\n",
             fmt::format("  show(\"{0}\", {0}, {1}, {2});", parameter, count,
                         size_of(tensor.type.dtype)));
    }
  }

 private:
  void add_size(const std::string& name, Range range) {
    const std::string parameter =
        declare("int64_t ", "n_", name,
                range.max < kLargestSize ? fmt::format("from {} to {}", range.min, range.max)
                                         : fmt::format("{} or more", range.min));
    append("SIZES", ", ", fmt::format("{{{}, {}}}", string_literal(name), parameter));
    append("EXAMPLE_ARGUMENTS", ", ", std::to_string(example_.at(name)));
  }

  void append(const char* key, std::string_view separator, const std::string& text) {
    std::string& value = values_[key];
    value.append(value.empty() ? "" : separator).append(text);
  }

  // The prefix keeps a name from being one of C's own.
  std::string declare(const char* type, const char* prefix, const std::string& name,
                      const std::string& meaning) {
    std::string parameter = claim_name(prefix + identifier_of(name), taken_);
    append("PARAMETERS", "", fmt::format(",\n    {}{}", type, parameter));
    append("MEANINGS", "\n",
           fmt::format("//   {:<16} {}", parameter,
                       comment_text(fmt::format("\"{}\", {}", name, meaning))));
    return parameter;
  }

  Values& values_;
  Bindings example_;
  std::set<std::string> taken_;
};

}  // namespace

void check_library_name(const std::string& name) {
  const auto is_allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_';
  };
  if (name.empty() || name[0] < 'a' || name.size() > 64 || !std::ranges::all_of(name, is_allowed))
    fail(
        "\"{}\" is not a lower-case letter followed by up to 63 such letters, digits and "
        "underscores",
        name);
}

std::map<std::string, std::string> print_project(const Plan& plan,
                                                 const std::vector<Declared>& outputs,
                                                 const std::string& name,
                                                 const WeightOffsets& offsets,
                                                 std::string_view weights) {
  Fingerprint fingerprint;
  fingerprint.add(weights);
  std::string capitals = name;
  for (char& c : capitals) c = static_cast<char>(std::toupper(c));
  Values values = {
      {"NAME", name},
      {"CAPITALS", capitals},
      {"ARCH", plan.target.arch()},
      {"PLAN", plan_to_json(plan)},
      {"OFFSETS", to_string(json_of(offsets))},
      {"FINGERPRINT", fmt::format("{}, {:#x}", fingerprint.bytes, fingerprint.checksum)},
      {"SIZES", ""},
      {"INPUTS", ""},
      {"STEP_DECLARATIONS", ""},
      {"STEP_DEFINITIONS", ""},
      {"EXAMPLE_USAGE", ""}};
  RunPrinter run(plan, values);
  for (const Declared& input : plan.inputs) run.add_tensor(input, true);
  for (const Declared& output : outputs) run.add_tensor(output, false);
  if (has_cache(plan)) {
    values["VOCABULARY"] = std::to_string(plan.language_model.value().vocabulary);
    values["CONTEXT"] = std::to_string(plan.language_model.value().capacity);
    values["STEP_DECLARATIONS"] = fill("steps.h.in", values);
    values["STEP_DEFINITIONS"] = fill("steps.cpp.in", values);
    values["EXAMPLE_USAGE"] = " 8 1 2 3    # 8 greedy tokens after the ids 1 2 3";
  }

  std::map<std::string, std::string> files = {
      {"include/" + name + ".h", fill("model.h.in", values)},
      {"model.cpp", fill("model.cpp.in", values)},
      {"plan.cpp", fill("plan.cpp.in", values)},
      {"example.c", fill(has_cache(plan) ? "generate.c.in" : "run.c.in", values)},
      {"CMakeLists.txt", fill("CMakeLists.txt.in", values)},
      {"README.md", fill("README.md.in", values)},
      {"src/support/json_text.cpp", fill("json_text.cpp.in", values)},
      {"src/fmt/ranges.h", "#include <fmt/core.h>\n"},
      {"src/fmt/core.h", fill("fmt.h", values)}};
  for (const auto& [path, text] : runtime_sources()) {
    constexpr std::string_view kPublic = "include/";
    files[fmt::format("src/{}", path.substr(path.starts_with(kPublic) ? kPublic.size() : 0))] =
        text;
  }
  return files;
}

}  // namespace tinyfuse

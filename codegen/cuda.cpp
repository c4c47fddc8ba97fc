// Puts a kernel's struct, its entry point and the templates that they use into one file.
#include "codegen/cuda.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "codegen/functions.h"
#include "support/embedded.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {

std::span<const EmbeddedFile> template_files();

namespace {

constexpr size_t kLineLength = 100;

// Appends a template after those that it includes, unless it is in `done`.
void add_template(std::string_view name, std::set<std::string>& done, std::string& out) {
  if (!done.emplace(name).second) return;
  const auto files = template_files();
  const auto file = std::find_if(files.begin(), files.end(),
                                 [&](const EmbeddedFile& each) { return each.name == name; });
  if (file == files.end()) internal_error("there is no template {}", name);
  constexpr std::string_view kInclude = "#include \"";
  std::string text = fmt::format("// ---- {} ----\n", name);
  std::istringstream lines{std::string(file->text)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kInclude)) {
      add_template(line.substr(kInclude.size(), line.size() - kInclude.size() - 1), done, out);
    } else if (line != "#pragma once" && !(line.empty() && text.ends_with("\n\n"))) {
      text += line + "\n";
    }
  }
  out += text + "\n";
}

// A lower tier keeps to the instructions of its oldest card, whatever card it is compiled for.
std::string preamble(const Target& target) {
  if (target.tier == Tier::wgmma) return "";
  return fmt::format("#define OLDEST_ARCH {}  // of the {} tier\n\n",
                     target.tier == Tier::mma ? 800 : 750, name_of(target.tier));
}

void add_templates(const Kernel& kernel, std::set<std::string>& done, std::string& out) {
  for (const char* common : {"scalar.cuh", "integer.cuh"}) add_template(common, done, out);
  add_template(kernel.template_file, done, out);
}

// Breaks a long line after a comma or an operator. A comment goes on as a comment.
void add_line(std::string line, std::string& out) {
  const size_t indent = std::min(line.find_first_not_of(' '), line.size());
  const std::string continuation =
      line.compare(indent, 2, "//") == 0 ? "//   " : std::string(indent + 4, ' ');
  while (line.size() > kLineLength) {
    size_t cut = 0;
    for (const std::string_view after : {", ", " = ", " + ", " ? ", " : ", " && "}) {
      const size_t at = line.rfind(after, kLineLength - after.size());
      if (at != std::string::npos && cut < kLineLength / 2)
        cut = std::max(cut, at + after.size() - 1);
    }
    if (cut <= continuation.size()) break;
    out += line.substr(0, cut) + "\n";
    line.replace(0, cut + 1, continuation);
  }
  out += line + "\n";
}

std::string type_name(const std::string& snake_case) {
  std::string name;
  for (size_t i = 0; i < snake_case.size(); ++i) {
    const bool starts_word = i == 0 || snake_case[i - 1] == '_';
    if (snake_case[i] != '_')
      name += starts_word ? static_cast<char>(std::toupper(snake_case[i])) : snake_case[i];
  }
  return name;
}

std::string print_constant(const Constant& constant) {
  if (const auto* type = std::get_if<DType>(&constant.value))
    return fmt::format("using {} = {};", constant.name, stored_type(*type));
  if (const auto* number = std::get_if<int>(&constant.value))
    return fmt::format("static constexpr int {} = {};", constant.name, *number);
  if (const auto* flag = std::get_if<bool>(&constant.value))
    return fmt::format("static constexpr bool {} = {};", constant.name, *flag);
  return fmt::format("static constexpr float {} = {};", constant.name,
                     literal(double{std::get<float>(constant.value)}, DType::f32).text);
}

std::string print_size(const NamedSize& size, const Namer& namer) {
  const std::string value = namer.size(size.value).text;
  const bool is_fixed = size.value.constant().has_value();
  return fmt::format("DEVICE {}Index {}({}){} {{ return {}; }}",
                     is_fixed ? "static constexpr " : "", size.name,
                     Namer::declare(size.variables, value), is_fixed ? "" : " const", value);
}

// Only weights and a functor's own outputs are __restrict__. On anything else that would let the
// compiler move a load above the wait for the kernel that writes it, or a store past a barrier.
std::string parameter_type(const Kernel& kernel, int index, bool may_restrict) {
  const Parameter& parameter = kernel.parameters[index];
  using Kind = Parameter::Kind;
  if (parameter.kind == Kind::size) return kernel.wide_index ? "i64" : "int";
  if (parameter.kind == Kind::tensor_map) return "const __grid_constant__ TensorMap";
  return (parameter.kind == Kind::written ? "" : "const ") + stored_type(parameter.dtype) + "*" +
         (may_restrict && (parameter.kind == Kind::weight || parameter.kind == Kind::written)
              ? " __restrict__"
              : "");
}

std::string print_kernel(const Kernel& kernel, std::set<std::string>& type_names) {
  const Namer namer(kernel);
  const std::string functor = claim_name(type_name(kernel.name.text), type_names);
  Lines members{fmt::format("using Index = {};", kernel.wide_index ? "i64" : "int")};
  for (const Constant& constant : kernel.constants) members.push_back(print_constant(constant));
  members.emplace_back();
  std::vector<std::string> signature;
  std::vector<std::string> fields;
  std::string rest;
  for (int i = 0; i < kernel.parameters.size(); ++i) {
    const bool is_field =
        std::count(kernel.template_arguments.begin(), kernel.template_arguments.end(), i) == 0;
    signature.push_back(parameter_type(kernel, i, is_field) + " " + namer.parameter(i));
    if (!is_field) continue;
    members.push_back(parameter_type(kernel, i, false) + " " + namer.parameter(i) + ";");
    fields.push_back(namer.parameter(i));
  }
  for (const int i : kernel.template_arguments) rest += ", " + namer.parameter(i);
  if (!fields.empty()) members.emplace_back();
  for (const NamedSize& size : kernel.sizes) members.push_back(print_size(size, namer));
  for (const Function& function : kernel.functions) {
    const Lines definition = print_function(kernel, function, namer);
    if (definition.size() > 1 || members.back() == "}") members.emplace_back();
    append(members, definition);
  }

  Lines lines{fmt::format("// {}: {}, {}.", kernel.name.text, kernel.kind, kernel.schedule)};
  for (const Label& line : kernel.description) lines.push_back("//   " + comment_text(line.text));
  lines.push_back("struct " + functor + " {");
  append(lines, members, 2);
  append(lines, {"};", "",
                 fmt::format("extern \"C\" __global__ __launch_bounds__({}, {})", kernel.threads,
                             kernel.blocks_per_multiprocessor),
                 fmt::format("void {}({}) {{", kernel.name.text, fmt::join(signature, ", ")),
                 fmt::format("  {}({}{{{}}}{});", kernel.template_function, functor,
                             fmt::join(fields, ", "), rest),
                 "}"});
  std::string text;
  for (const std::string& line : lines) add_line(line, text);
  return text;
}

// A program's launches, with a run of kernels that repeats written once.
std::string list_launches(const Plan& plan, const Program& program) {
  std::vector<std::string> names;
  names.reserve(program.launches.size());
  for (const Launch& launch : program.launches) names.push_back(plan.kernels[launch.kernel].name);
  std::string text = fmt::format("//\n// {}, {} launch{}:\n", program.name, names.size(),
                                 names.size() == 1 ? "" : "es");
  constexpr int kLongestRun = 16;
  for (auto at = names.begin(); at != names.end();) {
    int length = 1;
    int times = 1;
    for (int run = 1; run <= kLongestRun; ++run) {
      int count = 1;
      for (auto next = at + std::min<ptrdiff_t>(run, names.end() - at);
           names.end() - next >= run && std::equal(at, at + run, next); next += run)
        ++count;
      if (count > 1 && run * count > length * times)
        std::tie(length, times) = std::pair(run, count);
    }
    add_line(fmt::format("//   {}{}", times > 1 ? fmt::format("{} times: ", times) : "",
                         fmt::join(at, at + length, ", ")),
             text);
    at += ptrdiff_t{length} * times;
  }
  return text;
}

}  // namespace

void print_kernels(Plan& plan, const std::vector<Kernel>& kernels) {
  for (size_t i = 0; i < kernels.size(); ++i) {
    std::set<std::string> done;
    std::set<std::string> type_names;
    std::string source = preamble(plan.target);
    add_templates(kernels[i], done, source);
    plan.kernels[i].source = source + print_kernel(kernels[i], type_names);
  }
}

std::string print_cuda(const Plan& plan, const std::vector<Kernel>& kernels) {
  std::string text =
      fmt::format("// Generated by tinyfuse for {}. The templates come first, then the kernels.\n",
                  plan.target.arch());
  for (const Program& program : plan.programs) text += list_launches(plan, program);
  text += "\n" + preamble(plan.target);
  std::set<std::string> done;
  for (const Kernel& kernel : kernels) add_templates(kernel, done, text);
  text += "// ---- The kernels ----\n";
  std::set<std::string> type_names;
  for (const Kernel& kernel : kernels) text += "\n" + print_kernel(kernel, type_names);
  return text;
}

}  // namespace tinyfuse

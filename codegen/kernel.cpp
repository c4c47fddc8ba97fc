// Prints a kernel's struct, which holds its constants, pointers and functions. A persistent kernel
// also has a struct and an entry point for each stage body, and a function that picks one.
#include "codegen/kernel.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "codegen/functions.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

using Kind = Parameter::Kind;
using Reach = Parameter::Reach;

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
  const std::string element = stored_type(parameter.dtype);
  if (parameter.kind == Kind::size) return kernel.wide_index ? "i64" : "int";
  if (parameter.kind == Kind::tensor_map) return "const __grid_constant__ TensorMap";
  if (parameter.reach == Reach::logits) return "Logits";
  if (parameter.is_exchanged())
    return fmt::format("Exchanged<{}{}>", element, parameter.reach == Reach::words ? "" : ", 2");
  return (parameter.kind == Kind::written ? "" : "const ") + element + "*" +
         (may_restrict && (parameter.kind == Kind::weight || parameter.kind == Kind::written)
              ? " __restrict__"
              : "");
}

// Of an input with a symbol, a stage reads the block's own copy, which changes from step to step.
std::string print_stage_call(const Kernel& body) {
  std::string call = body.name.text + "(block";
  for (int i = 0; i < body.parameters.size(); ++i) {
    const Parameter& parameter = body.parameters[i];
    call += parameter.kind == Kind::input && !parameter.symbol.empty()
                ? ", block.inputs()." + parameter.symbol.substr(1)
            : parameter.reach == Reach::logits ? fmt::format(", block.logits(row[{}])", i)
                                               : fmt::format(", row[{}]", i);
  }
  return call + ")";
}

class KernelPrinter {
 public:
  KernelPrinter(const Kernel& kernel, std::set<std::string>& type_names)
      : kernel_(kernel),
        namer_(kernel),
        functor_(claim_name(type_name(kernel.name.text), type_names)) {}

  // `more` are further members.
  Lines print_struct(const Lines& more = {}) const {
    Lines members{fmt::format("using Index = {};", kernel_.wide_index ? "i64" : "int")};
    for (const Constant& constant : kernel_.constants) members.push_back(print_constant(constant));
    members.emplace_back();
    for (int i = 0; i < kernel_.parameters.size(); ++i) {
      if (is_field(i))
        members.push_back(parameter_type(kernel_, i, false) + " " + namer_.parameter(i) + ";");
    }
    if (!members.back().empty()) members.emplace_back();
    for (const NamedSize& size : kernel_.sizes) members.push_back(print_size(size, namer_));
    for (auto first = kernel_.functions.begin(); first != kernel_.functions.end();) {
      const auto end = std::find_if(first, kernel_.functions.end(),
                                    [&](const Function& each) { return each.name != first->name; });
      const Lines definition = print_function(kernel_, {first, end}, namer_);
      first = end;
      if (definition.size() > 1 || members.back() == "}") members.emplace_back();
      append(members, definition);
    }
    append(members, print_staged());
    append(members, more);

    Lines lines{fmt::format("// {}: {}, {}.", kernel_.name.text, kernel_.kind, kernel_.schedule)};
    for (const std::string& line : kernel_.description)
      lines.push_back("//   " + comment_text(line));
    lines.push_back("struct " + functor_ + " {");
    append(lines, members, 2);
    append(lines, {"};", ""});
    return lines;
  }

  Lines print_entry() const {
    const bool is_persistent = !kernel_.bodies.empty();
    Lines lines{
        fmt::format("extern \"C\" __global__ __launch_bounds__({}, {}){}", kernel_.threads,
                    kernel_.blocks_per_multiprocessor,
                    kernel_.in_pairs ? " __cluster_dims__(2, 1, 1)" : ""),
        fmt::format(
            "void {}({}{}) {{", kernel_.name.text, signature(true),
            is_persistent ? ", u64* control, const u64* table, int steps, u32* clocks" : "")};
    if (kernel_.opens_call) lines.emplace_back("  wait_for_earlier_kernels();");
    append(lines,
           {fmt::format("  {}({}{}{});", kernel_.template_function, functor(), template_arguments(),
                        is_persistent ? ", control, table, steps, clocks" : ""),
            "}"});
    return lines;
  }

  Lines print_stage_entry() const {
    Lines lines{"template <class Block>",
                fmt::format("DEVICE void {}(Block& block{}{}) {{", kernel_.name.text,
                            kernel_.parameters.empty() ? "" : ", ", signature(false))};
    if (kernel_.takes_tasks) {
      lines.push_back(fmt::format("  const auto functor = {};", functor()));
      lines.push_back(fmt::format(
          "  block.for_tasks(functor.tasks(), [&](Task task) {{ {}(functor{}, task); }});",
          kernel_.template_function, template_arguments()));
    } else {
      lines.push_back(fmt::format("  {}(block, {}{});", kernel_.template_function, functor(),
                                  template_arguments()));
    }
    lines.emplace_back("}");
    return lines;
  }

 private:
  Lines print_staged() const {
    Lines lines{"", "template <class Visit>", "DEVICE void each_staged(Visit visit) {"};
    const size_t none = lines.size();
    for (int i = 0; i < kernel_.parameters.size(); ++i) {
      if (kernel_.parameters[i].is_staged) lines.push_back("  visit(" + namer_.parameter(i) + ");");
    }
    if (lines.size() == none) return {};
    lines.emplace_back("}");
    return lines;
  }

  bool is_field(int parameter) const {
    return std::ranges::count(kernel_.template_arguments, parameter) == 0;
  }

  std::string signature(bool may_restrict) const {
    Lines parameters;
    for (int i = 0; i < kernel_.parameters.size(); ++i) {
      parameters.push_back(parameter_type(kernel_, i, may_restrict && is_field(i)) + " " +
                           namer_.parameter(i));
    }
    return fmt::format("{}", fmt::join(parameters, ", "));
  }

  std::string functor() const {
    // Told where its buffers start, NVRTC joins a thread's neighbouring accesses into vectors.
    const auto has_lone_accesses = [&](int parameter) {
      return std::ranges::any_of(kernel_.functions, [&](const Function& function) {
        return function.lanes_are_rows &&
               std::ranges::any_of(function.body, [&](const Instruction& each) {
                 return each.parameter == parameter && each.code != Opcode::lookup &&
                        each.varies == Varies::by_lane && !each.whole_vector;
               });
      });
    };
    Lines fields;
    for (int i = 0; i < kernel_.parameters.size(); ++i) {
      const std::string& name = namer_.parameter(i);
      if (is_field(i)) fields.push_back(has_lone_accesses(i) ? "aligned(" + name + ")" : name);
    }
    return fmt::format("{}{{{}}}", functor_, fmt::join(fields, ", "));
  }

  std::string template_arguments() const {
    std::string text;
    for (const int i : kernel_.template_arguments) text += ", " + namer_.parameter(i);
    return text;
  }

  const Kernel& kernel_;
  Namer namer_;
  std::string functor_;
};

}  // namespace

Lines print_body(const Kernel& body, std::set<std::string>& type_names) {
  const KernelPrinter printer(body, type_names);
  Lines lines = printer.print_struct();
  append(lines, printer.print_stage_entry());
  return lines;
}

Lines print_kernel(const Kernel& kernel, std::set<std::string>& type_names) {
  Lines runs;
  for (size_t i = 0; i < kernel.bodies.size(); ++i) {
    append(runs, {fmt::format("if (row.body == {}) {{", i),
                  "  " + print_stage_call(kernel.bodies[i]) + ";", "  block.end_stage(row);", "}"});
  }
  Lines dispatch;
  if (!kernel.bodies.empty()) {
    append(
        dispatch,
        {"",
         "// A body is mostly followed by the next one, so this takes fewer jumps than a switch.",
         "template <class Block>", "DEVICE static void run(Block& block, StageRow& row) {"});
    append(dispatch, runs, 2);
    dispatch.emplace_back("}");
  }
  const KernelPrinter printer(kernel, type_names);
  Lines lines = printer.print_struct(dispatch);
  append(lines, printer.print_entry());
  return lines;
}

}  // namespace tinyfuse

// Defines the Python module: its exception, the command line, and what needs no model.
#include <system_error>

#include "cli/command_line.h"
#include "python/core/bindings.h"
#include "python/core/interruptions.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/weights/safetensors.h"
#include "support/error.h"

namespace tinyfuse::python {
namespace {

// A message may quote a file that is not UTF-8.
void raise_error(const std::exception_ptr& thrown, void* error_type) {
  const auto raise = [&](std::string_view message) {
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
    PyErr_SetObject(static_cast<PyObject*>(error_type), text.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error.what());
  } catch (const std::system_error& error) {
    raise(error.what());
  }
}

// The result is a format string, so a dict's braces are doubled.
std::string as_keyword(const std::string& option, const std::string& value) {
  const std::string name = option == "dim" ? "dims" : option;
  const size_t equals = value.find('=');
  if (value.empty()) return "`" + name + "`";
  if (option == "batch" || option == "max_batch") return name + "=" + value;
  if (option == "disable") return name + "=[\"" + value + "\"]";
  if (option != "set" && option != "dim") return name + "=\"" + value + "\"";
  if (equals == std::string::npos) return name + "[\"" + value + "\"]";
  const std::string setting = value.substr(equals + 1);
  return name + "={{\"" + value.substr(0, equals) + "\": " +
         (setting == "true"    ? "True"
          : setting == "false" ? "False"
          : !setting.empty() &&
                  std::ranges::all_of(setting, [](char c) { return c >= 'a' && c <= 'z'; })
              ? "\"" + setting + "\""
              : setting) +
         "}}";
}

// The messages of a command that is left to Python go on naming flags.
std::pair<int, cli::PythonCommand> run_command_line(const std::vector<nb::bytes>& words) {
  std::vector<const char*> argv;
  argv.reserve(words.size());
  for (const nb::bytes& word : words) argv.push_back(word.c_str());
  cli::PythonCommand command;
  const int status = cli::run_command_line(static_cast<int>(argv.size()), argv.data(), &command);
  if (command.name.empty()) set_option_speller(as_keyword);
  return {status, std::move(command)};
}

void bind_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // PyTorch keeps compiled graphs until the process ends
  const nb::object error = nb::steal(PyErr_NewExceptionWithDoc(
      "tinyfuse.Error", "Bad input, or a failure of a file, the network or the GPU.",
      PyExc_RuntimeError, nullptr));
  module.attr("Error") = error;
  nb::register_exception_translator(raise_error, error.ptr());
  set_option_speller(as_keyword);
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function(Interruptions::end_other_threads));
  module.attr("VERSION") = TINYFUSE_VERSION;
  module.def("run_command_line", run_command_line);
  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { add_nvrtc_folder(folder.c_str()); });
  module.def("write_safetensors",
             [](const nb::bytes& path, const std::map<std::string, Memory>& tensors) {
               const Path file = path.c_str();
               const nb::gil_scoped_release released;
               write_safetensors(file, tensors_at(tensors));
             });
  bind_draft(module);
  bind_model(module);
  bind_server(module);
  bind_dlpack(module);
}

}  // namespace

Tensor tensor_at(const Type& type, uintptr_t address) {
  const std::optional<DType> dtype = find_dtype(type.first);
  if (!dtype) internal_error("there is no dtype {}", type.first);
  return {*dtype, type.second, {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(address)}};
}

Tensors tensors_at(const std::map<std::string, Memory>& memory) {
  Tensors tensors;
  for (const auto& [name, each] : memory) tensors[name] = tensor_at(each.first, each.second);
  return tensors;
}

}  // namespace tinyfuse::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own signature
NB_MODULE(_core, module) { tinyfuse::python::bind_module(module); }

// Declares the parts of tinyfuse._core, which is private: tinyfuse/_core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/model/loaded_model.h"

namespace tinyfuse::python {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// A dtype's name and a shape; and with them, the address of dense memory that Python keeps alive.
using Type = std::pair<std::string, std::vector<int64_t>>;
using Memory = std::pair<Type, uintptr_t>;

Tensor tensor_at(const Type& type, uintptr_t address);
Tensors tensors_at(const std::map<std::string, Memory>& memory);

nb::str decoded(std::string_view text);  // with U+FFFD for what is not UTF-8

// For each position, tokens and their log-probabilities.
using Alternatives = std::vector<std::vector<std::pair<int32_t, float>>>;
Alternatives as_pairs(std::span<const std::vector<Token>> likeliest);

void bind_draft(nb::module_& module);
void bind_model(nb::module_& module);
void bind_texts(nb::class_<LoadedModel>& model);
void bind_server(nb::module_& module);
void bind_dlpack(nb::module_& module);

}  // namespace tinyfuse::python

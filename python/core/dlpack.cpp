// Exchanges tensors in a GPU's memory with other libraries, by DLPack.
#include <nanobind/ndarray.h>

#include "python/core/bindings.h"
#include "runtime/cuda/device.h"
#include "support/error.h"

namespace tinyfuse::python {
namespace {

const std::map<std::string, nb::dlpack::dtype>& dlpack_types() {
  using Code = nb::dlpack::dtype_code;
  const auto type = [](Code code, uint8_t bits) {
    return nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  static const std::map<std::string, nb::dlpack::dtype> types = {
      {"f32", type(Code::Float, 32)},   {"f16", type(Code::Float, 16)},
      {"bf16", type(Code::Bfloat, 16)}, {"i32", type(Code::Int, 32)},
      {"i64", type(Code::Int, 64)},     {"bool", type(Code::Bool, 8)}};
  return types;
}

// It keeps the tensor's memory alive.
struct Borrowed {
  nb::ndarray<nb::ro> array;
  Memory memory;
};

Borrowed borrow(const nb::handle& capsule) {
  // A producer may answer with a later version, whose layout is unknown after its number.
  constexpr const char* kVersioned = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), kVersioned) != 0 &&
      *static_cast<const uint32_t*>(PyCapsule_GetPointer(capsule.ptr(), kVersioned)) != 1)
    fail("its library gives a later version of DLPack than 1");
  Borrowed borrowed;
  if (!nb::try_cast(capsule, borrowed.array)) fail("its __dlpack__ gives no unused DLPack capsule");
  const auto& array = borrowed.array;
  auto& [type, address] = borrowed.memory;
  for (const auto& each : dlpack_types()) {
    if (each.second == array.dtype()) type.first = each.first;
  }
  if (type.first.empty()) fail("its type is not one of f32, f16, bf16, i32, i64 and bool");
  type.second.assign(array.shape_ptr(), array.shape_ptr() + array.ndim());
  address = reinterpret_cast<uintptr_t>(array.data());
  int64_t stride = 1;
  for (size_t axis = array.ndim(); axis-- > 0 && array.size() > 0;) {
    if (array.shape(axis) != 1 && array.stride(axis) != stride)
      fail("it is not contiguous. Make a contiguous copy of it.");
    stride *= type.second[axis];
  }
  return borrowed;
}

// Memory for an output, for a library whose own allocator we do not know.
struct Allocation {
  Allocation(int ordinal, Type of) : ordinal(ordinal), type(std::move(of)) {
    const CallersContext callers;
    memory = DeviceMemory(Device(find_gpu(ordinal)), tensor_at(type, 0).bytes(), "an output");
  }

  int ordinal;
  Type type;
  DeviceMemory memory;
};

nb::ndarray<> to_capsule(const nb::handle& owner) {
  const auto& allocation = nb::cast<const Allocation&>(owner);
  const std::vector<size_t> shape(allocation.type.second.begin(), allocation.type.second.end());
  const bool is_empty = allocation.memory.bytes() == 0;  // for which DLPack wants no address
  return {is_empty ? nullptr : reinterpret_cast<void*>(allocation.memory.address()),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          dlpack_types().at(allocation.type.first),
          nb::device::cuda::value,
          allocation.ordinal};
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  nb::class_<Borrowed>(module, "Borrowed").def_ro("memory", &Borrowed::memory);
  module.def("borrow", borrow);
  nb::class_<Allocation>(module, "Allocation")
      .def(nb::init<int, Type>())
      .def_prop_ro("address", [](const Allocation& self) { return self.memory.address(); })
      .def("to_capsule", to_capsule)
      .def(
          "wait_for",
          [](const Allocation& self, uintptr_t stream) {
            const CallersContext callers;
            Stream(Device(find_gpu(self.ordinal)), reinterpret_cast<cuda::Handle>(stream))
                .synchronize();
          },
          WithoutGil());
}

}  // namespace tinyfuse::python

// Watches the calls that the runtime makes into the driver, be that the simulator or a real one.
#pragma once

#include <functional>
#include <utility>

#include "runtime/cuda/driver.h"

namespace tinyfuse::testing {

inline Driver& writable_driver() { return const_cast<Driver&>(driver()); }

template <auto member, class Pointer = decltype(member)>
class Spy;

// While it lives, `see` gets the arguments of each call of that function which succeeds.
template <auto member, class... Arguments>
class Spy<member, cuda::Status (*cuda::DriverFunctions::*)(Arguments...)> {
 public:
  explicit Spy(std::function<void(Arguments...)> see) {
    seer = std::move(see);
    real = std::exchange(writable_driver().*member, call);
  }
  Spy(const Spy&) = delete;
  Spy& operator=(const Spy&) = delete;
  ~Spy() { writable_driver().*member = real; }

 private:
  static cuda::Status call(Arguments... arguments) {
    const cuda::Status status = real(arguments...);
    if (status == cuda::kSuccess) seer(arguments...);
    return status;
  }

  static inline std::function<void(Arguments...)> seer;
  static inline cuda::Status (*real)(Arguments...) = nullptr;
};

}  // namespace tinyfuse::testing

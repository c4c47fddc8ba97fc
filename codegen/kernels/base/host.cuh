// Writes to the host's memory from a running kernel.
#pragma once

#include "base/ptx.cuh"

// Stores a word that the host may be reading, or other threads storing, at that moment. PTX takes
// a volatile store as a relaxed one that the whole system sees.
template <class T>
DEVICE void tell_host(T* to, T word) {
  *static_cast<volatile T*>(to) = word;
}

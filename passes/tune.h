#pragma once
#include <cstdlib>
inline int knob(const char* name, int value) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : value;
}

// How an exported project's plan.cpp spells a plan. Sizes are text, which compiles at once.
#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <string>

#include "ir/plan/plan.h"

namespace tinyfuse {

// One of a launch's arguments. Lists have ";" between their sizes.
struct ArgumentText {
  enum class Kind { buffer, size, wide_size, tensor_map };
  Kind kind;
  int buffer = 0;
  const char* sizes = "";  // a size, or a map's extents
  const char* byte_strides = "";
  const char* box = "";
};

namespace argument {
constexpr ArgumentText buffer(int index) { return {ArgumentText::Kind::buffer, index}; }
constexpr ArgumentText size(const char* value) { return {ArgumentText::Kind::size, 0, value}; }
constexpr ArgumentText wide_size(const char* value) {
  return {ArgumentText::Kind::wide_size, 0, value};
}
constexpr ArgumentText tensor_map(int index, const char* extents, const char* byte_strides,
                                  const char* box) {
  return {ArgumentText::Kind::tensor_map, index, extents, byte_strides, box};
}
}  // namespace argument

// Tells a file from a damaged or another one. An export has no hashing library.
struct Fingerprint {
  size_t bytes = 0;
  uint64_t checksum = 0;

  // Takes the file's next bytes. Each block but the last must be a multiple of 8.
  void add(std::string_view block);
  bool operator==(const Fingerprint&) const = default;
};

// Buffers and launches go to the latest program, and stages to the latest launch.
struct PlanText {
  using Arguments = std::initializer_list<ArgumentText>;

  void symbol(const char* name, int64_t min, int64_t max);  // before the inputs that have it
  void input(const char* name, DType dtype, const char* shape);
  void requirement(const char* nonnegative, const char* message);
  void weight(const char* name, size_t offset);  // in the weights' file
  void kernel(const char* name, int threads, int shared_bytes);
  void program(const char* name, Role role, const char* conditions, const char* arena_bytes);
  void persistent(const char* exchange_bytes, int64_t predicted_microseconds);
  void buffer(const char* name, Storage storage, DType dtype, const char* shape,
              const char* offset = "0");
  void launch(const char* name, int kernel, const char* blocks, Arguments arguments);
  void stage(const char* name, int body, Arguments arguments);

  Plan plan;
  std::map<std::string, size_t> weight_offsets;
  Fingerprint weight_file;
  Substitution input_symbols;
};

}  // namespace tinyfuse

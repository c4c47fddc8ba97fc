// Only the inputs' sizes keep their bounds, for checking a call. The others are just evaluated.
#include "export/plan_text.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <sstream>

namespace tinyfuse {
namespace {

std::vector<Size> sizes_in(const char* list, const Substitution& bounded = {}) {
  const auto variable = [&](const std::string& name) {
    return bounded.contains(name) ? bounded.at(name) : Size::symbol(name);
  };
  std::vector<Size> sizes;
  std::istringstream rest(list);
  for (std::string item; std::getline(rest, item, ';');)
    sizes.push_back(parse_size(item, variable));
  return sizes;
}

Size size_in(const char* text) { return sizes_in(text).at(0); }

Argument argument_of(const ArgumentText& text) {
  using Kind = ArgumentText::Kind;
  if (text.kind == Kind::buffer) return BufferArgument{text.buffer};
  if (text.kind != Kind::tensor_map)
    return SizeArgument{size_in(text.sizes), text.kind == Kind::wide_size};
  const std::vector<int64_t> box = evaluate(sizes_in(text.box), {});
  return TensorMapArgument{
      text.buffer, sizes_in(text.sizes), sizes_in(text.byte_strides), {box.begin(), box.end()}};
}

Launch launch_of(const char* name, int kernel, const char* blocks, PlanText::Arguments arguments) {
  Launch launch{.kernel = kernel, .blocks = size_in(blocks), .name = name};
  for (const ArgumentText& each : arguments) launch.arguments.push_back(argument_of(each));
  return launch;
}

}  // namespace

// Each step can be undone, so a change to any one word changes the result.
void Fingerprint::add(std::string_view block) {
  for (size_t at = 0; at < block.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &block[at], std::min(sizeof word, block.size() - at));
    checksum = std::rotl((checksum ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  bytes += block.size();
}

void PlanText::symbol(const char* name, int64_t min, int64_t max) {
  input_symbols[name] = Size::symbol(name, min, max);
}

void PlanText::input(const char* name, DType dtype, const char* shape) {
  plan.inputs.push_back({name, {dtype, sizes_in(shape, input_symbols)}});
}

void PlanText::requirement(const char* nonnegative, const char* message) {
  plan.requirements.push_back({size_in(nonnegative), message});
}

void PlanText::weight(const char* name, size_t offset) { weight_offsets[name] = offset; }

void PlanText::kernel(const char* name, int threads, int shared_bytes) {
  plan.kernels.push_back({.name = name, .threads = threads, .shared_bytes = shared_bytes});
}

void PlanText::program(const char* name, Role role, const char* conditions,
                       const char* arena_bytes) {
  plan.programs.push_back({.name = name,
                           .role = role,
                           .conditions = sizes_in(conditions),
                           .arena_bytes = size_in(arena_bytes)});
}

void PlanText::persistent(const char* exchange_bytes, int64_t predicted_microseconds) {
  Program& latest = plan.programs.back();
  latest.schedule = DecodeMode::persistent;
  latest.exchange_bytes = size_in(exchange_bytes);
  latest.predicted_microseconds = predicted_microseconds;
}

void PlanText::buffer(const char* name, Storage storage, DType dtype, const char* shape,
                      const char* offset) {
  plan.programs.back().buffers.push_back(
      {name, storage, {dtype, sizes_in(shape)}, size_in(offset)});
}

void PlanText::launch(const char* name, int kernel, const char* blocks, Arguments arguments) {
  plan.programs.back().launches.push_back(launch_of(name, kernel, blocks, arguments));
}

void PlanText::stage(const char* name, int body, Arguments arguments) {
  plan.programs.back().launches.back().stages.push_back(launch_of(name, body, "0", arguments));
}

}  // namespace tinyfuse

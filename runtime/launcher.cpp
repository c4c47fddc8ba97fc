// Evaluates a program's arguments, and launches its kernels.
#include "runtime/launcher.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

int32_t narrow(int64_t value, const Size& size) {
  if (!std::in_range<int32_t>(value)) {
    fail("{} is {}, which is more than a launch can take. Use a smaller input.", to_string(size),
         value);
  }
  return static_cast<int32_t>(value);
}

cuda::TensorMap encode(const TensorMapArgument& map, const Buffer& buffer, cuda::Address address,
                       const Bindings& sizes) {
  // TMA has no empty tensors, so an empty axis gets one element, and the next one steps over it.
  std::vector<uint64_t> extents;
  extents.reserve(map.extents.size());
  for (const Size& extent : map.extents) {
    extents.push_back(std::max<int64_t>(evaluate(extent, sizes), 1));
  }
  // A spare entry keeps the pointer from being null when there is one axis.
  std::vector<uint64_t> strides(map.byte_strides.size() + 1);
  for (size_t i = 0; i < map.byte_strides.size(); ++i) {
    strides[i] = evaluate(map.byte_strides[i], sizes);
    if (strides[i] == 0 && i > 0) strides[i] = strides[i - 1] * extents[i];
  }
  const std::vector<uint32_t> box(map.box.begin(), map.box.end());
  const std::vector<uint32_t> steps(extents.size(), 1);
  const int dtype =
      buffer.type.dtype == DType::bf16 ? cuda::kTensorMapBfloat16 : cuda::kTensorMapFloat16;
  void* base = reinterpret_cast<void*>(address + evaluate(map.byte_offset, sizes));
  // Where rows start in the middle of L2's lines, fetching whole pairs of them costs up to 15%.
  const bool has_whole_lines =
      std::ranges::all_of(strides, [](uint64_t stride) { return stride % 128 == 0; });
  const int promotion = has_whole_lines ? cuda::kL2Promotion256 : cuda::kL2Promotion128;
  cuda::TensorMap encoded{};
  const cuda::Status status = driver().encode_tensor_map(
      &encoded, dtype, extents.size(), base, extents.data(), strides.data(), box.data(),
      steps.data(), cuda::kInterleaveNone, cuda::kSwizzle128, promotion, cuda::kFillWithZeros);
  if (status != cuda::kSuccess) {
    check_cuda(status, fmt::format("describe \"{}\" to TMA (extents {}, strides {})", buffer.name,
                                   to_string(map.extents), to_string(map.byte_strides)));
  }
  return encoded;
}

// A CUDA graph can hold a dependent launch only from CUDA 12.3 on.
bool takes_dependent_launches(const Stream& stream) {
  return driver().release >= 12030 || !stream.is_captured();
}

}  // namespace

bool checks_positions(const Plan& plan, const Program& program, const Launch& launch) {
  const auto is_flag = [&](const Argument& argument) {
    const auto* plain = std::get_if<BufferArgument>(&argument);
    return plain != nullptr && program.buffers[plain->buffer].storage == Storage::fault;
  };
  return plan.kernels[launch.kernel].kind != kPoisonKind &&
         std::ranges::any_of(launch.arguments, is_flag);
}

std::optional<std::pair<int, int>> copied_buffers(const Plan& plan, const Launch& launch) {
  if (plan.kernels[launch.kernel].kind != kCopyKind) return std::nullopt;
  const std::vector<int> buffers = buffers_of(launch);
  if (buffers.size() != 2) return std::nullopt;
  return std::pair(buffers[0], buffers[1]);
}

BoundProgram::BoundProgram(const Plan& plan, const Program& program, const Bindings& sizes,
                           std::vector<cuda::Address> addresses, cuda::Address exchange,
                           std::span<const cuda::Handle> functions, const Stream& stream)
    : addresses_(std::move(addresses)),
      dependent_launch_(plan.target.dependent_launch()),
      exchange_(exchange) {
  launches_.reserve(program.launches.size());
  for (const Launch& launch : program.launches) {
    const KernelCode& kernel = plan.kernels[launch.kernel];
    BoundLaunch& bound = launches_.emplace_back();
    bound.blocks = narrow(std::max<int64_t>(evaluate(launch.blocks, sizes), 0), launch.blocks);
    const auto copied = copied_buffers(plan, launch);
    if (copied && address(copied->first) == address(copied->second)) bound.blocks = 0;
    if (bound.blocks == 0 && program.schedule == DecodeMode::launches) continue;
    if (checks_positions(plan, program, launch)) checking_launches_ = launches_.size();
    bound.action = "launch the kernel " + kernel.name;
    bound.function = functions[launch.kernel];
    bound.opens_call = program.role == Role::forward && launches_.size() == 1;
    bound.threads = kernel.threads;
    bound.shared_bytes = kernel.shared_bytes;
    for (const Argument& argument : launch.arguments) {
      bound.values.push_back(bind(argument, program, sizes));
    }
    for (Value& value : bound.values) {
      bound.arguments.push_back(std::visit([](auto& held) -> void* { return &held; }, value));
    }
    if (program.schedule == DecodeMode::persistent) upload_table(launch, program, sizes, stream);
  }
}

// Uploads the stage table, in the layout of codegen/kernels/persistent/stage_table.cuh.
void BoundProgram::upload_table(const Launch& launch, const Program& program, const Bindings& sizes,
                                const Stream& stream) {
  std::vector<uint64_t> words;
  for (const Launch& stage : launch.stages) {
    words.push_back(uint64_t{stage.arguments.size()} << 32 | static_cast<uint32_t>(stage.kernel));
    for (const Argument& argument : stage.arguments) {
      const auto* size = std::get_if<SizeArgument>(&argument);
      words.push_back(size ? evaluate(size->value, sizes)
                           : std::get<cuda::Address>(bind(argument, program, sizes)));
    }
  }
  table_.emplace(stream.device(), words.size() * sizeof(uint64_t), "the table of stages");
  stream.upload(table_->address(), words.data(), table_->bytes());
  stream.synchronize();
}

BoundProgram::Value BoundProgram::bind(const Argument& argument, const Program& program,
                                       const Bindings& sizes) const {
  if (const auto* buffer = std::get_if<BufferArgument>(&argument)) return address(buffer->buffer);
  if (const auto* size = std::get_if<SizeArgument>(&argument)) {
    const int64_t value = evaluate(size->value, sizes);
    return size->wide ? Value(value) : Value(narrow(value, size->value));
  }
  const auto& map = std::get<TensorMapArgument>(argument);
  return encode(map, program.buffers[map.buffer], address(map.buffer), sizes);
}

void BoundProgram::launch(const Stream& stream) const {
  table_ ? launch_steps(stream, 1) : launch_range(stream, 0, launches_.size());
}

void BoundProgram::launch_range(const Stream& stream, size_t first, size_t end) const {
  stream.device().enter();
  const bool overlaps = dependent_launch_ && takes_dependent_launches(stream);
  std::optional<int> attribute;
  for (const BoundLaunch& launch : std::span(launches_).subspan(first, end - first)) {
    if (launch.blocks == 0) continue;
    if (overlaps && launch.opens_call) attribute = cuda::kProgrammaticStreamSerialization;
    enqueue(stream, launch, launch.arguments, attribute);
    if (overlaps) attribute = cuda::kProgrammaticStreamSerialization;
  }
}

void BoundProgram::launch_steps(const Stream& stream, int32_t steps, cuda::Address clocks) const {
  stream.device().enter();
  cuda::Address exchange = exchange_;
  cuda::Address table = table_.value().address();
  std::vector<void*> arguments = launches_[0].arguments;
  arguments.insert(arguments.end(), {&exchange, &table, &steps, &clocks});
  enqueue(stream, launches_[0], arguments, cuda::kCooperative);
}

void BoundProgram::launch_one(const Stream& stream, size_t index) const {
  table_ ? launch(stream) : launch_range(stream, index, index + 1);
}

void BoundProgram::enqueue(const Stream& stream, const BoundLaunch& launch,
                           std::vector<void*> arguments, std::optional<int> attribute) {
  cuda::LaunchAttribute switched_on{attribute.value_or(0), {1}};
  const cuda::LaunchConfig config{.grid = {launch.blocks, 1, 1},
                                  .block = {launch.threads, 1, 1},
                                  .shared_bytes = launch.shared_bytes,
                                  .stream = stream.handle(),
                                  .attributes = attribute ? &switched_on : nullptr,
                                  .attribute_count = attribute ? 1U : 0U};
  const cuda::Status status = driver().launch(&config, launch.function, arguments.data(), nullptr);
  if (status == cuda::kCooperativeLaunchTooLarge) {
    throw NotCoResident(
        fmt::format("{} cannot hold the persistent kernel's {} blocks at once, as when it is "
                    "shared through MPS",
                    stream.device().gpu().name, launch.blocks));
  }
  check_cuda(status, launch.action);
}

}  // namespace tinyfuse

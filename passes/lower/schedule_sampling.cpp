// Schedules the kernel that samples the next token.
#include "ir/sampling.h"
#include "passes/lower/schedule.h"
#include "support/format.h"
#include "support/names.h"

namespace tinyfuse {

const Template kSample{"sample", "sample.cuh", "sample_next"};
const Template kSampleStage{"sample", "stage_sample.cuh", "sample_stage", Template::Form::stage};

ScheduledKernel schedule_sampling(KernelBuilder& builder) {
  constexpr int kShortlistBytes = 3600;
  ProgramDraft& draft = builder.draft;
  const NodeId logits = builder.graph.outputs[0].node;
  const TensorType& type = builder.graph[logits].type;
  const Size batch = type.shape[0] * type.shape[1];
  const bool decodes = draft.program.role == Role::decode;
  const bool is_packed = type.shape[1] != 1;
  const auto pass = [&](const char* name, Storage storage, const Shape& shape,
                        DType dtype = DType::i32) {
    const bool writes = storage != Storage::input || dtype == DType::boolean ||
                        (decodes && std::string_view(name) == step::kLengths);
    builder.pass_buffer(draft.add_buffer({name, storage, {dtype, shape}}), writes, batch, name);
  };
  builder.pass_buffer(draft.buffer_of(logits), false, element_count(type.shape), "logits");
  if (!builder.is_stage()) pass(step::kSampling, Storage::input, {batch, kSamplingWords});
  pass(is_packed ? step::kKeptLengths : step::kLengths, Storage::input, {batch});
  pass(step::kNext, Storage::output, {batch});
  pass(step::kHistory, Storage::output, {batch, step::kMostRepeats}, DType::i64);
  pass(step::kSeen, Storage::input, {batch, type.shape[2]}, DType::boolean);
  pass(step::kPenalised, Storage::output, {batch, type.shape[2]}, DType::f32);

  if (builder.is_stage()) {
    constexpr int kShares = 4;    // blocks that search for a small top-k
    constexpr int kSurveys = 95;  // as in logit_share.cuh
    pass("likeliest", Storage::arena, {batch, 2, kMostResidentBlocks, 2});
    pass("totals", Storage::arena, {batch, 2, kMostResidentBlocks}, DType::f32);
    pass("surveys", Storage::arena, {kSurveys + 1, range_of(batch).max, kMostResidentBlocks, 4});
    pass("found", Storage::arena, {batch, kShares, kStageThreads});
    pass("drawn", Storage::arena, {batch, 2});
    builder.set("kShares", kShares);
    builder.set("kSurveys", kSurveys);
    builder.set_size("rows", batch);
    builder.kernel.threads = kStageThreads;
    builder.kernel.schedule = "each block's likeliest token";
    builder.kernel.shared_bytes = 5 * kTeamSlotBytes + kShortlistBytes + 64;
    builder.launch.blocks = batch;
  } else {
    constexpr int64_t kLeastShare = 4096;  // logits
    const int64_t shares = std::max<int64_t>(
        std::min(kTypicalMultiprocessors / std::max<int64_t>(draft.typical(batch), 1),
                 draft.typical(type.shape[2]) / kLeastShare),
        1);
    pass("summaries", Storage::arena, {batch, shares, 4}, DType::i64);
    pass("$sample_tickets", Storage::tickets, {batch});
    builder.set("kShares", static_cast<int>(shares));
    builder.kernel.threads = 1024;
    builder.kernel.schedule =
        shares == 1 ? "a block a row" : fmt::format("{} blocks a row", shares);
    builder.kernel.shared_bytes = kTeamSlotBytes + kShortlistBytes;
    builder.launch.blocks = batch * shares;
  }
  builder.set_size("vocabulary", type.shape[2]);
  builder.set("kHistory", static_cast<int>(step::kMostRepeats));
  builder.set("kAdvances", decodes);
  builder.set_size("appended",
                   decodes || is_packed ? 1 : Size::symbol(step::kTokens, 1, step::kMostTokens));
  builder.launch.flops = element_count(type.shape);
  builder.launch.ops = {"sample"};
  builder.launch.boundary = "It compares all of a row's logits, which many blocks make.";
  ScheduledKernel result = builder.finish("sample", to_string(type));
  const std::string& scores = builder.graph[logits].name;
  result.launch.nodes = {
      {"next token", {"sample"}, fmt::format("sample({})", without_layer(scores)), {scores}}};
  return result;
}

}  // namespace tinyfuse

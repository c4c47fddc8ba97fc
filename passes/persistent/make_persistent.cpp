// Builds the persistent kernel: the values that stages exchange, their bodies and shared memory.
#include "passes/persistent/make_persistent.h"

#include <algorithm>

#include "ir/sampling.h"
#include "passes/lower/schedule.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

using Reach = Parameter::Reach;

constexpr Template kPersistent{"persistent", "persistent.cuh", "persistent_steps",
                               Template::Form::launch, Tier::mma};
constexpr size_t kMostBodies = 64;

// Calls visit(parameter's index, buffer) for each of a stage's buffers.
template <class Visit>
void for_buffers(const ScheduledKernel& stage, Visit visit) {
  for (int i = 0; i < stage.launch.arguments.size(); ++i) {
    if (const auto* argument = std::get_if<BufferArgument>(&stage.launch.arguments[i]))
      visit(i, argument->buffer);
  }
}

bool goes_to_template(const Kernel& kernel, int parameter) {
  return std::ranges::count(kernel.template_arguments, parameter) > 0;
}

bool stores_whole_vectors(const Kernel& kernel, int parameter) {
  return std::ranges::all_of(kernel.functions, [&](const Function& function) {
    return std::ranges::all_of(function.body, [&](const Instruction& each) {
      return each.code != Opcode::store || each.parameter != parameter || each.whole_vector;
    });
  });
}

// Picks the buffers that pass between stages as tagged words (see exchange.cuh): all but those
// whose type does not fit beside a tag, or that a template needs a real pointer to.
void choose_exchanged(Program& program, const std::vector<ScheduledKernel>& stages) {
  for (Buffer& buffer : program.buffers) {
    if (buffer.storage != Storage::arena || buffer.type.dtype == DType::i64) continue;
    buffer.storage = Storage::exchange;
    buffer.per_word = is_narrow(buffer.type.dtype) ? 2 : 1;
  }
  for (const ScheduledKernel& stage : stages) {
    for_buffers(stage, [&](int parameter, int index) {
      Buffer& buffer = program.buffers[index];
      if (buffer.storage != Storage::exchange) return;
      if (stage.kernel.takes_tasks && goes_to_template(stage.kernel, parameter))
        buffer.storage = Storage::arena;
      if (buffer.storage == Storage::arena || !stores_whole_vectors(stage.kernel, parameter))
        buffer.per_word = 1;
    });
  }
}

ScheduledKernel schedule_barrier(ProgramDraft& draft, bool waits) {
  KernelBuilder builder(draft, kBarrierStage);
  builder.kernel.threads = kStageThreads;
  builder.kernel.schedule = waits ? "all blocks wait" : "no block waits";
  builder.set("kWaits", waits);
  builder.launch.blocks = 1;
  builder.launch.boundary =
      waits ? "The next stage reads a value that cannot be exchanged as tagged words."
            : "The next step reads the cache rows that other blocks wrote in this one.";
  return builder.finish("barrier", waits ? "makes what the next stage reads visible to all blocks"
                                         : "makes this step's cache rows visible to the next");
}

// Whether the head can track its likeliest tokens as it stores them: see logits.cuh. Then each
// token falls to the same block in every row, so a row's sums do not depend on its place in the
// batch.
bool tracks_logits(const Program& program, const std::vector<ScheduledKernel>& stages) {
  const auto writes_logits = [&](const ScheduledKernel& stage) {
    return std::ranges::any_of(stage.launch.writes, [&](int buffer) {
      return program.buffers[buffer].storage == Storage::output &&
             program.buffers[buffer].name == step::kLogits;
    });
  };
  const auto head = std::ranges::find_if(stages, writes_logits);
  return head == stages.end() - 2 && head->kernel.origin->streams_weights &&
         head->kernel.constant<int>("kParts") == 1 && head->kernel.constant<int>("kGroups") <= 4;
}

// What this step wrote to ordinary memory can be read only after a barrier. The stages with
// templates of their own, for the cache and for sampling, synchronise by themselves. The next step
// reads the new cache rows, and the barrier for those is hidden behind the head, unless sampling
// needs it for the logits.
std::vector<ScheduledKernel> with_barriers(ProgramDraft& draft, std::vector<ScheduledKernel> stages,
                                           bool tracks) {
  std::vector<ScheduledKernel> result;
  std::set<int> unsettled;
  const ScheduledKernel* after_barrier =
      &stages[stages.size() - (tracks ? 2 : 1)];  // sampling is last
  for (ScheduledKernel& stage : stages) {
    const Kernel& kernel = stage.kernel;
    bool needs_barrier = false;
    for_buffers(stage, [&](int parameter, int buffer) {
      const bool sees_to_it = !kernel.takes_tasks && goes_to_template(kernel, parameter) &&
                              draft.program.buffers[buffer].storage != Storage::arena;
      needs_barrier = needs_barrier || (unsettled.contains(buffer) && !sees_to_it);
    });
    if (needs_barrier) {
      result.push_back(schedule_barrier(draft, true));
      unsettled.clear();
    }
    if (&stage == after_barrier) result.push_back(schedule_barrier(draft, false));
    for (const int buffer : stage.launch.writes) {
      if (draft.program.buffers[buffer].storage != Storage::exchange) unsettled.insert(buffer);
    }
    result.push_back(std::move(stage));
  }
  return result;
}

void set_reaches(const Program& program, ScheduledKernel& stage, bool tracks) {
  for_buffers(stage, [&](int index, int of_program) {
    const Buffer& buffer = program.buffers[of_program];
    Parameter& parameter = stage.kernel.parameters[index];
    // Page tables and chains stay the same for a whole launch, so no block needs a copy.
    if (parameter.kind == Parameter::Kind::input && buffer.name != step::kPages &&
        buffer.name != step::kWindowPages && buffer.name != step::kChained)
      parameter.symbol = buffer.name;
    if (buffer.storage == Storage::exchange)
      parameter.reach = buffer.per_word == 2 ? Reach::paired_words : Reach::words;
    if (tracks && buffer.storage == Storage::output && buffer.name == step::kLogits &&
        parameter.kind == Parameter::Kind::written)
      parameter.reach = Reach::logits;
  });
}

// The [columns, K] of each weight that the stages stream.
std::vector<TensorType> streamed_weights(const Program& program,
                                         const std::vector<ScheduledKernel>& stages) {
  std::vector<TensorType> weights;
  for (const auto& [kernel, launch] : stages) {
    if (!kernel.origin->streams_weights) continue;
    const int buffer =
        std::get<BufferArgument>(launch.arguments[kernel.template_arguments[0]]).buffer;
    weights.push_back(program.buffers[buffer].type);
  }
  return weights;
}

int64_t total_bytes(const std::vector<TensorType>& weights) {
  int64_t bytes = 0;
  for (const TensorType& type : weights) bytes += range_of(byte_count(type)).max;
  return bytes;
}

// The bytes of each column that a stage takes at once.
int64_t round_bytes(const Kernel& body) {
  return int64_t{body.constant<int>("kPackets")} * 2 * kStageThreads;
}

// The bytes of each column in one chunk of the ring: whichever size the weights fill best.
int choose_chunk_bytes(const ProgramDraft& draft, const std::vector<ScheduledKernel>& stages) {
  const std::vector<TensorType> weights = streamed_weights(draft.program, stages);
  const auto room_for = [&](int chunk) {
    int64_t chunks = 0;
    auto type = weights.begin();
    for (const auto& [body, launch] : stages) {
      if (!body.origin->streams_weights) continue;
      const int64_t column = type->dtype == DType::i8
                                 ? body.constant<int>("kCodeBytes")
                                 : range_of(type->shape.back()).max * size_of(type->dtype);
      const int64_t part = column / body.constant<int>("kParts");
      const int64_t round = round_bytes(body);
      chunks += range_of(byte_count(*type++)).max / part *
                (part / round * divide_up(round, chunk) + divide_up(part % round, chunk));
    }
    return chunks * chunk;
  };
  // Small chunks waste less of a small ring, but bulk copies of them start too slowly.
  const std::vector<int> sizes =
      draft.target.tier < Tier::wgmma ? std::vector{1536, 1024} : std::vector{2048, 1536, 2560};
  return *std::ranges::min_element(sizes, {}, room_for);
}

// A stage waits only for the weights that do not fit in the ring. One in N of those chunks stays in
// L2 from step to step. Gives the N at which they fit the share of L2 that keeps them.
int choose_kept_one_in(const std::vector<TensorType>& weights, int ring_bytes,
                       const CardCosts& costs) {
  int64_t awaited = 1;
  for (const TensorType& type : weights)
    awaited +=
        std::max<int64_t>(range_of(byte_count(type)).max - ring_bytes * kTypicalMultiprocessors, 0);
  return divide_up(awaited, costs.l2_for_weights);
}

int most_chunks_at_once(const Kernel& whole, int chunk_bytes) {
  int most = 1;
  for (const Kernel& body : whole.bodies) {
    if (body.origin->streams_weights) {
      most =
          std::max(most, body.constant<int>("kGroups") * divide_up(round_bytes(body), chunk_bytes));
    }
  }
  return most;
}

// Equal layers give equal bodies, which are kept once.
void add_stage(KernelBuilder& whole, ScheduledKernel stage) {
  std::vector<Kernel>& bodies = whole.kernel.bodies;
  const auto found = std::find(bodies.begin(), bodies.end(), stage.kernel);
  stage.launch.kernel = static_cast<int>(found - bodies.begin());
  if (found == bodies.end()) bodies.push_back(std::move(stage.kernel));
  Launch& launch = whole.launch;
  launch.writes.insert(launch.writes.end(), stage.launch.writes.begin(), stage.launch.writes.end());
  launch.bytes = launch.bytes + stage.launch.bytes;
  launch.flops = launch.flops + stage.launch.flops;
  launch.stages.push_back(std::move(stage.launch));
}

void pass_inputs(KernelBuilder& whole, const Size& batch, int barriers) {
  const auto pass = [&](const char* name, Storage storage, const Shape& shape) {
    whole.pass_buffer(whole.draft.add_buffer({name, storage, {DType::i32, shape}}),
                      storage != Storage::input, 0, name);
  };
  pass(step::kIds, Storage::input, {batch});
  pass(step::kLengths, Storage::input, {batch});
  pass(step::kSampling, Storage::input, {batch, kSamplingWords});
  pass("$fault", Storage::fault, {});
  pass("$arrivals", Storage::exchange, {barriers, kMostResidentBlocks});
}

}  // namespace

std::optional<std::string> persistent_obstacle(const Target& target, int64_t batch) {
  if (target.tier < kPersistent.tier)
    return "the persistent kernel needs sm_80 or later, and this is the plain tier";
  if (batch > kFewRows) return fmt::format("the persistent kernel takes at most {} rows", kFewRows);
  return std::nullopt;
}

std::variant<ScheduledKernel, std::string> make_persistent(ProgramDraft& draft,
                                                           std::vector<ScheduledKernel> stages) {
  choose_exchanged(draft.program, stages);
  const bool tracks = tracks_logits(draft.program, stages);
  stages = with_barriers(draft, std::move(stages), tracks);
  const std::vector<TensorType> weights = streamed_weights(draft.program, stages);
  const int chunk_bytes = choose_chunk_bytes(draft, stages);
  KernelBuilder whole(draft, kPersistent);
  int table_words = 0;
  int scratch_bytes = 0;
  int barriers = 0;
  for (ScheduledKernel& stage : stages) {
    table_words += 1 + static_cast<int>(stage.launch.arguments.size());
    scratch_bytes = std::max(scratch_bytes, stage.kernel.shared_bytes);
    barriers += stage.kernel.origin == &kBarrierStage ? 1 : 0;
    set_reaches(draft.program, stage, tracks);
    add_stage(whole, std::move(stage));
    if (whole.kernel.bodies.size() > kMostBodies)
      return fmt::format("a step has more than {} kinds of stage, too many to compile",
                         kMostBodies);
  }

  // The ring gets what is left of shared memory.
  const Shape& logits = whole.graph[whole.graph.outputs[0].node].shape();
  const auto rows = static_cast<int>(range_of(logits[0]).max);
  const int fixed_bytes = 1024 + 12 * rows * 32 + 8 * table_words + scratch_bytes;
  const int slot_bytes = 8 * (chunk_bytes + 64) + 16;
  const int slots = (draft.target.max_shared_bytes() - fixed_bytes) / slot_bytes;
  if (slots < most_chunks_at_once(whole.kernel, chunk_bytes)) {
    return fmt::format(
        "the persistent kernel's stages take {} KB of shared memory, which leaves too little to "
        "stream their weights through",
        fixed_bytes / 1024);
  }
  whole.set("kMaxRows", rows);
  whole.set("kVocabulary", static_cast<int>(draft.typical(logits[2])));
  whole.set("kTracksLogits", tracks);
  whole.set("kBulkCopies", draft.target.may_use(&Card::bulk_copies));
  whole.set("kMovesRegisters", draft.target.tier == Tier::wgmma);
  whole.kernel.tier = draft.target.tier;
  whole.set("kBarriers", barriers);
  whole.set("kTableWords", table_words);
  whole.set("kScratchBytes", scratch_bytes);
  whole.set("kChunkBytes", chunk_bytes);
  whole.set("kSlots", slots);
  // If a stage's weights cannot arrive in the time that the stage itself takes, the producer warp
  // must saturate memory, even though that slows the polls.
  const CardCosts& costs = draft.target.card().costs;
  const int paced_cycles = static_cast<int>(whole.launch.stages.size()) *
                           (costs.stage_cycles + costs.stage_cycles_per_row * (rows - 1));
  const bool is_bound_by_memory =
      total_bytes(weights) > int64_t{2} * costs.stream_bytes_a_cycle * paced_cycles;
  const int scale = chunk_bytes <= 1024 ? 2 : 1;
  whole.set("kPacedCycles", paced_cycles);
  whole.set("kInFlight", std::min(slots, (is_bound_by_memory ? 5 : 3) * scale));
  whole.set("kInFlightAlone", std::min(slots, (is_bound_by_memory ? 8 : 4) * scale));
  whole.set("kKeptOneIn", choose_kept_one_in(weights, slots * 8 * chunk_bytes, costs));
  whole.set_size("rows", logits[0]);
  // About 40 ms of polls: far longer than any stage, and short enough for a launch to end soon.
  whole.set_size("patience", 100000);
  pass_inputs(whole, logits[0], barriers);

  whole.kernel.threads = kStageThreads + 128;
  whole.kernel.shared_bytes = fixed_bytes + slots * slot_bytes;
  whole.kernel.schedule = fmt::format("{} kinds of stage, loading {} KiB of weights ahead",
                                      whole.kernel.bodies.size(), slots * 8 * chunk_bytes / 1024);
  whole.launch.blocks = min(Size::symbol(kMultiprocessors, 1), kMostResidentBlocks);
  ScheduledKernel result = whole.finish("steps", "whole steps, from the ids to the next token");
  for (const Launch& stage : result.launch.stages)
    result.launch.ops.insert(result.launch.ops.end(), stage.ops.begin(), stage.ops.end());
  return result;
}

}  // namespace tinyfuse

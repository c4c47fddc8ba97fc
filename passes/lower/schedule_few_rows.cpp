// Schedules the matmul of a few rows: its prologue, and how blocks share the weight's columns.
#include <algorithm>
#include <utility>

#include "passes/lower/function_builder.h"
#include "passes/lower/matmul_scheduler.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr int kFewRowsWarps = 8;

class FewRowsScheduler : public MatmulScheduler {
 public:
  using MatmulScheduler::MatmulScheduler;

  // Each part of the depth counts as a row of its own.
  void add_prologue(int team) {
    FunctionBuilder process(builder_, "process", Function::Form::row, {variable::kRow},
                            rows_ * depth_);
    const Size row = Size::index(variable::kRow, rows_ * parts_);
    const Index at =
        left_.index(graph_, 0, floor_div(row, parts_),
                    mod(row, parts_) * part_depth() + Size::index(variable::kColumn, part_depth()));
    if (group_.prologue >= 0) {
      const Group& rows = draft_.fusion.groups[group_.prologue];
      process.compute_group(rows, at);
      // The first block stores what later kernels need. A variable is printed without its $.
      const Size block = Size::index("$blockIdx.x", columns_ + 1);
      for (const NodeId id : rows.members) {
        if (draft_.is_stored(id)) process.store_member(id, at, {0 - block});
      }
    }
    builder_.kernel.functions.push_back(finish_row_function(
        builder_, process.finish_with(process.element(left_.node, at)), part_depth(), team));
  }

  // Without programmatic dependent launch the next few-row matmul cannot load its weights early, so
  // this one prefetches their first bytes into L2. Kernels are built last first.
  void add_prefetch(int weights) {
    const int64_t most = draft_.target.dependent_launch() ? 0 : 5 << 20;
    const std::optional<int> next = std::exchange(draft_.next_weights, weights);
    const int64_t bytes = next ? draft_.typical(byte_count(draft_.program.buffers[*next].type)) : 0;
    builder_.set("kPrefetchBytes", static_cast<int>(std::min(bytes, most)));
    if (next && most > 0) builder_.pass_buffer(*next, false, 0, "next_weights");
  }

  // How a block of the few-row matmul takes its weights.
  struct FewRowsTile {
    int rows;
    int groups;   // of 8 columns
    int packets;  // of each group, in a thread's registers at once
    int width;    // of the run of results that a thread finishes
  };

  int64_t row_bytes() const { return draft_.typical(part_depth()) * size_of(dtype_); }
  int column_groups() const { return divide_up(draft_.typical(columns_), 8); }
  int column_packets() const {
    const int per_packet = encoding() ? encoding()->per_packet() : 16 / size_of(dtype_);
    return divide_up(draft_.typical(part_depth()) / per_packet, kFewRowsWarps * 4);
  }

  // Small blocks leave registers for the kernels launched next to start their loads early.
  FewRowsTile tile_of_launch() {
    constexpr int kMostPackets = 24;
    const int rows = rows_in_a_block(rows_);
    const int64_t down = divide_up(std::max<int64_t>(draft_.typical(rows_), 1), rows);
    const int packets = std::min(column_packets(), kMostPackets);
    // Each thread finishes one run of results, so a block with more rows needs longer runs.
    const bool shares_rows = rows > kFewRows;
    const int width = shares_rows ? dividing_width(columns_, 2) : sides();
    const int most_groups = std::min(kMostPackets / packets, shares_rows ? 2 * width : 2);
    const int groups =
        std::min(divide_up(column_groups() * down, kTypicalMultiprocessors), most_groups);
    add_prefetch(draft_.buffer_of(weight()));

    const int64_t sets = divide_up(column_groups(), groups);
    const int resident = rows != kFewRows && packets * groups <= 8 ? 3
                         : packets * groups <= 12                  ? 2
                                                                   : 1;
    const bool walks = !shares_rows && sets > resident * kTypicalMultiprocessors;
    builder_.set("kWalks", walks);
    builder_.set("kSparesRegisters", rows == kFewRows);
    builder_.kernel.blocks_per_multiprocessor = walks || shares_rows ? resident : 1;
    builder_.launch.blocks = walks         ? min(sets, resident * Size::symbol(kMultiprocessors, 1))
                             : shares_rows ? sets * ceil_div(rows_, rows)
                                           : sets;
    return {rows, groups, packets, width};
  }

  // Whether latency takes more of a stage's time than its weights do.
  bool is_small() const {
    return draft_.typical(byte_count(stored_type(graph_[weight()]))) <= 6 << 20;
  }

  // Whether its prologue also makes the new residual, which takes many registers.
  bool holds_residual() const {
    return group_.prologue >= 0 &&
           std::ranges::any_of(draft_.fusion.groups[group_.prologue].members,
                               [&](NodeId id) { return draft_.is_stored(id); });
  }

  bool feeds_attention() const {
    return std::ranges::any_of(group_.members,
                               [&](NodeId id) { return graph_[id].op == Op::cache_write; });
  }

  // The groups of columns that fall to a block. A small matmul leaves the last blocks to attention,
  // which loads its keys in the meantime. The one just before it leaves enough for a long context,
  // if the others can still take all theirs `at_once`.
  int groups_of_block(int at_once) const {
    for (const int64_t spared : {48, 24}) {
      const int each = divide_up(column_groups(), (kTypicalMultiprocessors - spared) / parts_);
      if (feeds_attention() && each <= at_once) return each;
    }
    return divide_up(column_groups(), (kTypicalMultiprocessors - (is_small() ? 12 : 0)) / parts_);
  }

  // A block takes all its columns at once if it can, so that it waits for its inputs only once.
  // Returns the groups in each of its sets.
  int groups_in_a_set(int most_groups, int most_packets) const {
    const bool has_fifth = 5 * column_packets() <= most_packets + 4 && rows_in_a_block(rows_) <= 4;
    const int at_once = has_fifth ? 5 : is_small() ? most_groups : 0;
    const int each = groups_of_block(at_once);
    if (each <= at_once) return each;
    // Large sets may leave some blocks far more than their share, but each set costs a reduction.
    const int largest = divide_up(each, divide_up(each, most_groups));
    for (int groups = largest; 2 * groups >= largest && !is_small(); --groups) {
      if (20 * divide_up(each, groups) * groups <= 21 * each) return groups;
    }
    return largest;
  }

  FewRowsTile tile_of_stage() {
    const int rows = rows_in_a_block(rows_);
    const bool is_hopper = draft_.target.tier == Tier::wgmma;
    // A block holds half as many weights where registers or the ring are short of room.
    const bool takes_half =
        is_hopper ? rows == kFewRows && row_bytes() > 2048 && !is_small() && !encoding()
                  : rows > 1 || !is_small();
    const int most_packets = takes_half ? 8 : 16;
    const int groups = groups_in_a_set(most_packets / 4, most_packets);
    builder_.set("kWalks", true);
    builder_.set("kSparesRegisters", !is_small() || rows > 1 || !is_hopper || holds_residual());
    builder_.set("kParts", parts_);
    if (parts_ > 1) {
      const TensorType partials{DType::f32, {rows_, parts_, columns_}};
      builder_.pass_buffer(draft_.add_buffer({"partials", Storage::arena, partials}), true, 0,
                           "partials");
    }
    builder_.launch.blocks =
        min(parts_ * divide_up(column_groups(), groups), Size::symbol(kMultiprocessors, 1));
    // Two 16-bit results that are stored together are exchanged in one word.
    const bool stores_halves = packet_lanes(epilogue_, variable::kColumn, true) == 8;
    // A last round of one packet would cost about as much as a full one.
    const bool fits = (column_packets() - 1) * groups <= most_packets;
    return {rows, groups, fits ? column_packets() : std::max(most_packets / groups / 4, 1) * 4,
            dividing_width(columns_, stores_halves ? 2 * sides() : sides())};
  }

  int configure() {
    const bool tensor_cores = has_tensor_cores(draft_.target, dtype_);
    if (tensor_cores) builder_.kernel.tier = Tier::mma;
    builder_.kernel.threads = 32 * kFewRowsWarps;
    add_prologue(builder_.kernel.threads / rows_in_a_block(rows_));
    builder_.pass_buffer(draft_.buffer_of(weight()), false,
                         element_count(stored_type(graph_[weight()]).shape), "weights");
    const FewRowsTile tile = builder_.is_stage() ? tile_of_stage() : tile_of_launch();
    builder_.set("Operand", dtype_);
    builder_.set("Weight", stored_type(graph_[weight()]).dtype);
    builder_.set("kTensorCores", tensor_cores);
    builder_.set("kMaxRows", tile.rows);
    builder_.set("kGroups", tile.groups);
    builder_.set("kPackets", tile.packets);
    builder_.kernel.shared_bytes =
        static_cast<int>(few_rows_shared_bytes(tile.rows, row_bytes(), tile.groups));
    builder_.kernel.schedule =
        fmt::format("few rows, {} columns a block{}", 8 * tile.groups, tensor_cores ? ", mma" : "");
    return tile.width;
  }
};

}  // namespace

ScheduledKernel schedule_few_rows(KernelBuilder& builder, const Group& group) {
  FewRowsScheduler scheduler(builder, group);
  return scheduler.finish(scheduler.configure());
}

}  // namespace tinyfuse

// Describes and schedules the matmul templates.
#include <algorithm>
#include <array>
#include <utility>

#include "passes/fusion/f32_parts.h"
#include "passes/fusion/reduce_in_tiles.h"
#include "passes/lower/function_builder.h"
#include "passes/lower/matmul_tiles.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/error.h"
#include "support/format.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

constexpr int kFewRowsWarps = 8;

class MatmulScheduler {
 public:
  MatmulScheduler(KernelBuilder& builder, const Group& group)
      : draft_(builder.draft),
        builder_(builder),
        graph_(builder_.graph),
        group_(group),
        matmul_(group.members[0]),
        left_(operands_of(graph_, matmul_)[0]),
        right_(operands_of(graph_, matmul_)[1]),
        dtype_(graph_[left_.node].type.dtype),
        matrices_(element_count(left_.batch_shape(graph_))),
        rows_(left_.rows(graph_)),
        columns_(right_.rows(graph_)),
        depth_(left_.columns(graph_)),
        cases_(reduces()
                   ? build_part_epilogue(builder_, group)
                   : std::vector{build_epilogue(builder_, group, {matmul_, left_.batch_axes})}) {}

  // `configure` sets one template's constants, and gives the width of its epilogue.
  ScheduledKernel run(int (MatmulScheduler::*configure)()) {
    builder_.set_size("rows", rows_);
    builder_.set_size("columns", columns_);
    builder_.set_size("depth", part_depth());
    const int width = (this->*configure)();

    if (!group_.kept.empty()) add_row_values(builder_, group_);
    const bool is_coarse = is_half(dtype_) && builder_.kernel.tier != Tier::plain;
    epilogue_.approximate = epilogue_.approximate && is_coarse;
    if (reduces()) {
      for (Function& each : cases_) each.fast_exp = is_coarse;
      // The threads that hold a part: a quad on tensor cores, and else a row of patches.
      add_part_epilogue(builder_, std::move(cases_), builder_.kernel.tier == Tier::plain ? 16 : 4,
                        width);
    } else {
      add_epilogue(builder_, std::move(epilogue_), group_, columns_, width);
    }
    builder_.launch.flops = builder_.launch.flops + 2 * matrices_ * rows_ * columns_ * depth_;
    return builder_.finish(graph_[matmul_].name,
                           fmt::format("left {}, right {}", describe(left_), describe(right_)));
  }

  std::string describe(const Operand& operand) const {
    const Node& source = graph_[behind_views(graph_, operand.node)];
    return fmt::format("{}: {}{}", without_layer(source.name), to_string(graph_[operand.node].type),
                       source.encoding ? " as " + to_string(*source.encoding) : "");
  }

  bool reduces() const { return !group_.epilogues.empty(); }
  // Whether to permute ("deal") the weight's columns, which pays only by making stores wide.
  bool deals() const {
    const auto stores_columns = [](const Instruction& each) {
      return each.code == Opcode::store && depends_on(each.index, variable::kColumn);
    };
    if (!reduces()) return true;
    return provably_multiple(columns_, 2) && std::ranges::any_of(cases_, [&](const Function& each) {
             return std::ranges::any_of(each.body, stores_columns);
           });
  }
  int sides() const { return group_.paired ? 2 : 1; }

  // The columns that make each epilogue store a whole 16-byte packet. At most 8 can be permuted.
  int packet_width() const {
    int width = 8;
    for (const Function& each : cases_)
      width = std::min(width, packet_lanes(each, variable::kColumn, true) * sides());
    return width;
  }

  // What the epilogue reads for a run of `width` columns.
  EpilogueLoads loads_of(int width) const {
    Function widened = epilogue_;
    vectorise(widened, variable::kColumn, floor_div(columns_, sides()), width / sides());
    return count_loads(widened, builder_.kernel, width);
  }

  // Reads an operand along whichever axis its memory runs.
  void add_plain_operand(const Operand& operand, const std::string& name, const std::string& title,
                         const char* line) {
    const Size lines = operand.rows(graph_);
    FunctionBuilder read(builder_, name, Form::vector, {variable::kMatrix, line, variable::kDepth},
                         matrices_ * lines * depth_);
    Function function = read.finish_with(read.element(
        operand.node,
        operand.index(graph_, Size::index(variable::kMatrix, matrices_), Size::index(line, lines),
                      Size::index(variable::kDepth, depth_))));
    const bool along_depth = std::none_of(function.body.begin(), function.body.end(),
                                          [&](const Instruction& instruction) {
                                            return instruction.code == Opcode::load &&
                                                   stride_of(instruction.index, line) == Size(1) &&
                                                   depends_on(instruction.index, variable::kDepth);
                                          });
    const Size& extent = along_depth ? depth_ : lines;
    vectorise(function, along_depth ? variable::kDepth : line, extent, dividing_width(extent, 4));
    builder_.set("k" + title + "AlongDepth", along_depth);
    builder_.set("k" + title + "Width", function.width);
    builder_.kernel.functions.push_back(std::move(function));
  }

  int plain() {
    const DType accumulator = is_float(dtype_) ? DType::f32 : dtype_;
    builder_.set("Accumulator", accumulator);
    add_plain_operand(left_, "left", "Left", variable::kRow);
    if (encoding()) {
      builder_.set("Operand", dtype_);
      pass_right();
    } else {
      add_plain_operand(right_, "right", "Right", variable::kColumn);
    }
    builder_.kernel.threads = 256;
    builder_.kernel.shared_bytes = 2 * 16 * 68 * size_of(accumulator);
    builder_.kernel.schedule = "plain 64x64";
    if (dtype_ == DType::f32 && draft_.target.tier >= Tier::mma && !builder_.is_stage()) {
      builder_.launch.notes.emplace_back(
          phrase("Tensor cores take f32 only in a large matmul on Hopper. [[dtype=f16]] would "
                 "reach them."));
    }
    builder_.launch.blocks = matrices_ * ceil_div(rows_, 64) * ceil_div(columns_, 64);
    return reduces() ? 4 : dividing_width(columns_, 4);
  }

  // Each part of the depth counts as a row of its own.
  void add_prologue(int team) {
    FunctionBuilder process(builder_, "process", Form::row, {variable::kRow}, rows_ * depth_);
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

  NodeId weight() const { return behind_views(graph_, right_.node); }
  const std::optional<WeightEncoding>& encoding() const { return graph_[weight()].encoding; }
  void pass_right() {
    pass_rows(builder_, right_, "right");
    if (encoding()) set_encoding(builder_, graph_[weight()]);
  }
  Size part_depth() const { return floor_div(depth_, parts_); }
  int64_t depth_in(DType dtype) const {
    return draft_.typical(part_depth()) * size_of(dtype);
  }  // bytes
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
    const bool takes_half = is_hopper ? rows == kFewRows && depth_in(dtype_) > 2048 && !is_small()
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

  template <FewRowsTile (MatmulScheduler::*choose)()>
  int few_rows() {
    const bool tensor_cores = has_tensor_cores(draft_.target, dtype_);
    if (tensor_cores) builder_.kernel.tier = Tier::mma;
    builder_.kernel.threads = 32 * kFewRowsWarps;
    add_prologue(builder_.kernel.threads / rows_in_a_block(rows_));
    builder_.pass_buffer(draft_.buffer_of(weight()), false,
                         element_count(stored_type(graph_[weight()]).shape), "weights");
    const FewRowsTile tile = (this->*choose)();
    builder_.set("Operand", dtype_);
    builder_.set("Weight", stored_type(graph_[weight()]).dtype);
    if (encoding()) set_encoding(builder_, graph_[weight()]);
    builder_.set("kTensorCores", tensor_cores);
    builder_.set("kMaxRows", tile.rows);
    builder_.set("kGroups", tile.groups);
    builder_.set("kPackets", tile.packets);
    builder_.kernel.shared_bytes =
        static_cast<int>(few_rows_shared_bytes(tile.rows, depth_in(dtype_), tile.groups));
    builder_.kernel.schedule =
        fmt::format("few rows, {} columns a block{}", 8 * tile.groups, tensor_cores ? ", mma" : "");
    return tile.width;
  }

  const Strided& place_of(const Operand& operand) const {
    return draft_.choices.places.at(operand);
  }

  // The width of a tile's epilogue, at most `most`. Unless the template `can_deal`, it gets a
  // packet by exchanging sums, which pays only for a whole one of 16-bit values.
  int tile_width(bool can_deal, int most = 8) const {
    const int width = deals() ? dividing_width(columns_, std::min(packet_width(), most)) : 2;
    return can_deal || (width == 8 && !reduces()) ? width : std::min(width, 2);
  }

  // The matmul at its typical sizes, with an epilogue that takes `width` columns at once.
  MatmulWork work_of(int width) const {
    return {draft_.target,
            draft_.tiles.multiprocessors,
            draft_.typical(matrices_),
            draft_.typical(rows_),
            draft_.typical(columns_),
            draft_.typical(depth_),
            deals() ? loads_of(width) : EpilogueLoads{width},
            reduces() ? static_cast<int>(range_of(epilogue_.columns).max) : 1,
            static_cast<int>(group_.kept.size()),
            place_of(left_).is_transposed,
            place_of(right_).is_transposed,
            std::max(static_cast<int>(place_of(left_).parts.size()), 1),
            encoding()};
  }

  Tile choose_tile(int width) {
    const MatmulWork work = work_of(width);
    return draft_.tiles.choose(graph_[matmul_].name, work.sizes(), rank_tiles(work));
  }

  // Sets the constants of tile_epilogue.cuh. Returns the number of tiles, or of pairs of them.
  Size set_tiles(const Tile& tile, int width, bool can_deal) {
    const MatmulWork work = work_of(width);
    builder_.set("Operand", graph_[place_of(left_).source].type.dtype);
    if (work.transposed_left) builder_.set("kTransposedLeft", true);
    if (work.transposed_right) builder_.set("kTransposedRight", true);
    if (width > 2 && !can_deal) builder_.set("kExchangesPairs", true);
    builder_.set("kTileRows", tile.rows);
    builder_.set("kTileColumns", tile.columns);
    builder_.set("kStages", tile.stages * work.planes);
    builder_.set("kFetchAhead", fetch_ahead(work, tile));
    builder_.set_size("matrices", matrices_);
    builder_.kernel.shared_bytes = shared_bytes(work, tile);
    builder_.kernel.schedule = fmt::format(
        "{} {}x{}{}{}, {} stages", name_of(builder_.kernel.tier), tile.rows, tile.columns,
        tile.ping_pong ? " ping-pong" : "", tile.pairs ? " in pairs" : "", tile.stages);
    if (work.planes > 1) builder_.kernel.schedule += ", f32 in three parts";
    if (tile.splits > 1) builder_.kernel.schedule += fmt::format(", split {} ways", tile.splits);
    return matrices_ * ceil_div(rows_, tile.rows * tile.blocks()) *
           ceil_div(columns_, tile.columns);
  }

  int mma() {
    pass_rows(builder_, left_, "left");
    pass_right();
    const bool can_deal = !place_of(right_).is_transposed;
    const int width = tile_width(can_deal);
    const Tile tile = choose_tile(width);
    builder_.set("kTileDepth", stage_depth(work_of(width), tile));
    builder_.kernel.threads = 128;
    builder_.kernel.blocks_per_multiprocessor = 2;
    builder_.launch.blocks = set_tiles(tile, width, can_deal);
    return width;
  }

  // Sees the right operand's rows in runs of `width`. A box is one pair of every run in a tile, so
  // loading each pair in turn permutes the rows as tile_epilogue.cuh describes.
  TensorMapArgument dealing_map(const Strided& right, int width, const Tile& tile) {
    const Size row_bytes = right.row_stride * 2;
    return {draft_.buffer_of(right.source),
            {depth_, width, floor_div(columns_, width)},
            {row_bytes, row_bytes * width},
            {64, 2, tile.columns / width}};
  }

  // One map, or one like it for each part.
  void pass_maps(const Operand& operand, TensorMapArgument map, const std::string& name) {
    constexpr std::array<const char*, 3> kParts = {"_high", "_middle", "_low"};
    const std::vector<NodeId>& parts = place_of(operand).parts;
    const Size elements = matrices_ * operand.rows(graph_) * depth_;
    if (parts.empty()) builder_.pass_tensor_map(map, elements, name + "_map");
    for (size_t i = 0; i < parts.size(); ++i) {
      map.buffer = draft_.buffer_of(parts[i]);
      builder_.pass_tensor_map(map, elements, name + kParts[i]);
    }
  }

  int wgmma() {
    const Strided& right = place_of(right_);
    const bool can_deal = encoding() || (right.start == 0 && !right.is_transposed);
    const Tile tile = choose_tile(tile_width(can_deal));
    const int width = tile_width(can_deal, dividing_width(tile.columns / 4, 8));
    pass_maps(left_,
              matrix_map(builder_, left_, "left", place_of(left_).is_transposed ? 64 : tile.rows),
              "left");
    const int right_rows = (right.is_transposed ? 64 : tile.columns) / tile.blocks();
    if (encoding()) {
      pass_right();
      builder_.set("kStepsOfCodes", steps_of_codes(work_of(width), tile));
    } else {
      pass_maps(right_,
                width > 2 && can_deal ? dealing_map(right, width, tile)
                                      : matrix_map(builder_, right_, "right", right_rows),
                "right");
    }

    const Op source = graph_[right.source].op;
    builder_.set("kRightIsWeight", source == Op::weight || source == Op::input);
    builder_.set("kPingPong", tile.ping_pong);
    builder_.set("kPairs", tile.pairs);
    builder_.kernel.in_pairs = tile.pairs;
    builder_.kernel.threads = !is_thin(tile) ? 384 : encoding() ? 256 : 192;
    builder_.kernel.blocks_per_multiprocessor = !is_thin(tile) ? 1 : encoding() ? 2 : 3;
    const Size resident = floor_div(Size::symbol(kMultiprocessors, 1), tile.blocks());
    builder_.launch.blocks =
        tile.blocks() * min(set_tiles(tile, width, can_deal), max(resident, 1));
    return width;
  }

 private:
  ProgramDraft& draft_;
  KernelBuilder& builder_;
  const Graph& graph_;
  const Group& group_;
  NodeId matmul_;
  Operand left_;
  Operand right_;
  DType dtype_;
  Size matrices_;
  Size rows_;
  Size columns_;
  Size depth_;
  std::vector<Function> cases_;  // of the epilogue, which has several only if it reduces
  Function& epilogue_ = cases_.front();
  // Into which a stage cuts the depth. A prologue needs whole rows.
  int parts_ =
      builder_.kernel.origin->streams_weights && group_.prologue < 0
          ? parts_of_stage({draft_.target, draft_.program.typical, dtype_, rows_, depth_, columns_})
          : 1;
};

template <int (MatmulScheduler::*configure)()>
ScheduledKernel schedule_matmul(KernelBuilder& builder, const Group& group) {
  return MatmulScheduler(builder, group).run(configure);
}

template <bool is_stage>
bool suits_few_rows(const Problem& matmul) {
  return has_few_rows(matmul, is_stage);
}

bool has_packets(const Problem& matmul) {
  return matmul.are_transposed || matmul.has_packets_of(8);
}

bool suits_tensor_cores(const Problem& matmul) {
  return is_half(matmul.dtype) && has_packets(matmul);
}

constexpr Template plain_matmul(Template::Form form, int depth_per_round_trip) {
  return {.kind = "matmul",
          .file = "matmul_plain.cuh",
          .function = "matmul_plain",
          .form = form,
          .schedule = schedule_matmul<&MatmulScheduler::plain>,
          .applies = [](const Problem&) { return true; },
          .serial_size = "depth",
          .per_round_trip = depth_per_round_trip};
}

}  // namespace

std::span<const Template> matmul_launches() {
  static constexpr Template kAll[] = {
      {.kind = "matmul",
       .file = "matmul_few_rows.cuh",
       .function = "matmul_few_rows",
       .schedule = schedule_matmul<&MatmulScheduler::few_rows<&MatmulScheduler::tile_of_launch>>,
       .applies = suits_few_rows<false>,
       .takes_prologue = true},
      {.kind = "matmul",
       .file = "matmul_encoded.cuh",
       .function = "matmul_encoded",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&MatmulScheduler::wgmma>,
       .applies = [](const Problem& it) { return it.encoding && suits_tensor_cores(it); },
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true},
      {.kind = "matmul",
       .file = "matmul_wgmma.cuh",
       .function = "matmul_wgmma",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&MatmulScheduler::wgmma>,
       .applies = suits_tensor_cores,
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true},
      {.kind = "matmul",
       .file = "matmul_f32.cuh",
       .function = "matmul_f32",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&MatmulScheduler::wgmma>,
       .applies = [](const Problem& it) { return gains_by_parts(it) && has_packets(it); },
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true,
       .takes_f32_parts = true},
      {.kind = "matmul",
       .file = "matmul_mma.cuh",
       .function = "matmul_mma",
       .tier = Tier::mma,
       .schedule = schedule_matmul<&MatmulScheduler::mma>,
       .applies = suits_tensor_cores,
       .operand_alignment = 16},
      plain_matmul(Template::Form::launch, 16)};
  return kAll;
}

std::span<const Template> matmul_stages() {
  static constexpr Template kAll[] = {
      {.kind = "matmul",
       .file = "stage_matmul.cuh",
       .function = "few_rows_stage",
       .form = Template::Form::stage,
       .schedule = schedule_matmul<&MatmulScheduler::few_rows<&MatmulScheduler::tile_of_stage>>,
       .applies = suits_few_rows<true>,
       .takes_prologue = true,
       .streams_weights = true},
      plain_matmul(Template::Form::tasks, 8)};
  return kAll;
}

}  // namespace tinyfuse

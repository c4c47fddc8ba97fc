// Describes and schedules the attention templates.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

constexpr std::array<const char*, 3> kOperandNames = {"query", "key", "value"};

// Logits as a node times a positive constant, which the softmax folds into its exponent.
struct Scaled {
  NodeId node;
  double scale = 1;
};

Scaled split_scale(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.op == Op::cast && node.type.dtype == DType::f32 &&
      is_float(graph[node.inputs[0]].type.dtype))
    return split_scale(graph, node.inputs[0]);
  const bool divides = is_pointwise(node, Pointwise::div);
  for (int side = divides ? 1 : 0; side < 2 && (divides || is_pointwise(node, Pointwise::mul));
       ++side) {
    const Node& factor = graph[node.inputs[side]];
    const double value = as_double(factor.value);
    if (factor.op != Op::constant || !(value > 1e-6 && value < 1e6)) continue;
    const Scaled inner = split_scale(graph, node.inputs[1 - side]);
    return {inner.node, divides ? inner.scale / value : inner.scale * value};
  }
  return {id};
}

class AttentionScheduler {
 public:
  AttentionScheduler(KernelBuilder& builder, const Group& group)
      : draft_(builder.draft),
        builder_(builder),
        graph_(builder_.graph),
        group_(group),
        id_(group.members[0]),
        node_(graph_[id_]),
        operands_(operands_of(graph_, id_)),
        dtype_(graph_[operands_[0].node].type.dtype),
        matrices_(element_count(operands_[0].batch_shape(graph_))),
        matrix_(Size::index(variable::kMatrix, matrices_)),
        queries_(operands_[0].rows(graph_)),
        sequences_(operands_[0].is_ragged(graph_) ? operands_[0].sequences.value_or(1) : 1),
        keys_(graph_[node_.inputs[0]].shape().back()),
        depth_(draft_.typical(operands_[0].columns(graph_))),
        columns_(draft_.typical(operands_[2].columns(graph_))) {}

  // `configure` sets one template's constants, and gives the width of its epilogue.
  ScheduledKernel run(int (AttentionScheduler::*configure)()) {
    add_operands();
    if (reads_cache()) add_pages();
    if (sequences_ != 1) add_offsets();
    add_mask();
    add_score();
    const int width = (this->*configure)();
    if (has_prologue()) {
      builder_.set("kHasPrologue", true);
      add_prologue(0, draft_.fusion.groups[group_.prologue]);
      add_prologue(1, draft_.fusion.groups[group_.key_prologue]);
    }
    Function epilogue = build_epilogue(builder_, group_, operands_[0].of(id_));
    epilogue.approximate = false;
    add_epilogue(builder_, std::move(epilogue), group_, columns_, width);
    builder_.launch.flops =
        builder_.launch.flops + matrices_ * twice_the_pairs() * (depth_ + columns_);
    return builder_.finish(
        node_.name, fmt::format("queries {}, keys {}", to_string(graph_[operands_[0].node].type),
                                to_string(graph_[operands_[1].node].type)));
  }

  // Twice the number of query-key pairs that the mask's band keeps. With a cache, the queries are
  // taken to be the last of the keys.
  Size twice_the_pairs() const {
    const Size queries = ceil_div(queries_, sequences_);
    const Size first = reads_cache() ? keys_ - queries : 0;
    // Each of the positions below `end` counts the keys up to it.
    const auto twice_below = [&](const Size& end) {
      const Size all = max(end, 0);
      const Size past_the_keys = max(end - keys_, 0);
      return all * (all + 1) - past_the_keys * (past_the_keys + 1);
    };
    const auto twice_up_to = [&](const Size& edge) {
      return twice_below(first + edge + queries) - twice_below(first + edge);
    };
    const Size up_to_high = node_.band.high ? twice_up_to(*node_.band.high) : 2 * queries * keys_;
    return node_.band.low ? max(up_to_high - twice_up_to(*node_.band.low - 1), 0) : up_to_high;
  }

  void add_operands() {
    builder_.set("Operand", dtype_);
    builder_.set_size("matrices", matrices_);
    builder_.set_size("queries", queries_);
    builder_.set_size("keys", keys_);
    builder_.set_size("depth", depth_);
    builder_.set_size("columns", columns_);
    for (size_t i = 0; i < operands_.size(); ++i) {
      strided_.push_back(draft_.choices.places.at(operands_[i]));
      if (i > 0 || !has_prologue()) pass_rows(builder_, operands_[i], kOperandNames[i]);
    }
  }

  bool has_prologue() const { return group_.prologue >= 0; }

  // Adds `make_query` or `make_key`, in which a warp computes a head's row into shared memory. Of
  // the heads that share a key, the first writes it to the cache.
  void add_prologue(size_t operand, const Group& rows) {
    FunctionBuilder make(builder_, fmt::format("make_{}", kOperandNames[operand]), Form::row,
                         {variable::kMatrix}, element_count(rows.domain));
    const Shape heads = operands_[0].batch_shape(graph_);
    Index at = operands_[0].index(graph_, matrix_, 0, Size::index(variable::kColumn, depth_));
    std::vector<Size> is_first;
    for (size_t axis = 1; axis < heads.size(); ++axis) {
      const Size repeats = floor_div(heads[axis], rows.domain[axis]);
      is_first.push_back(0 - mod(at[axis], repeats));
      at[axis] = floor_div(at[axis], repeats);
    }
    const NodeId result = strided_[operand].source;
    make.compute_group(rows, at);
    if (operand > 0) make.store_member(result, at, is_first);
    builder_.kernel.functions.push_back(
        finish_row_function(builder_, make.finish_with(make.element(result, at)), depth_, 32));
    builder_.kernel.shared_bytes += static_cast<int>(depth_) * size_of(dtype_);
  }

  // The view of the page tables by which an operand is gathered from its cache.
  NodeId pages_of(size_t operand) const { return graph_[operands_[operand].node].inputs[1]; }

  void add_pages() {
    builder_.set("kPageKeys", static_cast<int>(step::kPageTokens));
    builder_.set("kKeyPageRows", static_cast<int>(strided_[1].page_rows));
    builder_.set("kValuePageRows", static_cast<int>(strided_[2].page_rows));
    FunctionBuilder page(builder_, "page_of", Form::scalar, {variable::kMatrix, variable::kKey},
                         matrices_ * ceil_div(keys_, step::kPageTokens));
    const Index at = operands_[1].index(graph_, matrix_, Size::index(variable::kKey, keys_), 0);
    builder_.kernel.functions.push_back(page.finish_with(page.element(pages_of(1), at)));
  }

  void add_offsets() {
    builder_.set("kHeads", static_cast<int>(draft_.typical(floor_div(matrices_, sequences_))));
    builder_.set_size("sequences", sequences_);
    FunctionBuilder offset(builder_, "first_query", Form::scalar, {variable::kRow}, sequences_ + 1);
    builder_.kernel.functions.push_back(offset.finish_with(
        offset.element(node_.inputs.back(), {Size::index(variable::kRow, sequences_ + 1)})));
  }

  // One for each tile of queries, as attention/layout.cuh counts them.
  Size blocks_of(int tile_queries) const {
    return floor_div(matrices_, sequences_) *
           floor_div(queries_ + sequences_ * (tile_queries - 1), tile_queries);
  }

  void add_mask() {
    const Size position = Size::index(variable::kPosition, queries_ + keys_);
    builder_.set_size("keys_begin", node_.band.low ? position + *node_.band.low : 0,
                      {variable::kPosition});
    builder_.set_size("keys_end", node_.band.high ? position + *node_.band.high + 1 : keys_,
                      {variable::kPosition});
    builder_.set("kZeroIfMasked", node_.zero_if_masked);
    FunctionBuilder first(builder_, "first_position", Form::scalar, {variable::kMatrix}, matrices_);
    Index head = unflatten(matrix_, operands_[0].batch_shape(graph_));
    if (is_packed(node_)) head.resize(1);
    builder_.kernel.functions.push_back(first.finish_with(
        reads_cache() ? first.element(node_.inputs[2], head) : first.index_value(0, DType::i32)));
  }

  void add_score() {
    const Scaled logits = split_scale(graph_, node_.inputs[0]);
    for (const NodeId id : chain_of(graph_, node_.inputs[0])) {
      if (id > logits.node && is_elementwise(graph_[id])) builder_.carries_out(id);  // as kScale
    }
    builder_.set("kScale", static_cast<float>(logits.scale));
    if (node_.mask_fill) builder_.set("kLeastTop", static_cast<float>(node_.least_top()));
    builder_.set("kScoreIsProduct", graph_[logits.node].op == Op::scores);
    FunctionBuilder score(builder_, "score", Form::scalar,
                          {variable::kMatrix, variable::kQuery, variable::kKey},
                          floor_div(matrices_, sequences_) * queries_ * keys_);
    const Operand pairs = operands_[0].of(logits.node);
    const Index at = pairs.index(graph_, matrix_, Size::index(variable::kQuery, queries_),
                                 Size::index(variable::kKey, keys_));
    const Function& function =
        builder_.kernel.functions.emplace_back(score.finish_with(score.element(logits.node, at)));
    score_loads_ = std::any_of(function.body.begin(), function.body.end(),
                               [](const Instruction& each) { return each.code == Opcode::load; });
  }

  bool reads_cache() const { return node_.inputs.size() > 2 && !operands_[1].sequences; }

  int plain() {
    // The largest tiles that fit in 64 KB.
    const int widest = divide_up(std::max(depth_, columns_), 64) * 64;
    const int tile_queries = widest > 128 ? 16 : widest > 64 ? 32 : 64;
    const int tile_keys = widest > 128 ? 32 : 64;
    const bool is_aligned = depth_ % 4 == 0 && columns_ % 4 == 0 &&
                            std::all_of(strided_.begin(), strided_.end(),
                                        [](const Strided& rows) { return rows.is_aligned(4); });
    builder_.set("kTileQueries", tile_queries);
    builder_.set("kTileKeys", tile_keys);
    builder_.set("kLoadWidth", is_aligned ? 4 : 1);
    builder_.kernel.threads = 256;
    builder_.kernel.blocks_per_multiprocessor = 2;
    builder_.kernel.shared_bytes =
        4 * ((tile_queries + tile_keys) * (widest + 4) + tile_queries * (tile_keys + 4));
    builder_.kernel.schedule = fmt::format("plain {}x{}", tile_queries, tile_keys);
    builder_.launch.blocks = blocks_of(tile_queries);
    return dividing_width(columns_, 4);
  }

  // Sets the constants of query_keys.cuh, and returns the keys in a round. A thread's registers
  // hold `packets` 16-byte packets of keys, and as many of values.
  int set_round(int threads, int packets) {
    const int64_t widest = std::max(depth_, columns_);
    const bool tensor_cores = has_tensor_cores(draft_.target, dtype_) && widest <= 128;
    const int lanes = static_cast<int>(std::bit_ceil<uint64_t>(widest * size_of(dtype_) / 16));
    const int round = !tensor_cores ? packets * threads / lanes
                                    : threads / 32 * (widest <= 64 ? 4 * packets : 16);
    builder_.set("kTensorCores", tensor_cores);
    if (!tensor_cores) builder_.set("kLanes", lanes);
    builder_.set("kRound", round);
    if (tensor_cores) builder_.kernel.tier = Tier::mma;
    return round;
  }

  // A stage gets this step's new key or value through the exchange, not through the cache.
  void pass_newest(size_t operand) {
    const NodeId cache = strided_[operand].source;
    TensorType type = graph_[cache].type;
    const Node& pages = graph_[pages_of(operand)];
    type.shape.front() = graph_[pages.inputs[0]].shape().front();
    type.shape.end()[-2] = 1;
    const Size row = apply_map(pages.map.front(), operands_[operand].index(graph_, matrix_, 0, 0));
    const Strided& place = strided_[operand];
    builder_.set_size(
        fmt::format("new_{}_start", kOperandNames[operand]),
        floor_div(row * place.page_rows * place.row_stride + place.start, step::kPageTokens),
        {variable::kMatrix});
    const std::string name = fmt::format("new_{}s", kOperandNames[operand]);
    if (!draft_.newest.contains(cache))
      draft_.newest[cache] = draft_.add_buffer({name, Storage::arena, type});
    builder_.pass_buffer(draft_.newest[cache], false, 0, name);
  }

  int64_t heads() const { return std::max<int64_t>(draft_.typical(matrices_), 1); }

  // Splits the keys over up to `wanted` blocks, as flash-decoding does. Returns the buffer of their
  // partial results.
  int split_keys(int threads, int packets, int64_t wanted) {
    const int rounds = divide_up(draft_.typical(keys_), set_round(threads, packets));
    const auto splits =
        static_cast<int>(std::clamp<int64_t>(std::min<int64_t>(rounds, wanted), 1, 16));
    builder_.set("kSplits", splits);
    builder_.kernel.threads = threads;
    builder_.kernel.shared_bytes = threads / 32 * 4 * static_cast<int>(columns_ + 2);
    builder_.kernel.schedule =
        splits == 1 ? "one query" : fmt::format("one query, split up to {} ways", splits);
    builder_.launch.blocks = matrices_ * splits;
    return draft_.add_buffer(
        {"partials", Storage::arena, {DType::f32, {matrices_, splits, columns_ + 2}}});
  }

  int one_query() {
    // With few heads, a large block takes a short context without a merge between blocks. Its
    // threads have too few registers for a wide head.
    const bool is_large = heads() <= kTypicalMultiprocessors && std::max(depth_, columns_) <= 64;
    const int threads = is_large ? 512 : heads() <= 4 * kTypicalMultiprocessors ? 256 : 128;
    const int partials = split_keys(threads, 4, divide_up(kTypicalMultiprocessors, heads()));
    builder_.set("kRoundsAhead", 1);
    // A program's attentions run in turn, so those of one shape share their arrival counters.
    const Buffer tickets{
        "$tickets" + to_string(matrices_), Storage::tickets, {DType::i32, {matrices_}}};
    builder_.pass_buffer(partials, true, 0, "partials");
    builder_.pass_buffer(draft_.add_buffer(tickets), true, 0, "tickets");
    // In a decode step only the newest cache row changes, so the others can be loaded early.
    builder_.set("kLoadsEarly", reads_cache() && draft_.program.role == Role::decode &&
                                    draft_.target.dependent_launch());
    return 2;
  }

  // A stage has more registers to spare, and its blocks would take further tasks one after another.
  int one_query_stage() {
    const int partials =
        split_keys(kStageThreads, 8, std::min<int64_t>(kTypicalMultiprocessors / heads(), 8));
    builder_.set("kRoundsAhead", 0);
    if (!has_prologue()) pass_newest(1);
    pass_newest(2);
    builder_.pass_buffer(partials, true, 0, "partials");
    return 2;
  }

  int64_t count_blocks(int tile_queries) const { return draft_.typical(blocks_of(tile_queries)); }

  // Whether blocks of 128 queries would be too few to keep every multiprocessor busy.
  bool is_scarce() const { return count_blocks(128) < 2 * draft_.tiles.multiprocessors; }

  // Chooses among the tiles that fit, with `usual` as the default.
  template <class Bytes>
  Tile choose_tile(const Tile& usual, std::vector<Tile> tiles, Bytes bytes) {
    std::erase_if(tiles, [&](const Tile& tile) {
      return tile == usual || bytes(tile) > draft_.target.max_shared_bytes();
    });
    tiles.insert(tiles.begin(), usual);
    const Tile tile = draft_.tiles.choose(
        node_.name,
        {draft_.typical(matrices_), draft_.typical(queries_), draft_.typical(keys_), depth_},
        std::move(tiles));
    builder_.kernel.shared_bytes = bytes(tile);
    return tile;
  }

  // Sets the constants of query_band.cuh. Returns the width of the epilogue.
  int set_tiles(const Tile& tile) {
    const int64_t keys_in_l2 =
        draft_.target.card().costs.l2_for_keys / ((depth_ + columns_) * size_of(dtype_));
    builder_.set("kTileQueries", tile.rows);
    builder_.set("kTileKeys", tile.columns);
    builder_.set("kHasWindow", node_.band.low.has_value());
    // Worked out in the kernel, this leads ptxas to a main loop that is 8% slower on the mma tier.
    const Size heads = max(min(floor_div(keys_in_l2, max(keys_, 1)), 128), 1);
    builder_.set_size("heads_together", builder_.from_host("$heads_in_l2", heads));
    builder_.kernel.schedule = fmt::format(
        "{} {}x{}{}, {} stages{}", name_of(builder_.kernel.tier), tile.rows, tile.columns,
        tile.ping_pong ? " ping-pong" : "", tile.stages, is_half(dtype_) ? "" : ", split in two");
    builder_.launch.blocks = blocks_of(tile.rows);
    return 4;
  }

  int mma() {
    const auto bytes = [&](const Tile& tile) {
      return padded_tile_bytes(dtype_, tile.rows + 2 * tile.columns, depth_) +
             padded_tile_bytes(dtype_, 2 * tile.columns, columns_);
    };
    std::vector<Tile> tiles = {{128, 64}, {128, 32}, {64, 64}, {64, 32}, {64, 16}, {32, 16}};
    const bool is_narrow = std::max(depth_, columns_) <= 64;
    if (!is_narrow) tiles.erase(tiles.begin(), tiles.begin() + 2);
    for (Tile& each : tiles) each.stages = 2;
    // The largest tile that fits twice in the largest multiprocessor, and once in any.
    const int most_bytes = std::min(draft_.target.max_shared_bytes(), 113 * 1024);
    const Tile usual =
        *std::find_if(tiles.begin() + (is_narrow && is_scarce() ? 2 : 0), tiles.end() - 1,
                      [&](const Tile& each) { return bytes(each) <= most_bytes; });
    const Tile tile = choose_tile(usual, tiles, bytes);
    // Two bands of 16 queries a warp halve its reads of shared memory, if registers allow.
    const int bands = tile.rows == 128 && !score_loads_ ? 2 : 1;
    builder_.kernel.threads = tile.rows / 16 / bands * 32;
    builder_.kernel.blocks_per_multiprocessor = score_loads_ ? 1 : 2;
    builder_.set("KeyPart", is_half(dtype_) ? dtype_ : DType::f16);
    builder_.set("ValuePart", is_half(dtype_) ? dtype_ : DType::bf16);
    return set_tiles(tile);
  }

  // Whether a block can find its queries and keys without waiting for the kernel ahead. It may read
  // inputs: a call's first launch waits for all before it, and only its last writes the lengths.
  bool has_settled_places() const {
    const Kernel& kernel = builder_.kernel;
    return std::ranges::all_of(kernel.functions, [&](const Function& function) {
      return function.name == "score" ||
             std::ranges::none_of(function.body, [&](const Instruction& each) {
               return each.parameter >= 0 &&
                      kernel.parameters[each.parameter].kind != Parameter::Kind::input;
             });
    });
  }

  // `parts` are the 64-column pieces of a key and a value together.
  Tile usual_wgmma_tile(int parts) const {
    const int64_t keys = draft_.typical(keys_);
    // Small tiles waste less at the two edges of a narrow window.
    const bool is_narrow = node_.band.low && node_.band.high &&
                           draft_.typical(*node_.band.high - *node_.band.low) < 512;
    if (is_narrow || parts > 4 || keys <= 128) return {64, 64, false, 2};
    // With wide heads, only the shorter tile of keys leaves room for two blocks.
    const int tile_keys = parts > 2 ? 64 : 128;
    if (!is_scarce()) return {128, tile_keys, false, parts > 2 ? 2 : 3};
    // A few blocks are best so large that no two share a multiprocessor. Those that start early
    // would crowd onto the ones that the kernel ahead leaves idle.
    return {64, count_blocks(64) < 2 * draft_.tiles.multiprocessors ? tile_keys : 64, true, 2};
  }

  int wgmma() {
    constexpr int kRegisters = 65536;  // of a multiprocessor
    constexpr int kSharedBytes = 228 << 10;
    const int key_parts = divide_up(depth_, 64);
    const int value_parts = divide_up(columns_, 64);
    const int parts = key_parts + value_parts;
    std::vector<Tile> tiles = {{64, 128, true, 2}, {64, 64, true, 2}};
    for (const int stages : {2, 3}) {
      for (const int keys : {128, 64}) {
        for (const int queries : {128, 64}) tiles.push_back({queries, keys, false, stages});
      }
    }
    const auto ways_of = [](const Tile& each) { return each.ping_pong ? 2 : 1; };
    const Tile tile = choose_tile(usual_wgmma_tile(parts), tiles, [&](const Tile& each) {
      return ways_of(each) *
             ((each.rows * key_parts + each.stages * each.columns * parts) * 128 + 1024);
    });
    for (size_t i = 0; i < operands_.size(); ++i) {
      builder_.pass_tensor_map(
          matrix_map(builder_, operands_[i], kOperandNames[i], i == 0 ? tile.rows : tile.columns),
          0, std::string(kOperandNames[i]) + "_map");
    }
    builder_.set("kStages", tile.stages);
    builder_.set("kWays", ways_of(tile));
    builder_.set("kPlacesAreSettled", has_settled_places());
    Kernel& kernel = builder_.kernel;
    kernel.threads = 2 * tile.rows * ways_of(tile);
    // A thread holds its scores, its sums and about 32 other values.
    const int registers = std::max(tile.columns / 2 + 32 * value_parts + 32, 128);
    const int resident = std::min(kSharedBytes / (kernel.shared_bytes + 1024),
                                  kRegisters / (registers * kernel.threads));
    kernel.blocks_per_multiprocessor = score_loads_ ? 1 : std::max(resident, 1);
    return set_tiles(tile);
  }

 private:
  ProgramDraft& draft_;
  KernelBuilder& builder_;
  const Graph& graph_;
  const Group& group_;
  NodeId id_;
  const Node& node_;
  std::vector<Operand> operands_;
  std::vector<Strided> strided_;
  DType dtype_;
  Size matrices_;
  Size matrix_;
  Size queries_;
  Size sequences_;  // that those queries are packed from
  Size keys_;
  int64_t depth_;
  int64_t columns_;
  bool score_loads_ = false;  // such as a mask, which then takes many registers
};

template <int (AttentionScheduler::*configure)()>
ScheduledKernel schedule_attention(KernelBuilder& builder, const Group& group) {
  return AttentionScheduler(builder, group).run(configure);
}

bool has_heads_of(const Problem& attention, int multiple) {
  return std::gcd(range_of(attention.depth).max, range_of(attention.columns).max) % multiple == 0;
}

bool suits_one_query(const Problem& attention) {
  return attention.rows == 1 && has_heads_of(attention, attention.per_packet()) &&
         std::max(range_of(attention.depth).max, range_of(attention.columns).max) <=
             int64_t{32} * attention.per_packet();
}

constexpr Template plain_attention(Template::Form form) {
  return {.kind = "attention",
          .file = "attention_plain.cuh",
          .function = "attention_plain",
          .form = form,
          .schedule = schedule_attention<&AttentionScheduler::plain>,
          .applies = [](const Problem&) { return true; },
          .operand_alignment = 1,
          .serial_size = "keys",
          .per_round_trip = 8};
}

}  // namespace

std::span<const Template> attention_launches() {
  static constexpr Template kAll[] = {
      {.kind = "attention",
       .file = "attention_one_query.cuh",
       .function = "attention_one_query",
       .schedule = schedule_attention<&AttentionScheduler::one_query>,
       .applies = suits_one_query,
       .operand_alignment = 16,
       .takes_prologue = true},
      {.kind = "attention",
       .file = "attention_wgmma.cuh",
       .function = "attention_wgmma",
       .tier = Tier::wgmma,
       .schedule = schedule_attention<&AttentionScheduler::wgmma>,
       .applies = [](const Problem& it) { return has_heads_of(it, 8) && is_half(it.dtype); },
       .operand_alignment = 16,
       .takes_tensor_maps = true},
      {.kind = "attention",
       .file = "attention_mma.cuh",
       .function = "attention_mma",
       .tier = Tier::mma,
       .schedule = schedule_attention<&AttentionScheduler::mma>,
       .applies =
           [](const Problem& it) {
             return has_heads_of(it, 8) && (is_half(it.dtype) || it.may_split_f32);
           },
       .operand_alignment = 16},
      plain_attention(Template::Form::launch)};
  return kAll;
}

std::span<const Template> attention_stages() {
  static constexpr Template kAll[] = {
      {.kind = "attention",
       .file = "stage_attention.cuh",
       .function = "one_query_stage",
       .form = Template::Form::stage,
       .schedule = schedule_attention<&AttentionScheduler::one_query_stage>,
       .applies = [](const Problem& it) { return suits_one_query(it) && it.reads_cache; },
       .operand_alignment = 16,
       .takes_prologue = true},
      plain_attention(Template::Form::tasks)};
  return kAll;
}

}  // namespace tinyfuse

// Turns an attention's operands, mask and score into the sizes and functions of its kernel.
#include "passes/lower/attention_scheduler.h"

#include <algorithm>
#include <numeric>

#include "passes/graph/graph_passes.h"
#include "passes/lower/function_builder.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

// Logits as a node times a positive constant, which the softmax folds into its exponent.
struct Scaled {
  NodeId node;
  double scale = 1;
};

// It looks through a mask whose values are `known`.
Scaled split_scale(const Graph& graph, NodeId id, const std::map<NodeId, double>& known) {
  const Node& node = graph[id];
  if (is_pointwise(node, Pointwise::where) && known.contains(node.inputs[0]))
    return split_scale(graph, node.inputs[known.at(node.inputs[0]) != 0 ? 1 : 2], known);
  for (int side = 0; side < 2 && is_pointwise(node, Pointwise::add); ++side) {
    if (known.contains(node.inputs[side]) && known.at(node.inputs[side]) == 0)
      return split_scale(graph, node.inputs[1 - side], known);
  }
  if (node.op == Op::cast && node.type.dtype == DType::f32 &&
      is_float(graph[node.inputs[0]].type.dtype))
    return split_scale(graph, node.inputs[0], known);
  const bool divides = is_pointwise(node, Pointwise::div);
  for (int side = divides ? 1 : 0; side < 2 && (divides || is_pointwise(node, Pointwise::mul));
       ++side) {
    const Node& factor = graph[node.inputs[side]];
    const double value = as_double(factor.value);
    if (factor.op != Op::constant || !(value > 1e-6 && value < 1e6)) continue;
    const Scaled inner = split_scale(graph, node.inputs[1 - side], known);
    return {inner.node, divides ? inner.scale / value : inner.scale * value};
  }
  return {id};
}

}  // namespace

AttentionScheduler::AttentionScheduler(KernelBuilder& builder, const Group& group, bool in_tiles)
    : draft_(builder.draft),
      builder_(builder),
      graph_(builder_.graph),
      group_(group),
      id_(group.members[0]),
      node_(graph_[id_]),
      operands_(operands_of(graph_, id_)),
      dtype_(graph_[operands_[0].node].type.dtype),
      stored_(graph_[operands_[1].node].type.dtype),
      matrices_(element_count(operands_[0].batch_shape(graph_))),
      matrix_(Size::index(variable::kMatrix, matrices_)),
      queries_(operands_[0].rows(graph_)),
      sequences_(operands_[0].is_ragged(graph_) ? operands_[0].sequences.value_or(1) : 1),
      keys_(graph_[node_.inputs[0]].shape().back()),
      depth_(draft_.typical(operands_[0].columns(graph_))),
      columns_(draft_.typical(operands_[2].columns(graph_))) {
  add_operands();
  if (reads_cache()) add_pages();
  if (sequences_ != 1) add_offsets();
  add_mask();
  add_score(in_tiles && !is_packed(node_) && !reads_cache());
  add_log_sums();
}

const char* AttentionScheduler::name_of_operand(size_t operand) const {
  if (operand < 2) return operand == 0 ? "query" : "key";
  return operand == 2 && !is_forward() ? "incoming" : "value";
}

Tile AttentionScheduler::choose_tile(const Tile& usual, std::vector<Tile> tiles,
                                     const std::function<int(const Tile&)>& bytes) {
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

void AttentionScheduler::set_heads_together(const Size& rows) {
  const int64_t rows_in_l2 =
      draft_.target.card().costs.l2_for_keys / ((depth_ + columns_) * size_of(stored_));
  // Worked out in the kernel, this leads ptxas to a main loop that is 8% slower on the mma tier.
  const Size heads = max(min(floor_div(rows_in_l2, max(rows, 1)), 128), 1);
  builder_.set_size("heads_together", builder_.from_host("$heads_in_l2", heads));
}

int AttentionScheduler::set_plain_loads() {
  const bool is_aligned =
      depth_ % 4 == 0 && columns_ % 4 == 0 &&
      std::ranges::all_of(strided_, [](const Strided& rows) { return rows.is_aligned(4); });
  builder_.set("kLoadWidth", is_aligned ? 4 : 1);
  return divide_up(std::max(depth_, columns_), 64) * 64 + 4;
}

Index AttentionScheduler::pair_index(NodeId id) const {
  return operands_[0].of(id).index(graph_, matrix_, Size::index(variable::kQuery, queries_),
                                   Size::index(variable::kKey, keys_));
}

ScheduledKernel AttentionScheduler::finish(int width) {
  Function epilogue = build_epilogue(builder_, group_, operands_[0].of(id_));
  epilogue.approximate = false;
  const Size columns = node_.shape().back();
  add_epilogue(builder_, std::move(epilogue), group_, columns, width);
  const int64_t products =
      depth_ + (is_forward() || node_.gradient == Gradient::values ? 0 : columns_);
  builder_.launch.flops =
      builder_.launch.flops + matrices_ * twice_the_pairs() * (products + columns);
  return builder_.finish(
      node_.name, fmt::format("queries {}, keys {}", to_string(graph_[operands_[0].node].type),
                              to_string(graph_[operands_[1].node].type)));
}

// Twice the number of query-key pairs that the mask's band keeps. With a cache, the queries are
// taken to be the last of the keys.
Size AttentionScheduler::twice_the_pairs() const {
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

void AttentionScheduler::add_operands() {
  builder_.set("Operand", dtype_);
  builder_.set("Stored", stored_);
  builder_.set_size("matrices", matrices_);
  builder_.set_size("queries", queries_);
  builder_.set_size("keys", keys_);
  builder_.set_size("depth", depth_);
  builder_.set_size("columns", columns_);
  for (size_t i = 0; i < operands_.size(); ++i) {
    strided_.push_back(draft_.choices.places.at(operands_[i]));
    if (i > 0 || !has_prologue()) pass_rows(builder_, operands_[i], name_of_operand(i));
  }
}

void AttentionScheduler::add_pages() {
  builder_.set("kPageKeys", static_cast<int>(step::kPageTokens));
  builder_.set("kKeyPageRows", static_cast<int>(strided_[1].page_rows));
  builder_.set("kValuePageRows", static_cast<int>(strided_[2].page_rows));
  FunctionBuilder page(builder_, "page_of", Function::Form::scalar,
                       {variable::kMatrix, variable::kKey},
                       matrices_ * ceil_div(keys_, step::kPageTokens));
  const Index at = operands_[1].index(graph_, matrix_, Size::index(variable::kKey, keys_), 0);
  builder_.kernel.functions.push_back(page.finish_with(page.element(pages_of(1), at)));
}

void AttentionScheduler::add_offsets() {
  builder_.set("kHeads", static_cast<int>(draft_.typical(floor_div(matrices_, sequences_))));
  builder_.set_size("sequences", sequences_);
  FunctionBuilder offset(builder_, "first_query", Function::Form::scalar, {variable::kRow},
                         sequences_ + 1);
  builder_.kernel.functions.push_back(offset.finish_with(
      offset.element(node_.inputs.back(), {Size::index(variable::kRow, sequences_ + 1)})));
}

void AttentionScheduler::add_mask() {
  const Size position = Size::index(variable::kPosition, queries_ + keys_);
  builder_.set_size("keys_begin", node_.band.low ? position + *node_.band.low : 0,
                    {variable::kPosition});
  builder_.set_size("keys_end", node_.band.high ? position + *node_.band.high + 1 : keys_,
                    {variable::kPosition});
  if (!is_forward()) return;
  builder_.set("kZeroIfMasked", node_.zero_if_masked);
  FunctionBuilder first(builder_, "first_position", Function::Form::scalar, {variable::kMatrix},
                        matrices_);
  Index head = unflatten(matrix_, operands_[0].batch_shape(graph_));
  if (is_packed(node_)) head.resize(1);
  builder_.kernel.functions.push_back(first.finish_with(
      reads_cache() ? first.element(node_.inputs[2], head) : first.index_value(0, DType::i32)));
}

void AttentionScheduler::add_score(bool in_tiles) {
  const auto padding = in_tiles ? find_padding_mask(graph_, id_) : std::nullopt;
  const Scaled logits =
      split_scale(graph_, node_.inputs[0], padding.value_or(PaddingMask()).where_kept);
  for (const NodeId id : chain_of(graph_, node_.inputs[0])) {
    if (id > logits.node && is_elementwise(graph_[id])) builder_.carries_out(id);  // as kScale
  }
  builder_.set("kScale", static_cast<float>(logits.scale));
  if (node_.mask_fill) builder_.set("kLeastTop", static_cast<float>(node_.least_top()));
  builder_.set("kScoreIsProduct", graph_[logits.node].op == Op::scores);
  FunctionBuilder score(builder_, "score", Function::Form::scalar,
                        {variable::kMatrix, variable::kQuery, variable::kKey},
                        floor_div(matrices_, sequences_) * queries_ * keys_);
  const Index at = pair_index(logits.node);
  if (padding) {
    score.assume(padding->node, padding->of_kept_keys);
    FunctionBuilder keeps(builder_, "keeps", Function::Form::scalar,
                          {variable::kMatrix, variable::kKey}, matrices_ * keys_);
    Function mask = keeps.finish_with(keeps.element(padding->node, at));
    if (!padding->of_kept_keys) {
      Instruction result = mask.body.back();
      mask.body.back().code = Opcode::pointwise;
      mask.body.back().function = Pointwise::logical_not;
      result.operands = {static_cast<ValueId>(mask.body.size()) - 1};
      mask.body.push_back(result);
    }
    builder_.kernel.functions.push_back(std::move(mask));
  }
  builder_.kernel.functions.push_back(score.finish_with(score.element(logits.node, at)));
  if (in_tiles && is_forward()) add_bias(builder_.kernel.functions.back());
  score_loads_ = std::ranges::count(builder_.kernel.functions.back().body, Opcode::load,
                                    &Instruction::code) > 0;
}

// Adds a copy of the score that is handed what its widest load of whole packets of keys would read.
void AttentionScheduler::add_bias(Function score) {
  const auto dependencies = dependencies_of(score.body);
  const auto start_of = [](const Instruction& load) {
    return substitute(load.index, {{variable::kKey, 0}});
  };
  const auto bytes_of = [&](ValueId id) {
    const Instruction& load = score.body[id];
    const int per_packet = 16 / size_of(load.dtype);
    const bool fits = load.code == Opcode::load && load.guard.empty() && dependencies[id].empty() &&
                      per_packet >= 4 && stride_of(load.index, variable::kKey) == Size(1) &&
                      provably_multiple(start_of(load), per_packet) &&
                      provably_multiple(keys_, per_packet);
    return fits ? size_of(load.dtype) * (depends_on(load.index, variable::kQuery) ? 16 : 1) : 0;
  };
  ValueId best = 0;
  for (ValueId id = 0; id < score.body.size(); ++id)
    best = bytes_of(id) > bytes_of(best) ? id : best;
  if (bytes_of(best) == 0) return;
  Instruction& load = score.body[best];
  bias_ = load.parameter;
  bias_rows_ = depends_on(load.index, variable::kQuery) ? 16 : 1;
  builder_.set("kBiasRows", bias_rows_);
  builder_.set_size("bias_start", start_of(load), {variable::kMatrix, variable::kQuery});
  load = {.code = Opcode::kept, .dtype = load.dtype, .name = load.name};
  score.name = "biased_score";
  builder_.kernel.functions.push_back(std::move(score));
}

void AttentionScheduler::add_log_sums() {
  for (const NodeId id : nodes_of(graph_, Op::log_sum_exp)) {
    if (graph_[id].inputs[0] != id_) continue;
    FunctionBuilder keep(builder_, "keep_log_sum", Function::Form::effect,
                         {variable::kMatrix, variable::kQuery}, matrices_ * queries_);
    Index row = pair_index(node_.inputs[0]);
    row.pop_back();
    keep.compute_group(draft_.fusion.groups[draft_.fusion.group_of[id]], row);
    builder_.kernel.functions.push_back(keep.finish());
  }
}

int AttentionScheduler::bias_bytes(const Tile& tile) const {
  if (bias_ < 0) return 0;
  const int row_bytes = tile.columns * size_of(builder_.kernel.parameters[bias_].dtype) + 16;
  return tile.rows / 16 * bias_rows_ * row_bytes;
}

void AttentionScheduler::pass_bias() {
  if (bias_ < 0) return;
  const int buffer = std::get<BufferArgument>(builder_.launch.arguments[bias_]).buffer;
  builder_.pass_buffer(buffer, false, 0, "bias_rows");
}

bool has_whole_packets(const Problem& it) { return has_heads_of(it, std::max(it.per_packet(), 8)); }

bool has_heads_of(const Problem& attention, int multiple) {
  return std::gcd(range_of(attention.depth).max, range_of(attention.columns).max) % multiple == 0;
}

}  // namespace tinyfuse

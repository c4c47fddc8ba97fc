// Describes and schedules the attention of a few queries, as a launch and as a stage.
#include <algorithm>
#include <bit>

#include "passes/lower/attention_scheduler.h"
#include "passes/lower/function_builder.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr int kMostChained = 8;         // new keys of a row, which the first warp must hold
constexpr const char* kBack = "$back";  // how far a new key lies before the newest
constexpr int kMostSlots = 8;           // queries in a block: a row each of a tensor-core operand

class FewQueriesScheduler : public AttentionScheduler {
 public:
  using AttentionScheduler::AttentionScheduler;

  ScheduledKernel as_launch() {
    // Small blocks leave room for the kernels on either side, which load their weights meanwhile.
    const int threads = groups() >= kTypicalMultiprocessors ? 128 : 256;
    const int64_t blocks = kTypicalMultiprocessors * 256 / threads;
    // A split that a row does not need still starts a block.
    constexpr int64_t kMostBlocks = 16384;
    const int partials = split_keys(threads, blocks / groups(), kMostBlocks / groups());
    // Memory has time for a second round while the kernels ahead run, and L2 room for so many.
    builder_.set("kPrefetches", groups() <= 4 * blocks);
    // As many small blocks as their registers allow.
    const int resident = widest() <= 64 && !widens() ? 4 : widest() <= 128 ? 3 : 2;
    builder_.kernel.blocks_per_multiprocessor = threads == 128 ? resident : 1;
    // A program's attentions run in turn, so those of one shape share their arrival counters.
    const Buffer tickets{
        "$tickets" + to_string(matrices_), Storage::tickets, {DType::i32, {matrices_}}};
    builder_.pass_buffer(partials, true, 0, "partials");
    builder_.pass_buffer(draft_.add_buffer(tickets), true, 0, "tickets");
    // In a decode step only the newest cache row changes, so the others can be loaded early.
    builder_.set("kLoadsEarly", reads_cache() && draft_.program.role == Role::decode &&
                                    draft_.target.dependent_launch());
    return finish_with_prologues();
  }

  ScheduledKernel as_stage() {
    const int64_t of_row = groups() / draft_.typical(step_rows());
    // A stage deals its tasks out by rows, so it splits keys only if a row's heads are neighbours.
    const bool may_split = step_rows() == 1 || has_heads_by_row();
    const int partials = split_keys(kStageThreads, kTypicalMultiprocessors / groups(),
                                    may_split ? kTypicalMultiprocessors / of_row : 1);
    builder_.set("kRowGroups", static_cast<int>(of_row));
    if (!has_prologue()) pass_newest(1);
    pass_newest(2);
    builder_.pass_buffer(partials, true, 0, "partials");
    return finish_with_prologues();
  }

 private:
  int64_t widest() const { return std::max(depth_, columns_); }
  int64_t groups() const {
    return std::max<int64_t>(draft_.typical(matrices_) / heads_together_, 1);
  }

  // The row of the batch whose pages a matrix reads.
  Size row_of(size_t operand, const Size& matrix) const {
    return apply_map(graph_[pages_of(operand)].map.front(),
                     operands_[operand].index(graph_, matrix, 0, 0));
  }

  Size step_rows() const { return graph_[graph_[pages_of(1)].inputs[0]].shape().front(); }
  int64_t heads_of_row() const { return draft_.typical(matrices_) / draft_.typical(step_rows()); }
  bool has_heads_by_row() const { return row_of(1, matrix_) == floor_div(matrix_, heads_of_row()); }

  // Whether it can follow step::kChained. Only steps of a few rows check guesses.
  bool can_chain() const {
    if (!tensor_cores_ || !reads_cache() || draft_.program.role != Role::decode) return false;
    const int64_t rows = range_of(step_rows()).max;
    return rows > 1 && rows <= kMostChained && node_.band.high == Size(0) && has_heads_by_row();
  }

  void add_chains() {
    builder_.set("kRowHeads", static_cast<int>(heads_of_row()));
    builder_.set("kMostNew", most_new_);
    FunctionBuilder chained(builder_, "earlier_rows", Function::Form::scalar, {variable::kMatrix},
                            matrices_);
    const int buffer =
        draft_.add_buffer({step::kChained, Storage::input, {DType::i32, {step_rows()}}});
    builder_.kernel.functions.push_back(
        chained.finish_with(chained.load_buffer(buffer, row_of(1, matrix_))));
  }

  // The most neighbouring heads that share their keys and values, and that fit in a block's slots.
  int count_heads_together() const {
    for (int heads = tensor_cores_ ? kMostSlots / most_queries_ : 1; heads > 1; --heads) {
      // A stage leaves most of shared memory to the weights.
      const int64_t sums = kStageThreads / 32 * heads * columns_ * 4;
      if (builder_.is_stage() && sums > draft_.target.max_shared_bytes() / 3) continue;
      if (!provably_multiple(matrices_, heads)) continue;
      const Size matrix = Size::index("$group", floor_div(matrices_, heads)) * heads +
                          Size::index("$member", heads);
      Index places =
          substitute(Index{strided_[1].start, strided_[2].start}, {{variable::kMatrix, matrix}});
      if (reads_cache()) places.push_back(row_of(1, matrix));
      if (!depends_on(places, "$member")) return heads;
    }
    return 1;
  }

  // Sets the constants of query_keys.cuh. A thread holds 128 bytes of keys, and as many of values.
  void set_round(int threads) {
    const int lanes = static_cast<int>(std::bit_ceil<uint64_t>(widest() * size_of(dtype_) / 16));
    round_ = 8 * threads / (tensor_cores_ ? std::max(lanes, 8) : lanes);
    if (widens()) round_ *= 2;
    builder_.set("kTensorCores", tensor_cores_);
    if (!tensor_cores_) builder_.set("kLanes", lanes);
    builder_.set("kRound", round_);
    if (tensor_cores_) builder_.kernel.tier = Tier::mma;
  }

  // Sets the constants of key_splits.cuh. Returns the buffer of the splits' partial results.
  int split_keys(int threads, int64_t to_fill, int64_t at_most) {
    constexpr int64_t kMostSplits = 64;
    // In rounds. The rows of a cache differ in length, which shorter splits even out.
    const int long_split = reads_cache() ? 8 : 32;
    set_round(threads);
    Size keys = keys_;
    if (node_.band.low && node_.band.high)
      keys = min(keys, *node_.band.high - *node_.band.low + most_queries_);
    const Size rounds = max(ceil_div(keys, round_), 1);
    const int64_t cap =
        std::clamp<int64_t>(std::min(at_most, range_of(rounds).max), 1, kMostSplits);
    const int64_t fill = std::clamp<int64_t>(to_fill, 1, cap);
    const Size most = min(min(fill * ceil_div(rounds, fill * long_split), rounds), cap);
    const int64_t splits = range_of(most).max;
    const int slots = heads_together_ * most_queries_;
    builder_.set("kGroup", heads_together_);
    builder_.set("kQueries", most_queries_);
    builder_.set("kFillSplits", static_cast<int>(fill));
    builder_.set("kLongSplit", long_split);
    builder_.set("kSplits", static_cast<int>(splits));
    builder_.set_size("most_splits", builder_.from_host("$most_splits", most));
    builder_.kernel.threads = threads;
    builder_.kernel.shared_bytes = static_cast<int>(
        threads / 32 * slots * 4 * (columns_ + 2) +
        (heads_together_ + (has_prologue() ? most_new_ : 1)) * depth_ * size_of(dtype_));
    builder_.kernel.schedule = slots == 1 ? "one query" : fmt::format("{} queries a block", slots);
    if (splits > 1) builder_.kernel.schedule += fmt::format(", split up to {} ways", splits);
    builder_.launch.blocks = floor_div(matrices_, heads_together_) * most;
    return draft_.add_buffer({"partials",
                              Storage::arena,
                              {DType::f32, {matrices_ * most_queries_, most, columns_ + 2}}});
  }

  // A stage gets this step's new key or value through the exchange, not through the cache.
  void pass_newest(size_t operand) {
    const NodeId cache = strided_[operand].source;
    TensorType type = graph_[cache].type;
    const Node& pages = graph_[pages_of(operand)];
    type.shape.front() = graph_[pages.inputs[0]].shape().front();
    type.shape.end()[-2] = 1;
    const Size row = row_of(operand, matrix_);
    const Strided& place = strided_[operand];
    builder_.set_size(
        fmt::format("new_{}_start", name_of_operand(operand)),
        floor_div(row * place.page_rows * place.row_stride + place.start, step::kPageTokens),
        {variable::kMatrix});
    const std::string name = fmt::format("new_{}s", name_of_operand(operand));
    if (!draft_.newest.contains(cache))
      draft_.newest[cache] = draft_.add_buffer({name, Storage::arena, type});
    builder_.pass_buffer(draft_.newest[cache], false, 0, name);
  }

  // Adds `make_query` or `make_key`, in which a warp computes a head's row into shared memory. Of
  // the heads that share a key, the first writes it to the cache, but not for a later row's sake.
  void add_prologue(size_t operand, const Group& rows) {
    std::vector<std::string> variables = {variable::kMatrix};
    std::vector<Size> is_first;
    if (operand > 0 && most_new_ > 1) {
      variables.emplace_back(kBack);
      is_first.push_back(0 - Size::index(kBack, most_new_));
    }
    FunctionBuilder make(builder_, fmt::format("make_{}", name_of_operand(operand)),
                         Function::Form::row, variables, element_count(rows.domain));
    const Shape heads = operands_[0].batch_shape(graph_);
    Index at = operands_[0].index(graph_, matrix_, 0, Size::index(variable::kColumn, depth_));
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
  }

  ScheduledKernel finish_with_prologues() {
    if (most_new_ > 1) add_chains();
    if (has_prologue()) {
      builder_.set("kHasPrologue", true);
      add_prologue(0, draft_.fusion.groups[group_.prologue]);
      add_prologue(1, draft_.fusion.groups[group_.key_prologue]);
    }
    return finish(2);
  }

  const bool tensor_cores_ = has_tensor_cores(draft_.target, dtype_);
  const int most_queries_ = static_cast<int>(range_of(queries_).max);
  const int heads_together_ = count_heads_together();
  const int most_new_ = can_chain() ? static_cast<int>(range_of(step_rows()).max) : 1;
  int round_ = 0;  // keys
};

bool has_few_queries(const Problem& it) {
  const Range queries = range_of(it.rows);
  return queries.min >= 1 && !it.keeps_log_sums &&
         queries.max <= (has_tensor_cores(it.target, it.dtype) ? kMostSlots : 1) &&
         has_heads_of(it, it.per_packet()) &&
         std::max(range_of(it.depth).max, range_of(it.columns).max) <=
             int64_t{32} * it.per_packet();
}

}  // namespace

const Template kFewQueries{
    .kind = "attention",
    .file = "attention_few_queries.cuh",
    .function = "attention_few_queries",
    .schedule = [](KernelBuilder& builder,
                   const Group& group) { return FewQueriesScheduler(builder, group).as_launch(); },
    .applies = has_few_queries,
    .operand_alignment = 16,
    .takes_prologue = true};

const Template kFewQueriesStage{
    .kind = "attention",
    .file = "stage_attention.cuh",
    .function = "few_queries_stage",
    .form = Template::Form::stage,
    .schedule = [](KernelBuilder& builder,
                   const Group& group) { return FewQueriesScheduler(builder, group).as_stage(); },
    .applies = [](const Problem& it) { return has_few_queries(it) && it.reads_cache; },
    .operand_alignment = 16,
    .takes_prologue = true};

}  // namespace tinyfuse

// Builds what every attention template asks of its struct: operands, pages, the mask and the score.
#pragma once

#include <functional>

#include "passes/lower/schedule.h"

namespace tinyfuse {

class AttentionScheduler {
 public:
  // With `in_tiles`, the template reads masks and biases as attention/masks.cuh does.
  AttentionScheduler(KernelBuilder& builder, const Group& group, bool in_tiles = false);

  // Once a template's constants are set. Its epilogue takes `width` columns at once.
  ScheduledKernel finish(int width);

 protected:
  static constexpr int kAllRegisters = 65536;  // of a Hopper multiprocessor
  static constexpr int kAllSharedBytes = 228 << 10;

  const char* name_of_operand(size_t operand) const;
  bool is_forward() const { return node_.op == Op::attention; }
  bool has_prologue() const { return group_.prologue >= 0; }
  bool reads_cache() const {
    return is_forward() && node_.inputs.size() > 2 && !operands_[1].sequences;
  }
  bool widens() const { return stored_ != dtype_; }
  // The view of the page tables by which an operand is gathered from its cache.
  NodeId pages_of(size_t operand) const { return graph_[operands_[operand].node].inputs[1]; }

  ProgramDraft& draft_;
  KernelBuilder& builder_;
  const Graph& graph_;
  const Group& group_;
  NodeId id_;
  const Node& node_;
  std::vector<Operand> operands_;
  std::vector<Strided> strided_;
  DType dtype_;
  DType stored_;  // of keys and values
  Size matrices_;
  Size matrix_;
  Size queries_;
  Size sequences_;  // that those queries are packed from
  Size keys_;
  int64_t depth_;
  int64_t columns_;
  bool score_loads_ = false;  // such as a mask, which then takes many registers

  // Chooses among the tiles that fit, with `usual` as the default, and sets the shared memory.
  Tile choose_tile(const Tile& usual, std::vector<Tile> tiles,
                   const std::function<int(const Tile&)>& bytes);
  // Sets `heads_together` for attention/query_band.cuh, where each head walks so many `rows`.
  void set_heads_together(const Size& rows);
  // Sets the width of the loads of attention_plain.cuh. Gives the floats in a row of its tiles.
  int set_plain_loads();
  // The element of a node of [..., queries, keys], in the variables that a score has.
  Index pair_index(NodeId id) const;

  // The bytes of shared memory that a tile takes for its bias.
  int bias_bytes(const Tile& tile) const;
  // After the template's other arguments.
  void pass_bias();

 private:
  Size twice_the_pairs() const;
  void add_operands();
  void add_pages();
  void add_offsets();
  void add_mask();
  void add_score(bool in_tiles);
  void add_bias(Function score);
  void add_log_sums();

  int bias_ = -1;  // the parameter that it is read from
  int bias_rows_ = 0;
};

extern const Template kFewQueries, kFewQueriesStage;

// Whether the sizes of a key and of a value are both multiples of this.
bool has_heads_of(const Problem& attention, int multiple);
// Tensor cores take eight values at once, and a copy 16 bytes.
bool has_whole_packets(const Problem& it);

}  // namespace tinyfuse

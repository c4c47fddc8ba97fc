// Describes a kernel template: when it applies, how it is scheduled, and what it costs.
// passes/lower/schedule_*.cpp define one for each template, and one for its form as a stage.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ir/bind.h"
#include "ir/encoding.h"
#include "ir/plan/kernel.h"

namespace tinyfuse {

class KernelBuilder;
struct Group;
struct ScheduledKernel;

// A matmul or an attention, as a template judges it.
struct Problem {
  const Target& target;
  const Bindings& typical;
  DType dtype;
  Size rows;                          // for attention, the queries
  Size depth;                         // K, the inner dimension; for attention, the size of a key
  Size columns;                       // for attention, the size of a value
  bool multiplies_by_weight = false;  // whose layout suits a matmul of few rows
  std::optional<WeightEncoding> encoding;  // of that weight, or of keys and values
  bool reads_cache = false;                // as its keys and values
  bool is_in_model = false;                // where an attention's rounding may be magnified
  bool are_transposed = false;  // both operands of a matmul, so that K need not be aligned
  Size matrices = 1;            // of a matmul
  bool keeps_log_sums = false;  // an attention, for its backward pass

  // Whether K is whole packets of so many, and not empty.
  bool has_packets_of(int elements) const {
    return provably_multiple(depth, elements) && provably_le(1, depth);
  }
  int per_packet() const { return encoding ? encoding->per_packet() : 16 / size_of(dtype); }
};

struct Template {
  enum class Form {
    launch,  // a kernel of its own
    tasks,   // the same code as a stage of the persistent kernel, whose blocks loop over its tasks
    stage,   // a stage with a function of its own
  };

  std::string_view kind;      // as KernelCode::kind
  std::string_view file;      // in codegen/kernels
  std::string_view function;  // that the generated struct is handed to
  Form form = Form::launch;
  Tier tier = Tier::plain;

  // The rest is for the templates of a group of nodes, and from here on for matmuls and attention.
  ScheduledKernel (*schedule)(KernelBuilder& builder, const Group& group) = nullptr;
  bool (*applies)(const Problem& problem) = nullptr;
  // It reads its operands from memory, in rows that are aligned to so many bytes. With 0, it calls
  // generated functions for them.
  int operand_alignment = 0;
  bool takes_tensor_maps = false;  // of those operands, whose strides must then nest
  bool shifts_columns = false;     // in those maps, to where each matrix starts
  bool takes_f32_parts = false;    // of those operands, and not their values
  bool takes_stacks = false;       // as its right operand, with a map for each matrix
  bool takes_prologue = false;     // each block can compute its rows, or its query and key
  bool streams_weights = false;    // through the persistent kernel's ring
  // For a template that was not made for decode: it costs an L2 round trip for each
  // `per_round_trip` of the size with this name.
  std::string_view serial_size = {};
  int per_round_trip = 0;

  bool is_stage() const { return form != Form::launch; }
};

// The templates that a program is made of. Of a list, the first that applies is taken.
struct TemplateSet {
  std::span<const Template> matmuls;
  std::span<const Template> attentions;
  std::span<const Template> attentions_backward;
  const Template& map;
  const Template& rows;
  const Template& sample;
};

}  // namespace tinyfuse

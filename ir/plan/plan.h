// Defines the plan that the compiler hands to the runtime: kernels, and programs that launch them.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/bind.h"
#include "ir/graph.h"
#include "ir/plan/target.h"

namespace tinyfuse {

// Every buffer starts on a multiple of this many bytes.
inline constexpr int64_t kBufferAlignment = 256;

// A symbol that the runtime binds to the card's number of multiprocessors.
inline constexpr const char* kMultiprocessors = "$multiprocessors";

enum class Storage {
  input,   // the caller's, by name
  output,  // the caller's, by name
  weight,  // the weight graph's output of this name
  state,   // starts as zeros, and keeps its values as it grows; programs share it by name
  arena,   // lasts within one call, at `offset` in the arena
  // Counters, which start as zeros, and which each launch leaves ready for the next. Programs share
  // them by name.
  tickets,
  // Two i32, zero until a kernel sets the first on meeting a position out of range, or the second
  // on giving up a wait. A forward program then ends by making its float outputs NaN.
  fault,
  // Passes between the stages of a persistent kernel as tagged words, at `offset` in the exchange.
  // See codegen/kernels/persistent/exchange.cuh.
  exchange,
};

std::string_view name_of(Storage storage);

struct Buffer {
  std::string name;
  Storage storage = Storage::arena;
  TensorType type;
  Size offset;       // bytes into the arena or the exchange
  NodeId node = -1;  // the value that it holds in its program's graph, if any; not saved
  int per_word = 1;  // elements in each 64-bit word of an exchanged buffer
  int donor = -1;    // an input whose memory it has in place of the arena's; not saved
};

struct BufferArgument {
  int buffer;
};

struct SizeArgument {
  Size value;
  bool wide;  // passed in 64 bits rather than 32
};

// A tiled TMA descriptor over a buffer of a 16-bit type, with the 128-byte swizzle, that reads
// zeros out of bounds. Axes run innermost first, and their strides nest: each is a multiple of the
// one before it, and spans that whole axis. The runtime raises an extent of 0 to 1.
struct TensorMapArgument {
  int buffer;
  std::vector<Size> extents;
  std::vector<Size> byte_strides;  // of every axis but the first
  std::vector<int> box;
  Size byte_offset;  // of its first element, in the buffer
};

using Argument = std::variant<BufferArgument, SizeArgument, TensorMapArgument>;

// A named value of the source graph, or one that a pass added, such as a write to the cache.
struct ComputedNode {
  std::string name;
  std::vector<std::string> ops;    // those of its ops that the launch carries out
  std::string formula;             // such as "gelu(mlp.up)", with no layer numbers
  std::vector<std::string> reads;  // the names of other such values, looking through views
  bool is_shared = false;          // another launch computes a part of it, or all of it again
};

std::string to_string(const ComputedNode& node);  // "name = formula", with no layer numbers

// One launch of a kernel, on a one-dimensional grid. With no blocks it is left out.
struct Launch {
  int kernel = 0;
  std::vector<Argument> arguments;
  Size blocks;
  std::vector<int> writes;  // buffers

  std::string name;              // from the graph, such as "h.3.mlp.up"
  std::vector<std::string> ops;  // the source graph's ops that it carries out
  Size bytes;                    // predicted: each tensor read or written once
  Size flops;

  // For readers, and not saved.
  std::string operands;  // their types and shapes
  std::vector<ComputedNode> nodes;
  std::string boundary;            // a sentence on why it is not part of the kernel before it
  std::vector<std::string> notes;  // sentences on what is not plain from its nodes

  // One step of a persistent kernel. Each stage's `kernel` is one of that kernel's bodies.
  std::vector<Launch> stages;
};

// The buffers that a launch reads or writes, apart from those of its stages.
std::vector<int> buffers_of(const Launch& launch);

// What the runtime and `explain` know of a kernel.
struct KernelCode {
  std::string name;      // of its __global__ function; unique in the plan
  std::string kind;      // such as map, rows, scan, matmul, attention, sample or persistent
  std::string schedule;  // the template and its tile, in a few words
  Tier tier = Tier::plain;
  int threads = 0;
  int shared_bytes = 0;
  bool prefers_l1 = false;         // as in Kernel
  std::string source;              // a whole translation unit
  std::vector<KernelCode> bodies;  // of a persistent kernel's stages, which have no source
};

// The kind of kernel that makes outputs NaN after a position was out of range.
inline constexpr const char* kPoisonKind = "poison";

// The kind that copies an input to the output that a scatter then updates, and takes those two as
// its first arguments. A caller may give them the same memory, and it is then left out.
inline constexpr const char* kCopyKind = "copy";

// What a compiled kernel takes of each thread.
struct KernelUsage {
  int registers = 0;
  int spill_bytes = 0;  // that it stores to local memory for want of registers
};

// A piece of CUDA to read: a template, or what was generated for one kernel or one stage's body.
struct Listing {
  std::string name;           // of the file, or as in KernelCode
  std::string template_file;  // that a kernel or a body is handed to; empty for a template
  std::string text;
};

enum class Role {
  forward,  // the graph as it is written
  prefill,  // appends tokens to the KV cache, and samples the one after them
  decode,   // the same, for one token a row
  score,    // how likely given tokens are after the last few of its ids
  encode,   // the graph's task, for packed texts; see texts.h
};

inline bool samples(Role role) { return role == Role::prefill || role == Role::decode; }

// How a decode step runs.
enum class DecodeMode {
  automatic,  // whichever is predicted to be faster; no program has this
  launches,   // a kernel for each stage
  // One cooperative launch for any number of steps. After its own arguments it takes the exchange,
  // the table of its stages, the number of steps, and memory for their times or null.
  persistent,
};

// Where the target has dependent launch, every launch but a program's first uses it. The first
// waits for all earlier work, so inputs and the cache rows of earlier calls are settled throughout.
struct Program {
  std::string name;
  Role role = Role::forward;
  std::vector<Size> conditions;  // it handles sizes that make none of these negative
  Bindings typical;              // the sizes that it is tuned for; binds every symbol
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  Size arena_bytes;
  Size exchange_bytes;  // The first kBufferAlignment are the kernel's own, and outlast a launch.
  DecodeMode schedule = DecodeMode::launches;
  std::string
      reason;  // for the user: why a decode step has its schedule, or texts go one at a time
  int64_t predicted_microseconds = 0;  // of a decode step with a full context
};

std::string to_string(const Program& program);  // its buffers, and the launches that use them

struct LanguageModel {
  std::string input;  // the graph's name for its token ids
  int64_t vocabulary = 0;
  int64_t capacity = 0;   // tokens in a context
  int64_t max_batch = 0;  // rows in a step
  // Empty if the plan has prefill and decode programs. Otherwise it names the op in their way.
  std::string cache_obstacle;
  std::string nan_causes;   // sentences on why its logits may be NaN, and the way out
  bool packs_rows = false;  // so that a prefill or a score takes rows of different lengths
  int64_t page_bytes = 0;   // of one page of the cache, in all layers
  int64_t max_pages = 0;    // that its kernels can address
  // Layers with a sliding window have a pool of their own. Their queries see at most `window` keys.
  int64_t window = 0;
  int64_t window_page_bytes = 0;  // their part of page_bytes

  bool has_cache() const { return cache_obstacle.empty(); }
};

struct Plan {
  Target target;
  std::optional<DType> dtype;    // of weights, matmul operands and the cache, if it was set
  std::optional<Code> quantize;  // for matmul weights, but not a language model's head
  DecodeMode schedule = DecodeMode::automatic;  // that decode steps take, where they have it
  std::vector<Declared> inputs;
  std::vector<Requirement> requirements;
  std::optional<LanguageModel> language_model;
  Graph weights;  // from the source graph's weight nodes to the programs' weight buffers
  std::vector<KernelCode> kernels;
  std::vector<Program> programs;   // of those with a role, the first that handles a size is used
  std::vector<std::string> notes;  // for the user: each attention that nearly matched, and why not
};

}  // namespace tinyfuse

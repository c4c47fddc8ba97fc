// Defines fused kernels, as the passes build them and codegen prints them.
//
// A kernel is a template from codegen/kernels/ and the things that the template asks for:
// constants, sizes, and small functions. A function's body is a list of scalar instructions.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "ir/plan/target.h"

namespace tinyfuse {

// A name for readers. It takes no part in comparison, so that equal layers make equal kernels.
struct Label {
  std::string text;
  bool operator==(const Label& /*other*/) const { return true; }
};

// Likewise, lines that say what a kernel computes.
struct Description : std::vector<std::string> {
  bool operator==(const Description& /*other*/) const { return true; }
};

// A constant as it is printed: NaN equals NaN, and 0 differs from -0.
struct Literal : Scalar {
  bool operator==(const Literal& other) const;
};

// The variables that templates pass to functions.
namespace variable {
inline constexpr const char* kElement = "$element";
inline constexpr const char* kMatrix = "$matrix";  // one of a batch; for attention, a head
inline constexpr const char* kRow = "$row";
inline constexpr const char* kColumn = "$column";
inline constexpr const char* kDepth = "$k";
inline constexpr const char* kQuery = "$query";
inline constexpr const char* kKey = "$key";
inline constexpr const char* kPosition = "$position";
inline constexpr const char* kPart = "$part";  // of a row, whose columns are reduced together
inline constexpr const char* kInside =
    "$inside";                                 // 0 if the row only stands in for one past the edge
inline constexpr const char* kStep = "$step";  // which of a thread's vectors in a row
inline constexpr const char* kLane = "$lane";  // within a vector
}  // namespace variable

enum class Opcode {
  constant,   // `value`
  index,      // `index` as a number
  argument,   // what the template passes: a sum, a query's product with a key, or a log-sum-exp
  load,       // parameter[index]; where its guard fails, any operand, which is a load too
  lookup,     // makes its operand the variable `defines`, a position below `index`
  pointwise,  // `function` of its operands
  cast,
  reduce,  // `reduction` of its operand over the row's columns
  store,   // parameter[index] = its operand
  result,  // hands its operand back to the template
  keep,    // hands the template its operand as value `index` of the row
  kept,    // takes that value back, in the epilogue; in a score, it is the bias
};

// The innermost loop that a value changes in.
enum class Varies { never, by_vector, by_lane };

using ValueId = int;

// Values of the 16-bit types are held in f32. Only a cast or a store rounds them.
struct Instruction {
  Opcode code = Opcode::constant;
  DType dtype = DType::f32;
  std::vector<ValueId> operands;
  Label name;

  Literal value = {int64_t{0}};
  Pointwise function = Pointwise::neg;
  Reduction reduction = Reduction::sum;
  int parameter = -1;  // for a lookup, the fault flag, unless the position is the compiler's own
  Size index;
  std::string defines;
  bool from_end = false;  // a lookup's negative position counts from the end
  bool combines = false;  // a store joins its operand to what is there by `reduction`, atomically
  // Where one of these is negative, a store does nothing and a load, lookup or constant gives 0.
  std::vector<Size> guard;

  // Set by vectorise.
  Varies varies = Varies::never;
  bool whole_vector = false;  // a load or store of all lanes at once, from `index` on

  bool gives_a_value() const {
    return code != Opcode::store && code != Opcode::result && code != Opcode::keep;
  }
  bool operator==(const Instruction&) const = default;
};

struct Function {
  enum class Form {
    effect,    // stores a vector
    row,       // a team makes passes over a row; a result goes to the row in shared memory
    epilogue,  // takes a vector of sums; see codegen/kernels/base/epilogue.cuh
    vector,    // returns a vector
    scalar,    // returns one value
  };
  std::string name;
  Form form = Form::scalar;
  std::vector<std::string> variables;  // its arguments
  std::vector<Instruction> body;

  int width = 1;  // lanes in a vector
  // A row function's lanes are then adjacent rows, not columns, and its variable counts such sets.
  bool lanes_are_rows = false;
  bool keeps_shared = true;  // in registers: what all rows read, such as a norm's gain
  Size columns;              // of a row
  int steps = 0;             // that a thread takes over a row, if they are few enough to unroll
  // Neighbouring functions of one name may be cases of it, each run where none of these is
  // negative.
  std::optional<std::vector<Size>> when;

  bool approximate = false;    // may use functions that are good to 16 bits
  bool fast_exp = false;       // may use an exp that is good to about 20
  bool fast_division = false;  // may use one that is good to 22, except on a row's own results

  bool operator==(const Function&) const = default;
};

// Whether a row function's row is a part of a matmul's tile, which the template holds in registers.
inline bool takes_sums(const Function& function) {
  return std::ranges::count(function.body, Opcode::argument, &Instruction::code) > 0;
}

// Whether the template calls for its loads before it has the sums.
inline bool fetches_ahead(const Function& function) {
  return takes_sums(function) && !function.when;
}

// An integer that the template asks for, perhaps as a function of one variable.
struct NamedSize {
  std::string name;
  Size value;
  std::vector<std::string> variables;
  bool operator==(const NamedSize&) const = default;
};

struct Constant {
  std::string name;
  std::variant<int, bool, float, DType> value;  // a DType becomes a type alias
  bool operator==(const Constant&) const = default;
};

struct Parameter {
  enum class Kind { weight, input, read, written, size, tensor_map };  // input: the program's
  Kind kind = Kind::read;
  Label name;
  DType dtype = DType::f32;
  std::string symbol;  // of a size; in a stage, also the name of an input

  // What stands in for a pointer in a stage of the persistent kernel.
  enum class Reach { memory, words, paired_words, logits };
  Reach reach = Reach::memory;
  bool is_staged = false;  // the template may point it at a copy in shared memory

  bool is_exchanged() const { return reach == Reach::words || reach == Reach::paired_words; }
  bool operator==(const Parameter&) const = default;
};

struct Template;  // its descriptor, which only the passes read

struct Kernel {
  Label name;
  Description description;
  std::string kind;  // as in KernelCode
  std::string schedule;
  Tier tier = Tier::plain;

  const Template* origin = nullptr;
  std::string template_file;
  std::string template_function;
  int threads = 0;
  int blocks_per_multiprocessor = 1;  // that registers must allow
  bool in_pairs = false;              // its blocks are launched as clusters of two
  int shared_bytes = 0;
  // It streams for long, so L1 keeps what shared memory does not need: loads in flight land there.
  bool prefers_l1 = false;
  bool wide_index = false;  // some offset may need more than 32 bits
  // It waits for all earlier work before anything else, so it may be launched behind a stranger's.
  bool opens_call = false;

  std::vector<Parameter> parameters;
  std::vector<int> template_arguments;  // parameters that go straight to the template
  std::vector<Constant> constants;
  std::vector<NamedSize> sizes;
  std::vector<Function> functions;

  std::vector<Kernel> bodies;  // of a persistent kernel's stages
  bool takes_tasks = false;    // a body whose template does one of `tasks()` at a time

  template <class T>
  T constant(std::string_view wanted) const {
    return std::get<T>(std::ranges::find(constants, wanted, &Constant::name)->value);
  }

  bool operator==(const Kernel&) const = default;
};

// What each instruction of a body reads: its operands, and the lookups that its sizes name.
std::vector<std::vector<ValueId>> dependencies_of(const std::vector<Instruction>& body);

std::string to_string(const Kernel& kernel);

}  // namespace tinyfuse

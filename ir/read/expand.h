// Declares the part of the graph reader that turns lists of nodes into the op IR.
#pragma once

#include <map>
#include <set>

#include "ir/read/read_config.h"
#include "ir/read/read_imports.h"
#include "ir/read/read_ops.h"

namespace tinyfuse::reader {

// Where a node stands: in the names of values, and in the names of a checkpoint's weights.
struct Position {
  std::string name;
  std::string module;
};

// The names that a list of nodes defines.
struct Scope {
  const Scope* outer = nullptr;  // of a repeat; a function sees no outer names
  Position position;
  std::map<std::string, Operand> tensors;
  std::map<std::string, const Json*> weights;  // each becomes a node when it is first used
  Values values;
  const Json* body = nullptr;  // whose nodes these are
  const Json* call = nullptr;  // of a function, the node that calls it
  const Scope* caller = nullptr;
};

void count_name(std::string_view name);  // the work of defining, copying or looking up one
void check_public_name(const std::string& name);
Names tensor_names(const Scope& scope);

class Expander {
 protected:
  explicit Expander(std::string name) : name_(std::move(name)) {}

  // An Error leaves the stack of places as it is, so that place() can name the innermost.
  void enter(std::string place);
  void leave();
  std::string place() const;

  Lookup lookup_in(const Scope& scope) const;
  std::optional<Operand> find_tensor(const std::string& name, const Scope& scope);
  NodeId add_leaf(Op op, const std::string& name, const TensorType& type);
  // Holds the graph to its limits, and drops each new requirement that an earlier node has.
  void count_new_nodes();

  // The "weights" and "nodes" of the file, a function or a repeat.
  void read_body(const Json& body, Scope& scope);
  // A name, a number, an expression, or a node in place, which stands at `position`.
  Operand operand(const Json& json, const Position& position, const Scope& scope);

  WholeGraph whole_;
  Values globals_;  // config values, lets and symbols
  Names prefixes_ = {""};
  std::map<std::string, const Json*> functions_;
  std::map<std::string, Names> weight_names_;
  Builder builder_;

 private:
  NodeId weight(const std::string& key, const Json& json, const Scope& scope);
  Values visible_values(const Scope& scope) const;
  const Value* find_value(const std::string& name, const Scope& scope) const;
  std::string unknown(const std::string& name, const Scope& scope) const;
  Operand expand(const Json& node, const Position& position, const Scope& scope);
  Operand call_function(const Json& node, const std::vector<Operand>& operands,
                        const Position& position, const Scope& scope);
  Operand repeat(const Json& node, const std::vector<Operand>& operands, const Position& position,
                 const Scope& scope);
  Operand choose(const Json& node, const Position& position, const Scope& scope);

  std::string name_;      // of the file, for messages
  std::string imported_;  // the file of the function being expanded, unless it is the graph's own
  std::map<std::string, NodeId> leaves_;
  Names places_;
  NodeId counted_ = 0;
  std::set<Size> required_;
};

}  // namespace tinyfuse::reader

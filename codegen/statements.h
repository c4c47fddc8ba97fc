// Prints a function's instructions as statements that a person might have written.
#pragma once

#include <string>
#include <vector>

#include "codegen/namer.h"

namespace tinyfuse {

using Lines = std::vector<std::string>;

void append(Lines& lines, const Lines& more, int indent = 0);

class StatementPrinter {
 public:
  // The loads in `fetched` have been made already: by an epilogue into the members of a struct of
  // that name, and by a row into arrays with an element for each step. Those that are
  // also `requested` have only been begun.
  StatementPrinter(const Function& function, Namer namer, const std::vector<ValueId>& fetched = {},
                   std::set<ValueId> requested = {});

  // The statements for these instructions, in order: what holds for the whole vector, then a loop
  // over its lanes, then its stores. For a reduce, this adds to its accumulator.
  Lines block(const std::vector<ValueId>& ids) const;

  const std::string& name(ValueId id) const { return names_[id]; }
  std::string fetched_name(ValueId id) const;
  std::string accumulator(ValueId id) const { return accumulators_.at(id); }

  std::string loaded_type(ValueId load) const;
  std::string address(const Instruction& instruction) const;
  std::string memory_read(ValueId load) const;
  const Namer& namer() const { return namer_; }

 private:
  void choose_names();
  Expression use(ValueId id) const;
  Expression compute(ValueId id) const;
  Expression pointwise(const Instruction& instruction) const;
  Expression cast(const Expression& value, DType from, DType to) const;
  Expression guarded(const Instruction& instruction, const Expression& value,
                     const std::string& otherwise) const;
  void name_stored_vectors();

  // Statements in a row. Stores under one guard share its `if`, and the offsets declared in it.
  struct Section {
    Lines lines;
    std::string guard;            // of the `if` that the lines end with, if they do
    std::map<int, Size> offsets;  // by parameter

    void add(const std::string& line) {
      lines.push_back(line);
      guard.clear();
    }
  };
  void add_statement(Section& section, ValueId id) const;
  void add_write(Section& section, const Instruction& instruction, const std::string& value) const;
  std::string named_address(Section& section, const Instruction& store) const;

  const Function& function_;
  const std::vector<Instruction>& body_;
  Namer namer_;
  std::vector<bool> is_fetched_;
  std::set<ValueId> requested_;
  std::vector<std::string> names_;  // empty for a value that is printed where it is used
  std::map<ValueId, std::string> accumulators_;
  std::map<int, std::string> offset_names_;  // by parameter
};

}  // namespace tinyfuse

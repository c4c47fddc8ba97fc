// Prints a kernel's functions as CUDA, with one printer for each form of function.
#include "codegen/functions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace tinyfuse {
namespace {

// `head` has {} where the function's variables go.
Lines define(const std::string& head, const Function& function, const Lines& statements) {
  const std::string variables =
      Namer::declare(function.variables, fmt::format("{}", fmt::join(statements, "\n")));
  const std::string signature = "DEVICE " + fmt::format(fmt::runtime(head), variables) + " const {";
  if (statements.empty()) return {signature + "}"};
  if (statements.size() == 1 && signature.size() + statements[0].size() < 95)
    return {signature + " " + statements[0] + " }"};
  Lines lines{signature};
  append(lines, statements, 2);
  lines.emplace_back("}");
  return lines;
}

// The instructions that pass a test, in order.
template <class Test>
std::vector<ValueId> select(const Function& function, Test test) {
  std::vector<ValueId> ids;
  for (ValueId id = 0; id < function.body.size(); ++id) {
    if (test(id)) ids.push_back(id);
  }
  return ids;
}

// The goals, and all that they need, as far back as `is_at_hand`.
template <class IsGoal, class IsAtHand>
std::vector<ValueId> needed_for(const Function& function, IsGoal is_goal, IsAtHand is_at_hand) {
  const auto dependencies = dependencies_of(function.body);
  std::vector<bool> needed(function.body.size());
  for (auto id = static_cast<ValueId>(needed.size()) - 1; id >= 0; --id) {
    needed[id] = is_goal(id) || (needed[id] && !is_at_hand(id));
    for (const ValueId read : dependencies[id]) needed[read] = needed[read] || needed[id];
  }
  return select(function, [&](ValueId id) -> bool { return needed[id]; });
}

bool has(const Function& function, Opcode code) {
  return std::ranges::count(function.body, code, &Instruction::code) > 0;
}

bool is_among(const std::vector<ValueId>& ids, ValueId id) {
  return std::ranges::count(ids, id) > 0;
}

Lines define_fetched(const Kernel& kernel, Lines members) {
  if (std::ranges::any_of(kernel.functions, [](auto& each) { return has(each, Opcode::keep); }))
    members.insert(members.begin(), "Vector<float, kRowValues> of_row;");
  if (members.empty()) return {"struct Fetched {};"};
  Lines lines{"struct Fetched {"};
  append(lines, members, 2);
  lines.emplace_back("};");
  return lines;
}

// An epilogue is three functions: two that load ahead of the sums, and one that does the rest.
class EpiloguePrinter {
 public:
  EpiloguePrinter(const Kernel& kernel, const Function& function, const Namer& namer)
      : kernel_(kernel),
        function_(function),
        stages_(find_stages()),
        fetched_(select(function, [&](ValueId id) { return is_fetched(id); })),
        requested_(find_requested()),
        printer_(function, namer, fetched_, requested_) {}

  Lines print() const {
    Lines members;
    for (const ValueId id : fetched_)
      members.push_back(fmt::format("{} {};", fetched_type(id), printer_.name(id)));
    Lines lines = define_fetched(kernel_, members);
    append(lines, define("void fetch_settled(Fetched& fetched, {})", function_, fetch(settled)));
    append(lines, define("void fetch_fresh(Fetched& fetched, {})", function_, fetch(fresh)));
    lines.emplace_back();
    lines.emplace_back("template <class Sums>");
    append(lines,
           define("void finish(const Fetched& fetched, {}, const Sums& sums)", function_,
                  printer_.block(with_unfetched([&](ValueId id) { return has_effect(id); }))));
    return lines;
  }

 private:
  enum Stage { settled, fresh, late };

  bool has_effect(ValueId id) const {
    const Instruction& instruction = function_.body[id];
    return instruction.code == Opcode::store ||
           (instruction.code == Opcode::lookup && instruction.parameter >= 0);
  }

  // The earliest that each value can be had.
  std::vector<Stage> find_stages() const {
    const auto dependencies = dependencies_of(function_.body);
    std::vector<Stage> stages(function_.body.size(), settled);
    for (ValueId id = 0; id < stages.size(); ++id) {
      const Instruction& instruction = function_.body[id];
      if (instruction.code == Opcode::load &&
          kernel_.parameters[instruction.parameter].kind == Parameter::Kind::read)
        stages[id] = fresh;
      if (instruction.code == Opcode::argument || instruction.code == Opcode::kept ||
          has_effect(id) || (instruction.varies == Varies::by_lane && !instruction.whole_vector))
        stages[id] = late;
      for (const ValueId read : dependencies[id]) stages[id] = std::max(stages[id], stages[read]);
    }
    return stages;
  }

  bool is_fetched(ValueId id) const {
    return function_.body[id].code == Opcode::load && stages_[id] != late;
  }

  // A poll would hold up the template, so a load of whole exchanged words only begins early.
  std::set<ValueId> find_requested() const {
    std::set<ValueId> ids;
    for (const ValueId id : fetched_) {
      const Instruction& load = function_.body[id];
      const Parameter& source = kernel_.parameters[load.parameter];
      if (source.is_exchanged() && load.guard.empty() &&
          (load.whole_vector || source.reach == Parameter::Reach::words))
        ids.insert(id);
    }
    return ids;
  }

  int lanes_of(ValueId id) const { return function_.body[id].whole_vector ? function_.width : 1; }

  std::string fetched_type(ValueId id) const {
    if (!requested_.contains(id)) return printer_.loaded_type(id);
    const Parameter& source = kernel_.parameters[function_.body[id].parameter];
    return fmt::format("Peeked<{}, {}, {}>", stored_type(source.dtype),
                       source.reach == Parameter::Reach::words ? 1 : 2, lanes_of(id));
  }

  std::string fetched_value(ValueId id) const {
    if (!requested_.contains(id)) return printer_.memory_read(id);
    return fmt::format("request<{}>({})", lanes_of(id), printer_.address(function_.body[id]));
  }

  template <class IsGoal>
  std::vector<ValueId> with_unfetched(IsGoal is_goal) const {
    return needed_for(function_, is_goal, [&](ValueId id) { return is_fetched(id); });
  }

  Lines fetch(Stage stage) const {
    Lines lines;
    for (const ValueId id :
         with_unfetched([&](ValueId load) { return is_fetched(load) && stages_[load] == stage; })) {
      append(lines, is_fetched(id) ? Lines{fmt::format("{} = {};", printer_.fetched_name(id),
                                                       fetched_value(id))}
                                   : printer_.block({id}));
    }
    return lines;
  }

  const Kernel& kernel_;
  const Function& function_;
  std::vector<Stage> stages_;
  std::vector<ValueId> fetched_;
  std::set<ValueId> requested_;
  StatementPrinter printer_;
};

// A row takes one pass over its columns for each round of reductions, and one more for its stores.
// A pass computes what it needs afresh, and what holds for the whole row is computed between them.
class RowPrinter {
 public:
  RowPrinter(const Kernel& kernel, const Function& function, const Namer& namer)
      : kernel_(kernel),
        function_(function),
        body_(function.body),
        dependencies_(dependencies_of(body_)),
        by_column_(find_by_column()),
        kept_(loads_to_keep()),
        printer_(function, namer, kept_),
        round_(body_.size()) {
    for (ValueId id = 0; id < body_.size(); ++id) {
      for (const ValueId read : dependencies_[id]) round_[id] = std::max(round_[id], round_[read]);
      if (body_[id].code == Opcode::reduce) ++round_[id];
    }
  }

  Lines print() const {
    Lines lines;
    for (int round = 0; round <= *std::max_element(round_.begin(), round_.end()); ++round) {
      const std::vector<ValueId> reductions = select(function_, [&](ValueId id) {
        return body_[id].code == Opcode::reduce && round_[id] == round;
      });
      for (const ValueId id : reductions) {
        constexpr std::array<std::string_view, 4> kAccumulators = {"Sum", "Max", "Min", "ArgMax"};
        lines.push_back(
            fmt::format("{}<{}> {}{};", kAccumulators[static_cast<int>(body_[id].reduction)],
                        computed_type(body_[body_[id].operands[0]].dtype), printer_.accumulator(id),
                        function_.lanes_are_rows ? fmt::format("[{}]", function_.width) : ""));
      }
      append(lines, pass(reductions));
      for (const ValueId id : reductions) {
        lines.push_back(function_.lanes_are_rows
                            ? fmt::format("const auto {} = over_each({}, team);", printer_.name(id),
                                          printer_.accumulator(id))
                            : fmt::format("const {} {} = {}.over(team);",
                                          computed_type(body_[id].dtype), printer_.name(id),
                                          printer_.accumulator(id)));
      }
      append(lines, printer_.block(select(function_, [&](ValueId id) {
        return body_[id].varies == Varies::never && body_[id].code != Opcode::reduce &&
               round_[id] == round;
      })));
      if (round == 0 && !fetches_ahead(function_)) {
        append(lines, declare_kept());
        append(lines, keep_loads());
      }
    }
    const auto ends = [&](bool by_column) {
      return select(function_, [&](ValueId id) {
        return body_[id].varies != Varies::never && !is_read(id) && by_column_[id] == by_column;
      });
    };
    append(lines, pass(ends(true)));
    if (const std::vector<ValueId> of_rows = ends(false); !of_rows.empty()) {
      lines.emplace_back("if (team.rank == 0) {");
      append(lines, statements_for(of_rows), 2);
      lines.emplace_back("}");
    }
    return lines;
  }

  // A part's loads are a function of their own, which the template can call before it has the sums.
  Lines print_fetch() const {
    const auto is_read_by_kept = [&](ValueId id) {
      return std::ranges::any_of(kept_,
                                 [&](ValueId load) { return is_among(dependencies_[load], id); });
    };
    Lines loads;
    if (fetches_ahead(function_)) {
      loads = printer_.block(needed_for(function_, is_read_by_kept, [](ValueId) { return false; }));
      append(loads, keep_loads());
    }
    Lines lines = define_fetched(kernel_, fetches_ahead(function_) ? declare_kept() : Lines());
    lines.emplace_back("template <class Team>");
    append(lines, define("void fetch_part(Fetched& fetched, Team& team, {})", function_, loads));
    return lines;
  }

 private:
  // The values that change along a row.
  std::vector<bool> find_by_column() const {
    const auto has_column = [](const Size& size) { return depends_on(size, variable::kColumn); };
    std::vector<bool> by_column(body_.size());
    for (ValueId id = 0; id < body_.size(); ++id) {
      const Instruction& each = body_[id];
      if (each.varies == Varies::never || each.code == Opcode::reduce) continue;
      by_column[id] = !function_.lanes_are_rows || has_column(each.index) ||
                      std::ranges::any_of(each.guard, has_column) ||
                      std::ranges::any_of(dependencies_[id],
                                          [&](ValueId read) -> bool { return by_column[read]; });
    }
    return by_column;
  }

  // Whether a load's polls can all be made together.
  bool is_received(ValueId id) const {
    const Instruction& load = body_[id];
    return load.whole_vector && load.guard.empty() &&
           kernel_.parameters[load.parameter].is_exchanged();
  }

  // A short row is read once, into registers, if it has several passes or is exchanged.
  std::vector<ValueId> loads_to_keep() const {
    // A tile's sums leave few registers, and only what is also stored is worth some.
    const auto is_stored_by_column = [&](ValueId id) {
      return body_[id].code == Opcode::store && body_[id].varies != Varies::never;
    };
    if (function_.steps == 0 ||
        (takes_sums(function_) && select(function_, is_stored_by_column).empty()))
      return {};
    const bool reduces = has(function_, Opcode::reduce);
    std::vector<bool> waits(body_.size());  // for a reduction or a column
    std::vector<ValueId> kept;
    for (ValueId id = 0; id < body_.size(); ++id) {
      const Instruction& instruction = body_[id];
      for (const ValueId read : dependencies_[id]) waits[id] = waits[id] || waits[read];
      const bool is_one_load = instruction.whole_vector || instruction.varies == Varies::by_vector;
      if (instruction.code == Opcode::load && is_one_load && by_column_[id] && !waits[id] &&
          (reduces || is_received(id)))
        kept.push_back(id);
      waits[id] =
          waits[id] || instruction.code == Opcode::reduce || instruction.varies != Varies::never;
    }
    return within_registers(std::move(kept));
  }

  size_t count_received(const std::vector<ValueId>& loads) const {
    return std::ranges::count_if(loads, [&](ValueId id) { return is_received(id); });
  }

  // The loads that registers have room for. Exchanged ones go first if there are several, since
  // each that is not kept costs a trip to L2 in every step of every pass.
  std::vector<ValueId> within_registers(std::vector<ValueId> loads) const {
    constexpr size_t kMostVectors = 40;
    size_t most = function_.steps <= 2 ? 8 : 3;
    // A block of 1,024 threads has 64 registers for each.
    if (kernel_.threads > 512) most = function_.steps * function_.width <= 8 ? 3 : 1;
    if (function_.when || !function_.keeps_shared) {
      // Those that all rows share hit in L1.
      std::erase_if(loads, [&](ValueId id) {
        return dependencies_[id].empty() && !depends_on(body_[id].index, variable::kRow);
      });
    }
    if (function_.when) {
      // Beside a tile's sums there is room for a few.
      constexpr int kSpareRegisters = 64;
      most = kSpareRegisters / (function_.steps * function_.width);
    }
    if (count_received(loads) > 1) {
      std::stable_partition(loads.begin(), loads.end(),
                            [&](ValueId id) { return is_received(id); });
      most = std::max<size_t>(kMostVectors / function_.steps, 2);
    }
    loads.resize(std::min(loads.size(), most));
    std::ranges::sort(loads);
    return loads;
  }

  // Where some threads have no column, a value that is never set would hold registers for ever.
  Lines declare_kept() const {
    const bool is_in_tile = body_.back().code == Opcode::keep;
    Lines lines;
    for (const ValueId id : kept_) {
      lines.push_back(fmt::format("{} {}[{}]{};", printer_.loaded_type(id), printer_.name(id),
                                  function_.steps, is_in_tile ? " = {}" : ""));
    }
    return lines;
  }

  Lines keep_loads() const {
    Lines lines;
    Lines loads;
    Lines receives;
    // Short rows share one poll, so that they take one trip to L2 between them.
    constexpr size_t kMostPolled = 24;
    const size_t received = count_received(kept_);
    const bool polls_together = received > 1 && received * function_.steps <= kMostPolled;
    for (const ValueId id : kept_) {
      if (is_received(id) && polls_together) {
        receives.push_back(fmt::format("poll.read({}, {});", printer_.fetched_name(id),
                                       printer_.address(body_[id])));
      } else if (is_received(id)) {
        receives.push_back(
            fmt::format("receive_row<{}>(team, {}, [&](Index column) {{ return {}; }});",
                        printer_.namer().size(function_.columns).text, printer_.name(id),
                        printer_.address(body_[id])));
      } else {
        loads.push_back(
            fmt::format("{} = {};", printer_.fetched_name(id), printer_.memory_read(id)));
      }
    }
    if (!loads.empty()) append(lines, over_columns(loads));
    if (polls_together) {
      lines.emplace_back("receive([&](Poll& poll) {");
      append(lines, over_columns(receives), 2);
      lines.emplace_back("});");
    } else {
      append(lines, receives);
    }
    return lines;
  }

  bool is_read(ValueId id) const {
    return std::ranges::any_of(dependencies_,
                               [&](const auto& reads) { return is_among(reads, id); });
  }

  Lines statements_for(const std::vector<ValueId>& goals) const {
    return printer_.block(needed_for(
        function_, [&](ValueId id) { return is_among(goals, id); },
        [&](ValueId id) {
          return body_[id].varies == Varies::never || body_[id].code == Opcode::reduce;
        }));
  }

  Lines pass(const std::vector<ValueId>& goals) const {
    return goals.empty() ? Lines() : over_columns(statements_for(goals));
  }

  Lines over_columns(const Lines& statements) const {
    const std::string columns = printer_.namer().size(function_.columns).text;
    const int width = function_.lanes_are_rows ? 1 : function_.width;
    Lines lines{
        function_.steps > 0
            ? fmt::format("team.template for_columns<{}, {}>([&](Index column, int step) {{", width,
                          columns)
            : fmt::format("team.template for_columns<{}, Index>({}, [&](Index column) {{", width,
                          columns)};
    append(lines, statements, 2);
    lines.emplace_back("});");
    return lines;
  }

  const Kernel& kernel_;
  const Function& function_;
  const std::vector<Instruction>& body_;
  std::vector<std::vector<ValueId>> dependencies_;
  std::vector<bool> by_column_;
  std::vector<ValueId> kept_;
  StatementPrinter printer_;
  std::vector<int> round_;  // how many rounds of reductions a value waits for
};

Lines print_cases(const Kernel& kernel, std::span<const Function> cases, const Namer& namer) {
  Lines lines;
  for (const Function& each : cases) {
    Lines statements = RowPrinter(kernel, each, namer).print();
    if (!each.when) return statements;
    lines.push_back(each.when->empty() ? "{" : "if (" + namer.all_hold(*each.when) + ") {");
    append(lines, statements, 2);
    lines.emplace_back("}");
  }
  return lines;
}

}  // namespace

Lines print_function(const Kernel& kernel, std::span<const Function> cases, const Namer& namer) {
  const Function& function = cases.front();
  if (function.form == Function::Form::epilogue)
    return EpiloguePrinter(kernel, function, namer).print();
  if (function.body.empty()) {  // Nothing reads one of a kernel's two reductions.
    return {"template <class Team>",
            define("void " + function.name + "(Team&, {})", function, {})[0]};
  }
  const Instruction& last = function.body.back();
  if (function.form == Function::Form::row) {
    const char* staged = last.dtype == DType::f8 ? ", f8* staged" : ", Operand* staged";
    const std::string more = last.code == Opcode::result ? staged
                             : takes_sums(function) ? ", const Fetched& fetched, const Sums& sums"
                             : last.code == Opcode::keep ? ", Vector<float, kRowValues>& of_row"
                                                         : "";
    Lines lines;
    if (takes_sums(function)) {
      lines = RowPrinter(kernel, function, namer).print_fetch();
      lines.emplace_back();
    }
    lines.emplace_back(takes_sums(function) ? "template <class Team, class Sums>"
                                            : "template <class Team>");
    append(lines, define("void " + function.name + "(Team& team, {}" + more + ")", function,
                         print_cases(kernel, cases, namer)));
    return lines;
  }
  std::string type = "void";
  const bool is_effect = function.form == Function::Form::effect;
  std::string product = !has(function, Opcode::argument) ? ""
                        : is_effect                      ? ", float result"
                                                         : ", float product";
  if (function.form == Function::Form::vector)
    type = fmt::format("Vector<{}, {}>", computed_type(last.dtype), function.width);
  if (function.form == Function::Form::scalar) {
    type = is_integer(last.dtype) ? "Index" : computed_type(last.dtype);
    for (const Instruction& each : function.body) {
      if (each.code == Opcode::kept)
        product += fmt::format(", {} in_tile", stored_type(each.dtype));
    }
  }
  return define(
      type + " " + function.name + "({}" + product + ")", function,
      StatementPrinter(function, namer).block(select(function, [](ValueId) { return true; })));
}

}  // namespace tinyfuse

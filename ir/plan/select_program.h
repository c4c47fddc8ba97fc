// Selects the program of a plan that handles a call.
#pragma once

#include <span>

#include "ir/plan/step.h"

namespace tinyfuse {

// One call of a model, as select_call takes it.
struct CallChoice {
  std::optional<Role> role;
  Bindings dims;
};

// A program, and a value for each of its symbols.
struct Selection {
  int program = 0;
  Bindings sizes;
};

std::map<std::string, Size> input_symbols(const Plan& plan);
bool has_cache(const Plan& plan);
// Whether programs of that role go through the KV cache, and so are steps.
bool is_step(const Plan& plan, Role role);

// These give indices into the plan, each once and in rising order.
std::vector<int> all_programs(const Plan& plan);
std::vector<int> kernels_of(const Program& program);
std::vector<int> kernels_of(const Plan& plan, const std::vector<int>& programs);

// A program's launches, or the stages of its persistent kernel, that are attentions.
std::vector<const Launch*> attentions_of(const Plan& plan, const Program& program);
// Whether it is a decode step that heeds step::kChained. Any other needs those to be 0.
bool chains_rows(const Plan& plan, const Program& program);

// Throws an Error that names the first id which is not one of the model's tokens.
void check_ids(std::span<const int32_t> ids, const LanguageModel& model);

// Throws an Error that names the likely cause if the log-probability is NaN. Every sampler and
// scorer gives that when a logit is NaN or infinitely large, or when all are -inf.
void check_logprob(double logprob, const LanguageModel& model);

// These throw an Error for sizes that the plan does not allow. `sizes` must bind kMultiprocessors.
// This one takes the graph's own symbols, for a program that is no step.
Selection select_forward(const Plan& plan, const Bindings& sizes, Role role = Role::forward);
// `sizes` binds every symbol of a step or of texts. Where there is a choice, a decode step has the
// plan's schedule, or `schedule` if that is given.
Selection select_step(const Plan& plan, Role role, const Bindings& sizes,
                      std::optional<DecodeMode> schedule = std::nullopt);
// The same for step::kBatch rows, each of which adds kTokens to `length`. With no role, one token
// makes it a decode step, whose context is the capacity, and more a prefill.
Selection select_even_step(const Plan& plan, std::optional<Role> role, Bindings sizes,
                           int64_t length, std::optional<DecodeMode> schedule = std::nullopt);

// The same for step::kBatch texts of kTokens each.
Selection select_even_texts(const Plan& plan, Bindings sizes);
int program_for_lists(const Plan& plan);  // of texts: the one that handles any size

// The sizes that choose the program of a step with that Step::fixed_batch. Its prefills may have up
// to kPacked tokens.
Bindings fixed_sizes(const LanguageModel& model, Role role, int64_t batch);

// The call that `explain` and `dump` show. `dims` sets sizes over a program's typical ones. A
// language model has one full context, and with a cache and no `role`, one token makes it a decode
// step and more a prefill.
Selection select_call(const Plan& plan, std::optional<Role> role, const Bindings& dims);

// The choice that names every size of a call, and so selects it from any plan of that graph.
CallChoice choice_of(const Plan& plan, const Selection& selection);

// Throws an Error that says why, if no decode step can have that schedule.
void set_schedule(Plan& plan, DecodeMode schedule);
std::string_view name_of(Role role);
std::string_view name_of(DecodeMode schedule);  // as --schedule spells it
std::optional<DecodeMode> find_schedule(std::string_view name);

// The symbols that a user may set: those of the inputs, and for a cache, batch and tokens. Throws
// an Error that lists them if `dims` has another.
void check_symbol_names(const Plan& plan, const Bindings& dims);

}  // namespace tinyfuse

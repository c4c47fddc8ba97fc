// Checks sizes against a plan's bounds, then takes the first program whose conditions they meet.
#include "ir/plan/select_program.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "ir/plan/texts.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

std::optional<Selection> first_to_serve(const Plan& plan, Role role, const Bindings& sizes,
                                        DecodeMode schedule = DecodeMode::automatic) {
  for (size_t i = 0; i < plan.programs.size(); ++i) {
    const Program& program = plan.programs[i];
    const auto holds = [&](const Size& condition) { return evaluate(condition, sizes) >= 0; };
    if (program.role == role &&
        (schedule == DecodeMode::automatic || schedule == program.schedule) &&
        std::all_of(program.conditions.begin(), program.conditions.end(), holds)) {
      return Selection{static_cast<int>(i), sizes};
    }
  }
  return std::nullopt;
}

Selection select(const Plan& plan, Role role, const Bindings& sizes) {
  if (auto selection = first_to_serve(plan, role, sizes)) return *selection;
  if (std::ranges::count(plan.programs, role, &Program::role) == 0)
    fail("the plan has no {} program. Rebuild it with `tinyfuse compile PLAN -o PLAN`.",
         name_of(role));
  std::string values;
  for (const auto& [name, value] : sizes) values += fmt::format(" {}={}", name, value);
  fail("the plan has no program for{}", values);
}

void check_bounds(const std::string& name, int64_t value, Range range) {
  if (value < range.min || value > range.max) {
    fail("{} is {}, but must be from {} to {}", name, value, range.min, range.max);
  }
}

}  // namespace

std::map<std::string, Size> input_symbols(const Plan& plan) {
  std::map<std::string, Size> symbols;
  for (const Declared& input : plan.inputs) {
    for (const Size& size : input.type.shape) symbols.merge(variables_of(size));
  }
  return symbols;
}

bool has_cache(const Plan& plan) { return plan.language_model && plan.language_model->has_cache(); }

bool is_step(const Plan& plan, Role role) {
  return samples(role) || (role == Role::score && has_cache(plan));
}

std::vector<int> all_programs(const Plan& plan) {
  std::vector<int> programs(plan.programs.size());
  std::iota(programs.begin(), programs.end(), 0);
  return programs;
}

std::vector<int> kernels_of(const Program& program) {
  std::set<int> kernels;
  for (const Launch& launch : program.launches) kernels.insert(launch.kernel);
  return {kernels.begin(), kernels.end()};
}

std::vector<int> kernels_of(const Plan& plan, const std::vector<int>& programs) {
  std::set<int> kernels;
  for (const int program : programs) {
    for (const int kernel : kernels_of(plan.programs[program])) kernels.insert(kernel);
  }
  return {kernels.begin(), kernels.end()};
}

std::vector<const Launch*> attentions_of(const Plan& plan, const Program& program) {
  std::vector<const Launch*> found;
  for (const Launch& launch : program.launches) {
    const KernelCode& kernel = plan.kernels[launch.kernel];
    if (kernel.kind == "attention") found.push_back(&launch);
    for (const Launch& stage : launch.stages) {
      if (kernel.bodies[stage.kernel].kind == "attention") found.push_back(&stage);
    }
  }
  return found;
}

bool chains_rows(const Plan& plan, const Program& program) {
  const std::vector<const Launch*> attentions = attentions_of(plan, program);
  return !attentions.empty() && std::ranges::all_of(attentions, [&](const Launch* launch) {
    return std::ranges::any_of(buffers_of(*launch), [&](int buffer) {
      return program.buffers[buffer].name == step::kChained;
    });
  });
}

void check_ids(std::span<const int32_t> ids, const LanguageModel& model) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= model.vocabulary)
      fail("the token {} is outside the vocabulary of {}", id, model.vocabulary);
  }
}

void check_logprob(double logprob, const LanguageModel& model) {
  if (std::isnan(logprob)) fail("the model's logits are NaN or infinite. {}", model.nan_causes);
}

Selection select_forward(const Plan& plan, const Bindings& sizes, Role role) {
  for (const auto& [name, symbol] : input_symbols(plan)) {
    check_bounds(name, evaluate(symbol, sizes), range_of(symbol));
  }
  for (const Requirement& requirement : plan.requirements) {
    if (evaluate(requirement.nonnegative, sizes) < 0) throw Error(requirement.message);
  }
  return select(plan, role, sizes);
}

Selection select_step(const Plan& plan, Role role, const Bindings& sizes,
                      std::optional<DecodeMode> schedule) {
  if (role == Role::decode) {
    if (auto wanted = first_to_serve(plan, role, sizes, schedule.value_or(plan.schedule)))
      return *wanted;
  }
  return select(plan, role, sizes);
}

Selection select_even_step(const Plan& plan, std::optional<Role> role, Bindings sizes,
                           int64_t length, std::optional<DecodeMode> schedule) {
  const LanguageModel& model = plan.language_model.value();
  const int64_t batch = sizes.at(step::kBatch);
  int64_t& tokens = sizes.at(step::kTokens);
  check_bounds(step::kBatch, batch, {1, model.max_batch});
  check_bounds(step::kTokens, tokens, {1, model.capacity - length});
  const Role taken = role == Role::score ? *role : tokens == 1 ? Role::decode : Role::prefill;
  if (role && role != taken)
    fail("a step of one token is a decode, and one of more is a prefill. Leave out [[program]].");
  const int64_t context = taken == Role::decode ? model.capacity : length + tokens;
  // Of prompts that are too long for one step, this is the last chunk.
  tokens = std::clamp<int64_t>(step::kMostTokens / batch, 1, tokens);
  sizes[step::kPacked] = batch * tokens;
  sizes[step::kScored] = taken != Role::score ? batch : model.packs_rows ? batch * tokens : tokens;
  sizes[step::kContext] = context;
  sizes[step::kPoolPages] = sizes[step::kWindowPoolPages] = batch * pages_for(context);
  return select_step(plan, taken, sizes, schedule);
}

Selection select_even_texts(const Plan& plan, Bindings sizes) {
  const int64_t tokens = sizes.at(step::kTokens);
  check_bounds(step::kTokens, tokens, {1, step::kMostTokens});
  check_bounds(step::kBatch, sizes.at(step::kBatch),
               {1, std::min(texts::kMostTexts, step::kMostTokens / tokens)});
  sizes[step::kPacked] = sizes.at(step::kBatch) * tokens;
  sizes[step::kContext] = tokens;
  return select(plan, Role::encode, sizes);
}

int program_for_lists(const Plan& plan) {
  return select(plan, Role::encode,
                {{step::kBatch, 1}, {step::kContext, 1}, {step::kPacked, step::kMostTokens}})
      .program;
}

// A large batch takes in many prompts at once, and a small one suits tiles for fewer rows.
Bindings fixed_sizes(const LanguageModel& model, Role role, int64_t batch) {
  constexpr int64_t kTokensForEachRow = 32;
  if (role == Role::decode) return {{step::kBatch, batch}};
  return {{step::kBatch, std::min<int64_t>(model.max_batch, 2)},
          {step::kPacked, std::clamp<int64_t>(kTokensForEachRow * batch, 1024, 8192)}};
}

Selection select_call(const Plan& plan, std::optional<Role> role, const Bindings& dims) {
  check_symbol_names(plan, dims);
  const Role wanted = role.value_or(has_cache(plan) ? Role::prefill : Role::forward);
  if (wanted == Role::encode && std::ranges::count(plan.programs, wanted, &Program::role) == 0)
    fail("only a graph with a task, such as an encoder's, has an encode program");
  if (wanted != Role::forward && wanted != Role::encode && !plan.language_model)
    fail("only a language model has a {} program", name_of(wanted));
  if (samples(wanted) && !has_cache(plan)) {
    fail("there is no {} program, for want of a KV cache: {}", name_of(wanted),
         plan.language_model.value().cache_obstacle);
  }
  // A role's last program is its most general.
  Bindings sizes;
  for (const Program& program : plan.programs) {
    if (program.role == wanted) sizes = program.typical;
  }
  const std::map<std::string, Size> symbols = input_symbols(plan);
  if (symbols.size() > 1 && symbols.contains(step::kBatch) && plan.requirements.empty())
    sizes[step::kBatch] = std::max<int64_t>(range_of(symbols.at(step::kBatch)).min, 1);
  if (plan.language_model && !is_step(plan, wanted)) {
    const Shape& ids = plan.inputs[0].type.shape;
    for (const auto& batch : variables_of(ids[0])) sizes[batch.first] = range_of(ids[0]).min;
    for (const auto& tokens : variables_of(ids[1])) sizes[tokens.first] = range_of(ids[1]).max;
  }
  if (is_step(plan, wanted)) {
    sizes[step::kBatch] = 1;
    sizes[step::kTokens] = wanted == Role::decode ? 1 : plan.language_model.value().capacity;
  }
  for (const auto& [name, value] : dims) sizes[name] = value;
  // The graph's own names for the sizes of its ids hold for a step too.
  for (int axis = 0; is_step(plan, wanted) && axis < 2; ++axis) {
    const auto given = dims.find(to_string(plan.inputs[0].type.shape[axis]));
    if (given == dims.end()) continue;
    sizes.erase(given->first);
    sizes[axis == 0 ? step::kBatch : step::kTokens] = given->second;
  }
  if (wanted == Role::encode) return select_even_texts(plan, sizes);
  if (is_step(plan, wanted)) return select_even_step(plan, role, sizes, 0);
  if (wanted == Role::score) sizes[step::kScored] = evaluate(plan.inputs[0].type.shape[1], sizes);
  return select_forward(plan, sizes, wanted);
}

CallChoice choice_of(const Plan& plan, const Selection& selection) {
  CallChoice call{plan.programs[selection.program].role, selection.sizes};
  // The last chunk of long prompts stands for them whole.
  if (call.role != Role::decode && call.dims.contains(step::kContext))
    call.dims[step::kTokens] = call.dims.at(step::kContext);
  std::erase_if(call.dims, [](const auto& size) { return size.first.starts_with('$'); });
  return call;
}

void set_schedule(Plan& plan, DecodeMode schedule) {
  plan.schedule = schedule;
  if (schedule != DecodeMode::persistent) return;
  const auto refuse = [](const std::string& why) {
    fail("[[schedule=persistent]] cannot be met: {}. Leave the option out.", why);
  };
  if (!plan.language_model) refuse("only a language model has a decode step");
  if (!has_cache(plan))
    refuse("there is no KV cache: " + plan.language_model.value().cache_obstacle);
  const Bindings one_token = {{step::kBatch, 1}};
  const Program& program = plan.programs[select_step(plan, Role::decode, one_token).program];
  if (program.schedule != schedule) refuse(program.reason);
}

std::string_view name_of(Role role) {
  constexpr std::array<std::string_view, 5> kNames = {"forward", "prefill", "decode", "score",
                                                      "encode"};
  return kNames[static_cast<int>(role)];
}

std::string_view name_of(DecodeMode schedule) {
  return schedule == DecodeMode::automatic  ? "auto"
         : schedule == DecodeMode::launches ? "launches"
                                            : "persistent";
}

std::optional<DecodeMode> find_schedule(std::string_view name) {
  for (const DecodeMode schedule :
       {DecodeMode::automatic, DecodeMode::launches, DecodeMode::persistent}) {
    if (name == name_of(schedule)) return schedule;
  }
  return std::nullopt;
}

void check_symbol_names(const Plan& plan, const Bindings& dims) {
  std::map<std::string, Size> symbols = input_symbols(plan);
  if (has_cache(plan)) symbols.insert({{step::kBatch, 0}, {step::kTokens, 0}});
  std::string names;
  for (const auto& symbol : symbols) names += (names.empty() ? "" : ", ") + symbol.first;
  for (const auto& dim : dims) {
    if (symbols.contains(dim.first)) continue;
    fail("[[dim={}]]: the graph has no such size. It has {}.{}", dim.first,
         names.empty() ? "only fixed sizes" : names,
         has_cache(plan) && dim.first == "context" ? phrase(" Give [[max_context]].") : "");
  }
}

}  // namespace tinyfuse

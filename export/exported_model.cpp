// Loads and runs an exported model. No exception crosses into C.
#include "export/exported_model.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "ir/plan/plan_json.h"
#include "support/error.h"
#include "support/io/input_file.h"

namespace tinyfuse {
namespace {

thread_local std::string error_message;

std::shared_ptr<LoadedPlan> load(const ExportedPlan& text, std::string_view cubin,
                                 const char* weights, int device) {
  set_option_speller(as_commands_flag);
  if (weights == nullptr) fail("the path of the weights is null");
  const auto file = std::make_shared<const InputFile>(weights);
  Fingerprint fingerprint;
  file->for_each_block(0, file->size(), [&](std::string_view block) { fingerprint.add(block); });
  if (fingerprint != text.weight_file)
    fail("{}: it is cut off, damaged or another export's: it does not match its checksum", weights);
  const Plan plan = plan_from_json(text.plan).value();
  const auto one_for_all = [cubin](const Plan&, const std::vector<int>&) {
    return std::vector{std::string(cubin)};
  };
  return std::make_shared<LoadedPlan>(
      plan, find_gpu(device), Preload{kEveryRole, all_programs(plan)},
      weights_in_file(file, weight_sizes(plan, kEveryRole), offsets_from_json(text.offsets)),
      one_for_all);
}

}  // namespace

// Each step can be undone, so a change to any one word changes the result.
void Fingerprint::add(std::string_view block) {
  for (size_t at = 0; at < block.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &block[at], std::min(sizeof word, block.size() - at));
    checksum = std::rotl((checksum ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  bytes += block.size();
}

int status_of(const std::function<void()>& work) {
  try {
    const CallersContext callers;
    work();
    return 0;
  } catch (const std::exception& error) {
    error_message = error.what();
    return 1;
  }
}

const char* last_error() { return error_message.c_str(); }

ExportedModel::ExportedModel(const ExportedPlan& text, std::string_view cubin, const char* weights,
                             int device, cuda::Handle stream)
    : loaded_(load(text, cubin, weights, device)), forward_(loaded_, stream), executor_(loaded_) {}

void ExportedModel::extend(int64_t position, const int32_t* ids, int64_t count, int32_t* next,
                           float* logits) {
  const LanguageModel& model = loaded_->plan().language_model.value();
  if (position < 0 || position > length())
    fail("the position is {}, but the cache holds {} tokens", position, length());
  if (ids == nullptr || count < 1) fail("there are no ids");
  if (count > model.capacity - position)
    fail("{} tokens do not fit after {}, since the context holds {}", count, position,
         model.capacity);
  check_ids(std::span(ids, count), model);
  if (!stepper_) stepper_.emplace(executor_, loaded_->plan().schedule, [](const std::string&) {});
  if (const int64_t needed = pages_for(position + count); needed > std::ssize(pages_)) {
    const int64_t size = std::min(2 * needed, pages_for(model.capacity));
    stepper_->grow_cache({size});
    pages_.resize(size);
    std::iota(pages_.begin(), pages_.end(), 0);
  }
  text_.resize(position);
  text_.insert(text_.end(), ids, ids + count);
  Token token;
  try {
    for (int64_t cached = position; cached < length(); cached += step::kMostTokens) {
      const int64_t end = std::min(cached + step::kMostTokens, length());
      const StepRow row{std::span(text_).first(end), cached, pages_};
      stepper_->begin_step({end - cached == 1 ? Role::decode : Role::prefill, {&row, 1}});
      token = stepper_->next_tokens(true).front();
      stepper_->next_tokens(false);
    }
    check_logprob(token.logprob, model);
  } catch (...) {
    text_.resize(position);
    throw;
  }
  if (next != nullptr) *next = token.id;
  if (logits != nullptr) stepper_->read_logits(std::span(logits, model.vocabulary));
}

}  // namespace tinyfuse

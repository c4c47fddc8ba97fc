// tinyfuse_typing MODEL TEXT_FILE REQUESTS [PAUSE_MS]: types a text into one Sequence of the public
// library, from its 500th token on, and gives the time from each request to its first token. A
// request adds 1 to 4 characters and asks for 8 tokens. At 600 tokens the text goes back to 500.
// Every 10th answer is compared with that of an empty sequence.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "bench/arguments.h"
#include "support/error.h"
#include "support/io/files.h"
#include "support/utf8.h"
#include "tinyfuse/tinyfuse.h"

namespace tinyfuse {
namespace {

using Clock = std::chrono::steady_clock;

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

void print_times(std::string_view label, std::vector<double> times) {
  std::ranges::sort(times);
  const auto at = [&](double share) {
    return times[std::lround(share * static_cast<double>(times.size() - 1))];
  };
  fmt::print("{:<24} {:>6} requests, median {:.0f} us, 99th percentile {:.0f} us, most {:.0f} us\n",
             label, times.size(), at(0.5), at(0.99), at(1));
}

// Two runs can part only where their rounding differs by more than the gap between two tokens.
struct Agreement {
  int compared = 0;
  int split_anew = 0;
  int parted = 0;
  double largest_gap = 0;  // between the log-probabilities of the two tokens, where they part
  double largest_difference = 0;

  void add(const Completion& reused, const Completion& fresh) {
    ++compared;
    for (size_t i = 0; i < std::min(reused.tokens.size(), fresh.tokens.size()); ++i) {
      const bool parts = reused.tokens[i].id != fresh.tokens[i].id;
      double& largest = parts ? largest_gap : largest_difference;
      largest =
          std::max<double>(largest, std::abs(reused.tokens[i].logprob - fresh.tokens[i].logprob));
      parted += parts ? 1 : 0;
      if (parts) return;
    }
  }
};

void run(std::vector<std::string> arguments) {
  if (arguments.size() != 3 && arguments.size() != 4)
    fail("usage: tinyfuse_typing MODEL TEXT_FILE REQUESTS [PAUSE_MS]");
  const int64_t requests = whole_number(arguments[2], 1);
  const std::chrono::milliseconds pause(arguments.size() == 4 ? whole_number(arguments[3], 0) : 0);
  const Clock::time_point loading = Clock::now();
  const Model model = Model::load(arguments[0], {.speculate = "off"});
  fmt::print("loaded on {} in {:.2f} s\n", model.device(), microseconds_since(loading) / 1e6);
  const std::string text = read_file(arguments[1]);
  const std::vector<int32_t> ids = model.tokenize(text);
  if (ids.size() < 610) fail("{}: it has fewer than 610 tokens", arguments[1]);
  const size_t first = model.detokenize(std::span(ids).first(500)).size();
  const size_t last = model.detokenize(std::span(ids).first(600)).size();

  const GenerateOptions options{.max_tokens = 8};
  Sequence sequence(model);
  Sequence empty(Model::load(arguments[0]));  // of the same model, it would share pages
  std::mt19937 random(1);
  std::map<std::string, std::vector<double>> times;
  Agreement agreement;
  std::vector<int32_t> earlier;
  size_t typed = first;
  for (int64_t request = 0; request <= requests; ++request) {
    if (request > 0) typed = (typed < last ? typed : first) + 1 + random() % 4;
    while (!starts_character(text[typed])) ++typed;
    const std::string_view prompt = std::string_view(text).substr(0, typed);
    std::this_thread::sleep_for(pause);
    std::optional<double> to_first;
    const Clock::time_point start = Clock::now();
    const Completion completion = sequence.generate(prompt, options, [&](const Piece&) {
      to_first = to_first.value_or(microseconds_since(start));
      return true;
    });
    const double whole = microseconds_since(start);
    const bool is_one = completion.prompt_tokens - completion.reused_tokens == 1;
    times[request == 0 ? "the 500 tokens at first"
          : is_one     ? "first token, 1 read"
                       : "first token, 2+ read"]
        .push_back(to_first.value_or(whole));
    if (request == 0) continue;
    times["first token"].push_back(to_first.value_or(whole));
    times["whole request"].push_back(whole);

    const Clock::time_point tokenizing = Clock::now();
    const std::vector<int32_t> before = std::exchange(earlier, model.tokenize(prompt));
    times["Model::tokenize alone"].push_back(microseconds_since(tokenizing));
    if (request % 10 != 0) continue;
    const bool only_adds = before.size() <= earlier.size() &&
                           std::equal(before.begin(), before.end(), earlier.begin());
    agreement.split_anew += only_adds ? 0 : 1;
    empty.clear();
    agreement.add(completion, empty.generate(prompt, options));
  }
  for (const auto& [label, each] : times) print_times(label, each);
  fmt::print(
      "Of {} compared, {} with the end split anew, {} parted, at gaps of up to {:.2g}. Otherwise "
      "log-probabilities differ by up to {:.2g}.\n",
      agreement.compared, agreement.split_anew, agreement.parted, agreement.largest_gap,
      agreement.largest_difference);
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }

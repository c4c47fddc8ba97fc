// Puts kernels and the templates that they use into one file.
#include "codegen/cuda.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "codegen/kernel.h"
#include "codegen/templates.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

constexpr size_t kLineLength = 100;

std::string preamble(const Target& target) {
  if (!target.is_forced()) return "";
  return fmt::format("#define OLDEST_ARCH {}  // of the {} tier\n\n",
                     target.tier == Tier::mma ? 800 : 750, name_of(target.tier));
}

// Breaks a long line after a comma or an operator. A comment breaks at a space, and goes on as one.
void add_line(std::string line, std::string& out) {
  const size_t indent = std::min(line.find_first_not_of(' '), line.size());
  const bool is_comment = line.compare(indent, 2, "//") == 0;
  const std::string continuation = is_comment ? "//       " : std::string(indent + 4, ' ');
  while (line.size() > kLineLength) {
    size_t cut = is_comment ? line.rfind(' ', kLineLength) : 0;
    for (const std::string_view after : {", ", " = ", " + ", " ? ", " : ", " && "}) {
      size_t at = line.rfind(after, kLineLength - after.size());
      // Not within the brackets of a type, such as Exchanged<f16, 2>.
      if (at != std::string::npos && line.compare(at, 4, ", 2>") == 0)
        at = line.rfind(after, at - 1);
      if (at != std::string::npos && cut < kLineLength / 2)
        cut = std::max(cut, at + after.size() - 1);
    }
    if (cut <= continuation.size()) break;
    out += line.substr(0, cut) + "\n";
    line.replace(0, cut + 1, continuation);
  }
  out += line + "\n";
}

std::string text_of(const Lines& lines) {
  std::string text;
  for (const std::string& line : lines) add_line(line, text);
  return text;
}

// A persistent kernel's bodies come before it, and after its template.
void add_kernel(const Kernel& kernel, std::set<std::string>& type_names,
                std::vector<Listing>& listings) {
  if (!kernel.bodies.empty()) listings.push_back({kernel.template_file});
  for (const Kernel& body : kernel.bodies)
    listings.push_back({body.name.text, body.template_file, text_of(print_body(body, type_names))});
  listings.push_back(
      {kernel.name.text, kernel.template_file, text_of(print_kernel(kernel, type_names))});
}

std::string print_listing(const Listing& listing) {
  const bool is_template = listing.template_file.empty();
  return (is_template ? fmt::format("// ---- {} ----\n", listing.name) : "") + listing.text;
}

// The length of the run of names from `at` on that repeats over the most of them, and how often.
std::pair<int, int> find_repeat(const std::vector<std::string>& names, size_t at) {
  constexpr int kLongestRun = 128;
  const auto first = names.begin() + static_cast<ptrdiff_t>(at);
  std::pair best(1, 1);
  for (int run = 1; run <= kLongestRun && run <= names.end() - first; ++run) {
    int count = 1;
    for (auto next = first + run; names.end() - next >= run && std::equal(first, first + run, next);
         next += run)
      ++count;
    if (count > 1 && run * count > best.first * best.second) best = {run, count};
  }
  return best;
}

std::string purpose_of(const Program& program) {
  if (program.role == Role::forward) return "the graph as it is written";
  if (program.role == Role::encode) return "the graph's task, for texts with no padding";
  if (program.role == Role::score) return "the log-probabilities of given tokens";
  return program.role == Role::prefill ? "a prompt into the KV cache, and the token after it"
                                       : "one more token for each row";
}

// A program's launches or stages, with a run of them that repeats written once.
std::string list_launches(const Plan& plan, const Program& program) {
  const bool is_staged = program.schedule == DecodeMode::persistent;
  const KernelCode* whole = is_staged ? &plan.kernels[program.launches[0].kernel] : nullptr;
  const std::vector<Launch>& launches = is_staged ? program.launches[0].stages : program.launches;
  const std::vector<KernelCode>& kernels = is_staged ? whole->bodies : plan.kernels;
  std::vector<std::string> names(launches.size());
  std::ranges::transform(launches, names.begin(),
                         [&](const Launch& launch) { return kernels[launch.kernel].name; });
  const std::string unit = is_staged           ? "stages of " + whole->name
                           : names.size() == 1 ? "launch"
                                               : "launches";
  std::string text = fmt::format("//\n// {}: {}, in {} {}\n", program.name, purpose_of(program),
                                 names.size(), unit);
  for (size_t at = 0; at < names.size();) {
    const auto [length, times] = find_repeat(names, at);
    if (times > 1) text += fmt::format("//   {} times:\n", times);
    for (size_t i = at; i < at + length; ++i) {
      const KernelCode& kernel = kernels[launches[i].kernel];
      text += fmt::format("//   {:<31} {}, {}\n", (times > 1 ? "  " : "") + kernel.name,
                          kernel.kind, kernel.schedule);
    }
    at += static_cast<size_t>(length) * times;
  }
  return text;
}

constexpr const char* kGuide = R"(//
// A kernel is a struct of constants and small functions, made from the graph, and an entry point
// that hands it to a template, which has the loops and the tiles. Kernels come in the order of
// their first launch. A number at the end of a kernel's name only tells it from others.
)";
constexpr const char* kSteps = R"(//
// Keys and values are kept in caches of [page, head, slot, column], with 64 slots in a page. Each
// row of the batch has its page table in `pages`, and its count of cached tokens in `lengths`.
// `context` is at least the longest row after the call. A packed program has all rows' tokens on one
// axis, and `offsets` says where each row starts. A kernel sets `fault` if an index is out of range.
)";
constexpr const char* kSeveralPrograms = R"(//
// A call runs one of these programs, by its kind and size. `dump --program` and `--dim` pick one.
)";

}  // namespace

void print_kernels(Plan& plan, const std::vector<Kernel>& kernels) {
  parallel_for(kernels.size(), [&](size_t i) {
    std::set<std::string> type_names;
    std::vector<Listing> own;
    add_kernel(kernels[i], type_names, own);
    Lines parts;
    for (const Listing& listing : with_templates(own)) parts.push_back(print_listing(listing));
    plan.kernels[i].source = fmt::format("{}{}", preamble(plan.target), fmt::join(parts, "\n"));
  });
}

std::vector<Listing> list_cuda(const Plan& plan, const std::vector<Kernel>& kernels,
                               const std::vector<int>& programs) {
  std::set<int> listed;
  std::set<std::string> type_names;
  std::vector<Listing> own;
  for (const int program : programs) {
    for (const Launch& launch : plan.programs[program].launches) {
      if (listed.insert(launch.kernel).second) add_kernel(kernels[launch.kernel], type_names, own);
    }
  }
  return with_templates(own);
}

std::string print_cuda(const Plan& plan, const std::vector<Kernel>& kernels,
                       const std::vector<int>& programs, bool only_generated) {
  std::string text = "// Generated by tinyfuse for " + plan.target.arch();
  if (const std::optional<LanguageModel>& model = plan.language_model) {
    text += fmt::format(", for a batch of up to {} and a context of {}", model->max_batch,
                        model->capacity);
  }
  text += std::string(".\n") + kGuide;
  if (std::ranges::any_of(programs, [&](int each) { return samples(plan.programs[each].role); }))
    text += kSteps;
  if (programs.size() > 1) text += kSeveralPrograms;
  for (const int program : programs) text += list_launches(plan, plan.programs[program]);
  std::vector<Listing> listings = list_cuda(plan, kernels, programs);
  text += "\n" + preamble(plan.target);
  if (only_generated) {
    text += "// The templates are in tinyfuse's codegen/kernels.\n" + includes_for(listings) + "\n";
    std::erase_if(listings, [](const Listing& listing) { return listing.template_file.empty(); });
  }
  Lines parts(listings.size());
  std::ranges::transform(listings, parts.begin(), print_listing);
  // A program's part ends with the last kernel that no program before it has.
  std::map<std::string, size_t> end_of;
  for (size_t i = 0; i < listings.size(); ++i) end_of[listings[i].name] = i + 1;
  size_t start = 0;
  for (const int program : programs) {
    size_t end = start;
    for (const Launch& launch : plan.programs[program].launches)
      end = std::max(end, end_of.at(plan.kernels[launch.kernel].name));
    if (programs.size() > 1 && end > start) {
      parts[start].insert(0,
                          fmt::format("// ======== {}{} ========\n\n", plan.programs[program].name,
                                      start > 0 ? ": its kernels that are not above" : ""));
    }
    start = end;
  }
  return fmt::format("{}{}", text, fmt::join(parts, "\n"));
}

}  // namespace tinyfuse

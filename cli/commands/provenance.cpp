// Hashes a run's model and settings, each as a text with one line for each part. Results files hold
// the hashes, so a change here keeps those files from being resumed.
#include "cli/commands/provenance.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/load/build.h"
#include "engine/load/manifest.h"
#include "engine/load/open_checkpoint.h"
#include "support/hash.h"
#include "support/parallel.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

std::string describe_weights(const Source& source) {
  if (source.origins.bundle) return source.plan.value().checksums.at(plan_file::kWeights);
  const std::vector<NodeId> ids = nodes_of(source.graph(), Op::weight);
  if (ids.empty() || !source.origins.weights) return "random";
  const std::shared_ptr<const Checkpoint> checkpoint = open_checkpoint(source);
  Names hashes(ids.size());
  parallel_for(ids.size(), [&](size_t i) {
    const StoredTensor& tensor = stored_weight(source, *checkpoint, source.graph()[ids[i]]);
    hashes[i] = tensor.format + tensor.hash();
  });
  return fmt::format("{}", fmt::join(hashes, " "));
}

std::string describe_precision(const Source& source, const Options& options) {
  const bool is_on_gpu =
      source.plan ? options.device != DeviceKind::cpu : choose_gpu(options, false).gpu.has_value();
  if (!is_on_gpu) return "f32";
  const CompileOptions chosen = compile_options(source, options);
  return fmt::format("{}{}", name_of(chosen.dtype.value_or(DType::f16)),
                     chosen.quantize ? fmt::format(" {}", name_of(*chosen.quantize)) : "");
}

}  // namespace

uint64_t hash_model(const Source& source, const Options& options, const Vocabulary& vocabulary) {
  std::string text = to_string(source.graph());
  text += describe_weights(source) + "\n";
  text += describe_precision(source, options) + "\n";  // which the weights may decide
  if (source.plan ? source.plan->options.has_fp8_cache : options.has_fp8_cache)
    text += "fp8 cache\n";
  for (const auto& [name, path] : find_tokenizer_files(find_tokenizer(source.origins).value())) {
    // The graph and the special tokens stand for the config, which also records paths and versions.
    if (name != plan_file::kConfig) text += fmt::format("{} {}\n", name, hash_hex(read_file(path)));
  }
  text += fmt::format("starts {}\nends {}\n", fmt::join(vocabulary.special.starts, " "),
                      fmt::join(vocabulary.special.ends, " "));
  return hash_of(text);
}

uint32_t hash_settings(const Prompt& prompt, const Tokenizer& tokenizer, int64_t capacity) {
  const GenerateOptions& options = prompt.options;
  const Sampling sampling = sampling_of(options);
  const std::set<std::string> stops(options.stop.begin(), options.stop.end());
  std::string text = fmt::format("id {}\nmax_tokens {}\nrepetition_penalty {}\nstop {}\n",
                                 prompt.label.id, options.max_tokens, sampling.repetition_penalty,
                                 list_in_quotes({stops.begin(), stops.end()}));
  if (sampling.temperature > 0) {
    text += fmt::format("temperature {}\ntop_k {}\ntop_p {}\nmin_p {}\nseed {}\n",
                        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
                        prompt.has_seed ? std::to_string(sampling.seed) : "random");
  }
  // So a run may go on with a larger context, or with --truncate, for prompts that were too long.
  if (!prompt.surely_fits(capacity) &&
      std::max<int64_t>(std::ssize(tokenizer.encode(prompt.text)), 1) + options.max_tokens >
          capacity)
    text += fmt::format("context {}\ntruncate {}\n", capacity, options.truncate_left);
  return static_cast<uint32_t>(hash_of(text));
}

}  // namespace tinyfuse

// Records where a model's weights, config and tokenizer come from.
#pragma once

#include <optional>
#include <vector>

#include "engine/load/location.h"
#include "engine/load/options.h"
#include "ir/tensor.h"

namespace tinyfuse {

struct Origins {
  std::optional<Location> weights;
  bool random_weights = false;
  Tensors in_memory;                  // weights by name, in place of a checkpoint
  std::optional<Path> bundle;         // its prepared weights are used, as no others were named
  std::optional<Location> tokenizer;  // if one was named
  std::vector<Location> checkpoints;  // that may hold a config and a tokenizer, best first
  std::optional<Location> adapter;    // to merge into the weights
  bool bundle_has_adapter = false;    // merged already
};

bool is_graph_file(const Location& location);

// Lets --weights, --tokenizer and --adapter win over what is there, and applies --revision. A plan
// has no `model`, and keeps the commits that it recorded.
void apply_options(Origins& origins, const Options& options,
                   const std::optional<Location>& model = std::nullopt);
Origins origins_of(const Location& model, const Options& options);  // for any model but a plan

// If `model` is an adapter's own folder or repository, makes it the adapter, and puts its base
// model in its place. Gives whichever is then the model.
Location follow_adapter(Origins& origins, const Location& model, const Options& options);

std::optional<Location> find_tokenizer(const Origins& origins);
Tokenizer load_tokenizer(const Origins& origins);

}  // namespace tinyfuse

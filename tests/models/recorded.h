// Compares a model with the outputs of transformers that record.py wrote to recorded.json.
#pragma once

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "engine/run/appender.h"
#include "ir/read/read_graph.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

using nlohmann::json;

inline json recorded() {
  return json::parse(read_file(TINYFUSE_SOURCE_DIR "/tests/models/recorded.json"), nullptr,
                     /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

inline LoadedGraph graph_for(const json& config) {
  const std::string type = config.at("model_type");
  for (const auto& file : std::filesystem::directory_iterator(TINYFUSE_SOURCE_DIR "/models")) {
    if (!file.is_regular_file()) continue;
    const std::string text = read_file(file);
    if (std::ranges::count(model_types_of(text), type) > 0)
      return read_graph({file.path().filename(), text, config.dump()});
  }
  fail("no graph has the model_type {}.", type);
}

// The same as in record.py. The name is the seed, so a wrong name gives a wrong result.
inline Tensor weight_for(const Node& node) {
  uint64_t seed = 1;
  for (const unsigned char byte : node.name) seed = (seed * 131 + byte) % std::minstd_rand::modulus;
  std::minstd_rand engine(seed);
  Tensor tensor = Tensor::zeros(DType::f32, evaluate(node.shape(), {}));
  const double mean = tensor.shape.size() == 1 && node.name.ends_with("weight") ? 1 : 0;
  for (int64_t i = 0; i < tensor.count(); ++i) {
    tensor.set(i, mean + static_cast<double>(engine()) / std::minstd_rand::modulus - 0.5);
  }
  return tensor;
}

// Relative L2, over the first `columns` of each row of `actual` from `first_row` on.
inline double error_against(const json& expected, const Tensor& actual, int64_t columns,
                            int64_t first_row = 0) {
  double difference = 0;
  double size = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    const int64_t offset = (first_row + i / columns) * actual.shape.back() + i % columns;
    difference += std::pow(as_double(actual.get(offset)) - expected[i].get<double>(), 2);
    size += std::pow(expected[i].get<double>(), 2);
  }
  return std::sqrt(difference / size);
}

inline void check_encoder(Instance& model, const json& expected, double bound) {
  Tensors inputs;
  for (const auto& [name, rows] : expected.at("inputs").items()) {
    const auto batch = static_cast<int64_t>(rows.size());
    const auto tokens = static_cast<int64_t>(rows[0].size());
    const Tensor& tensor = inputs[name] = Tensor::zeros(DType::i64, {batch, tokens});
    for (int64_t i = 0; i < tensor.count(); ++i) {
      tensor.set(i, rows[i / tokens][i % tokens].get<int64_t>());
    }
  }
  const Tensor states = model.run(inputs).at("last_hidden_state");
  CHECK(error_against(expected.at("last_hidden_state"), states, expected.at("columns")) < bound);
}

// All the ids but the last as a prefill, and then that one through the cache.
inline void check_cached(Instance& model, const json& expected, double bound) {
  const std::vector<int32_t> ids = expected.at("ids");
  const auto before = static_cast<int64_t>(ids.size()) - 1;
  REQUIRE(model.language_model().cache_obstacle.empty());
  Appender text(model);
  text.append(make_ids(std::span(ids).first(before), {1, before}));
  const Tensor logits = text.append(make_ids(std::span(ids).last(1), {1, 1}));
  CHECK(error_against(expected.at("last_logits"), logits, logits.shape.back()) < bound);
}

}  // namespace tinyfuse::testing

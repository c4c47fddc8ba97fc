// Writes small BERT checkpoints, whose tokens are the letters.
#pragma once

#include "tests/cli/command.h"

namespace tinyfuse::testing {

// `head` is the end of the class's name. Every one has the same trunk, and takes 40 tokens.
inline void write_bert(const Path& folder, const std::string& head, const Words& labels = {}) {
  json config = {{"model_type", "bert"},   {"architectures", {"Bert" + head}},
                 {"vocab_size", 57},       {"max_position_embeddings", 40},
                 {"hidden_size", 32},      {"intermediate_size", 32},
                 {"num_hidden_layers", 1}, {"num_attention_heads", 2}};
  for (size_t i = 0; i < labels.size(); ++i) config["id2label"][std::to_string(i)] = labels[i];
  const Path file = Path(TINYFUSE_SOURCE_DIR) / "models/bert.json";
  const LoadedGraph loaded = read_graph({file, read_file(file), config.dump()});
  Tensors weights;
  for (const NodeId id : nodes_of(loaded.graph, Op::weight))
    weights[loaded.graph[id].name] = random_weight(loaded.graph, id);
  std::string vocabulary = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n";
  for (char letter = 'a'; letter <= 'z'; ++letter)
    vocabulary += fmt::format("{0}\n##{0}\n", letter);
  std::filesystem::create_directory(folder);
  write_file(folder / "config.json", config.dump());
  write_file(folder / "vocab.txt", vocabulary);
  write_safetensors(folder / "model.safetensors", weights);
}

// Its modules are a Transformer, Pooling and then these.
inline void write_sentence_files(const Path& folder, const json& pooling, const Words& more = {}) {
  json modules = {{{"path", ""}, {"type", "sentence_transformers.models.Transformer"}},
                  {{"path", "1_Pooling"}, {"type", "sentence_transformers.models.Pooling"}}};
  for (const std::string& kind : more)
    modules.push_back({{"path", "2"}, {"type", "sentence_transformers.models." + kind}});
  std::filesystem::create_directory(folder / "1_Pooling");
  write_file(folder / "modules.json", modules.dump());
  write_file(folder / "1_Pooling/config.json", pooling.dump());
}

// Of 1 to 30 letters.
inline Words varied_texts(int count) {
  Words texts;
  for (int i = 0; i < count; ++i)
    texts.push_back(
        std::string("of shoes and ships and sealing wax").substr(i % 2 * 3, 1 + i * 7 % 30));
  return texts;
}

inline std::string as_lines(const Words& texts) {
  std::string lines;
  for (const std::string& text : texts) lines += text + "\n";
  return lines;
}

inline double largest_gap(const std::vector<float>& a, const std::vector<float>& b) {
  REQUIRE(a.size() == b.size());
  float gap = 0;
  for (size_t i = 0; i < a.size(); ++i) gap = std::max(gap, std::abs(a[i] - b[i]));
  return gap;
}

}  // namespace tinyfuse::testing

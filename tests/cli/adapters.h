// Gives the sandbox's model a LoRA adapter.
#pragma once

#include "tests/cli/command.h"

namespace tinyfuse::testing {

// Writes the folder `lora`, and `merged`, which is `tiny` with the product added by hand.
template <class Machine>
struct WithAdapter : Machine {
  static constexpr const char* kA = "base_model.model.transformer.h.0.attn.c_proj.lora_A.weight";
  static constexpr const char* kB = "base_model.model.transformer.h.0.attn.c_proj.lora_B.weight";

  WithAdapter() {
    std::filesystem::create_directory(this->at("lora"));
    save_adapter();
    std::filesystem::copy(this->at("tiny"), this->at("merged"));
    const Tensor& weight = this->weights.at("h.0.attn.c_proj.weight");
    for (int64_t i = 0; i < weight.count(); ++i) {
      const double product =
          as_double(factors[kA].get(i / 64)) * as_double(factors[kB].get(i % 64));
      weight.set(i, as_double(weight.get(i)) + 2 * product);
    }
    write_safetensors(this->at("merged/model.safetensors"), this->weights);
  }

  void save_adapter() const {
    write_file(this->at("lora/adapter_config.json"), adapter.dump());
    write_safetensors(this->at("lora/adapter_model.safetensors"), factors);
  }

  json tokens_of(Words words) const {
    words.insert(words.begin(), {"generate", "-n", "8"});
    words.emplace_back("hello");
    return this->result_of(words)["tokens"];
  }

  json adapter = {
      {"peft_type", "LORA"}, {"r", 1}, {"lora_alpha", 2}, {"base_model_name_or_path", "tiny"}};
  Tensors factors = {{kA, random_floats("a", DType::f32, {1, 64}, 0, 1)},
                     {kB, random_floats("b", DType::f32, {64, 1}, 0, 1)}};
};

}  // namespace tinyfuse::testing

// Fills and converts the input tensors of a step.
#include "engine/load/token_inputs.h"

#include <algorithm>

#include "support/error.h"

namespace tinyfuse {

Tensor make_ids(std::span<const int32_t> values, std::vector<int64_t> shape) {
  Tensor ids = Tensor::zeros(DType::i32, std::move(shape));
  if (ids.count() != values.size()) internal_error("the ids do not fill {}", to_string(ids.type()));
  std::copy(values.begin(), values.end(), ids.as<int32_t>());
  return ids;
}

Tensor convert_ids(const Tensor& ids, DType to) {
  if (!is_integer(ids.dtype) || ids.dtype == to) return ids;
  Tensor converted = convert(ids, to);
  for (int64_t i = 0, count = ids.count(); i < count; ++i) {
    if (converted.get(i) != ids.get(i)) {
      fail("the token id {} does not fit in {}", to_string(ids.get(i)), name_of(to));
    }
  }
  return converted;
}

Tensors step_tensors(std::span<const StepRow> rows, const Bindings& sizes) {
  Tensors tensors;
  for (const StepInput& input : step_inputs()) {
    std::vector<int32_t> words;
    append_input(input, rows, sizes, words);
    tensors[input.name] = make_ids(words, evaluate(input.shape(step_shape(sizes)), {}));
  }
  return tensors;
}

}  // namespace tinyfuse

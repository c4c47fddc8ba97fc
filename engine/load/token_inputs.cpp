// Fills and converts the input tensors of a step.
#include "engine/load/token_inputs.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "ir/plan/plan.h"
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

Tensors step_inputs(const Tensor& ids, int64_t length) {
  const int64_t batch = ids.shape[0];
  std::vector<int32_t> slots(batch);
  std::iota(slots.begin(), slots.end(), 0);
  const std::vector<int32_t> lengths(batch, static_cast<int32_t>(length));
  return {{step::kIds, ids},
          {step::kSlots, make_ids(slots, {batch})},
          {step::kLengths, make_ids(lengths, {batch})}};
}

void add_sampling_inputs(Tensors& inputs, std::span<const Sampling> rows, int64_t vocabulary) {
  const Tensor settings = Tensor::zeros(DType::i32, {std::ssize(rows), kSamplingWords});
  std::memcpy(settings.data.get(), rows.data(), rows.size_bytes());
  inputs[step::kSampling] = settings;
  inputs[step::kSeen] = Tensor::zeros(DType::boolean, {std::ssize(rows), vocabulary});
}

}  // namespace tinyfuse

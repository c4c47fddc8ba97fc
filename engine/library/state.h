// Holds what a public Model shares with its sequences and runners.
#pragma once

#include "engine/model/loaded_model.h"
#include "tinyfuse/tinyfuse.h"

namespace tinyfuse {

struct Model::State : LoadedModel {
  using LoadedModel::LoadedModel;
};

// They share the caller's memory.
Tensors tensors_of(const TensorViews& views);

}  // namespace tinyfuse

#!/usr/bin/env bash
# Compiles the models for the GPU architectures with NVRTC, and GPT-2 with an NVRTC 12 too. It needs
# no GPU. `make architectures` sets it up. Arguments narrow it to some architectures.
# Each architecture compiles a model in each type, and the models take turns. With FULL=1, each
# architecture compiles every model in every type.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

architectures=("$@")
(($# > 0)) || architectures=(sm_75 sm_80 sm_86 sm_89 sm_90a sm_100 sm_120)
export TINYFUSE_CACHE=$PWD/build/tests/cache
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT

# Goes on after a failure, so that one run shows them all.
failed=()
compile() {
  local label="$*${TINYFUSE_NVRTC:+ with $TINYFUSE_NVRTC}"
  echo "== $label"
  build/tinyfuse compile "$@" -o "$work/plan" || failed+=("$label")
}

models=(models/*.json)
dtypes=(f16 bf16 f32)
for a in "${!architectures[@]}"; do
  arch=${architectures[a]}
  for m in "${!models[@]}"; do
    for d in "${!dtypes[@]}"; do
      [[ ${FULL:-} ]] || (((a * ${#dtypes[@]} + d) % ${#models[@]} == m)) || continue
      compile "${models[m]}" --arch "$arch" --dtype "${dtypes[d]}"
    done
  done
  compile examples/attention_backward.json --arch "$arch" --dtype bf16
  # One architecture of each tier. Batches bring in the other decode kernels.
  [[ ${FULL:-} || $arch =~ sm_(75|80|90a) ]] || continue
  batch=16
  [[ ${FULL:-} || $arch != sm_80 ]] || batch=2
  TINYFUSE_NVRTC=build/nvrtc-12/libnvrtc.so.12 compile models/gpt2.json --arch "$arch" --max-batch $batch
done

if ((${#failed[@]} > 0)); then
  printf 'error: %s failed\n' "${failed[@]}" >&2
  exit 1
fi

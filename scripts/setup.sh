#!/usr/bin/env bash
# Installs what the build needs and this machine lacks. With --linters, the linters too. With
# --nvrtc-12 or --nvdisasm, only that older NVRTC or the disassembler, into a folder of build/.
# With --nvcc, only a compiler for exports, into build/cuda. With --browser, only Chromium and what
# drives it. With --python, only what the Python tests need, into build/python. With --fuzzer, only
# Clang and its libFuzzer. With --pip, what `pip install` needs, which brings its own NVRTC.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each is a Debian package, then a command that succeeds if it is there, however it was installed.
needs=(
  "g++ command -v g++"
  "make command -v make"
  "cmake command -v cmake"
  "ninja-build command -v ninja"
  "pkg-config command -v pkg-config"
  "ca-certificates test -e /etc/ssl/certs/ca-certificates.crt -o -e /etc/pki/tls/cert.pem"
  "libfmt-dev has_header fmt/core.h"
  "nlohmann-json3-dev has_header nlohmann/json.hpp"
  "doctest-dev has_header doctest/doctest.h"
  "libcli11-dev has_header CLI/CLI.hpp"
  "libxxhash-dev pkg-config libxxhash"
  "libopenblas-dev pkg-config openblas"
  "libpcre2-dev pkg-config libpcre2-8"
  "libutf8proc-dev pkg-config libutf8proc"
  "libcurl4-openssl-dev pkg-config libcurl"
  "libssl-dev pkg-config libcrypto"
)
pip_needs=(
  "python3-dev has_python_header"
  "python3-venv python3 -m ensurepip --version"
)
python_needs=(
  "ccache command -v ccache" # so that pip reuses what build/ has compiled
  "${pip_needs[@]}"
)
linter_needs=(
  "clang-format command -v clang-format"
  "clang-tidy command -v clang-tidy"
  "git command -v git"
  "${python_needs[@]}"
)

browser_needs=(
  "chromium command -v chromium"
  "chromium-driver command -v chromedriver"
  "fonts-dejavu-core test -d /usr/share/fonts/truetype/dejavu"
  "python3-venv python3 -m ensurepip --version"
)

has_header() { c++ -std=c++20 -x c++ -E - <<<"#if !__has_include(<$1>)"$'\n#error\n#endif'; }
has_python_header() { [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]; }
has_libfuzzer() { compgen -G "$(clang++ -print-runtime-dir)/libclang_rt.fuzzer*"; }
has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }
is_installed() { [[ $(dpkg-query -W -f '${Status}' "$1") == *" installed" ]]; }

install_missing() {
  local need package probe missing=() sudo=()
  for need in "$@"; do
    read -r package probe <<<"$need"
    { is_installed "$package" || $probe; } &>/dev/null || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ! has_apt; then
    echo "Could not find these, named as on Debian: ${missing[*]}" >&2
    echo "Install them with your system's package manager if the build fails." >&2
    return 0
  fi
  if ((EUID != 0)); then
    sudo=(sudo)
    if ! command -v sudo >/dev/null; then
      echo "error: packages are missing. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
  fi
  echo "Installing the missing packages: ${missing[*]}" >&2
  # One unreachable source fails the update, though the others may be enough.
  "${sudo[@]}" apt-get -q update || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -q -y -o DPkg::Lock::Timeout=300 --no-install-recommends install "${missing[@]}"
}

# Looks where the product looks (runtime/cuda/nvrtc.cpp).
has_nvrtc() {
  local folder folders root
  [[ -z ${TINYFUSE_NVRTC:-} ]] || return 0
  [[ ! $(PATH=$PATH:/sbin ldconfig -p 2>/dev/null) =~ libnvrtc\.so\.1[23] ]] || return 0
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}"
  for root in "${CUDA_HOME:-}" "${CUDA_PATH:-}"; do
    [[ -z $root ]] || folders+=("$root/lib64" "$root/lib")
  done
  for folder in "${folders[@]}" /usr/local/cuda/lib64 build/nvrtc; do
    [[ ! -e $folder/libnvrtc.so.13 && ! -e $folder/libnvrtc.so.12 ]] || return 0
  done
  return 1
}

nvrtc_12="nvidia-cuda-nvrtc-cu12==12.8.*"

# A driver loads only cubins of its own major version or an older one.
nvrtc_for_driver() {
  if [[ $(nvidia-smi 2>/dev/null) =~ CUDA[A-Z\ ]*Version:\ *([0-9]+) ]] && ((BASH_REMATCH[1] < 13)); then
    echo "$nvrtc_12"
  else
    echo "nvidia-cuda-nvrtc==13.0.*"
  fi
}

# fetch WHEEL FOLDER FILES. A caller tests the status, which turns `set -e` off: hence each `|| exit`.
fetch() (
  wheel=$1
  folder=$2
  files=$3
  install_missing "python3-pip python3 -m pip --version" || exit
  echo "Fetching NVIDIA's $wheel into $folder" >&2
  mkdir -p build && work=$(mktemp -d build/wheel.XXXXXX) || exit
  trap 'rm -rf "$work"' EXIT
  python3 -m pip download --disable-pip-version-check --no-deps --only-binary :all: \
    --dest "$work" "$wheel" || exit
  python3 -m zipfile -e "$work"/*.whl "$work/wheel" && mkdir "$work/flat" || exit
  find "$work/wheel" -type f -name "$files" ! -name '*.alt.*' -exec mv -t "$work/flat" {} + || exit
  chmod +x "$work"/flat/* && mv -T "$work/flat" "$folder"
)

fetch_nvrtc() { fetch "$1" "$2" 'libnvrtc*.so*'; }

# NVIDIA's wheels unpack to one toolkit, but for the names that nvcc and CMake look for.
fetch_nvcc() {
  install_missing "python3-pip python3 -m pip --version"
  echo "Fetching NVIDIA's nvcc into build/cuda" >&2
  rm -rf build/cuda build/cuda-wheels
  python3 -m pip install -q --disable-pip-version-check --no-deps --only-binary :all: --target build/cuda-wheels \
    nvidia-{cuda-nvcc,cuda-crt,cuda-cccl,cuda-runtime,nvvm}"==13.0.*"
  ln -s lib build/cuda-wheels/nvidia/cu13/lib64
  ln -s libcudart.so.13 build/cuda-wheels/nvidia/cu13/lib/libcudart.so
  mv build/cuda-wheels/nvidia/cu13 build/cuda
  rm -rf build/cuda-wheels
}

# Makes build/NAME a Python environment with what scripts/NAME.txt lists.
install_python() {
  cmp -s "scripts/$1.txt" "build/$1/installed.txt" && return
  echo "Installing the packages of scripts/$1.txt into build/$1" >&2
  python3 -m venv --clear "build/$1"
  "build/$1/bin/pip" install -q --disable-pip-version-check -r "scripts/$1.txt"
  cp "scripts/$1.txt" "build/$1/installed.txt"
}

case "$*" in
  "")
    install_missing "${needs[@]}"
    has_nvrtc || fetch_nvrtc "$(nvrtc_for_driver)" build/nvrtc ||
      echo "warning: could not fetch NVRTC. The CPU will do; for a GPU, install CUDA 12 or 13." >&2
    ;;
  --pip)
    install_missing "${needs[@]}" "${pip_needs[@]}"
    ;;
  --linters)
    install_missing "${needs[@]}" "${linter_needs[@]}"
    install_python linters
    ;;
  --python)
    install_missing "${python_needs[@]}"
    install_python python
    # The tests use only its client, which needs none of its large dependencies.
    build/python/bin/pip install -q --disable-pip-version-check --no-deps lm-eval==0.4.13
    ;;
  --browser)
    install_missing "${browser_needs[@]}"
    install_python browser
    ;;
  --fuzzer)
    install_missing "clang command -v clang++" "libclang-rt-dev has_libfuzzer"
    ;;
  --nvcc)
    command -v nvcc >/dev/null || [[ -x build/cuda/bin/nvcc ]] || fetch_nvcc
    ;;
  --nvrtc-12)
    [[ -e build/nvrtc-12/libnvrtc.so.12 ]] || fetch_nvrtc "$nvrtc_12" build/nvrtc-12
    ;;
  --nvdisasm)
    [[ -e build/nvdisasm/nvdisasm ]] || fetch "nvidia-cuda-nvdisasm==13.2.*" build/nvdisasm nvdisasm
    ;;
  *)
    echo "usage: $0 [--pip | --linters | --python | --browser | --fuzzer | --nvcc | --nvrtc-12 | --nvdisasm]" >&2
    exit 2
    ;;
esac

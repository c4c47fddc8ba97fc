#!/usr/bin/env bash
# Runs every linter, even after one has failed. `make lint` sets them up and calls this.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

# check TOOL PATHSPEC... -- ARGUMENTS_OF_XARGS...: runs a tool on the files, bar the generated ones.
failed=()
check() {
  local tool=$1 patterns=()
  shift
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  shift
  echo "== $tool"
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" ':!examples/*.cu' |
    xargs -0 -r "$@" || failed+=("$tool")
}

check clang-format '*.h' '*.cpp' '*.cuh' '*.cu' -- clang-format --dry-run --Werror
# The order of a file's imports depends on which other files exist, and ruff's cache does not see that.
check "ruff check" '*.py' '*.pyi' -- build/linters/bin/ruff check --no-cache
check "ruff format" '*.py' '*.pyi' -- build/linters/bin/ruff format --diff
check mypy '*.py' ':!tests' -- build/linters/bin/mypy
echo "== layers"
# may_include FOLDER OTHERS: the folder's files include only their own and those of the OTHERS, as
# the table in docs/architecture.md says. In OTHERS, `ir` stands for its subfolders too.
may_include() {
  if git grep --untracked -nP "^#include \"(?!$1/[^/]+\"|($2|support|tinyfuse)/)" -- \
    ":(glob)$1/*.h" ":(glob)$1/*.cpp"; then
    failed+=("the layering of $1/")
  fi
}
# in_layers FOLDER OTHERS SUBFOLDER...: each subfolder may also include those before it, and the
# folder's own files may include them all.
in_layers() {
  local folder=$1 others=$2 subfolder
  for subfolder in "${@:3}"; do
    may_include "$folder/$subfolder" "$others"
    others+="|$folder/$subfolder"
  done
  may_include "$folder" "$others"
}
in_layers support support io
in_layers ir support size
for folder in read eval plan; do may_include "ir/$folder" 'ir/size|ir(?=/[^/]+")'; done
in_layers passes ir graph lm fusion lower persistent
in_layers runtime ir cuda weights
in_layers text 'text(?=/[^/]+")' hub tokenizer
for folder in codegen report; do may_include "$folder" ir; done
may_include export 'ir|runtime'
in_layers engine 'ir|passes|codegen|runtime|report|export|text' \
  load weights tune package run generate encode inspect model library
in_layers cli 'ir|text|runtime/weights|engine|cli(?=/console)' commands
may_include python/core 'engine|cli|runtime'
# Headers are checked through the files that include them. -w leaves warnings to the compiler.
tidy=(clang-tidy --config-file=.clang-tidy --quiet --extra-arg=-w --extra-arg=-fno-caret-diagnostics)
jobs=${JOBS:-$(nproc)}
# Most sources are checked through their folder's unity file, so its headers are parsed once.
echo "== clang-tidy"
mapfile -t unity_files < <(grep -oP '"file": "\K.*/Unity/.*(?=")' build/compile_commands.json)
git ls-files --cached --others --exclude-standard -- '*.cpp' ':!python' | sed "s|^|$PWD/|" |
  grep -vxFf <(grep -ohP '#include "\K.*(?=")' "${unity_files[@]}" /dev/null) |
  cat <(printf '%s\n' "${unity_files[@]}") - | grep . |
  xargs -d '\n' -n 1 -P "$jobs" "${tidy[@]}" -p build || failed+=(clang-tidy)
# Only pip configures the Python module, so build/ has no commands for it.
check "clang-tidy of the Python module" 'python/*.cpp' -- -I FILE -P "$jobs" "${tidy[@]}" FILE -- \
  -std=c++20 -I"$PWD" -I"$PWD/include" -DTINYFUSE_VERSION='""' \
  -isystem "$(build/linters/bin/python -m nanobind --include_dir)" \
  -isystem "$(build/linters/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

if ((${#failed[@]} > 0)); then
  printf 'error: %s failed\n' "${failed[@]}" >&2
  exit 1
fi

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
check "ruff check" '*.py' -- build/linters/bin/ruff check
check "ruff format" '*.py' -- build/linters/bin/ruff format --diff
check mypy '*.py' ':!tests' -- build/linters/bin/mypy
echo "== chart"
build/linters/bin/python bench/chart.py --check || failed+=(chart)
# Headers are checked through the files that include them. -w leaves warnings to the compiler.
check clang-tidy '*.cpp' -- -n 1 -P "${JOBS:-$(nproc)}" \
  clang-tidy -p build --quiet --extra-arg=-w --extra-arg=-fno-caret-diagnostics

if ((${#failed[@]} > 0)); then
  printf 'error: %s failed\n' "${failed[@]}" >&2
  exit 1
fi

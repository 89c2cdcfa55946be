#!/usr/bin/env bash
# Runs every formatter and linter, and fails at the end if any had something to say. `make lint` sets them up.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

failed=()
check() {
  echo "== $*"
  "$@" || failed+=("$1 ${2-}")
}

check_kernel_format() {
  find kernels \( -name '*.cu' -o -name '*.cuh' \) -exec clang-format --dry-run --Werror {} +
}

check cargo fmt --all --check
# The release profile shares its build scripts and macros with the build that the tests use.
check cargo clippy --release --locked --all-targets -- -D warnings
check ruff format --check
check ruff check
check mypy
check check_kernel_format

if ((${#failed[@]})); then
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
fi

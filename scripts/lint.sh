#!/usr/bin/env bash
# lint.sh BUILD_DIR   checks format, layers, scripts and C++; BUILD_DIR must have been configured
# lint.sh --format    rewrites the sources in the project's format
set -euo pipefail
cd "$(dirname "$0")/.."

tools=build/lint-tools
if [[ ! -x $tools/bin/mypy ]]; then
  python3 -m venv $tools
  $tools/bin/pip install --quiet --disable-pip-version-check ruff==0.14.0 mypy==1.18.2
fi

sources() { git ls-files --cached --others --exclude-standard -z -- "$@"; }

if [[ $1 == --format ]]; then
  sources '*.cpp' '*.hpp' | xargs -0 clang-format-19 -i
  exec $tools/bin/ruff format --quiet
fi

sources '*.cpp' '*.hpp' | xargs -0 clang-format-19 --dry-run --Werror
$tools/bin/ruff format --check --quiet
$tools/bin/ruff check --quiet
$tools/bin/mypy
sources '*.sh' .ci/run | xargs -0 shellcheck
python3 scripts/check_layers.py
# CUDA sources are left to nvcc's own warnings, as this clang cannot read the toolkit's headers.
run-clang-tidy-19 -quiet -p "$1" -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option \
  "^$PWD/(src|cli|bench|examples|tests)/.*\.cpp$" 2>&1 |
  { grep -vE '^(\[|Running|$)|warnings? generated' || true; }
echo "The linters found nothing."

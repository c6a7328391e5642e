#!/usr/bin/env bash
# check_install.sh CMAKE BUILD_DIR
# Installs a build, moves the result, and uses it.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$1" --install "$2" --prefix "$scratch/first" >/dev/null
mv "$scratch/first" "$scratch/prefix"
"$(dirname "$0")/use_prefix.sh" "$1" "$scratch/prefix"

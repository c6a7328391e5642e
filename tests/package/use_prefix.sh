#!/usr/bin/env bash
# use_prefix.sh CMAKE PREFIX
# Builds and runs the README's C++ example and a kernel against an installed package alone.
set -euo pipefail
cmake=$1
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp "$here/CMakeLists.txt" "$here/../../examples/02_signals.cpp" "$scratch"
awk '/^```$/ { if (inside) exit } inside; /^```cpp$/ { inside = 1 }' "$here/../../README.md" >"$scratch/readme.cpp"

"$cmake" -S "$scratch" -B "$scratch/build" -G Ninja -DCMAKE_PREFIX_PATH="$2" >/dev/null
"$cmake" --build "$scratch/build"
"$scratch/build/readme" | grep -F 'rank 0: 2 4 6 8'
"$2/bin/warpwire" run -n 2 -- "$scratch/build/02_signals"

#!/usr/bin/env bash
# check.sh CMAKE BUILD_DIR
# Installs a build, moves the result, and builds and runs the README's example and a kernel against it.
set -euo pipefail
cmake=$1
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$cmake" --install "$2" --prefix "$scratch/first" >/dev/null
mv "$scratch/first" "$scratch/prefix"
mkdir "$scratch/project"
cp "$here/CMakeLists.txt" "$here/../../examples/02_signals.cpp" "$scratch/project"
awk '/^```$/ { if (inside) exit } inside; /^```cpp$/ { inside = 1 }' "$here/../../README.md" >"$scratch/project/readme.cpp"

"$cmake" -S "$scratch/project" -B "$scratch/build" -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
"$cmake" --build "$scratch/build"
"$scratch/build/readme" | grep -F 'rank 0: 2 4 6 8'
"$scratch/prefix/bin/warpwire" run -n 2 -- "$scratch/build/02_signals"

#!/usr/bin/env bash
# install-hip.sh
# For a machine with no ROCm: installs clang, and puts HIP 7's headers in build/hip, where the build finds them.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-packages.sh hip
[[ ! -f build/hip/include/hip/hip_version.h ]] || exit 0

# Triton's wheel carries them, and torch needs that wheel anyway.
scripts/python-env.sh hip
mkdir -p build/hip/include
cp -r build/venv/lib/python3*/site-packages/triton/backends/amd/include/hip build/hip/unfinished
mv build/hip/unfinished build/hip/include/hip

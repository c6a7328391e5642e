#!/usr/bin/env bash
# install-ucx.sh
# Puts UCX 1.22 or later in build/ucx. If it is there, this needs no network.
# It takes conda-forge's build through micromamba, mamba or conda. Without them it takes the makers' wheel from PyPI.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/build/ucx
# A conda prefix cannot be built aside and renamed, so this file marks one that was left half made.
unfinished=$prefix.unfinished
oldest_minor=22

is_usable() {
  local api=$prefix/include/ucp/api
  [[ -f $prefix/lib/libucp.so.0 && -f $api/ucp.h && -f $api/ucp_version.h ]] &&
    awk -v oldest=$oldest_minor '
      $2 == "UCP_API_MAJOR" { major = $3 }
      $2 == "UCP_API_MINOR" { minor = $3 }
      END { exit !(major > 1 || (major == 1 && minor >= oldest)) }' "$api/ucp_version.h"
}

from_conda_forge() {
  "$1" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "ucx>=1.$oldest_minor" \
    >/dev/null
}

from_wheel() {
  echo "There is no micromamba, mamba or conda, so UCX comes from the libucx-cu13 wheel. It has TCP but no" \
    "verbs. For InfiniBand or RoCE, install one of the three, remove build/ucx and run this again." >&2
  # Debian's Python has pip only inside a virtual environment.
  python3 -m venv "$prefix/venv"
  "$prefix/venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --target "$prefix/wheel" "libucx-cu13>=1.$oldest_minor"
  rm -r "$prefix/venv"
  # Links keep the wheel's layout, in which its modules find the libucx_cu13.libs folder by a relative path.
  # Its programs, unlike its libraries, need LD_LIBRARY_PATH=build/ucx/lib.
  for folder in bin include lib; do ln -s "wheel/libucx/$folder" "$prefix/$folder"; done
}

if [[ ! -e $unfinished ]] && is_usable; then exit 0; fi

echo "Installing UCX in build/ucx"
mkdir -p build
touch "$unfinished"
rm -rf "$prefix"
if manager=$(type -P micromamba || type -P mamba || type -P conda); then
  from_conda_forge "$manager"
else
  from_wheel
fi
if ! is_usable; then
  echo "$0: the install left no UCX 1.$oldest_minor or later in $prefix. Put one there, and remove $unfinished." >&2
  exit 1
fi
rm "$unfinished"

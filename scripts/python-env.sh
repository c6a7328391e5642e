#!/usr/bin/env bash
# python-env.sh GROUP...
# Makes build/venv, and installs those of pyproject.toml's dependency groups in it. If all is there, it needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."

pip=(build/venv/bin/python -m pip install --quiet --disable-pip-version-check)
[[ -x build/venv/bin/pip ]] || python3 -m venv build/venv
"${pip[@]}" 'pip>=25.1'
"${pip[@]}" "${@/#/--group=}"

#!/usr/bin/env bash
# under_torchrun.sh PYTHON COMMAND [ARG...]
# For in_namespaces.sh: starts four ranks of the command on this node of two.
set -euo pipefail
export WARPWIRE_INTERFACE=link0
exec "$1" -m torch.distributed.run --nnodes=2 --nproc-per-node=4 --node-rank="$NODE_RANK" \
  --master-addr="$ROOT_ADDRESS" --master-port=29500 --no-python "${@:2}"

#!/usr/bin/env bash
# in_namespaces.sh COMMAND [ARG...]
# Runs the command twice at once, in two network namespaces that stand for two nodes. Two links join them:
#
#            NODE_RANK=0   NODE_RANK=1
#   link0    10.77.0.1     10.77.0.2     ROOT_ADDRESS=10.77.0.1 in both
#   link1    10.77.1.1     10.77.1.2
#
# The first to fail ends the other, and gives this script its status. 77 means that no namespace can be made here.
#
# TIME_LIMIT=SECONDS   when to end both, with status 124. The default is 600
set -euo pipefail

limit=${TIME_LIMIT:-600}
if (($# == 0)) || [[ ! $limit =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: [TIME_LIMIT=SECONDS] $0 COMMAND [ARG...]" >&2
  exit 2
fi
PATH=$PATH:/usr/sbin:/sbin
namespaces=()
running=()

clean_up() {
  trap '' HUP INT TERM
  set +e
  local namespace
  ((${#running[@]} == 0)) || kill "${running[@]}" 2>/dev/null
  wait
  for namespace in "${namespaces[@]}"; do
    # Some launchers give each worker a session of its own, where timeout's signal does not reach it.
    ip netns pids "$namespace" | xargs -r kill -KILL 2>/dev/null
    ip netns delete "$namespace"
  done
}

skip() {
  echo "Skipped: $1" >&2
  exit 77
}

make_namespaces() {
  local name trouble
  command -v ip >/dev/null || skip "there is no ip program to make network namespaces with. Install iproute2."
  for name in "warpwire-$$-$SRANDOM-"{0,1}; do
    trouble=$(ip netns add "$name" 2>&1) || skip "no network namespace can be made ($trouble). Run this as root."
    namespaces+=("$name")
  done
}

join_namespaces() {
  local link node
  for link in 0 1; do
    ip -n "${namespaces[0]}" link add name link$link type veth peer name link$link netns "${namespaces[1]}"
  done
  for node in 0 1; do
    ip -n "${namespaces[node]}" link set dev lo up
    for link in 0 1; do
      ip -n "${namespaces[node]}" address add 10.77.$link.$((node + 1))/24 dev link$link
      ip -n "${namespaces[node]}" link set dev link$link up
    done
  done
}

# The kernel may report a carrier a second late, and until then UCX passes the link over.
await_links() {
  local namespace deadline=$((SECONDS + 10))
  for namespace in "${namespaces[@]}"; do
    until [[ $(ip -n "$namespace" -oneline link show | grep -c 'state UP') == 2 ]]; do
      if ((SECONDS > deadline)); then
        echo "$0: the links of $namespace did not come up within 10 s." >&2
        exit 1
      fi
      sleep 0.05
    done
  done
}

# It polls, since `wait -n` can miss a process that ended before it was called.
await_nodes() {
  local node status
  while ((${#running[@]} > 0)); do
    sleep 0.05
    for node in "${!running[@]}"; do
      ! kill -0 "${running[node]}" 2>/dev/null || continue
      status=0
      wait "${running[node]}" || status=$?
      unset 'running[node]'
      ((status != 0)) || continue
      if ((SECONDS - started >= limit)); then
        echo "$0: node $node did not finish within $limit s. If it is only slow, raise TIME_LIMIT." >&2
        exit 124
      fi
      echo "$0: node $node failed with status $status." >&2
      exit $status
    done
  done
}

trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
make_namespaces
join_namespaces
await_links
started=$SECONDS
for node in 0 1; do
  # `ip netns exec` also mounts that namespace's /sys.
  NODE_RANK=$node ROOT_ADDRESS=10.77.0.1 timeout --kill-after=5 "$limit" ip netns exec "${namespaces[node]}" "$@" &
  running[node]=$!
done
await_nodes

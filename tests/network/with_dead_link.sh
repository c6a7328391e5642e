#!/usr/bin/env bash
# with_dead_link.sh COMMAND [ARG...]
# For in_namespaces.sh: link1 loses all packets, as behind a firewall, since they go to an address that nobody has.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
ip neighbour replace "10.77.1.$((2 - NODE_RANK))" lladdr 02:00:00:00:00:99 dev link1 nud permanent
exec "$@"

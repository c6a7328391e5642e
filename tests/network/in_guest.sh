#!/usr/bin/env bash
# in_guest.sh COMMAND [ARG...]
# Runs the command in an emulated machine that has the Soft-RoCE device rxe0 and no other network, and exits with its
# status. 124 means that the guest ran out of time, and 125 that it could not be made or never reported.
#
# The command sees this host's files read-only, and keeps its working directory and environment. It can write to /tmp
# and /dev/shm, where nothing outlives the guest. It has no input, and both of its outputs go to standard output.
# The first run downloads Debian's kernel and busybox, and keeps what it needs of them in build/guest.
#
# TIME_LIMIT=SECONDS   how long the guest may run, its boot included. The default is 600
# shellcheck disable=SC2317  # It takes the functions that the guest and the traps run for unreachable.
set -euo pipefail

limit=${TIME_LIMIT:-600}
if (($# == 0)) || [[ ! $limit =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: [TIME_LIMIT=SECONDS] $0 COMMAND [ARG...]" >&2
  exit 2
fi
PATH=$PATH:/usr/sbin:/sbin
cache=$(realpath -m "$(dirname "$0")/../../build/guest")
modules=(virtio_pci virtio_console 9pnet_virtio 9p overlay crc32_generic rdma_rxe rdma_ucm ib_uverbs dummy)

fail() {
  echo "$0: $1" >&2
  exit "${2:-125}"
}

need() { command -v "$1" >/dev/null || fail "there is no $1. Install Debian's $2."; }

# The guest's first process, in busybox's shell. The kernel's command line sets JOB. If it fails, the guest stops.
guest_init() {
  set -e
  /bin/busybox --install -s /bin
  while read -r module; do insmod "/modules/$module"; done </modules/order
  mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
  mount -t proc proc /host/proc
  mount -t sysfs sysfs /host/sys
  mount -t devtmpfs dev /host/dev
  mkdir /host/dev/shm
  ln -s /proc/self/fd /host/dev/fd
  ln -s fd/0 /host/dev/stdin
  ln -s fd/1 /host/dev/stdout
  ln -s fd/2 /host/dev/stderr
  mount -t tmpfs shm /host/dev/shm
  # A plain tmpfs would hide a checkout that lies under /tmp.
  mount -t tmpfs scratch /scratch
  mkdir -m 1777 /scratch/upper /scratch/work
  mount -t overlay -o lowerdir=/host/tmp,upperdir=/scratch/upper,workdir=/scratch/work tmp /host/tmp
  ip link set lo up
  ip address add 10.78.0.1/24 dev dummy0
  ip link set dummy0 up
  chroot /host /bin/bash "$JOB"
  poweroff -f
}

# Runs in the guest, in the host's bash. hvc0 carries the output, and hvc1 the status.
guest_job() {
  set -e
  rdma link add rxe0 type rxe netdev dummy0
  ulimit -l unlimited
  exec </dev/null 3>/dev/hvc0 4>/dev/hvc1
  stty raw <&3
  stty raw <&4
  export WARPWIRE_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1 TMPDIR=/tmp TERM=dumb
  local status=0
  (cd -- "$1" && shift && exec -- "$@") >&3 2>&3 3>&- 4>&- || status=$?
  echo "$status" >&4
}

unpack_packages() {
  local image package
  # A new machine may have no package lists, or old ones.
  ((EUID != 0)) || apt-get update -qq || true
  image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }') || true
  [[ -n $image ]] || fail "apt knows no linux-image-amd64. This needs Debian on x86-64, after apt-get update."
  apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$image" busybox-static ||
    fail "$image and busybox-static cannot be downloaded. Run apt-get update, then try again."
  for package in ./*.deb; do dpkg-deb --extract "$package" tree; done
  # Later releases keep these under /usr.
  [[ -d tree/lib/modules ]] || ln -s usr/lib tree/lib
  [[ -f tree/bin/busybox ]] || ln -s usr/bin tree/bin
}

# An emulated kernel takes seconds to decompress itself. The offsets are those of Linux's x86 boot protocol.
# A kernel that is not packed with xz is left as it is.
decompress_kernel() {
  local setup_sectors payload_offset
  setup_sectors=$(od -An -tu1 -j $((0x1f1)) -N 1 "$1")
  payload_offset=$(od -An -tu4 -j $((0x248)) -N 4 "$1")
  xz --decompress --single-stream < <(tail -c +$(((setup_sectors + 1) * 512 + payload_offset + 1)) "$1") || cat "$1"
}

pack_initramfs() {
  local version module
  version=$(basename tree/lib/modules/*)
  mkdir -p root/{bin,host,modules,scratch}
  cp tree/bin/busybox root/bin
  depmod --basedir tree "$version"
  modprobe --dirname tree --set-version "$version" --config /dev/null --show-depends --all "${modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
    cp "$module" root/modules
    basename "$module"
  done >root/modules/order
  printf '#!/bin/busybox sh\n%s\nguest_init\n' "$(declare -f guest_init)" >root/init
  chmod +x root/init
  (cd root && find . | bin/busybox cpio -o -H newc -R 0:0)
}

fill_cache() (
  mkdir -p "$cache"
  cd "$cache"
  exec 9>lock
  flock 9
  recipe=$(declare -p modules && declare -f guest_init unpack_packages decompress_kernel pack_initramfs)
  if [[ -f kernel && -f initramfs && -f recipe && $(<recipe) == "$recipe" ]]; then return; fi
  need apt-get apt
  need depmod kmod
  need xz xz-utils
  echo "Making the guest's kernel and initramfs in build/guest" >&2
  rm -rf recipe unpacked
  mkdir unpacked
  cd unpacked
  unpack_packages
  decompress_kernel tree/boot/vmlinuz-* >../kernel
  pack_initramfs >../initramfs
  cd ..
  rm -rf unpacked
  echo "$recipe" >recipe
)

start_guest() {
  timeout --kill-after=5 "$limit" qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot \
    -accel tcg,thread=multi -cpu max -smp 2 -m 2048 -nic none -kernel "$cache/kernel" -initrd "$cache/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests JOB=$run/job" \
    -virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap \
    -serial "file:$run/console" -device virtio-serial-pci \
    -chardev "file,id=output,path=$run/output" -device virtconsole,chardev=output \
    -chardev "file,id=status,path=$run/status" -device virtconsole,chardev=status 2>"$run/qemu" &
  guest=$!
}

clean_up() {
  trap '' HUP INT TERM
  [[ -z $guest ]] || kill "$guest" 2>/dev/null || true
  wait
  rm -rf "$run"
}

need qemu-system-x86_64 qemu-system-x86
need rdma iproute2
fill_cache

# Not in TMPDIR, since this path goes into the kernel's and qemu's options, where a space or a comma would split it.
run=$(mktemp -d /tmp/warpwire-guest.XXXXXX)
guest=
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
touch "$run"/{console,output,status}
{
  export -p
  declare -f guest_job
  printf '%q ' guest_job "$PWD" "$@"
} >"$run/job"

started=$SECONDS
start_guest
tail --bytes=+1 --follow --sleep-interval=0.1 --pid=$guest "$run/output" &
wait $guest || true
guest=
wait

status=$(<"$run/status")
[[ ! $status =~ ^[0-9]+$ ]] || exit "$status"
tail --quiet --lines=40 "$run/qemu" "$run/console" >&2
((SECONDS - started < limit)) ||
  fail "the guest did not finish within $limit s. If it is only slow, raise TIME_LIMIT." 124
fail "the guest stopped without reporting a status. What qemu and the guest's console last said is above."

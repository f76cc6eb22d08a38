#!/bin/bash
# Usage: isolate.sh TREE SCRATCH NETWORK COMMAND...     (NETWORK is `shared` or `private`)
# Runs COMMAND as a machine of its own: a throwaway copy of TREE as its root, and private namespaces and cgroups.
# It sees SCRATCH at /scratch and, read-only, whatever the links in SCRATCH/mounts point to at /mnt.
# It cannot reboot this machine, load modules, change kernel settings or reach a disk.
set -euo pipefail
tree=$1 scratch=$2 network=$3

is_cgroup_v2() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

own_cgroups() {
  if is_cgroup_v2; then
    echo /sys/fs/cgroup # A group that holds processes cannot hand controllers down.
    return
  fi
  while IFS=: read -r _ controllers path; do
    local hierarchy=/sys/fs/cgroup/${controllers#name=}
    [ -n "$controllers" ] || hierarchy=/sys/fs/cgroup/unified
    if [ -d "$hierarchy" ]; then echo "$hierarchy$path"; fi
  done </proc/self/cgroup
}

outside() {
  mapfile -t groups < <(own_cgroups | sed "s|/*\$|/gpuguard-node-$$|")
  trap 'find "${groups[@]}" -depth -type d -delete' EXIT
  for group in "${groups[@]}"; do
    mkdir "$group"
    if ! is_cgroup_v2 && [ -e "$group/cpuset.cpus" ]; then
      for file in cpuset.cpus cpuset.mems; do cat "$group/../$file" >"$group/$file"; done
    fi
  done
  local namespaces=(--mount --pid --uts --ipc --cgroup)
  [ "$network" = shared ] || namespaces+=(--net)
  (
    for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
    exec unshare "${namespaces[@]}" --fork --kill-child bash "$0" "$@"
  )
}

mount_cgroups() {
  if is_cgroup_v2; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    return
  fi
  mount -t tmpfs tmpfs sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [ -n "$controllers" ] || continue
    local hierarchy=sys/fs/cgroup/${controllers#name=}
    mount --mkdir -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$hierarchy"
  done </proc/self/cgroup
}

# Hides a file of the kernel's behind a plain one.
pretend() {
  local file=run/pretend/${1//\//-}
  echo "$2" >"$file"
  if [ -e "proc/$1" ]; then mount --bind "$file" "proc/$1"; fi
}

inside() {
  read -r pid _ </proc/self/stat # Still the outer /proc, so this is the ID that nsenter needs.
  echo "$pid" >"$scratch/pid"
  cd "$(mktemp --directory --tmpdir="$scratch")"
  mkdir root upper work
  mount -t overlay overlay -o "lowerdir=$tree,upperdir=$PWD/upper,workdir=$PWD/work" root
  cd root
  mount --mkdir --bind "$scratch" scratch
  for link in "$scratch"/mounts/*; do mount --mkdir --bind -o ro "$link/" "mnt/${link##*/}"; done
  for state in containerd containers kubelet; do # Overlays do not stack.
    mkdir "../$state"
    mount --mkdir --bind "../$state" "var/lib/$state"
  done
  cp --dereference --remove-destination /etc/resolv.conf /etc/hosts etc/

  mount -t tmpfs tmpfs run
  mount -t tmpfs tmpfs dev
  cp --archive /dev/{null,zero,full,random,urandom,tty} dev/
  cp --archive /dev/null dev/kmsg
  ln -s /proc/self/fd dev/fd
  mount --mkdir -t tmpfs tmpfs dev/shm
  mount --mkdir -t devpts -o newinstance devpts dev/pts
  mount -t sysfs -o ro sysfs sys
  mount_cgroups
  mount -t proc proc proc
  for settings in vm kernel fs; do mount --bind -o ro "proc/sys/$settings" "proc/sys/$settings"; done
  mkdir run/pretend
  # The kubelet insists on these values.
  pretend sys/vm/overcommit_memory 1
  pretend sys/vm/panic_on_oom 0
  pretend sys/kernel/panic 10
  pretend sys/kernel/panic_on_oops 1
  pretend sys/kernel/keys/root_maxkeys 1000000
  pretend sys/kernel/keys/root_maxbytes 25000000
  pretend sys/kernel/random/boot_id "$(cat /proc/sys/kernel/random/uuid)"
  pretend sysrq-trigger ""

  mkdir outer
  pivot_root . outer
  export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root TMPDIR=/tmp
  hash -r
  umount --lazy /outer
  mount --make-rshared /
  exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time,-sys_rawio tini -- "${@:4}"
}

if [ $$ = 1 ]; then inside "$@"; else outside "$@"; fi

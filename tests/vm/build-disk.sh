#!/bin/bash
# Runs under tests/node/isolate.sh, after build-images.sh. Writes the guest's disk to /scratch/disk.
set -euo pipefail
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=overlay
root=/scratch/root
cp --archive /mnt/guest $root
cd $root

# Usage: image NAME COMMAND...     An image with BusyBox and the module. COMMAND adds to it, in its root.
image() {
  local name=localhost/$1 container
  container=$(buildah from scratch)
  (
    cd "$(buildah mount "$container")"
    install -D $root/usr/bin/busybox bin/busybox
    for program in $(bin/busybox --list | grep -vx busybox); do ln -s busybox "bin/$program"; done
    cp $root/boot/gpu.ko .
    "${@:2}"
  )
  buildah config --env PATH=/bin --entrypoint '["sleep", "2147483647"]' "$container"
  buildah commit --quiet --rm "$container" "$name" >/dev/null
  buildah push --quiet "$name" "docker-archive:/scratch/images/${1/:/-}.tar:$name"
}
release() { echo "$1" >release; }
image busybox:test true
for version in 580.1 580.2 580.3; do image driver:$version-debian12 release $version; done
# The tests unpack these two. Each has a layer of its own.
for name in cut whole; do
  image $name:test release $name
  mv /scratch/images/$name-test.tar opt/$name.tar
done

# Unpacking under emulation would take minutes.
containerd --root $root/var/lib/containerd >/scratch/containerd.log 2>&1 &
for archive in /scratch/images/{gpuguard,busybox-*,driver-*}.tar; do ctr --namespace k8s.io images import "$archive"; done
kill $!
wait

write() { install -D -m 644 /dev/fd/0 "$1"; }
install /mnt/tool-kubernetes-server/bin/kubelet /mnt/source/tests/vm/plugin.py usr/local/bin/
install -D /scratch/kubeconfig etc/kubernetes/kubelet.conf
install /scratch/network.sh usr/local/bin/network
rm -f etc/cni/net.d/*
echo gpu-1 >etc/hostname
tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
printf '%s\n' virtio_pci virtio_net overlay bridge veth | write etc/modules-load.d/node.conf
# Nothing reaches the disk unless a program asks for that, so no test depends on the kernel's timers.
write etc/sysctl.d/node.conf <<END
net.ipv4.ip_forward = 1
vm.dirty_writeback_centisecs = 0
vm.dirty_background_ratio = 50
vm.dirty_ratio = 60
END
write etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": "/run/cni"}}]}
END
write etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/busybox:test"
  cni.bin_dir = "/usr/lib/cni"
  containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", options = {BinaryName = "crun"}} # Far quicker.
END
write etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
resolvConf: ""
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
shutdownGracePeriod: 120s
shutdownGracePeriodCriticalPods: 60s
END
printf '[Login]\nInhibitDelayMaxSec=120\n' | write etc/systemd/logind.conf.d/kubelet.conf
printf '[Manager]\nDefaultEnvironment=GOGC=400\n' | write etc/systemd/system.conf.d/go.conf

units=etc/systemd/system
write $units/network.service <<END
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/local/bin/network
END
write $units/kubelet.service <<END
[Unit]
After=network.service containerd.service systemd-logind.service
[Service]
ExecStart=kubelet --config /etc/kubelet.yaml --kubeconfig /etc/kubernetes/kubelet.conf --node-ip 192.0.2.2 --housekeeping-interval 1m
Restart=always
END
# The tests' way in. Only their own network namespace can reach it.
printf '[Socket]\nListenStream=23\nAccept=yes\n' | write $units/shell.socket
printf '[Service]\nExecStart=/bin/sh\nStandardInput=socket\n' | write $units/shell@.service
mkdir -p $units/multi-user.target.wants
for unit in network.service kubelet.service shell.socket; do ln -s ../$unit $units/multi-user.target.wants/; done
for unit in timers.target getty.target apparmor.service e2scrub_reap.service ldconfig.service kexec{,-load}.service; do
  ln -sf /dev/null "$units/$unit"
done

mke2fs -q -t ext4 -E lazy_itable_init=0 -d $root /scratch/disk 4G

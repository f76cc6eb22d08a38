#!/bin/bash
# Runs under isolate.sh, in a private network: a one-node cluster that lasts until standard input closes.
set -euo pipefail
address=192.0.2.1 services=10.96.0.0/16 pods=10.244.0.0/24
pki=/etc/kubernetes/pki

start() { "$@" >"/scratch/logs/$1.log" 2>&1 </dev/null & }
retry() { for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done; "$@"; }

ln -s /mnt/tool-*/bin/{etcd,helm,kube*} /usr/local/bin/ 2>/dev/null || true # Not every package has every program.
mkdir /scratch/logs
hostname node
ip link set lo up
ip link add uplink type bridge
ip address add $address/24 dev uplink
ip link set uplink up
ip route add default dev uplink
echo 1 >/proc/sys/net/ipv4/ip_forward
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir /sys/fs/cgroup/init
  for pid in 1 $$; do echo $pid >/sys/fs/cgroup/init/cgroup.procs; done
  sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

# This machine's init system: it only takes note.
install /dev/fd/3 /usr/bin/systemctl 3<<'EOF'
#!/bin/sh
echo "systemctl $*" >>/run/init-requests
EOF

mkdir -p /etc/cni/net.d /root/.kube
rm -f /etc/cni/net.d/*
cat >/etc/cni/net.d/pods.conflist <<EOF
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$pods"}}]}
EOF
cat >/etc/containerd/config.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/base:test"
  disable_apparmor = true
  restrict_oom_score_adj = true
  cni.bin_dir = "/usr/lib/cni"
EOF
cat >/etc/kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $pki/ca.crt}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
EOF

identity=(--kubernetes-version "$(kubeadm version -o short | grep -o 'v[0-9.]*' | head -1)" --apiserver-advertise-address $address)
kubeadm init phase certs all "${identity[@]}" --service-cidr $services
kubeadm init phase kubeconfig all "${identity[@]}"
cp /etc/kubernetes/super-admin.conf /root/.kube/config

start containerd
start etcd --data-dir /run/etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $address --allow-privileged \
  --authorization-mode Node,RBAC --service-cluster-ip-range $services --client-ca-file $pki/ca.crt \
  --tls-cert-file $pki/apiserver.crt --tls-private-key-file $pki/apiserver.key \
  --kubelet-client-certificate $pki/apiserver-kubelet-client.crt --kubelet-client-key $pki/apiserver-kubelet-client.key \
  --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file $pki/sa.pub --service-account-signing-key-file $pki/sa.key
retry ctr version
for archive in /scratch/images/*.tar; do ctr --namespace k8s.io images import "$archive"; done
retry kubectl get --raw /readyz

start kube-controller-manager --kubeconfig /etc/kubernetes/controller-manager.conf --leader-elect=false --secure-port 0 \
  --root-ca-file $pki/ca.crt --service-account-private-key-file $pki/sa.key --use-service-account-credentials
start kube-scheduler --kubeconfig /etc/kubernetes/scheduler.conf --leader-elect=false --secure-port 0
start kubelet --config /etc/kubelet.yaml --kubeconfig /etc/kubernetes/kubelet.conf --node-ip $address
retry kubectl wait node/node --for condition=Ready --timeout 1s
start kube-proxy --kubeconfig /root/.kube/config --proxy-mode iptables --conntrack-max-per-core 0 --oom-score-adj 0 \
  --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
retry kubectl get serviceaccount default
retry kubectl get --raw /readyz --server https://10.96.0.1 --request-timeout 1s # Pods reach it through kube-proxy.

touch /scratch/ready
read -r _ || true

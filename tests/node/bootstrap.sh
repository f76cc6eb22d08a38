#!/bin/bash
# Usage: bootstrap.sh DIRECTORY
# Builds two Debian trees there: `base`, for the image, and `node`, with the container tools. Installs nothing here.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
cd "$1"

mkdir -p apt/lists/partial
apt=(apt-get -qq -o "Dir::State::lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt" -o APT::Sandbox::User=root)
"${apt[@]}" update || true # One unreachable third-party source must not matter.
(cd apt && "${apt[@]}" download debootstrap && dpkg --extract debootstrap_*.deb .)
DEBOOTSTRAP_DIR=$PWD/apt/usr/share/debootstrap apt/usr/sbin/debootstrap --variant=minbase bookworm base
rm -r apt

install_into() {
  chroot "$1" apt-get -qq -o Acquire::Retries=3 -o Dpkg::Options::=--force-unsafe-io install --no-install-recommends "${@:2}"
  chroot "$1" apt-get clean
}
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin base/usr/sbin/policy-rc.d # Start no service.
chroot base apt-get -qq -o Acquire::Retries=3 update
cp --archive base node
install_into base ca-certificates python3-venv python-is-python3
install_into node buildah ca-certificates containerd containernetworking-plugins iproute2 iptables runc tini
rm -r base/var/lib/apt/lists base/usr/share/{doc,locale,man}

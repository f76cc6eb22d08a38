#!/bin/bash
# Runs under isolate.sh. Builds the Dockerfile into /scratch/images. Its base doubles as the pause image.
set -euo pipefail
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=overlay
mkdir /scratch/images

base=$(buildah from scratch)
buildah copy --quiet "$base" /mnt/base /
# Behind a proxy, the build must trust and ask whom this machine does.
buildah copy --quiet "$base" /scratch/trusted.crt /etc/ssl/certs/ca-certificates.crt
buildah config --env PATH=/usr/local/bin:/usr/bin --env={PIP_CERT,SSL_CERT_FILE}=/etc/ssl/certs/ca-certificates.crt "$base"
if [ -n "${PIP_INDEX_URL:-}" ]; then buildah config --env "PIP_INDEX_URL=$PIP_INDEX_URL" "$base"; fi
buildah config --entrypoint '["sleep", "infinity"]' "$base"
buildah commit --quiet --rm "$base" localhost/base:test

buildah bud --pull-never --network host --build-arg BASE_IMAGE=localhost/base:test --tag localhost/gpuguard:test /mnt/source

export_image() { buildah push --quiet "localhost/$1:test" "docker-archive:/scratch/images/$1.tar:localhost/$1:test"; }
export_image gpuguard
[ -d /scratch/released ] || exit 0 # The virtual machine needs no other.
export_image base

# The last release's code, on the same dependencies: a second build would take minutes.
released=$(buildah from localhost/gpuguard:test)
buildah copy --quiet "$released" /scratch/released /released
buildah config --env PYTHONPATH=/released "$released"
buildah commit --quiet --rm "$released" localhost/released:test
export_image released

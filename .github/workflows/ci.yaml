name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The upgrade tests take the last release from the history.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run

  test-vm:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends qemu-system-x86 iproute2 openssl debian-archive-keyring
      - run: sudo make test-vm PYTHON="$(command -v python)"

  release:
    if: github.ref_type == 'tag'
    needs: [test, test-vm]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write # The release and its files.
      packages: write
      id-token: write # Signing without a key.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Check the tag, and name what is published
        id: names
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          : "${REGISTRY:?set this repository variable to the host of the GitHub container registry}"
          version=$(python -c 'from scripts.generate.chart import VERSION; print(VERSION)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but pyproject.toml says $version"
            exit 1
          fi
          {
            echo "version=$version"
            echo "image=$REGISTRY/${GITHUB_REPOSITORY,,}"
          } >>"$GITHUB_OUTPUT"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: sigstore/cosign-installer@v3
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        id: image
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          push: true
          sbom: true
          tags: ${{ steps.names.outputs.image }}:${{ steps.names.outputs.version }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
      - name: Sign the image, and publish the chart and the files
        env:
          VERSION: ${{ steps.names.outputs.version }}
          REPOSITORY: ${{ steps.names.outputs.image }}
          DIGEST: ${{ steps.image.outputs.digest }}
          GH_TOKEN: ${{ github.token }}
        run: |
          cosign sign --yes "$REPOSITORY@$DIGEST"
          make dist IMAGE="$REPOSITORY"
          helm push "dist/gpuguard-$VERSION.tgz" "oci://$REPOSITORY/charts" 2>&1 | tee pushed.txt
          cosign sign --yes "$REPOSITORY/charts/gpuguard@$(awk '/^Digest:/ { print $2 }' pushed.txt)"
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
          awk -v version="$VERSION" '/^## / { wanted = $2 == version; next } wanted' CHANGELOG.md >notes.md
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md dist/*
        shell: bash

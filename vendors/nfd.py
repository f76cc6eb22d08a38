"""Node Feature Discovery's labels, on which both vendors depend."""

PREFIX = "feature.node.kubernetes.io/"
KERNEL = f"{PREFIX}kernel-version.full"
OS_ID = f"{PREFIX}system-os_release.ID"
OS_VERSION = f"{PREFIX}system-os_release.VERSION_ID"
OSTREE_VERSION = f"{PREFIX}system-os_release.OSTREE_VERSION"

OWNED_LABELS = "nfd.node.kubernetes.io/feature-labels"
"""The annotation in which NFD lists the labels it asserts, without their prefix."""

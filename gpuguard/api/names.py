"""The labels and annotations that gpuguard reads and writes. They are public: never rename one."""

from enum import StrEnum

API_VERSION = "gpuguard.io/v1alpha1"

# On nodes.
STAGE = "gpuguard.io/stage"
WAKE = "gpuguard.io/wake"
JOURNAL = "gpuguard.io/journal"
SKIP = "gpuguard.io/skip"
DESPITE_CORDON = "gpuguard.io/despite-cordon"  # Lets rollouts start a node that someone else has cordoned.
DESPITE_GPU = "gpuguard.io/despite-gpu"  # Lets a node have a driver that its GPU is known not to run.
GPU_NOTE = "gpuguard.io/gpu"  # A copy of its GPU's labels, while that GPU cannot run the newest driver.
REBOOT_REQUESTED = "gpuguard.io/reboot-requested"
REBOOT_SEEN = "gpuguard.io/reboot-seen"  # The boot in which that request was seen, and a digest of its text.
HELD_LABELS = "gpuguard.io/held-labels"
BUILD_CACHE = "gpuguard.io/build-cache"
WITHHELD = "gpuguard.io/withheld-driver"  # The failed module version that a joining node was not given.
FENCED = "gpuguard.io/fenced"  # Since when we have kept new work off a node whose jobs we wait for.
FENCE_MADE_WAY = "gpuguard.io/fence-made-way"  # When its fence last made way, and for which DaemonSets.
# Cluster Autoscaler copies a node to foresee what a new one could run, and leaves out the taints with this prefix.
FENCE_TAINT = {"key": "status-taint.cluster-autoscaler.kubernetes.io/gpuguard-fence", "effect": "NoSchedule"}
SKIP_TAINT = FENCE_TAINT | {"value": "skipped"}  # Operands tolerate the key, so the node can still be examined.
STEERING_TAINT = {"key": "gpuguard.io/upgrade-pending", "effect": "PreferNoSchedule"}

# On workloads.
EVICTION_NOTICE = "gpuguard.io/eviction-after"
WAITED_FOR = "gpuguard.io/waited-for"  # Which rollout waits for the pod, and until when, as JSON.
NEEDED_UNTIL = "gpuguard.io/needed-until"  # Its owner's request for time past a deadline. Also on a job.
RESTARTABLE = "gpuguard.io/restartable"  # Its owner's consent to a move. Also on a job, or on a namespace.
MOVED = "gpuguard.io/moved"  # On a job that we paused, until it runs again.

# On driver pods.
PINNED = "gpuguard.io/pinned"  # The revision that the webhook chose. The backstop lets such a pod pass.

# On vendor objects.
ALLOW = "gpuguard.io/allow"
IGNORE = "gpuguard.io/ignore"
UNDO = "gpuguard.io/undo"  # Names the GPURollout being undone. A write that changes it is a rollback.
ORIGINAL_STRATEGY = "gpuguard.io/original-strategy"  # A DaemonSet's updateStrategy before OnDelete, as JSON.

# On the short-lived pods that we run on nodes.
TASK = "gpuguard.io/task"
TOOLKIT_TEST = "gpuguard.io/toolkit-test"  # Ties a verify pod to one attempt of a toolkit's rollout.
RECOVERY = "gpuguard.io/recovery"


class Task(StrEnum):
    """The values of the TASK label."""

    REBOOT = "reboot"
    CHECK_REBOOT = "check-reboot"
    CLEAR_FILES = "clear-files"
    VERIFY = "verify"
    BEFORE_DRAIN = "before-drain"
    AFTER_DRAIN = "after-drain"
    PROBE_IMAGE = "probe-image"
    BUILD_CACHE = "build-cache"

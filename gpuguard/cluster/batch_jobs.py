"""What Kubernetes' Job controller makes of an evicted pod.

It counts the pod as a failure, and a Job that has used up its retries fails for good. With a failure policy, or with
`podReplacementPolicy: Failed`, it waits for the pod's exit code instead. A pod that saves its state and exits with 0
then counts as a success, and half-finished training reads as complete.
"""

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import lifetimes, pauses

GROUP_KIND = "Job.batch"
INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
_DEFAULT_BACKOFF_LIMIT = 6
_UNTIL_COUNTED = "batch.kubernetes.io/job-tracking"  # A finalizer.


def outline(job: Obj) -> Obj:
    """All that we keep of a Job."""
    spec, status = job["spec"], job.get("status", {})
    failures, successes = (
        status.get(result, 0) + len(objects.dig(status, "uncountedTerminatedPods", result, default=[]))
        for result in ("failed", "succeeded")
    )
    return {
        "kind": "Job",
        "metadata": {field: job["metadata"].get(field) for field in ("name", "namespace", "uid")},
        "pause": pauses.outline(job),
        "endsBy": lifetimes.of_job(job),
        "retriesLeft": spec.get("backoffLimit", _DEFAULT_BACKOFF_LIMIT) - failures,
        "retriesPerIndex": spec.get("backoffLimitPerIndex"),
        # A Job without `completions` works off a queue, and makes no new pod once one has succeeded.
        "isWindingDown": spec.get("completions") is None and successes > 0,
        "awaitsExitCodes": "podFailurePolicy" in spec or spec.get("podReplacementPolicy") == "Failed",
    }


def is_yet_to_be_counted(pod: Obj) -> bool:
    """Whether the pod has cost its Job a retry that the Job's status may not show for some seconds."""
    phase = objects.dig(pod, "status", "phase")
    has_failed = phase == "Failed" or (objects.is_deleting(pod) and phase != "Succeeded")
    return has_failed and _UNTIL_COUNTED in pod["metadata"].get("finalizers", ())


def peers(namespace: str, uid: str) -> str:
    """Any pod can name any owner, so the namespace is part of it."""
    return f"Job {namespace}/{uid}"


def unless_over(job: Obj) -> Obj | None:
    """A cluster keeps far more finished Jobs than running ones."""
    conditions = objects.dig(job, "status", "conditions", default=[])
    is_over = any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)
    return None if is_over else outline(job)


def loss(job: Obj | None, index_failures: int, *, has_retries: bool) -> str:
    """Why an evicted pod of the Job would not come back. Empty if it would."""
    if job is None:
        return "its Job is gone"
    if job["awaitsExitCodes"]:
        return "its Job would read as complete if it exited with 0"
    per_index = job["retriesPerIndex"]
    if not has_retries or (per_index is not None and index_failures >= per_index):
        return "its Job has no retry left"
    return ""

"""Jobs on the fleet in memory, and the time that passes while they are waited for."""

from tests.support import builders
from tests.support.model import Job

HOUR = 3600
SERVING = {"spec": {"restartPolicy": "Always"}, "metadata": {"labels": {"app": "serve"}}}


def limited(hours):
    return {"spec": {"activeDeadlineSeconds": hours * HOUR}}


def run(model, hosts, name=None, gpus=8, patch=None):
    job = Job(name or f"job-{hosts[0].name}", len(hosts), gpus, model.now)
    model.add_job(job, hosts)
    for pod, host in job.pods.items():
        own = {"metadata": {"ownerReferences": builders.owned_by("Job", job.name)}}
        model._put(host, builders.patched(builders.patched(host.pods[pod], own), patch or {}))
    return job


def pass_time(model, minutes):
    for _ in range(minutes):
        model.reconcile()
        model.tick()
    model.reconcile()


def skip(model, hours):
    model.now += hours * 3600
    model.reconcile()

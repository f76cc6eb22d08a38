"""Helpers for tests that drive rollouts on a real API server."""

import asyncio
import contextlib
import json
import time

from gpuguard.api.settings import Settings
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller import loop, reconcilers
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import resources
from tests.support import eventually

OLD, NEW, BAD = "580.95.05", "595.91.07", "595.bad"
AMD_OLD, AMD_NEW = "30.20.1", "30.30.1"
EVICT = {"strategy": "Evict"}
FOLLOWS_THE_CORDON = "node.kubernetes.io/unschedulable"  # Kubernetes adds and removes this taint, a moment later.


class Clock:
    """Real time, which a test can move on."""

    def __init__(self, skips=None):
        self.offset = 0
        self._skips = [] if skips is None else skips
        self.context = None

    def __call__(self):
        return time.time() + self.offset

    def skip(self, seconds):
        self._skips.append((time.time(), seconds))
        self.offset += seconds
        self.context.cluster.announce(Changes(everything=True))


async def run_controller(context):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(context.cluster.run())
        tasks.create_task(context.events.run())
        for reconciler in reconcilers.create(context):
            tasks.create_task(loop.run(reconciler, context.cluster))


def settings_of(gpuguard, **overrides):
    quick = {"flapping": {"settle": "0s"}, "audit": {"enabled": False}}
    return Settings.model_validate(json.loads(gpuguard.settings_json) | quick | overrides)


async def start(cluster, values=None, **overrides):
    """Install the chart, and run the controller in this process, under its service account. Returns its clock."""
    return await run(cluster, await cluster.install(values, controller=False), **overrides)


async def run(cluster, gpuguard, *, api_server=None, **overrides):
    kubeconfig = await cluster.kubeconfig_for("gpuguard-controller", gpuguard.namespace, api_server)
    client, clock = await cluster.client_from(kubeconfig), Clock(cluster.skips)
    clock.context = Context.create(client, settings_of(gpuguard, **overrides), gpuguard.namespace, clock)
    task, test = asyncio.create_task(run_controller(clock.context)), asyncio.current_task()
    task.add_done_callback(lambda _: task.cancelled() or test.cancel())

    async def stop():
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    cluster.exits.push_async_callback(stop)
    return clock


async def policy(cluster, name="default", **spec):
    """Create a policy that evicts unless it says otherwise, and wait until the controller has noted it."""
    await cluster.client.create(resources.POLICIES, {"metadata": {"name": name}, "spec": EVICT | spec})

    async def noted():
        assert (await cluster.client.get(resources.POLICIES, name))["status"]["message"]

    await eventually(noted)


async def edit_policy(cluster, name="default", **spec):
    await cluster.client.patch(resources.POLICIES, name, {"spec": spec})


async def rollout(cluster, phase=None, name=None, says="", check=lambda status: True):
    """Wait until the named rollout, or else the newest with a drain, is in this phase and its message says this."""

    async def reached():
        found = await cluster.client.list(resources.ROLLOUTS)
        drains = [each for each in found if each["spec"].get("type") != "Toolkit"]
        found = [each for each in found if each["metadata"]["name"] == name] if name else drains
        assert found, f"no rollout {name or ''}"
        newest = max(found, key=lambda each: (each["metadata"]["creationTimestamp"], each["metadata"]["name"]))
        status = newest["status"]
        seen = json.dumps({key: value for key, value in status.items() if key != "conditions"})
        assert phase in (None, status["phase"]), seen
        assert says in status["message"], seen
        assert check(status), seen
        return newest

    return await eventually(reached)


async def stage(cluster, node, wanted):
    async def reached():
        labels = (await cluster.client.get(resources.NODES, node))["metadata"]["labels"]
        assert labels.get("gpuguard.io/stage") == wanted

    await eventually(reached)


async def marks(cluster):
    """By node: its cordon, taints, annotations and labels, less those that tell the driver's version."""
    return {
        node["metadata"]["name"]: (
            node["spec"].get("unschedulable", False),
            [taint["key"] for taint in node["spec"].get("taints", []) if taint["key"] != FOLLOWS_THE_CORDON],
            node["metadata"].get("annotations", {}),
            {
                key: value
                for key, value in node["metadata"]["labels"].items()
                if "version" not in key and "cuda" not in key
            },
        )
        for node in await cluster.client.list(resources.NODES)
    }


async def disruption_budget(cluster, app, namespace="jobs", name=None):
    """A budget that allows no eviction."""
    spec = {"minAvailable": 100, "selector": {"matchLabels": {"app": app}}}
    metadata = {"name": name or app, "namespace": namespace}
    await cluster.client.create(resources.DISRUPTION_BUDGETS, {"metadata": metadata, "spec": spec})


async def events(cluster, reason):
    return [event for event in await cluster.client.list(resources.EVENTS) if event["reason"] == reason]


async def cli(cluster, *arguments):
    result = await cluster.cli(*arguments)
    assert result.code == 0, result.stderr
    return result.stdout


def drivers(sim, nodes):
    return [sim.host(node).driver for node in nodes]


def stopped(sim):
    return sorted(fact.node for fact in sim.facts("workload-stopped"))

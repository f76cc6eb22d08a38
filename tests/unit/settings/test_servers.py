"""The values that the servers read, each beside its default."""

import logging

import pytest

from gpuguard.api.settings import Settings
from gpuguard.cli import logs
from gpuguard.cluster.daemons import Change
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller import reconcilers
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.rollout import pods
from gpuguard.controller.upkeep.build_cache import BuildCache
from gpuguard.controller.upkeep.cleanup import Cleanup
from gpuguard.controller.upkeep.pending import Pending
from gpuguard.controller.upkeep.refresh import Refresh
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from gpuguard.operands.build_cache_tasks import Record
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import obstacles
from gpuguard.vendors import nfd
from gpuguard.vendors.nvidia.names import DEPLOY, PRECOMPILED
from tests.support import builders, fleets
from tests.support.fleets import DRIVER, NOW, PLUGIN, VFIO
from tests.support.model import rolling
from tests.support.reports import planned

EVERYTHING = Changes(everything=True)


def context_of(fleet, values):
    """With no client: what is asked here is decided before any request."""
    context = Context.create(None, Settings.model_validate(values), "gpuguard", lambda: NOW)
    for obj in fleet.objects():
        context.snapshot.put(obj)
    return context


@pytest.mark.parametrize(("values", "on"), [({}, True), ({"refresh": {"enabled": False}}, False)])
async def test_with_the_refresh_off_nothing_claims_that_it_will_replace_a_pod(values, on, monkeypatch):
    fleet = fleets.Fleet(VFIO, PLUGIN).revise(VFIO, image="2").revise(PLUGIN, image="2")
    context, told = context_of(fleet, values), []
    monkeypatch.setattr(
        context.events, "emit", lambda obj, reason, *_, **__: told.append((reason, obj["metadata"]["name"]))
    )

    await Pending(context).reconcile(EVERYTHING)
    assert told == ([] if on else [("RolloutPending", VFIO)])
    plan = planned(context.snapshot, NOW)
    assert [each.daemon_set for each in plan.refreshes] == (["gpu/device-plugin", "gpu/vfio-manager"] if on else [])
    assert any("1 outdated operand pod; refresh.enabled is off" in note for note in plan.notes) != on
    messages = {notice.kind: notice.message for notice in status.build(Inspection(Fleet(context.snapshot), 0)).notices}
    assert ("Pending" in messages, "left to you" in messages["Operands"]) == (not on, not on)
    assert bool(Fleet(context.snapshot).needs(context.snapshot.node("n1"))) != on


@pytest.mark.parametrize(
    ("values", "at_once"), [({}, 1), ({"refresh": {"maxUnavailable": 2}}, 2), ({"refresh": {"enabled": False}}, 0)]
)
async def test_the_refresh_takes_as_many_nodes_as_it_may(values, at_once):
    fleet, taken = fleets.Fleet(PLUGIN).revise(PLUGIN, image="2"), []
    for name in ("n2", "n3"):
        fleet.extra.append(builders.patched(fleet.node, {"metadata": {"name": name}}))
        fleet.extra.append(
            builders.patched(fleet.pods[PLUGIN], {"metadata": {"name": name}, "spec": {"nodeName": name}})
        )
    context = context_of(fleet, values)

    class Choosing(Refresh):
        async def _replace(self, name):
            taken.append(name)
            context.snapshot.update(context.snapshot.node(name).pods[0], None)

    refresh = Choosing(context)
    for _ in range(3):
        await refresh.reconcile(Changes(everything=True))
    assert len(taken) == at_once


@pytest.mark.parametrize(
    ("values", "deleted"),
    [
        ({}, 0),
        ({"cleanup": {"grace": "0s"}}, 2),
        ({"cleanup": {"grace": "0s", "maxPerPass": 3}}, 3),
        ({"cleanup": {"grace": "0s", "enabled": False}}, 0),
    ],
)
async def test_the_cleanup_takes_as_many_daemon_sets_as_it_may(values, deleted):
    fleet, taken = fleets.Fleet(), []
    fleet.labels[DEPLOY + DRIVER] = "true"
    fleet.add(DRIVER, {PRECOMPILED: "true"}, {nfd.KERNEL: "5.15"})
    fleet.extra += [builders.patched(fleet.daemon_sets[DRIVER], {"metadata": {"name": n, "uid": n}}) for n in "abc"]

    class Choosing(Cleanup):
        async def _remove(self, daemon):
            taken.append(daemon)

    await Choosing(context_of(fleet, values)).reconcile(EVERYTHING)
    assert len(taken) == deleted


@pytest.mark.parametrize(("values", "change"), [({}, Change.COSMETIC), ({"bookkeepingKeys": ["a"]}, Change.OPERAND)])
def test_only_bookkeeping_keys_are_cosmetic(values, change):
    context = context_of(fleets.Fleet(PLUGIN).revise(PLUGIN, chart="2"), values)
    assert [operand.change for operand in context.snapshot.node("n1").operands] == [change]


def test_the_compiler_caches_task_gets_its_path_and_size():
    context = context_of(fleets.Fleet(), {"buildCache": {"enabled": True, "path": "/srv/cache", "maxSizeMi": 99}})
    [container] = BuildCache(context)._task_pod(context.snapshot.node("n1"), Record(kit="1"))["spec"]["containers"]
    assert "--directory /srv/cache --max-size-mi 99" in " ".join(container["args"])


def test_a_task_runs_the_installations_own_image_and_account():
    install = {
        "name": "guard",
        "image": "example.com/guard:9",
        "imagePullPolicy": "Never",
        "imagePullSecrets": ["pull"],
    }
    context = context_of(fleets.Fleet(), {"install": install})
    spec = pods.reboot(context, context.snapshot.node("n1"), "boot-1")["spec"]
    [container] = spec["containers"]
    assert (container["image"], container["imagePullPolicy"]) == ("example.com/guard:9", "Never")
    assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("guard-node-task", [{"name": "pull"}])


@pytest.mark.parametrize(("values", "is_blocked"), [({}, False), ({"hostTasks": {"enabled": False}}, True)])
def test_without_host_tasks_a_node_that_needs_a_reboot_is_not_started(values, is_blocked):
    model, _ = rolling(1, reboot="Always", paused=True)
    model.reconcile()
    model.snapshot.settings = Settings.model_validate(values)
    obstacle = obstacles.first(Fleet(model.snapshot), model.rollout, model.snapshot.node("n0"))
    assert ("host tasks are off" in (obstacle or "")) == is_blocked


@pytest.mark.parametrize(("values", "runs"), [({}, True), ({"audit": {"enabled": False}}, False)])
def test_the_audit_runs_unless_it_is_off(values, runs):
    names = {type(each).__name__ for each in reconcilers.create(context_of(fleets.Fleet(), values))}
    assert ("Audit" in names, "Reachability" in names) == (runs, runs)


@pytest.mark.parametrize(("values", "lines"), [({}, 2), ({"logLevel": "debug"}, 3), ({"logLevel": "error"}, 1)])
def test_the_log_level_decides_what_is_written(values, lines, capsys, monkeypatch):
    monkeypatch.setattr(logging, "root", root := logging.RootLogger(logging.WARNING))
    logs.configure(Settings.model_validate(values).log_level)
    for level in (logging.DEBUG, logging.INFO, logging.ERROR):
        root.log(level, "a line")
    assert len(capsys.readouterr().err.splitlines()) == lines

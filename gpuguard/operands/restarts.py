"""Following a node's driver from one look to the next, to say why it restarted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff
from gpuguard.cluster.authors import Author
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout import drivers
from gpuguard.rollout.drivers.base import Instance
from gpuguard.vendors.base import Vendor


class Cause(StrEnum):
    CHANGE = "change"
    REBOOT = "reboot"
    LABEL = "label-lost"
    RECREATED = "daemonset-replaced"
    DELETED = "pod-deleted"
    IN_PLACE = "in-place"


@dataclass(frozen=True)
class Trace:
    """The driver as it last ran, and what has happened around it since."""

    driver: Instance
    boot_id: str
    needs: Mapping[str, str]
    """The node's labels that keep it there."""
    loaded: bool
    loading_since: float | None = None
    stopped: bool = False
    lost: tuple[str, ...] = ()
    actor: str | None = None


class Restart(NamedTuple):
    before: Trace
    after: Instance
    rebooted: bool


class Sighting(NamedTuple):
    trace: Trace | None
    restart: Restart | None = None
    load_seconds: float | None = None


def follow(trace: Trace | None, node: NodeView, vendor: Vendor, now: float) -> Sighting:
    driver = _driver(node, vendor)
    if trace is None:
        return Sighting(driver and _begin(driver, node, vendor))
    known = trace.driver
    if driver is None and vendor.name in node.orphans:  # It runs on, with no DaemonSet to know it by.
        return Sighting(trace)
    replaced = driver is not None and _uid(driver) != _uid(known)
    running = driver is not None and driver.run is not None and not replaced
    lost = tuple(label for label, value in trace.needs.items() if node.labels.get(label) != value)
    actor = "a gpuguard rollout had it in flight" if node.in_flight else node.activity
    if driver and running and driver.run == known.run and not trace.stopped:
        # Adoption changes a running pod's revision. A module's settings are those it was loaded with.
        trace = replace(trace, driver=driver if driver.pod else known, lost=lost, actor=actor)
    else:
        trace = replace(trace, stopped=True, lost=max(trace.lost, lost, key=len), actor=trace.actor or actor)
    restart = None
    # A kubelet that is shutting down rejects one new pod after another. What follows is known once the node is back.
    if driver and node.ready and (replaced or (running and trace.stopped)):
        has_started = known.run is not None
        if trace.loaded or (replaced and has_started):  # A first start is no restart, and a crash loop is only one.
            restart = Restart(trace, driver, node.boot_id != trace.boot_id)
        since = None if driver.pod else trace.loading_since
        trace = replace(_begin(driver, node, vendor), loaded=False, loading_since=since)
    if driver and driver.loading and trace.loading_since is None:
        trace = replace(trace, loading_since=now)
    if driver and driver.ready and not trace.loaded:
        took = now - (now if trace.loading_since is None else trace.loading_since)
        return Sighting(replace(trace, loaded=True, loading_since=None), restart, took)
    return Sighting(replace(trace, loading_since=None) if driver and driver.ready else trace, restart)


def explain(restart: Restart, source: Obj, author: Author | None) -> tuple[Cause, str]:
    """The first cause, and the story of them all. `source` is the DaemonSet or vendor's resource as it is now."""
    causes = dict(_outside_causes(restart, source, author)) or dict([_own_cause(restart)])
    meanwhile = f", while {restart.before.actor}" if restart.before.actor else ""
    return next(iter(causes)), ", and ".join(causes.values()) + meanwhile


def _outside_causes(restart: Restart, source: Obj, author: Author | None) -> Iterator[tuple[Cause, str]]:
    old, new, changes = restart.before.driver, restart.after, _changes(restart, source)
    same_source = objects.uid(old.source) == objects.uid(new.source)
    name = f"{new.source['kind']} {objects.name(new.source)}"
    by = f", written by {author}" if author else ""
    changed = f"{name} changed ({diff.summary(changes)}){by}"
    # After a reboot into another kernel, the labels and a module's image only follow.
    follows_kernel = restart.rebooted and not new.pod and [change.path for change in changes] == ["image"]
    if restart.before.lost and not restart.rebooted:
        yield Cause.LABEL, f"the node lost the label {', '.join(restart.before.lost)}"
    if changes and same_source and not follows_kernel:
        yield Cause.CHANGE, changed
    if restart.rebooted:
        yield Cause.REBOOT, "the node rebooted"
    if not same_source:
        yield Cause.RECREATED, f"a new {name} took over" + (f": {changed}" if changes else by)


def _own_cause(restart: Restart) -> tuple[Cause, str]:
    old, new = restart.before.driver, restart.after
    if old.pod and _uid(old) != _uid(new):
        return Cause.DELETED, f"its pod {old.pod.key} was deleted"
    if new.pod:
        return Cause.IN_PLACE, f"the container of pod {new.pod.key} exited or was killed"
    return Cause.IN_PLACE, "its module was loaded again"


def _changes(restart: Restart, source: Obj) -> list[diff.Change]:
    old, new = restart.before.driver, restart.after
    if old.pod and _uid(old) == _uid(new):
        return []
    config = new.config or objects.dig(source, "spec", "template", default={})
    known = old.config.keys() & config.keys()
    return diff.between({key: old.config[key] for key in known}, {key: config[key] for key in known})


def _begin(driver: Instance, node: NodeView, vendor: Vendor) -> Trace:
    wanted = (*vendor.presence_labels, *objects.node_selector(driver.source))
    return Trace(driver, node.boot_id, {key: node.labels[key] for key in wanted if key in node.labels}, driver.ready)


def _uid(driver: Instance) -> str:
    return driver.pod.uid if driver.pod else ""


def _driver(node: NodeView, vendor: Vendor) -> Instance | None:
    return next(filter(None, (driver.instance(vendor) for driver in drivers.on_node(node))), None)

"""Gives a new driver pod, or a joining node, the revision that the node should run."""

import asyncio
import dataclasses

from prometheus_client import Counter

from gpuguard.admission import pinned_pods, pinning
from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import adoption, daemons, gpu_support, operands, patches, pods, strategy
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import POLICY
from gpuguard.kube import errors, resources
from gpuguard.rollout.state import pins, policies
from gpuguard.webhook.reports import Reporter
from gpuguard.webhook.reviews import Answer, Review
from gpuguard.webhook.state import State
from gpuguard.webhook.trusted import LOOKUP_SECONDS

WARM_UP_SECONDS = 2  # A webhook that has just started answers before its lists are in.
_DECIDES_HISTORY = ("template", "revisionHistoryLimit")

PINNED = Counter(
    "gpuguard_admission_pins_total",
    "New pods that were pinned to an earlier revision, and AMD nodes that were kept from a failed driver.",
    ["kind"],
)
_PODS, _NODES = (PINNED.labels(kind) for kind in ("Pod", "Node"))


class Pins:
    """Such writes are rare, so whatever has to be exact is read from the API server."""

    def __init__(self, settings: Settings, reporter: Reporter, state: State) -> None:
        self._settings = settings
        self._reporter = reporter
        self._state = state
        self._client = state.client

    async def pod(self, review: Review) -> Answer:
        """Signs each pod that it could judge. The API server's backstop judges the others."""
        await self._state.warm(WARM_UP_SECONDS)
        pod, known = review.new, self._state.resources()
        owner = objects.controller(pod) or {}
        daemon_set = known.get("DaemonSet", {}).get(f"{objects.namespace(pod)}/{owner.get('name')}")
        if not daemon_set or objects.uid(daemon_set) != owner.get("uid"):
            return Answer()
        if POLICY not in known or (objects.controller(daemon_set) or daemon_set)["kind"] not in known:
            return Answer()
        if known[POLICY] and (node := await self._client.find(resources.NODES, _node_name(pod))):
            pod = await self._pinned(review, NodeView(node, (), known, {}), daemon_set)
        signed = patches.with_entries(pod, "annotations", {names.PINNED: _revision(pod)})
        return Answer(patch=patches.between(review.new, signed) if self._settings.enforcing else ())

    async def _pinned(self, review: Review, node: NodeView, daemon_set: Obj) -> Obj:
        pod, made_from = review.new, _revision(review.new)
        wanted = pins.for_new_pod(node, objects.uid(daemon_set))
        is_plain = wanted == made_from and not gpu_support.is_restricted(node.obj)
        if not wanted or is_plain or not (daemon := await self._pinnable(daemon_set)):
            return pod
        wanted = pinning.possible_revision(node, daemon, wanted)
        fingerprints = {daemon.fingerprints.get(each) for each in (made_from, wanted)}
        if None in fingerprints or len(fingerprints) == 1:
            return pod
        note = (
            f"gave the new pod of {daemon.name} revision {daemon.revisions[wanted]['revision']}, as no rollout has "
            f"taken this node to the newest. See: gpuguard why {node.name}"
        )
        about_the_node = dataclasses.replace(review, operation="UPDATE", kind="Node", new=node.obj, old=node.obj)
        self._tell(about_the_node, "Pinned", note, _PODS)
        return pinned_pods.from_revision(pod, daemon.template_at(made_from), daemon.template_at(wanted), wanted)

    def node(self, review: Review) -> Answer | None:
        result = pinning.withheld(NodeView(review.new, (), self._state.resources(), {}), review.old)
        if result is review.new:
            return None
        note = (
            "kept a driver that has failed off this node. It gets one once that change is undone, replaced or "
            "retried. See: gpuguard status"
        )
        enforcing = self._tell(review, "DriverWithheld", note, _NODES)
        return Answer(patch=patches.between(review.new, result)) if enforcing else None

    async def with_history(self, daemon_set: Obj, old: Obj) -> Obj:
        if all(daemon_set["spec"].get(field) == old["spec"].get(field) for field in _DECIDES_HISTORY):
            return daemon_set
        if not (pinned := pinning.pinned_revisions(policies.stored(self._state.resources()), objects.uid(old))):
            return daemon_set
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                needed = pinning.history_for(pinned, await self._revisions(old))
        except (errors.KubeError, TimeoutError):  # The rest of the mutation must not be lost with it.
            needed = pinning.history_limit(old) + 1
        return pinning.with_history(daemon_set, needed)

    async def _pinnable(self, daemon_set: Obj) -> OperandDaemonSet | None:
        """A vendor's upgrader, or RollingUpdate, would delete a pinned pod for ever."""
        operand = operands.recognise(daemon_set, self._settings)
        if not operand or not strategy.is_on_delete(daemon_set):
            return None
        daemon = OperandDaemonSet(
            daemon_set, operand, False, await self._revisions(daemon_set), self._settings.bookkeeping_keys
        )
        return None if adoption.wakes_upgrader(daemon, self._state.resources()) else daemon

    async def _revisions(self, daemon_set: Obj) -> dict[str, Obj]:
        selector = ",".join(map("=".join, daemon_set["spec"]["selector"].get("matchLabels", {}).items()))
        listed = await self._client.list(resources.CONTROLLER_REVISIONS, objects.namespace(daemon_set), labels=selector)
        own = (each for each in listed if objects.controller_uid(each) == objects.uid(daemon_set))
        return {objects.labels(each).get(daemons.REVISION_LABEL, ""): each for each in own}

    def _tell(self, review: Review, reason: str, note: str, counter: Counter) -> bool:
        """Returns whether to go ahead."""
        if self._reporter.mutation(review, reason, note, enforcing=self._settings.enforcing):
            counter.inc()
        return self._settings.enforcing


def _revision(pod: Obj) -> str:
    return objects.labels(pod).get(daemons.REVISION_LABEL, "")


def _node_name(pod: Obj) -> str:
    """The API server has yet to give the pod a name or a UID."""
    return pods.read(pod | {"metadata": {"name": "", "uid": ""} | pod["metadata"]}).node

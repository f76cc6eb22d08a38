"""Which revision a node should run, as its policy's status and its journal record it.

OnDelete holds back only the pods that exist, so admission asks this for each new driver or device manager pod.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpuguard.api.record import Pin, digest
from gpuguard.basics import objects
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.state import journal, policies


def token(node: NodeView) -> str:
    """A node in twelve characters. One that replaces it under the same name has another, and so is a joining node."""
    return node.derived(_token)


def recorded(pin: Pin, node: NodeView) -> str:
    listed = (revision for revision, tokens in pin.nodes.items() if token(node) in _members(tokens))
    return next(listed, pin.joining)


def is_listed(pin: Pin, node: NodeView) -> bool:
    return any(token(node) in _members(tokens) for tokens in pin.nodes.values())


def is_ahead(pin: Pin, node: NodeView) -> bool:
    return token(node) in _members(pin.ahead)


def listing(revisions: Mapping[NodeView, str], joining: str) -> dict[str, str]:
    """`Pin.nodes` for these nodes. Leaving out those that go with joining nodes keeps a settled fleet's empty."""
    by_revision = defaultdict(list)
    for node, revision in revisions.items():
        if revision != joining:
            by_revision[revision].append(node)
    return {revision: joined(nodes) for revision, nodes in by_revision.items()}


def joined(nodes: Iterable[NodeView]) -> str:
    return " ".join(sorted(map(token, nodes)))


def of_policy(node: NodeView) -> tuple[Pin, ...]:
    """Those of the policy that the node follows."""
    policy = policies.governing(node)
    return policy.status.pins if policy else ()


def taken_for(node: NodeView) -> Mapping[str, str] | None:
    """By the UID of their source, the revisions that a rollout is bringing the node to. None stands for the newest."""
    found = journal.peek(node) if node.in_flight else None
    if found is None or found.given_back:
        return {}
    if found.revisions is None:  # The journal is older than pins.
        return None if found.target else {}
    return found.revisions


def for_new_pod(node: NodeView, daemon_set_uid: str) -> str | None:
    """None if whatever the DaemonSet makes will do."""
    taken = taken_for(node)
    if taken is None:
        return None
    pin = next((pin for pin in of_policy(node) if pin.uid == daemon_set_uid), None)
    return taken.get(daemon_set_uid) or recorded(pin, node) if pin else None


def keeps_back(node: NodeView, daemon: OperandDaemonSet) -> bool:
    """Whether a deleted pod would come back as outdated as it is."""
    revision = for_new_pod(node, objects.uid(daemon.obj)) if daemon.operand.is_disruptive else None
    if revision is None or revision in daemon.lost:
        return False
    return daemon.fingerprints.get(revision, daemon.fingerprint) != daemon.fingerprint


def _token(node: NodeView) -> str:
    return digest(node.uid)


@functools.lru_cache(maxsize=64)
def _members(tokens: str) -> frozenset[str]:
    return frozenset(tokens.split())

"""How many more nodes may go out, under every policy and failure domain that applies to them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuguard.api import spec
from gpuguard.api.record import Stage
from gpuguard.basics import messages, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet


class Limit(NamedTuple):
    policy: str
    budget: int | str
    domain: str = ""


class Budget:
    def __init__(self, fleet: Fleet, policy: str | None = None) -> None:
        """Given a `policy`, it answers only for that one's nodes."""
        self._fleet, self._nodes = fleet, fleet.nodes
        self._limits: dict[str, list[Limit]] = defaultdict(list)
        self._out: dict[Limit, dict[str, str]] = defaultdict(dict)
        self._taken: dict[Limit, set[str]] = defaultdict(set)
        self._handed_over = {name for rollout in fleet.active for name in rollout.spec.skipped}
        for name in fleet.selected if policy is None else sharing_nodes(fleet, policy):
            for node in fleet.selected[name]:
                taken = node.in_flight or _is_to_begin(fleet, node)
                for limit in _limits(name, fleet.policies[name].spec, node):
                    self._limits[node.name].append(limit)
                    if taken or node.outage:
                        self._count(limit, node, taken)
        sizes = Counter(limit for limits in self._limits.values() for limit in limits)
        self._allowed = {limit: spec.allowance(limit.budget, size) for limit, size in sizes.items()}

    def has_room(self, nodes: Sequence[NodeView]) -> bool:
        """Whether these nodes may start together now. Unlike `refusal`, it takes no longer with more nodes out."""
        return self._broken(nodes) is None

    def refusal(self, nodes: Sequence[NodeView]) -> str | None:
        """Why these nodes may not start together now."""
        broken = self._broken(nodes)
        return self._explain(*broken) if broken else None

    def is_overdrawn(self, node: NodeView) -> bool:
        """Whether the room for a node with a slot has gone again, to nodes that went down since it was chosen."""
        self._count_new_outages()
        limits = () if node.outage else self._limits[node.name]
        return any(len(self._out[limit]) > self._allowed[limit] for limit in limits)

    def _count_new_outages(self) -> None:
        """The nodes of a wave start one after another, and each has to see what went down in between."""
        nodes = self._fleet.snapshot.gpu_nodes()
        for node in set(nodes).difference(self._nodes) if nodes is not self._nodes else ():
            for limit in self._limits[node.name] if node.outage else ():
                self._count(limit, node, taken=False)
        self._nodes = nodes

    def fits(self, nodes: Sequence[NodeView]) -> bool:
        """Whether these nodes could start together if no other were out."""
        return self.excess(nodes) <= 0

    def excess(self, nodes: Sequence[NodeView]) -> int:
        """By how many nodes they are over the tightest limit, if no other were out."""
        return max((len(names) - self._allowed[limit] for limit, names in self._asked(nodes).items()), default=0)

    def take(self, nodes: Sequence[NodeView]) -> None:
        for node in nodes:
            for limit in self._limits[node.name]:
                self._count(limit, node, taken=True)

    def _broken(self, nodes: Sequence[NodeView]) -> tuple[Limit, int] | None:
        """The first limit that has no room for these nodes, and how many of them it covers.

        A node that is out already needs no room. Even so, no more than the budget are worked on at once: a
        cordoned node may be running jobs.
        """
        for limit, names in self._asked(nodes).items():
            for counted in (self._out[limit], self._taken[limit]):
                more = len(names.difference(counted))
                if more and len(counted) + more > self._allowed[limit]:
                    return limit, len(names)
        return None

    def _count(self, limit: Limit, node: NodeView, taken: bool) -> None:
        if not taken and node.name in self._handed_over and node.skipped:
            return
        self._out[limit][node.name] = node.outage or "it is starting"
        if taken:
            self._taken[limit].add(node.name)

    def _asked(self, nodes: Sequence[NodeView]) -> dict[Limit, set[str]]:
        asked: dict[Limit, set[str]] = {}
        for node in nodes:
            for limit in self._limits[node.name]:
                asked.setdefault(limit, set()).add(node.name)
        return asked

    def _explain(self, limit: Limit, wanted: int) -> str:
        allowed, out = self._allowed[limit], self._out[limit]
        scope = f"maxUnavailable of {allowed}" + (f" for {limit.domain}" if limit.domain else "")
        edit = f"kubectl edit gpurolloutpolicy {limit.policy}"
        if wanted > allowed:
            return messages.run(f"{wanted} nodes must go together, over the {scope}", edit)
        # Nodes in flight first: one that is only out may be waiting for them, to be repaired in its turn.
        ordered = sorted(out, key=lambda name: name not in self._taken[limit])
        users = words.some([f"{name} ({out[name]})" for name in ordered], 1)
        lack = f"the {scope} is used up by {users}"
        if len(out) < allowed:
            lack = f"{wanted} nodes must go together, and part of {lack}"
        return messages.offer(f"{lack}. More start once that is back. To allow more, run", edit)


def sharing_nodes(fleet: Fleet, policy: str) -> list[str]:
    """The policy, and the others that select any of its nodes. Oldest first."""
    own = set(fleet.selected.get(policy, ()))
    return [name for name, nodes in fleet.selected.items() if name == policy or not own.isdisjoint(nodes)]


def _is_to_begin(fleet: Fleet, node: NodeView) -> bool:
    """The slots of a shared visit are given up one by one, after the node is back."""
    return any(slot.stage != Stage.RELEASE for _, slot in fleet.visitors.get(node.name, ()))


def _limits(name: str, policy: spec.PolicySpec, node: NodeView) -> Iterator[Limit]:
    yield Limit(name, policy.max_unavailable)
    for topology in policy.topology:
        if topology.max_unavailable is not None:  # Nodes without the label form one domain.
            yield Limit(name, topology.max_unavailable, f"{topology.key}={node.labels.get(topology.key, '')}")

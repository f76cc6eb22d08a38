"""How many more nodes may go out, under every policy and failure domain that applies to them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from policy.nodes import NodeView
from policy.rollout import spec
from policy.rollout.fleet import Fleet
from vendors import words


class Limit(NamedTuple):
    policy: str
    budget: int | str
    domain: str = ""


class Budget:
    def __init__(self, fleet: Fleet) -> None:
        self._limits: dict[str, list[Limit]] = {}
        self._size: Counter[Limit] = Counter()
        self._out: dict[Limit, dict[str, str]] = {}
        self._held: dict[Limit, set[str]] = {}
        for name, nodes in fleet.selected.items():
            for node in nodes:
                held = node.in_flight or node.name in fleet.slots
                for limit in _limits(name, fleet.policies[name].spec, node):
                    self._limits.setdefault(node.name, []).append(limit)
                    self._size[limit] += 1
                    if held or node.outage:
                        self._count(limit, node, held)

    def refusal(self, nodes: Sequence[NodeView]) -> str | None:
        """Why these nodes may not start together now.

        A node that is out already needs no room. Even so, no more than the budget are worked on at once: a
        cordoned node may be running jobs.
        """
        for limit, names in self._asked(nodes).items():
            out, held, allowed = self._out.get(limit, {}), self._held.get(limit, set()), self._allowed(limit)
            going_out, taken_on = len(names - out.keys()), len(names - held)
            if (going_out and len(out) + going_out > allowed) or (taken_on and len(held) + taken_on > allowed):
                return self._explain(limit, len(names))
        return None

    def is_overdrawn(self, node: NodeView) -> bool:
        """Whether the room for a node with a slot has gone again, to nodes that went down since it was chosen."""
        limits = () if node.outage else self._limits.get(node.name, ())
        return any(len(self._out.get(limit, ())) > self._allowed(limit) for limit in limits)

    def fits(self, nodes: Sequence[NodeView]) -> bool:
        """Whether these nodes could start together if no other were out."""
        return all(len(names) <= self._allowed(limit) for limit, names in self._asked(nodes).items())

    def take(self, nodes: Sequence[NodeView]) -> None:
        for node in nodes:
            for limit in self._limits.get(node.name, ()):
                self._count(limit, node, held=True)

    def _count(self, limit: Limit, node: NodeView, held: bool) -> None:
        self._out.setdefault(limit, {})[node.name] = node.outage or "it is starting"
        if held:
            self._held.setdefault(limit, set()).add(node.name)

    def _asked(self, nodes: Sequence[NodeView]) -> dict[Limit, set[str]]:
        asked: dict[Limit, set[str]] = {}
        for node in nodes:
            for limit in self._limits.get(node.name, ()):
                asked.setdefault(limit, set()).add(node.name)
        return asked

    def _allowed(self, limit: Limit) -> int:
        return spec.allowance(limit.budget, self._size[limit])

    def _explain(self, limit: Limit, wanted: int) -> str:
        allowed, out = self._allowed(limit), self._out.get(limit, {})
        scope = f"maxUnavailable of {allowed}" + (f" for {limit.domain}" if limit.domain else "")
        edit = f"kubectl edit gpurolloutpolicy {limit.policy}"
        if wanted > allowed:
            return f"{wanted} nodes must go together, over the {scope}. Run: {edit}"
        # Nodes in flight first: one that is only out may be waiting for them, to be repaired in its turn.
        ordered = sorted(out, key=lambda name: name not in self._held.get(limit, ()))
        users = words.some([f"{name} ({out[name]})" for name in ordered], 1)
        return f"the {scope} is used up by {users}. Bring that back, or run: {edit}"


def _limits(name: str, policy: spec.PolicySpec, node: NodeView) -> Iterator[Limit]:
    yield Limit(name, policy.max_unavailable)
    for topology in policy.topology:
        if topology.max_unavailable is not None:  # Nodes without the label form one domain.
            yield Limit(name, topology.max_unavailable, f"{topology.key}={node.labels.get(topology.key, '')}")

"""A stored GPURolloutPolicy, which may have got past admission invalid, and the nodes that it selects."""

import functools
from dataclasses import dataclass
from functools import cached_property

import orjson

from policy import names, selectors
from policy.nodes import NodeView
from policy.rollout import spec
from policy.rollout.record import PolicyStatus
from policy.rollout.spec import PolicySpec
from policy.snapshot import POLICY
from vendors import objects
from vendors.objects import Obj

DEFAULT: Obj = {"apiVersion": names.API_VERSION, "kind": POLICY, "metadata": {"name": "default"}, "spec": {}}
"""The safe policy for a whole fleet."""


@dataclass(frozen=True, eq=False)
class Policy:
    obj: Obj
    spec: PolicySpec
    problem: str | None = None
    """Why it is invalid. It then selects nothing."""

    @classmethod
    def of(cls, obj: Obj) -> "Policy":
        return cls(obj, *_parsed(orjson.dumps(obj.get("spec"))))

    @cached_property
    def name(self) -> str:
        return objects.name(self.obj)

    @cached_property
    def status(self) -> PolicyStatus:
        return PolicyStatus.model_validate(self.obj.get("status", {}))

    def selects(self, node: NodeView) -> bool:
        return not self.problem and selectors.matches(self._selector, node.labels)

    @cached_property
    def _selector(self) -> Obj:
        return self.spec.node_selector.as_json()


def selecting(node: NodeView) -> list[Policy]:
    stored = map(Policy.of, node.resources.get(POLICY, {}).values())
    return [policy for policy in stored if policy.selects(node)]


@functools.lru_cache(maxsize=256)
def _parsed(serialised: bytes) -> tuple[PolicySpec, str | None]:
    policy = {"spec": orjson.loads(serialised)}
    if problems := spec.problems(policy):
        return PolicySpec(), f"{'.'.join(map(str, problems[0].field))} is invalid: {problems[0].message}"
    return spec.parse(policy), None

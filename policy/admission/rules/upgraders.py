"""The one rule that is about a vendor's resource and our policies together."""

from collections.abc import Callable, Iterator

from basics import objects
from basics.objects import Obj
from policy.cluster import selectors
from policy.cluster.snapshot import POLICY
from policy.rollout.policies import Policy
from vendors import RULEBOOKS, VENDORS
from vendors.rules import Subject, Violation, at, rule


@rule(
    "upgrader-on-under-policy",
    "warn",
    *(kind for book in RULEBOOKS.values() for kind in book.upgrader_kinds),
    finds="A write turns a vendor's own upgrader on, for nodes that a GPURolloutPolicy selects",
    consequence="driver changes then roll without the policy's approval, canary, pause and halt",
    fix="turn it off, or delete the policy",
)
def upgrader_on_under_policy(subject: Subject) -> Iterator[Violation]:
    vendor = next(vendor for vendor in VENDORS.values() if vendor.owner_kind(subject.obj))
    upgrader = RULEBOOKS[vendor.name].upgrader
    now, before = upgrader(subject), subject.before
    was_on = before and upgrader(Subject(before, {}, subject.cluster))
    if now and not was_on and (name := _policy_over(subject, lambda node: vendor.is_present(node) and now.takes(node))):
        consequence = f"driver changes then roll without the approval, canary, pause and halt of policy {name}"
        yield at(now.switch, consequence=consequence)


def _policy_over(subject: Subject, is_taken: Callable[[Obj], bool]) -> str | None:
    taken = [objects.labels(node) for node in subject.cluster.get("Node", {}).values() if is_taken(node)]
    for policy in map(Policy.of, subject.cluster.get(POLICY, {}).values()):
        if policy.selector is not None and any(selectors.matches(policy.selector, labels) for labels in taken):
            return policy.name
    return None

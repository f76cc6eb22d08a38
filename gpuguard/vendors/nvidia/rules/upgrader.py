"""Upgrade policies under which NVIDIA's own upgrader stalls or does harm. They apply while it is on."""

from collections.abc import Callable, Iterator

from gpuguard.basics import fields, objects, syntax, words
from gpuguard.basics.fields import Field
from gpuguard.basics.objects import Obj
from gpuguard.vendors.nvidia import names
from gpuguard.vendors.nvidia.names import CLUSTER_POLICY, DRIVER_OWNER, NVIDIA_DRIVER
from gpuguard.vendors.nvidia.rules import running
from gpuguard.vendors.rules import Subject, Upgrader, Violation, at, defined_in, rule

KINDS = (CLUSTER_POLICY, NVIDIA_DRIVER)
_DEFAULT_BUDGET = "25%"
_DEFAULT_TIMEOUT = 300


def _requested(subject: Subject) -> Field | None:
    """The upgrade policy, if it asks for automatic upgrades of a driver that the operator manages."""
    if subject.obj["kind"] == NVIDIA_DRIVER.kind:
        policy = subject.spec["upgradePolicy"]
        return policy if policy["autoUpgrade"].flag(True) else None
    driver = subject.spec["driver"]
    managed = driver["enabled"].flag(True) or driver["useNvidiaDriverCRD"].flag()
    return driver["upgradePolicy"] if managed and driver["upgradePolicy"]["autoUpgrade"].flag() else None


def _is_ignored(subject: Subject) -> bool:
    return subject.spec["sandboxWorkloads"]["enabled"].flag()


def _policy(subject: Subject) -> Field:
    """The policy in force. With none, an empty one, which is safe."""
    policy = _requested(subject)
    return policy if policy and not _is_ignored(subject) else fields.UNSET


def in_force(subject: Subject) -> Upgrader | None:
    policy, name = _policy(subject), objects.name(subject.obj)
    if policy is fields.UNSET:
        return None

    def takes(node: Obj) -> bool:
        labels = objects.labels(node)
        if subject.spec["default"].flag():  # It has the nodes that no other NVIDIADriver selects.
            return labels.get(DRIVER_OWNER, name) == name
        return subject.spec["nodeSelector"].mapping().items() <= labels.items()

    has_own_driver = running.own_driver(subject.obj) is not None
    return Upgrader(policy["autoUpgrade"], takes, lambda: _set_to_work_by(subject, takes), has_own_driver)


def _set_to_work_by(subject: Subject, takes: Callable[[Obj], bool]) -> list[Field]:
    if not running.own_driver(subject.old) or not running.may_run(subject):
        return []
    nodes = [node for node in subject.cluster.get("Node", {}).values() if takes(node)]
    was_on = in_force(Subject(subject.old, {}, subject.cluster)) is not None
    # Once it has a node in hand, or has failed on one, the next change may be the repair.
    if was_on and (any(map(_is_in_hand, nodes)) or _goes_back(subject, nodes)):
        return []
    if changes := running.changes(subject):
        return changes
    return [_policy(subject)["autoUpgrade"]] if not was_on and running.is_behind(subject) else []


def _is_in_hand(node: Obj) -> bool:
    return objects.labels(node).get(names.UPGRADE_STATE) not in names.IDLE_UPGRADE_STATES


def _goes_back(subject: Subject, nodes: list[Obj]) -> bool:
    """Whether the version returns to one that a node still runs. A precompiled driver's names only a branch."""
    was, now = ((running.own_driver(each) or fields.UNSET)["version"].text() for each in (subject.old, subject.obj))
    loaded = (objects.labels(node).get(names.LOADED_VERSION, "") for node in nodes)
    return bool(now) and now != was and any(now in (version, version.partition(".")[0]) for version in loaded)


def _evictions(subject: Subject) -> list[Field]:
    """The ways in which pods leave a node: GPU pods are deleted, and a drain is the fallback."""
    policy = _policy(subject)
    return [policy["podDeletion"], *([policy["drain"]] if policy["drain"]["enable"].flag() else [])]


@rule(
    "nvidia-pod-deletion-missing",
    "deny",
    CLUSTER_POLICY,
    finds="`autoUpgrade` is on and `podDeletion` is absent",
    consequence="the first node stays cordoned and the upgrade stops for all",
    fix="add `podDeletion: {}` to the upgrade policy",
)
def pod_deletion_missing(subject: Subject) -> Iterator[Violation]:
    policy = _policy(subject)
    if policy.is_set and not policy["podDeletion"].is_set:
        yield at(policy["podDeletion"])


@rule(
    "nvidia-max-unavailable-zero",
    "deny",
    *KINDS,
    finds="`maxUnavailable` is 0, `0%` or negative",
    consequence="no node gets a slot, so the upgrade never starts",
    fix="set it to 1 or more, or to a percentage; to hold upgrades, set `autoUpgrade: false`",
)
def max_unavailable_zero(subject: Subject) -> Iterator[Violation]:
    field = _policy(subject)["maxUnavailable"]
    if (budget := syntax.budget(field, _DEFAULT_BUDGET)) and budget.amount <= 0:
        yield at(field)


@rule(
    "nvidia-max-unavailable-invalid",
    "deny",
    *KINDS,
    finds='`maxUnavailable` is neither a whole number nor a percentage, such as `"2"` in quotes',
    consequence="the operator cannot read it, so every upgrade pass fails",
    fix="write a number without quotes, such as 2, or a whole percentage, such as 25%",
)
def max_unavailable_invalid(subject: Subject) -> Iterator[Violation]:
    field = _policy(subject)["maxUnavailable"]
    if syntax.budget(field, _DEFAULT_BUDGET) is None:
        yield at(field)


@rule(
    "nvidia-whole-fleet-at-once",
    "deny",
    *KINDS,
    finds="`maxParallelUpgrades` is 0 and `maxUnavailable` is 100% or more",
    consequence="with maxUnavailable at 100% nothing limits the upgrade, so all GPU nodes go down together",
    fix="set maxParallelUpgrades to 1 or more, or lower maxUnavailable",
)
def whole_fleet_at_once(subject: Subject) -> Iterator[Violation]:
    policy = _policy(subject)
    budget = syntax.budget(policy["maxUnavailable"], _DEFAULT_BUDGET)
    if policy["maxParallelUpgrades"].number(1) == 0 and budget and budget.is_everything:
        yield at(policy["maxParallelUpgrades"])


_SELECTOR_FIX = "write a selector as `kubectl -l` takes it, such as `app=train,tier in (a,b)`"


@rule(
    "nvidia-wait-selector-invalid",
    "deny",
    *KINDS,
    finds="`waitForCompletion.podSelector` is not a label selector",
    consequence="every upgrade pass fails, with a node left cordoned",
    fix=_SELECTOR_FIX,
)
def wait_selector_invalid(subject: Subject) -> Iterator[Violation]:
    selector = _policy(subject)["waitForCompletion"]["podSelector"]
    if not syntax.is_selector(selector.text()):
        yield at(selector)


@rule(
    "nvidia-drain-selector-invalid",
    "deny",
    *KINDS,
    finds="The drain is enabled and `drain.podSelector` is not a label selector",
    consequence="every drain fails and leaves its node in upgrade-failed",
    fix=_SELECTOR_FIX,
)
def drain_selector_invalid(subject: Subject) -> Iterator[Violation]:
    drain = _policy(subject)["drain"]
    # The operator appends a requirement of its own, so a selector of only spaces fails too.
    if drain["enable"].flag() and (text := drain["podSelector"].text()) and not syntax.is_selector(f"{text},more"):
        yield at(drain["podSelector"])


@rule(
    "nvidia-wait-never-times-out",
    "warn",
    *KINDS,
    finds="`waitForCompletion` has a selector and a timeout of 0",
    consequence="a matching pod that never ends keeps its node cordoned for good",
    fix="set a timeout, unless all such pods are batch jobs",
)
def wait_never_times_out(subject: Subject) -> Iterator[Violation]:
    wait = _policy(subject)["waitForCompletion"]
    if wait["podSelector"].text() and wait["timeoutSeconds"].number(0) == 0:
        yield Violation(wait["timeoutSeconds"].path, 0)


@rule(
    "nvidia-eviction-never-times-out",
    "warn",
    *KINDS,
    finds="`podDeletion` or an enabled `drain` has a timeout of 0",
    consequence="a PodDisruptionBudget can hold up the node's upgrade for good",
    fix="set a timeout, such as 300",
)
def eviction_never_times_out(subject: Subject) -> Iterator[Violation]:
    for eviction in _evictions(subject):
        if eviction["timeoutSeconds"].number(_DEFAULT_TIMEOUT) == 0:
            yield at(eviction["timeoutSeconds"])


@rule(
    "nvidia-drain-can-fail",
    "warn",
    *KINDS,
    finds="The drain is enabled without `deleteEmptyDir` or without `force`",
    consequence="any pod with an emptyDir, or with no owner, fails the drain",
    fix="turn the drain off, or set it to true if such pods may be lost",
)
def drain_can_fail(subject: Subject) -> Iterator[Violation]:
    drain = _policy(subject)["drain"]
    for consent, pod in (("deleteEmptyDir", "an emptyDir"), ("force", "no owner")):
        if drain["enable"].flag() and not drain[consent].flag():
            yield Violation(drain[consent].path, False, consequence=f"any pod with {pod} fails the drain")


@rule(
    "nvidia-eviction-loses-data",
    "warn",
    *KINDS,
    finds="`force` or `deleteEmptyDir` is true in `podDeletion` or an enabled `drain`",
    consequence="an upgrade deletes pods that nothing recreates, or their emptyDir data",
    fix="set it to false, unless that loss is fine",
)
def eviction_loses_data(subject: Subject) -> Iterator[Violation]:
    for eviction in _evictions(subject):
        for consent, loss in (("deleteEmptyDir", "pods' emptyDir data"), ("force", "pods that nothing recreates")):
            if eviction[consent].flag():
                yield at(eviction[consent], consequence=f"an upgrade deletes {loss}")


@rule(
    "nvidia-upgrade-policy-ignored",
    "warn",
    CLUSTER_POLICY,
    finds="`autoUpgrade` is on together with `sandboxWorkloads.enabled`",
    consequence="the operator ignores the upgrade policy, so no driver change rolls",
    fix="set `autoUpgrade: false` and create a GPURolloutPolicy",
)
def upgrade_policy_ignored(subject: Subject) -> Iterator[Violation]:
    delegated = subject.spec["driver"]["useNvidiaDriverCRD"].flag()  # An NVIDIADriver's own policy may still roll.
    if _requested(subject) and _is_ignored(subject) and not delegated:
        yield at(subject.spec["sandboxWorkloads"]["enabled"])


@rule(
    "nvidia-upgrader-off-midway",
    "warn",
    *KINDS,
    finds="`autoUpgrade` is turned off while NVIDIA's upgrader has a node cordoned",
    consequence="it forgets that node, and never uncordons it",
    fix="uncordon the node once its driver pod is ready",
    on_change=True,
)
def upgrader_off_midway(subject: Subject) -> Iterator[Violation]:
    before = in_force(Subject(subject.old, {}, subject.cluster))
    if before is None or in_force(subject):
        return
    nodes = subject.cluster.get("Node", {})
    if left := sorted(name for name, node in nodes.items() if before.takes(node) and _is_in_hand(node)):
        yield Violation(
            before.switch.path,
            False,
            consequence=f"NVIDIA's upgrader leaves {words.some(left)} cordoned",
            fix=f"once its driver pod is ready, run `kubectl uncordon {left[0]}`",
        )


RULES = defined_in(globals())

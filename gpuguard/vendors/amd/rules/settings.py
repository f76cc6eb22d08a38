"""Settings under which an AMD driver upgrade stalls or does harm."""

from collections.abc import Iterator

from gpuguard.basics import syntax
from gpuguard.basics.fields import Field
from gpuguard.vendors.amd import config
from gpuguard.vendors.amd.names import DEVICE_CONFIG, UPGRADE_TAINT
from gpuguard.vendors.amd.rules import fleet
from gpuguard.vendors.rules import Subject, Violation, at, defined_in, rule

_DEFAULT_BUDGET = "25%"
_MINIMAL_POLICY = {"enable": True, "maxParallelUpgrades": 1, "maxUnavailableNodes": "25%", "rebootRequired": True}


def _eviction(subject: Subject) -> Field:
    """How pods leave a node. If both ways are set, the drain wins."""
    policy = config.upgrade_policy(subject.spec)
    return policy["nodeDrainPolicy" if policy["nodeDrainPolicy"].is_set else "podDeletionPolicy"]


def _is_minimal(policy: Field) -> bool:
    """The policy that AMD's documentation starts from is a stock default, and those pass in silence."""
    return all(value in (None, _MINIMAL_POLICY.get(key)) for key, value in policy.mapping().items())


@rule(
    "amd-operand-tolerates-upgrade",
    "deny",
    DEVICE_CONFIG,
    finds="An operand tolerates the upgrade taint, by name or through `operator: Exists` with no key",
    consequence="the operand returns to a drained node, where it holds the driver and pulls images during the reboot",
    fix=f"tolerate only the taints you need, each by its key, and not {UPGRADE_TAINT['key']}",
)
def operand_tolerates_upgrade(subject: Subject) -> Iterator[Violation]:
    spec = subject.spec
    for operand in config.OPERANDS:
        if config.manages_driver(spec) and operand.is_on(spec) and (toleration := operand.tolerates_upgrade(spec)):
            yield at(toleration, value_matters=False)


@rule(
    "amd-max-unavailable-zero",
    "deny",
    DEVICE_CONFIG,
    finds="`maxUnavailableNodes` is 0, `0%` or negative",
    consequence="no node ever starts its upgrade, and nothing says so",
    fix="set it to 1 or more, or to a percentage; to hold upgrades, set `upgradePolicy.enable: false`",
)
def max_unavailable_zero(subject: Subject) -> Iterator[Violation]:
    field = config.upgrade_policy(subject.spec)["maxUnavailableNodes"]
    if (budget := syntax.budget(field, _DEFAULT_BUDGET)) and budget.amount <= 0:
        yield at(field)


@rule(
    "amd-max-unavailable-invalid",
    "deny",
    DEVICE_CONFIG,
    finds='`maxUnavailableNodes` is neither a whole number nor a percentage, such as `"2"` in quotes',
    consequence="the operator cannot read it, so no node ever starts its upgrade",
    fix="write a number without quotes, such as 2, or a whole percentage, such as 25%",
)
def max_unavailable_invalid(subject: Subject) -> Iterator[Violation]:
    field = config.upgrade_policy(subject.spec)["maxUnavailableNodes"]
    if syntax.budget(field, _DEFAULT_BUDGET) is None:
        yield at(field)


@rule(
    "amd-whole-fleet-at-once",
    "deny",
    DEVICE_CONFIG,
    finds="There are several nodes, and `maxUnavailableNodes` and `maxParallelUpgrades` both allow all at once",
    consequence="maxParallelUpgrades keeps no node back either, so all GPU nodes go down together",
    fix="lower one of the two below the number of nodes; a maxParallelUpgrades of 0 means no limit",
)
def whole_fleet_at_once(subject: Subject) -> Iterator[Violation]:
    policy = config.upgrade_policy(subject.spec)
    budget = syntax.budget(policy["maxUnavailableNodes"], _DEFAULT_BUDGET)
    if not policy.is_set or not budget:
        return
    parallel = policy["maxParallelUpgrades"].number(1)
    if (nodes := fleet.size(subject)) is None:
        takes_all = parallel == 0 and budget.is_everything
    else:
        takes_all = 1 < nodes <= min(budget.out_of(nodes), parallel or nodes)
    if takes_all:
        yield at(policy["maxUnavailableNodes"], value_matters=False)


@rule(
    "amd-dra-and-device-plugin",
    "deny",
    DEVICE_CONFIG,
    finds="The DRA driver and the device plugin are both enabled",
    consequence="the device plugin is on too, so the operator stops reconciling this DeviceConfig",
    fix="set `devicePlugin.enableDevicePlugin: false`, or turn the DRA driver off",
    pairs_with=("spec", "devicePlugin", "enableDevicePlugin"),
)
def dra_and_device_plugin(subject: Subject) -> Iterator[Violation]:
    if config.DRA_DRIVER.is_on(subject.spec) and config.DEVICE_PLUGIN.is_on(subject.spec):
        yield at(subject.spec["draDriver"]["enable"])


@rule(
    "amd-eviction-never-times-out",
    "warn",
    DEVICE_CONFIG,
    finds="The drain's timeout is 0, or a policy that goes beyond `enable: true` has no drain settings",
    consequence="one pod that cannot leave holds its node for two hours",
    fix="set nodeDrainPolicy.timeoutSeconds, for example to 300",
)
def eviction_never_times_out(subject: Subject) -> Iterator[Violation]:
    policy, eviction = config.upgrade_policy(subject.spec), _eviction(subject)
    if eviction["timeoutSeconds"].number(300) == 0:
        yield at(eviction["timeoutSeconds"])
    elif not eviction.is_set and not _is_minimal(policy):
        yield at(policy["nodeDrainPolicy"])


@rule(
    "amd-disruption-budgets-bypassed",
    "warn",
    DEVICE_CONFIG,
    finds="`podDeletionPolicy` is set and `nodeDrainPolicy` is not",
    consequence="podDeletionPolicy then deletes pods regardless of PodDisruptionBudgets",
    fix="add `nodeDrainPolicy: {}`",
)
def disruption_budgets_bypassed(subject: Subject) -> Iterator[Violation]:
    policy = config.upgrade_policy(subject.spec)
    if policy["podDeletionPolicy"].is_set and not policy["nodeDrainPolicy"].is_set:
        yield at(policy["nodeDrainPolicy"])


@rule(
    "amd-grace-period-zero",
    "warn",
    DEVICE_CONFIG,
    finds="The drain's `gracePeriodSeconds` is 0",
    consequence="pods are killed with no time to save their work",
    fix="set it to -1, which gives each pod its own grace period",
)
def grace_period_zero(subject: Subject) -> Iterator[Violation]:
    grace = _eviction(subject)["gracePeriodSeconds"]
    if grace.number(-1) == 0:
        yield at(grace)


@rule(
    "amd-reboot-skipped",
    "warn",
    DEVICE_CONFIG,
    finds="AMD's upgrader is on with `rebootRequired: false`",
    consequence="drivers up to ROCm 6.3 may not work until the node reboots",
    fix="set it to true, unless your drivers are known to reload cleanly",
)
def reboot_skipped(subject: Subject) -> Iterator[Violation]:
    reboot = config.upgrade_policy(subject.spec)["rebootRequired"]
    if not reboot.flag(True):
        yield at(reboot)


@rule(
    "amd-upgrader-with-dra",
    "warn",
    DEVICE_CONFIG,
    finds="AMD's upgrader and the DRA driver are both on",
    consequence="the upgrader evicts no pod with a GPU claim, and hangs on its node",
    fix="turn it off and create a GPURolloutPolicy, or end such jobs first",
)
def upgrader_with_dra(subject: Subject) -> Iterator[Violation]:
    policy = config.upgrade_policy(subject.spec)
    if policy.is_set and config.DRA_DRIVER.is_on(subject.spec):
        yield at(policy["enable"], value_matters=False)


@rule(
    "amd-blacklist-without-labeller",
    "warn",
    DEVICE_CONFIG,
    finds="`driver.blacklist` is true and the node labeller is off",
    consequence="only the node labeller writes the blacklist, so the inbox driver may load at boot",
    fix="set `devicePlugin.enableNodeLabeller: true`",
    pairs_with=("spec", "devicePlugin", "enableNodeLabeller"),
)
def blacklist_without_labeller(subject: Subject) -> Iterator[Violation]:
    blacklist = subject.spec["driver"]["blacklist"]
    if blacklist.flag() and not config.LABELLER.is_on(subject.spec):
        yield at(blacklist)


RULES = defined_in(globals())

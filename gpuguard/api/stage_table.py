"""All that is true of each stage. Ask this table, and do not list stages elsewhere."""

from typing import NamedTuple

from gpuguard.api.names import Task
from gpuguard.api.record import Stage


class Traits(NamedTuple):
    timeout: str = ""
    """The field of `PolicySpec` that limits it, as a dotted path. After that time the node has failed."""
    hook: Task | None = None
    """The hook that it runs, which brings its own timeout."""
    harmless: bool = False
    """Whether a node on which it goes wrong can be given back, and need not fail."""
    takes_out: bool = False
    """Whether it stops things, and so gives the node back when its rollout is stopped."""
    takes_on_work: bool = False
    """Whether it is early enough for another rollout to join the visit."""
    may_wait: bool = False
    """Whether it is early enough to wait for a pod, in place of evicting it."""
    operands_run: bool = False
    """Whether the operands are let in, so that the node goes without a vendor's taint."""
    hangs_on_pods: bool = False
    """Whether leaving it is safe only while some pod does not run. The cache may not have seen that pod yet."""
    ends_work: bool = False
    """Whether its steps would take the GPUs from a pod that we had overlooked."""
    stops_managers: bool = False
    """Whether it stops device managers, which ends work as well."""
    risks_new_driver: bool = False
    """Whether the new driver may have started, and is yet to pass. A node that is deleted then has failed."""


STAGES = {
    Stage.ISOLATE: Traits(takes_on_work=True, may_wait=True),
    Stage.BEFORE_DRAIN: Traits(
        hook=Task.BEFORE_DRAIN, harmless=True, takes_out=True, takes_on_work=True, may_wait=True, hangs_on_pods=True
    ),
    Stage.EVICT: Traits(takes_out=True, takes_on_work=True, may_wait=True),
    Stage.STOP_OPERANDS: Traits(
        "failures.timeouts.stop_operands", takes_out=True, stops_managers=True, takes_on_work=True
    ),
    Stage.AFTER_DRAIN: Traits(
        hook=Task.AFTER_DRAIN, takes_out=True, takes_on_work=True, ends_work=True, hangs_on_pods=True
    ),
    Stage.UNLOAD: Traits("failures.timeouts.unload", takes_out=True, ends_work=True, risks_new_driver=True),
    Stage.REBOOT: Traits(
        "failures.timeouts.reboot", takes_out=True, ends_work=True, hangs_on_pods=True, risks_new_driver=True
    ),
    Stage.LOAD: Traits("failures.timeouts.load", risks_new_driver=True),
    Stage.START_OPERANDS: Traits(
        "failures.timeouts.verify", operands_run=True, hangs_on_pods=True, risks_new_driver=True
    ),
    Stage.VERIFY: Traits("failures.timeouts.verify", operands_run=True, risks_new_driver=True),
    Stage.RELEASE: Traits(operands_run=True),
    Stage.FAILED: Traits(risks_new_driver=True),
}
"""The stages that a journal can name, in their order. Before them a node has only its slot."""

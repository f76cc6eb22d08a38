"""Why a node is stuck, why its driver is pending, and why that last restarted."""

import math
from collections.abc import Iterator

from gpuguard.api import durations
from gpuguard.api.record import Phase, Rollout, Stage
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.basics.words import counted
from gpuguard.cluster import selectors
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod, describe
from gpuguard.explain import answers, drivers, findings, operands, reasons, restart, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Answer, Evidence, Why, with_command
from gpuguard.rollout.drain import drain
from gpuguard.rollout.drivers import on_node as drivers_of
from gpuguard.rollout.drivers.base import NOT_LOADED, Driver
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import deadlines, stop_reasons
from gpuguard.rollout.scheduler import schedule, withheld
from gpuguard.rollout.state import fences, journal
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Role


def why(inspection: Inspection, node: NodeView, evidence: Evidence) -> Why:
    fleet, now, found = inspection.fleet, inspection.now, journal.peek(node)
    about_it = findings.about_nodes(findings.gather(inspection), fleet, [node])
    return Why(
        time=objects.timestamp(now),
        kind="Node",
        name=node.name,
        summary=_summary(node),
        reasons=(
            *_standing(fleet, node, evidence, now),
            *_budgets(fleet, node, evidence, now),
            *answers.from_findings(about_it, node.name, now),
            *_outdated(node, evidence),
            *_operands(fleet, node, now),
            *restart.reasons_for(fleet, node, evidence, now),
        ),
        journal=found.as_json() if found else None,
        events=evidence.history,
    )


def rollout_of(fleet: Fleet, node: NodeView) -> Rollout | None:
    """The rollout that has the node, or else the first that is going to."""
    if node.name in fleet.slots:
        return fleet.slots[node.name][0]
    return next((rollout for rollout in fleet.active if node in fleet.pending(rollout)), None)


def to_evict(fleet: Fleet, node: NodeView, now: float) -> list[Pod]:
    rollout = rollout_of(fleet, node)
    return fleet.drain_of(rollout, node).evictable(now) if rollout else []


def _summary(node: NodeView) -> str:
    if not node.vendors and not node.in_flight:
        return "no GPU that gpuguard knows of"
    running = map(_described, drivers.on(node))
    workloads = counted(len(node.gpu_users), "GPU workload") if node.gpu_users else "no GPU workload"
    return ", ".join(["out of service" if node.outage else "in service", *running, workloads])


def _described(driver: Driver) -> str:
    is_unready = not driver.ready and driver.version != NOT_LOADED
    states = [state for state, holds in (("outdated", driver.outdated), ("not ready", is_unready)) if holds]
    return f"{VENDORS[driver.vendor].title} driver {driver.version}" + (f" ({', '.join(states)})" if states else "")


def _standing(fleet: Fleet, node: NodeView, evidence: Evidence, now: float) -> Iterator[Answer]:
    rollout = rollout_of(fleet, node)
    if state := status.in_flight(fleet, node):
        yield _in_flight(fleet, state, rollout, now)
        return
    if node.outage:
        yield with_command("Unavailable", node.outage, f"kubectl describe node {node.name}")
    if node.fenced and node not in withheld.strays(fleet):
        yield _fence(fleet, node, now)
    if rollout:
        yield _awaiting_turn(fleet, rollout, node, evidence, now)
    elif fleet.needs(node) and fleet.policy_of(node) and not node.skipped:
        yield with_command("Queued", "a rollout opens once the change has settled", "gpuguard status --watch")


def _in_flight(fleet: Fleet, state: status.NodeState, rollout: Rollout | None, now: float) -> Answer:
    since = objects.seconds(state.since)
    age = "" if since is None else durations.describe(now - since)
    if state.stage != Stage.FAILED:
        who = f"rollout {rollout.name}" if rollout else "a rollout that no longer exists"
        doing = ": " + state.message if state.message else ""
        return Answer(topic="InFlight", message=f"{who} has had it in stage {state.stage} for {age or '0s'}" + doing)
    if not age:  # Its journal is unusable.
        return Answer(topic="Failed", message=state.message)
    stop_reason = stop_reasons.find(fleet, rollout) if rollout else None
    if rollout and stop_reason and stop_reason.phase != Phase.HALTED:
        # Such as the approval of the revert that is to repair it.
        waits = f"It stays isolated while {rollout.name} waits: " + stop_reason.reason
        return Answer(topic="Failed", message=f"{age} ago, " + state.message + ". " + waits)
    at_fault = ". If the hardware is at fault, let the others go on without it"
    skip = messages.offer(at_fault, f"gpuguard rollout skip {state.name}") if rollout else ""
    ways = (
        stop_reasons.ways_on(fleet, rollout) if rollout else messages.command(f"gpuguard release --node {state.name}")
    )
    return Answer(
        topic="Failed", message=f"{age} ago, " + state.message + ". It stays isolated until you run: " + ways + skip
    )


def _awaiting_turn(fleet: Fleet, rollout: Rollout, node: NodeView, evidence: Evidence, now: float) -> Answer:
    refusals = rollout.blocked | ({node.name: evidence.refusal} if evidence.refusal else {})
    choice = schedule.choose(fleet, rollout, schedule.Findings(refusals), now)
    if blocker := choice.blocked.get(node.name):
        untouched = "" if node.fenced else ", and leaves it untouched"
        return Answer(topic="Blocked", message=f"rollout {rollout.name} cannot start it{untouched}: " + blocker)
    if reason := choice.waiting.get(node.name):
        until = _end_of_waiting(fleet, rollout, node, now)
        if choice.stop_reason and stop_reasons.find(fleet, rollout):
            until += ". The rollout itself waits: " + choice.stop_reason.reason
        return Answer(topic="Waiting", message=f"rollout {rollout.name} has not started it yet: {reason}" + until)
    wait = _what_it_waits_for(fleet, rollout, node, choice)
    return Answer(topic="Queued", message=f"rollout {rollout.name} has yet to start it: " + wait)


def _fence(fleet: Fleet, node: NodeView, now: float) -> Answer:
    if node.exposed and not node.closed_by_fence:
        holders = words.some([each.workload for each in node.exposed])
        fact = f"its fence stands open, or Kueue could evict {holders}. It closes before Kueue assigns the node again"
        return Answer(topic="Fenced", message=fact)
    age, free = durations.describe(now - (node.fenced_since or now)), counted(withheld.free(node), "free GPU")
    fact = f"gpuguard has kept new work off it for {age}, with {fences.described(node)}, which withholds {free}"
    if way := fences.way_made(node):
        fact += f". It makes way now and then for {words.some(sorted(way.daemon_sets))}, whose pod is missing there"
    return Answer(topic="Fenced", message=f"{fact}. Its turn comes as its jobs end")


def _end_of_waiting(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> str:
    node_drain = fleet.drain_of(rollout, node)
    terms, rules, awaited = node_drain.terms, node_drain.rules, node_drain.awaited(now)
    if terms.forced_from == math.inf:
        return "" if fleet.spec_of(rollout).deadline else ". The policy has no deadline, so no job is evicted"
    if now < terms.forced_from:
        risk = deadlines.obstacle(fleet, rollout, node)
        return f". The deadline is {objects.timestamp(terms.deadline)}" + (
            ", but it cannot be drained then: " + risk if risk else ""
        )
    end = max((min(each.stop_at, each.gives_up_at) for each in awaited), default=now)
    if any(each.is_protected for each in awaited):
        when = f"{rules.wait_timeout} after it is fenced" if end == math.inf else f"at {objects.timestamp(end)}"
        return f". The wait ends {when}, with onTimeout: {rules.on_timeout}"
    is_on_notice = any(each.evicts for each in awaited)
    return f". The deadline has passed, and the notice runs until {objects.timestamp(end)}" if is_on_notice else ""


def _what_it_waits_for(fleet: Fleet, rollout: Rollout, node: NodeView, choice: schedule.Choice) -> str:
    if node in choice.start:
        at_a_gate = rollout.status.phase == Phase.WAITING  # Only the controller asks the gates.
        return rollout.status.message if at_a_gate else messages.run("it is next", "gpuguard status --watch")
    nothing_moves = not choice.start and not rollout.status.in_flight
    if choice.stop_reason and (
        nothing_moves or stop_reasons.find(fleet, rollout) or choice.stop_reason.phase == Phase.WAITING
    ):
        return choice.stop_reason.reason
    return messages.offer("other nodes go first. For the order", "gpuguard plan")


def _budgets(fleet: Fleet, node: NodeView, evidence: Evidence, now: float) -> Iterator[Answer]:
    for budget in evidence.budgets:
        spec, state, namespace = budget["spec"], budget.get("status", {}), objects.namespace(budget)
        covered = [pod for pod in to_evict(fleet, node, now) if _covers(budget, pod)]
        if covered and not state.get("disruptionsAllowed"):
            limit = next((f" ({key}: {spec[key]})" for key in ("minAvailable", "maxUnavailable") if key in spec), "")
            healthy = f"{state.get('currentHealthy', 0)} of {state.get('expectedPods', 0)} pods are healthy"
            yield Answer(
                topic="Budget",
                message=f"PodDisruptionBudget {objects.key(budget)}{limit} protects {drain.listed(covered)}: "
                f"{healthy}, and it wants {state.get('desiredHealthy', 0)}. gpuguard never forces it, and goes on "
                "by itself once it allows an eviction. Add a replica elsewhere, let the pod finish, or relax it: "
                + messages.command(f"kubectl edit pdb {objects.name(budget)} -n {namespace}"),
            )


def _covers(budget: Obj, pod: Pod) -> bool:
    selector = budget["spec"].get("selector")
    return (
        pod.namespace == objects.namespace(budget) and selector is not None and selectors.matches(selector, pod.labels)
    )


def _outdated(node: NodeView, evidence: Evidence) -> Iterator[Answer]:
    for driver in drivers_of(node):
        for message, changes, sources in driver.drift():
            yield Answer(topic="Outdated", message=message, changes=changes, writers=reasons.writers(sources, evidence))


def _operands(fleet: Fleet, node: NodeView, now: float) -> Iterator[Answer]:
    outlook = operands.Outlook(fleet, now)
    step, wait = outlook.step(node), outlook.wait(node)
    if outdated := [each.daemon.name for each in step.outdated if each.role != Role.DRIVER]:
        state = "They wait, because " + wait if wait else "They are replaced in turn, with no drain"
        message = f"outdated pods of {', '.join(outdated)}. " + state
        yield Answer(
            topic="Operands", message=messages.offer(message + ". For the diff", f"gpuguard why {outdated[0]}")
        )
    if story := operands.toolkit_story(fleet, node):
        yield Answer(topic="Operands", message=story)
    for daemon, pod, _ in step.unready_operands if node.ready else ():
        if pod:
            state = f"pod {pod.name} is not ready" + (f" ({pod.trouble})" if pod.trouble else "")
            command = describe(pod)
        else:
            state, command = f"{daemon.name} has no pod here", f"kubectl describe {objects.kubectl_name(daemon.obj)}"
        yield with_command("Operands", state, command)

"""Keeps a policy's pins: what each node should run, what a joining node gets, and which nodes got ahead anyway."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from gpuguard.api.record import OwnerRef, Phase, Pin, Rollout
from gpuguard.basics import at_hand, objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout import drivers
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.drivers.base import Source
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import changes, stop_reasons, verdicts
from gpuguard.rollout.lifecycle.verdicts import Failure
from gpuguard.rollout.state import pins
from gpuguard.rollout.state.policies import Policy


class Standing(NamedTuple):
    should_run: str
    is_ahead: bool = False


class Ahead(NamedTuple):
    """A node that runs the newest revision, though no rollout took it there."""

    node: NodeView
    source: Source

    @property
    def story(self) -> str:
        source = self.source.obj
        return f"it runs the latest change to {source['kind']} {objects.name(source)}"


def pins_of(fleet: Fleet, policy: Policy) -> tuple[Pin, ...]:
    if policy.problem and not fleet.selected[policy.name]:  # Its nodes are not known, so nothing is forgotten.
        return policy.status.pins
    return tuple(each.pin for each in _surveys(fleet, policy.name))


def ahead(fleet: Fleet, policy: str) -> list[Ahead]:
    return [
        Ahead(node, survey.source)
        for survey in _surveys(fleet, policy)
        for node, standing in survey.standings.items()
        if standing.is_ahead and survey.source.on(node) == survey.source.current
    ]


def ahead_of(fleet: Fleet, rollout: Rollout) -> set[str]:
    """The nodes that have a rollout's change without it, and need nothing more from it."""
    found = (
        each.node
        for each in ahead(fleet, rollout.spec.policy)
        if OwnerRef.naming(each.source.owner) == rollout.spec.owner
    )
    return {node.name for node in found if node.name not in fleet.slots and not fleet.need_for(rollout, node)}


def is_off_record(fleet: Fleet, node: NodeView) -> bool:
    """Whether this node's change calls for new pins. It looks at no other node."""
    policy = fleet.policy_of(node)
    surveys = _surveys(fleet, policy.name) if policy else ()
    return any(each.known and each.source.on(node) and each.is_off_record(node) for each in surveys)


def may_have_its_module(fleet: Fleet, node: NodeView) -> bool:
    """Whether the reason for withholding a driver is gone."""
    policy, sources = (
        fleet.policy_of(node),
        {objects.uid(obj) for each in drivers.on_node(node) for obj in each.sources()},
    )
    surveys = _surveys(fleet, policy.name) if policy else ()
    own = (each for each in surveys if each.source.label and each.source.uid in sources)
    return all(each.is_settled and not each.pin.withheld for each in own)


def _surveys(fleet: Fleet, policy: str) -> list["_Survey"]:
    return fleet.derived(_new_surveys, policy) if policy in fleet.policies else []


def _new_surveys(fleet: Fleet, policy: str) -> list["_Survey"]:
    return [
        _Survey(fleet, fleet.policies[policy], source)
        for vendor, owner in fleet.snapshot.owners()
        for kind in drivers.KINDS
        for source in kind.pinnable(vendor, owner, fleet.snapshot)
    ]


class _Survey:
    """One source on one policy's nodes."""

    def __init__(self, fleet: Fleet, policy: Policy, source: Source) -> None:
        self._fleet, self._policy, self.source = fleet, policy, source
        self.known = next((pin for pin in policy.status.pins if pin.uid == source.uid), None)
        self._key, self._owner = objects.key(source.obj), OwnerRef.naming(source.owner)
        self._line = [
            each for each in fleet.rollouts if (each.spec.policy, each.spec.owner) == (policy.name, self._owner)
        ]
        self._active = next((each for each in reversed(self._line) if each.is_active), None)

    @cached_property
    def pin(self) -> Pin:
        source, revisions = self.source, {node: each.should_run for node, each in self.standings.items()}
        return Pin(
            source=objects.key(source.obj),
            uid=source.uid,
            proven=self._proven,
            joining=self._joining,
            nodes=pins.listing(revisions, self._joining),
            ahead=pins.joined(node for node, each in self.standings.items() if each.is_ahead),
            label=source.label,
            withheld=source.current or "" if source.label and self._has_failed else "",
        )

    @cached_property
    def standings(self) -> dict[NodeView, Standing]:
        nodes = filter(self._concerns, self._fleet.governed[self._policy.name])
        return {node: self._standing(node) for node in nodes}

    def is_off_record(self, node: NodeView) -> bool:
        assert self.known
        should_run = self.source.newest_like(pins.recorded(self.known, node))
        return should_run != self.source.on(node)

    def _concerns(self, node: NodeView) -> bool:
        remembered = self.known and pins.is_listed(self.known, node)
        return bool(remembered or self.source.is_expected_on(node) or self.source.on(node))

    @at_hand.node
    def _standing(self, node: NodeView) -> Standing:
        runs, current = self.source.on(node), self.source.current
        if self.known is None:
            return Standing(runs or self._proven, runs is not None and self._is_newer_than_the_rollout)
        noted = pins.recorded(self.known, node)
        should_run, was_ahead = self.source.newest_like(noted) or runs or noted, pins.is_ahead(self.known, node)
        taken = pins.taken_for(node)
        if taken is None or self.source.uid in taken:
            return Standing(runs or should_run)
        if runs in (None, should_run):
            has_no_history = self._is_newer_than_the_rollout and runs == current
            return Standing(should_run, has_no_history or (was_ahead and self._active is not None))
        assert runs
        # A node that left the policy has dropped out of its pins, but the rollout still knows its canaries.
        is_canary = self._active is not None and any(each.uid == node.uid for each in self._active.status.canaries)
        if (runs != current or is_canary) and not was_ahead:
            return Standing(runs)
        # Until its revision is proven, deleting the pod takes the node back.
        return Standing(runs if runs == self._joining else should_run, is_ahead=True)

    @cached_property
    def _joining(self) -> str:
        return (self._active and self._is_open and self._revision_of(self._active)) or self._proven

    @cached_property
    def _proven(self) -> str:
        """Never a revision that has failed anywhere in the fleet, as long as there is another to give."""
        source = self.source
        if source.current and self._is_done:
            return source.current
        proven = self._last_proven() or self._commonest_earlier_revision()
        if failure := self._failure_of(proven):
            earlier = source.revision_for(failure.evidence.previous_targets.get(self._key))
            return next((each for each in (earlier, *self._running()) if each and not self._failure_of(each)), proven)
        return proven

    def _last_proven(self) -> str | None:
        source, known = self.source, self.known
        if known is None:
            return None
        joining = source.newest_like(known.joining)
        ended = (each for each in self._line if not each.is_active and self._revision_of(each) == joining)
        return (
            joining if any(map(verdicts.known(self._fleet).is_proven_by, ended)) else source.newest_like(known.proven)
        )

    @cached_property
    def _is_open(self) -> bool:
        """Whether joining nodes may have the open rollout's target."""
        if self._active is None or not verdicts.known(self._fleet).is_proven_by(self._active):
            return False
        stop_reason = stop_reasons.find(self._fleet, self._active)
        return self.source.fits_most(self._fleet.nodes) and (not stop_reason or stop_reason.phase == Phase.WAITING)

    @cached_property
    def _is_done(self) -> bool:
        """Whether the policy's nodes all work with the newest revision, however they came by it."""
        if self._active or not self.is_settled or self._has_failed or self._is_on_trial_elsewhere:
            return False
        nodes = [node for node in self._fleet.governed[self._policy.name] if not node.skipped]
        owner = objects.uid(self.source.owner)
        if any(objects.uid(need.owner) == owner for node in nodes for need in needs.on_node(node, refreshing=False)):
            return False
        siblings = [each.source for each in _surveys(self._fleet, self._policy.name)]
        own = [source for source in siblings if objects.uid(source.owner) == owner]
        # A node that cannot run the newest driver needs nothing, and shows nothing about it either.
        witnesses = [node for node in nodes if not node.outage and not node.unsupported]
        return any(source.on(node) for node in witnesses for source in own)

    @cached_property
    def _is_newer_than_the_rollout(self) -> bool:
        """A DaemonSet made in mid-rollout, for a new kernel or after a deletion, has no earlier revision to give."""
        active, source = self._active, self.source
        if active is None or self._is_open:
            return False
        was_made_again = not source.label and objects.created(source.obj) > objects.created(active.obj)
        return was_made_again or self._key not in active.spec.targets

    @cached_property
    def is_settled(self) -> bool:
        return not needs.unsettled(self.source.owner, self._fleet.snapshot)

    @cached_property
    def _has_failed(self) -> bool:
        if self._active and changes.is_wanted(self._fleet, self._active):
            spec = self._active.spec
            return not spec.undoes and verdicts.known(self._fleet).against(spec) is not None
        return self._failure_of(self.source.current or "") is not None

    def _failure_of(self, revision: str) -> Failure | None:
        source = self.source
        # Another pool's failure counts only against a version that these nodes are yet to be brought to.
        runs = source.version_of((self.known and source.newest_like(self.known.proven)) or revision)
        targets = {self._key: source.target_of(revision)}
        change = changes.Change(source.vendor.name, self._owner, targets, runs, source.version_of(revision))
        return verdicts.known(self._fleet).against(change)

    @cached_property
    def _trials(self) -> list[Rollout]:
        """The open rollouts of the newest revision, under any policy."""
        target = self.source.target_of(self.source.newest)
        own = (each for each in self._fleet.active if each.spec.owner == self._owner and not each.spec.undoes)
        changing = (each for each in own if self._key in changes.previous_targets(each.spec, self._fleet.snapshot))
        return [each for each in changing if each.spec.targets.get(self._key) == target]

    @property
    def _is_on_trial_elsewhere(self) -> bool:
        return any(not verdicts.known(self._fleet).proofs(each.spec) for each in self._trials)

    def _revision_of(self, rollout: Rollout) -> str:
        target = rollout.spec.targets.get(self._key)
        return self.source.revision_for(target) or (self.source.newest if target is None and rollout.is_active else "")

    def _commonest_earlier_revision(self) -> str:
        """For a policy that is new, or has lost its status. One with no node on any goes by the rest of the fleet."""
        source = self.source
        earlier = [revision for revision in self._running() if revision != source.current]
        for trial in self._trials:
            previous = changes.previous_targets(trial.spec, self._fleet.snapshot)
            earlier.append(source.revision_for(previous[self._key]) or "")
        return next(filter(None, earlier), source.newest)

    def _running(self) -> list[str]:
        """The revisions on the policy's nodes, commonest first."""
        running = Counter(map(self.source.on, self._fleet.governed[self._policy.name]))
        return [revision for revision, _ in running.most_common() if revision]

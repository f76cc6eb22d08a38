"""What a finding is, and what the checks look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from gpuguard.basics import messages, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster.handover import Handover
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain.reasons import Topic
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.base import Resources

ANY_NODE = "NODE"
"""In a command, this stands for any of the finding's nodes."""
WHY = f"gpuguard why {ANY_NODE}"

NoticeKind = Literal[
    "Connection",
    "Controller",
    "AuditMode",
    "Policy",
    "Flapping",
    "Handover",
    "Pending",
    "Upgrader",
    "Operands",
    "Held",
    "Skipped",
    "Unsupported",
    "Ahead",
    "Undo",
    "Problem",
]


class Level(StrEnum):
    PROBLEM = "problem"
    """Something is broken, stuck or unprotected. `doctor` fails, and every view shows it."""
    ADVICE = "advice"
    """Worth a person's attention. Whatever a team can cause is no more than this, or any team could fail `doctor`."""
    REMINDER = "reminder"
    """Advice that a fleet may never be rid of."""
    NOTE = "note"
    """gpuguard or an operator is at its ordinary work. `doctor` leaves it out."""


class Kind(NamedTuple):
    name: str
    level: Level
    check: str
    """Its heading in `doctor`."""
    notice: NoticeKind | None = None
    """Its heading in `status`. Without one, it shows there only if it is a problem."""
    topic: Topic | None = None
    """The same for `why`."""
    is_state: bool = False
    """Whether it is the state of a node or a rollout, which `status` and `why` describe in more detail.

    They leave the finding out, so set this only for a state that they have their own words for.
    """


@dataclass(frozen=True)
class Finding:
    kind: Kind
    text: str
    """What is so. It speaks of one node, as a view may list several or be about just one."""
    commands: tuple[str, ...] = ()
    """What to run next, besides any commands within the text."""
    nodes: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()
    """Whatever else it is about. A DaemonSet or a vendor's resource stands here by its `objects.identity`."""
    policy: str = ""
    since: float | None = None

    @property
    def is_problem(self) -> bool:
        return self.kind.level == Level.PROBLEM

    def commands_for(self, node: str) -> tuple[str, ...]:
        return tuple(with_node(command, node) for command in self.commands) if self.nodes else self.commands

    def sentence(self, node: str = ANY_NODE, *, subject: str = "") -> str:
        """With its commands. `subject` is what the reader asked about, and need not be told again."""
        others = [each for each in self.objects if each != subject]
        text = f"{words.some(others)}: " + self.text if others and subject not in self.objects else self.text
        commands = [each for each in self.commands_for(node) if each != f"gpuguard why {subject}"]
        for number, command in enumerate(commands):
            text = messages.offer(text + (". Then" if number else ". Run"), command)
        return text


def on(node: NodeView, kind: Kind, text: str, *commands: str, since: float | None = None) -> Finding:
    """A finding about one node. Without a command, it points to `why`."""
    return Finding(kind, text, commands or (() if messages.commands_of(text) else (WHY,)), (node.name,), since=since)


def with_node(command: str, node: str) -> str:
    return command.replace(f" {ANY_NODE}", f" {node}").replace(f"={ANY_NODE}", f"={node}")


@dataclass(frozen=True)
class Inspection:
    """The fleet at one moment, and what commands look up besides. A check is silent about what was not looked up."""

    fleet: Fleet
    now: float
    controller_trouble: str | None = None
    handovers: Sequence[Handover] = ()
    whole: Resources | None = None
    """The snapshot's resources with whole DaemonSets, whose status some rules read."""
    autoscalers: Sequence[Obj] = ()
    """The `side_effects.autoscaler_pods` in full."""
    flavors: Sequence[Obj] = ()
    quotas: Sequence[Obj] = ()
    """Kueue's ClusterQueues and Cohorts."""
    webhook_trouble: str | None = None
    """A command tells this from the webhook's Deployment, and the controller from its own dry runs."""

"""GPURolloutPolicy: how, and on which nodes, staged rollouts run. The CRD's schema is generated from these models."""

import re
import zoneinfo
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gpuguard.api.durations import Duration
from gpuguard.api.model import Model
from gpuguard.basics.objects import Obj

Strategy = Literal["Auto", "WhenIdle", "Evict"]
Day = Literal["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]

MAX_CANARY_JOBS = 500

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"


def _matching(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(fix)
        return text

    return AfterValidator(check)


def _budget(value: object) -> object:
    is_count = type(value) is int and value >= 1
    if not is_count and not (isinstance(value, str) and re.fullmatch(r"([1-9][0-9]?|100)%", value)):
        raise ValueError("write a count of at least 1 or a percentage from 1% to 100%; to stop, set paused: true")
    return value


def _time_zone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("name an IANA time zone, such as UTC or Europe/Berlin") from None
    return name


def _url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError("write a URL such as http://prometheus.monitoring:9090")
    if "@" in parts.netloc or parts.query:
        raise ValueError("leave out credentials and queries; put a token in the Secret that tokenSecret names")
    return url


class _Container(Model):
    env: list[Obj] | None = None
    resources: dict[str, Obj | list[Obj] | None] | None = None


class _PodSpec(Model):
    containers: list[_Container]
    init_containers: list[_Container] = []


class _Template(Model):
    """The parts of a pod template that gpuguard reads or adds to. The API server judges the rest."""

    spec: _PodSpec


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name) and re.fullmatch(r"[!-~]([ -~]{0,998}[!-~])?", value)):
            raise ValueError("write each as a header's name and one line of ASCII, such as X-Scope-OrgID: team-a")
        if name.lower() == "authorization":
            raise ValueError("whoever reads the policy would see it; put the token in tokenSecret")
        if name.lower().startswith(("content-", "transfer-")):
            raise ValueError(f"leave out {name}, which gpuguard sets itself")
    return headers


def _pod_template(template: Obj) -> Obj:
    spec = template.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    if not isinstance(spec, dict) or not isinstance(containers, list) or not containers:
        raise ValueError("give spec.containers, with a name and an image")
    if not all(isinstance(each, dict) and each.get("name") and each.get("image") for each in containers):
        raise ValueError("give each container a name and an image")
    try:
        _Template.model_validate(template)
    except pydantic.ValidationError as invalid:
        field = ".".join(map(str, invalid.errors()[0]["loc"]))
        raise ValueError(f"write {field} as in a pod") from None
    if spec.keys() & {"serviceAccountName", "serviceAccount"}:
        raise ValueError("leave out the service account: the pod runs in gpuguard's namespace, without credentials")
    return template


LabelKey = Annotated[str, _matching(f"({_DOMAIN}/)?{_NAME}", "write a label key such as topology.kubernetes.io/zone")]
LabelValue = Annotated[str, _matching(f"({_NAME})?", "write at most 63 letters, digits, '-', '_' or '.'")]
SecretName = Annotated[str, _matching(_DOMAIN, "name a Secret in gpuguard's namespace")]
PolicyName = Annotated[str, _matching(_DOMAIN, "name a GPURolloutPolicy")]
TimeOfDay = Annotated[str, _matching(r"([01][0-9]|2[0-3]):[0-5][0-9]|24:00", 'write a quoted time such as "22:00"')]
Budget = Annotated[int | str, BeforeValidator(_budget), WithJsonSchema({"x-kubernetes-int-or-string": True})]
Fences = Annotated[
    int | str,
    BeforeValidator(lambda value: value if type(value) is int and value == 0 else _budget(value)),
    WithJsonSchema({"x-kubernetes-int-or-string": True}),
]


class Section(Model):
    model_config = ConfigDict(extra="forbid")


class Requirement(Section):
    key: LabelKey
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How it is compared."""
    values: tuple[LabelValue, ...] = ()
    """The values for In and NotIn."""

    @model_validator(mode="after")
    def _values_suit_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError("give values with In and NotIn, and none with Exists and DoesNotExist")
        return self


class Selector(Section):
    match_labels: dict[LabelKey, LabelValue] = {}
    """Labels that must all be present."""
    match_expressions: tuple[Requirement, ...] = ()
    """Requirements that must all hold."""


class Drain(Section):
    delete_empty_dir_data: bool = False
    """Whether pods with a disk-backed emptyDir may be evicted, which loses its contents. A memory-backed emptyDir needs
    no consent."""
    evict_ownerless: bool = False
    """Whether pods that would not come back may be evicted, such as a pod with no controller, or one whose Job has no
    retry left."""
    evict_multi_node_jobs: bool = False
    """Whether a pod of a job that spans nodes may be evicted, which restarts or ends the whole job."""
    timeout: Duration = "10m"
    """How long a pod may refuse its eviction before its node returns to service. A pod that is already stopping gets
    its whole grace period."""
    wait_for: Selector | None = None
    """Pods that are waited for under any strategy. No other pod on their node is evicted meanwhile. Pods that are
    marked not to be disrupted are always treated like this."""
    wait_timeout: Duration = "24h"
    """How long a fenced node waits for the pods that waitFor selects, and for those marked not to be disrupted. It also
    limits how long gpuguard waits for an evicted pod to stop."""
    on_timeout: Literal["Skip", "Evict", "Fail"] = "Skip"
    """What happens when waitTimeout has passed. Skip opens the node to new work, and blocks it until it is idle or you
    retry. Evict evicts the pods that were waited for. Fail counts the node as failed."""
    ignore: Selector | None = None
    """Pods that seem to use a GPU but hold no device open, such as a monitoring agent's. They are not treated as GPU
    users."""
    evict_at_once: Selector | None = None
    """Pods that are evicted without waiting, under any strategy, such as a Deployment's only replica."""
    notice: Duration = "24h"
    """How long before a deadline's eviction each pod is told. Every pod gets the whole notice, even if that ends after
    the deadline."""
    max_extension: Duration = "0s"
    """How far past its node's deadline a job's owner may put off the eviction, with the annotation
    `gpuguard.io/needed-until`."""
    leaves_when_asked: Selector | None = None
    """Pods whose eviction is allowed only after a cordon or a real attempt, so that a dry run always fails. They do not
    keep their node from starting."""
    steer: bool = True
    """Whether outdated nodes get a PreferNoSchedule taint, so that new pods prefer upgraded nodes and need not move
    again. Nodes that Karpenter launched never get it."""


class Canary(Section):
    nodes: int = Field(default=1, ge=1)
    """The smallest number of canaries. There is also at least one for each combination of GPU model and kernel."""
    soak: Duration = "10m"
    """How long the canaries must stay healthy before other nodes start."""
    jobs: int = Field(default=0, ge=0, le=MAX_CANARY_JOBS)
    """The soak also lasts until this many GPU workloads have run on the canaries."""
    node_selector: Selector = Selector()
    """Which of the policy's nodes may be canaries. If this is absent, any of them may."""


class Topology(Section):
    key: LabelKey
    """A node label. Nodes that have the same value for it form one domain, such as a zone or a rack."""
    max_unavailable: Budget | None = None
    """How many nodes of one domain may be out of service at once."""
    together: bool = False
    """Whether all nodes of a domain start together, and return to service together. The policy's maxUnavailable must
    have room for a whole domain."""

    @model_validator(mode="after")
    def _has_one_purpose(self) -> Self:
        if self.together == (self.max_unavailable is not None):
            raise ValueError("set either maxUnavailable or together: true")
        return self


class Window(Section):
    days: tuple[Day, ...] | None = None
    """The days on which the window opens. If this is absent, it opens every day."""
    start: TimeOfDay = "00:00"
    """The time of day at which the window opens."""
    end: TimeOfDay = "24:00"
    """The time of day at which it closes. If this is before start, it closes on the next day."""
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """The time zone of start and end, as an IANA name such as Europe/Berlin."""

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.days == ():
            raise ValueError("the window never opens; list a day, or leave days out for every day")
        if self.start in (self.end, "24:00"):
            raise ValueError('the window is empty; for a whole day write start "00:00" and end "24:00"')
        return self


class Gates(Section):
    prometheus: Annotated[str, AfterValidator(_url)]
    """The URL of the Prometheus server. While it does not answer, no node starts."""
    token_secret: SecretName | None = None
    """The name of a Secret in gpuguard's namespace that holds a bearer `token` for Prometheus, its `ca.crt`, or
    both."""
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = {}
    """HTTP headers to send with each query, such as Mimir's `X-Scope-OrgID` or Thanos's `THANOS-TENANT`."""
    alerts: tuple[str, ...] = ()
    """No node starts while an alert of one of these names fires. `*` stands for any text."""
    queries: tuple[str, ...] = ()
    """No node starts while one of these PromQL queries returns results."""

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not self.alerts and not self.queries:
            raise ValueError("list alerts or queries, or leave gates out")
        return self


class Verify(Section):
    template: Annotated[dict[str, Any], AfterValidator(_pod_template)]
    """The template of a pod, such as a CUDA or ROCm smoke test, that must succeed on each node before the node returns
    to service."""


class Hook(Section):
    template: Annotated[dict[str, Any], AfterValidator(_pod_template)]
    """The template of a pod that runs on the node once in each visit, and must succeed."""
    timeout: Duration = "30m"
    """How long the hook may take. After that it is stopped, and has failed."""


class Hooks(Section):
    before_drain: Hook | None = None
    """A hook that runs after the node is isolated, and before any eviction. If it fails, the node returns to service,
    and is blocked until you retry."""
    after_drain: Hook | None = None
    """A hook that runs after the drain, and before the driver is unloaded or the node reboots. If it fails, the node
    has failed."""


class Timeouts(Section):
    stop_operands: Duration = "10m"
    """How long the operands' pods may take to stop."""
    unload: Duration = "10m"
    """How long the old driver may take to unload."""
    reboot: Duration = "30m"
    """How long the node may take to reboot."""
    load: Duration = "30m"
    """How long the new driver may take to build and load."""
    verify: Duration = "15m"
    """How long the operands may take to become ready, and your verify pod to succeed."""


class Failures(Section):
    limit: int = Field(default=1, ge=1)
    """The rollout halts once this many nodes have failed. A failed canary always halts it."""
    undo: bool = False
    """Whether a halt undoes the change by itself, by writing the earlier driver settings back to the vendor
    resource."""
    timeouts: Timeouts = Timeouts()
    """How long each stage may take before the node has failed."""


class Notifications(Section):
    secret: SecretName = "gpuguard-notifications"
    """The name of a Secret in gpuguard's namespace whose `url` key holds a Slack-compatible address to post to."""


class PolicySpec(Section):
    node_selector: Selector = Selector()
    """The GPU nodes that this policy applies to. If this is absent, it applies to all of them."""
    max_unavailable: Budget = 1
    """How many of the policy's nodes may be out of service at once, for any reason. A percentage is rounded down, but
    never below 1."""
    strategy: Strategy = "Auto"
    """What happens to running work. Auto waits for jobs, and moves a Deployment's replica if another one is ready.
    WhenIdle waits for both. Evict waits for neither."""
    deadline: Duration | None = None
    """How long a node's jobs are waited for before they are evicted, counted from when the rollout may begin. If this
    is absent, they are waited for until they end. It cannot be set with the strategy Evict, which waits for no job."""
    max_waiting: Fences | None = None
    """How many busy nodes may be closed to new jobs at once. They do not count against maxUnavailable. Defaults to the
    same number."""
    reboot: Literal["Auto", "Always", "Never"] = "Auto"
    """Whether a driver change reboots the node. Auto never reboots for NVIDIA, and follows the DeviceConfig's
    rebootRequired for AMD. The value Never also blocks the reboots that you request."""
    paused: bool = False
    """While this is true, no node starts, nothing more is evicted, and no operand is replaced."""
    approval: Literal["Automatic", "Manual"] = "Automatic"
    """With Manual, a change to a driver, device manager or toolkit waits for `gpuguard rollout approve`."""
    after: tuple[PolicyName, ...] = ()
    """The names of policies whose nodes go first. A rollout waits until their rollouts have finished. It begins
    sooner if they have proven the change, and are waiting only for tenants' pods. An undo does not wait."""
    image_check: bool = True
    """For AMD, whether the new driver's image is pulled before the old driver is unloaded. The old one could not be
    loaded again if the image turned out to be missing."""
    drain: Drain = Drain()
    """What may be evicted, and what is waited for."""
    canary: Canary | None = None
    """If this is present, a few nodes get the change first, and must stay healthy before the others start."""
    topology: tuple[Topology, ...] = ()
    """Limits for groups of nodes that fail together, such as zones or racks."""
    windows: tuple[Window, ...] = ()
    """The times at which nodes may start and reboot, and operands may be replaced. If there is no window, that is
    always."""
    gates: Gates | None = None
    """Prometheus alerts and queries that keep nodes from starting."""
    hooks: Hooks = Hooks()
    """Pods of your own that run on each node during its visit."""
    verify: Verify | None = None
    """A test of your own that each upgraded node must pass."""
    failures: Failures = Failures()
    """When a node has failed, and what follows."""
    notifications: Notifications | None = None
    """If this is present, gpuguard posts a message when a rollout awaits approval, starts, has its deadline at risk,
    halts or finishes."""

    @field_validator("deadline")
    @classmethod
    def _deadline_suits_strategy(cls, deadline: str | None, earlier: ValidationInfo) -> str | None:
        if deadline and earlier.data.get("strategy") == "Evict":
            raise ValueError("set strategy: Auto, or leave deadline out; under Evict no job is waited for")
        return deadline


class Problem(NamedTuple):
    field: tuple[str | int, ...]
    value: Any
    message: str


def parse(policy: Obj) -> PolicySpec:
    spec = policy.get("spec")
    return PolicySpec.model_validate({} if spec is None else spec, by_name=False)


def problems(policy: Obj) -> list[Problem]:
    """Everything wrong with a GPURolloutPolicy. Each message says how to put it right."""
    try:
        parse(policy)
    except pydantic.ValidationError as invalid:
        return [
            Problem(("spec", *(step for step in error["loc"] if step != "[key]")), error["input"], _fix(dict(error)))
            for error in invalid.errors()
        ]
    return []


def allowance(budget: int | str, nodes: int) -> int:
    return budget if isinstance(budget, int) else max(1, nodes * int(budget.removesuffix("%")) // 100)


def _fix(error: Obj) -> str:
    fixes = {
        "extra_forbidden": "there is no such field; `kubectl explain gpurolloutpolicy.spec --recursive` lists them",
        "missing": "add this field",
        "model_type": "write a mapping",
        "tuple_type": "write a list",
        "string_type": "write text, in quotes",
    }
    return fixes.get(error["type"]) or str(error["msg"]).removeprefix("Value error, ").replace("Input should be", "use")

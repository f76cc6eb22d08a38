"""docs/metrics.md, from the metrics that the servers' modules declare."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.registry import REGISTRY, Collector

SERVERS = {"Webhook": ("webhook", "certs"), "Controller": ("controller",)}

LABELS = {
    "action": "What the [rule](rules.md) does: `deny`, `warn` or `audit`",
    "awaiting_jobs": "`true` while the node is waiting for its jobs to finish",
    "blocker": "What is being waited for, in words. The wording may change between versions",
    "cause": "Why a restart happened, or would have. See [the causes](operands.md#why-a-driver-restarted)",
    "certificate": "`serving` or `ca`",
    "finding": "The `kind` of a finding, as `gpuguard doctor -o json` gives it",
    "kind": "An object's kind",
    "level": "`problem`, `advice`, `reminder`, or `note` for ordinary work under way",
    "node": "A node that is fenced or in flight",
    "object_name": "An object's name",
    "object_namespace": "That object's namespace. Prometheus uses the label `namespace` for gpuguard's own",
    "outcome": "How it ended",
    "phase": "A GPURollout's phase",
    "policy": "A GPURolloutPolicy",
    "reason": "The reason of the Event that goes with it",
    "reconciler": "A part of the controller",
    "result": "`hit` or `miss`",
    "rollout": "A GPURollout",
    "route": "`mutate` or `validate`",
    "rule": "A [rule](rules.md)",
    "stage": "A node's stage, as in its label `gpuguard.io/stage`, or `Fenced`",
    "state": "Where a node stands in a rollout",
    "version": "The version of the driver that a node runs, or `unknown`",
    "vendor": "`nvidia` or `amd`",
}

_INTRODUCTION = """\
# Metrics

<!-- Generated from the metrics' declarations by `make generate`. -->

Both servers answer `GET /metrics`: the webhook over HTTPS on `webhook.port`, the controller over HTTP on
`controller.port`. [Monitoring](install.md#monitoring) sets up scraping, alerts and a dashboard.

- Only nodes that are in flight or fenced have series of their own, so `maxUnavailable` and `maxWaiting` limit how many
  there are.
- A controller that is not the leader reports zeros or nothing. So take the `max` of a gauge over the replicas, and the
  `sum` of a rate.
- A finished rollout has no series.
"""


class Metric(NamedTuple):
    name: str
    type: str
    labels: tuple[str, ...]
    meaning: str


def render() -> dict[str, str]:
    sections, used = [], set[str]()
    for title, packages in SERVERS.items():
        metrics = declared(*packages)
        used.update(label for metric in metrics for label in metric.labels)
        sections.append(f"\n## {title}\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n")
        sections += map(_row, metrics)
    if used != LABELS.keys():
        raise ValueError(f"bring LABELS in {__file__} up to date: {', '.join(sorted(used ^ LABELS.keys()))}")
    sections.append("\n## Labels\n\n| Label | Meaning |\n|---|---|\n")
    sections += (f"| `{label}` | {meaning} |\n" for label, meaning in LABELS.items())
    return {"docs/metrics.md": _INTRODUCTION + "".join(sections)}


def declared(*packages: str) -> list[Metric]:
    found = {
        Metric(
            family.name + ("_total" if family.type == "counter" else ""),
            family.type,
            getattr(collector, "_labelnames", ()),
            family.documentation,
        )
        for package in packages
        for collector in _collectors(package)
        for family in collector.collect()
    }
    return sorted(found)


def _collectors(package: str) -> Iterator[Collector]:
    for module in pkgutil.walk_packages(
        importlib.import_module(f"gpuguard.{package}").__path__, f"gpuguard.{package}."
    ):
        for name, value in vars(importlib.import_module(module.name)).items():
            # The private ones are single series of a metric.
            if Collector in type(value).__mro__ and value is not REGISTRY and not name.startswith("_"):
                yield value


def _row(metric: Metric) -> str:
    labels = ", ".join(f"`{label}`" for label in metric.labels)
    return f"| `{metric.name}` | {metric.type} | {labels} | {metric.meaning} |\n"

"""The chart's CRDs and the policy reference, from the models."""

import json
from collections.abc import Iterator

from gpuguard.api import spec
from gpuguard.basics.objects import Obj
from gpuguard.controller.crds import definitions

HEADER = "Generated from gpuguard/api/ by `make generate`. Do not edit."


def render() -> dict[str, str]:
    files = {
        f"charts/gpuguard/crds/{crd['spec']['names']['plural']}.yaml": f"# {HEADER}\n{definitions.as_yaml(crd)}"
        for crd in definitions.wanted()
    }
    return files | {"docs/policy.md": _reference(definitions.schema_of(spec.PolicySpec))}


def _reference(policy: Obj) -> str:
    return "\n".join(
        [
            f"<!-- {HEADER} -->",
            "# Policy fields",
            "",
            "These are the fields under `spec` in a `GPURolloutPolicy`. Every section is optional. Write durations",
            "like `90s`, `10m` or `2d`. [Concepts](concepts.md) defines the words and shows the timers, and",
            "[Rollouts](rollouts.md) explains how the fields work together.",
            "",
            "| Field | Type | Default | Meaning |",
            "|---|---|---|---|",
            *_rows(policy, ""),
            "",
        ]
    )


def _rows(node: Obj, prefix: str) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        item = field.get("items", field)
        kind = f"list of {_type(item)}" if "items" in field else _type(item)
        default = "required" if name in node.get("required", ()) else _default(field.get("default"))
        meaning = " ".join(field["description"].split())  # A line break would end the table's row.
        yield f"| `{prefix}{name}` | {kind} | {default} | {meaning} |"
        if not _is_selector(item):
            yield from _rows(item, f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def _type(node: Obj) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    return "label selector" if _is_selector(node) else node.get("type", "count or percentage")


def _default(value: object) -> str:
    if value is None or isinstance(value, dict | list):
        return ""
    text = json.dumps(value).strip('"')
    return f"`{text}`"


def _is_selector(node: Obj) -> bool:
    return node.get("title") == "Selector"

"""The CRDs and the policy reference, from the models."""

import json
from collections.abc import Iterator

import yaml

from basics.objects import Kind, Obj
from kube import resources
from policy.model import Model
from policy.rollout import record, spec

HEADER = "Generated from policy/rollout/ by `make generate`. Do not edit."

# Any other default stays in the code, where a later release can improve it for existing policies too.
STORED_DEFAULTS = ("maxUnavailable", "reboot", "paused")


def render() -> dict[str, str]:
    policy = _schema(spec.PolicySpec)
    policy_spec = _structural(policy) | {"default": {}}
    for field in STORED_DEFAULTS:
        policy_spec["properties"][field]["default"] = policy["properties"][field]["default"]
    crds = [
        _crd(
            resources.POLICIES,
            "grp",
            "How, and on which nodes, gpuguard rolls out driver changes and reboots. An empty spec is safe.",
            {"spec": policy_spec, "status": _structural(_schema(record.PolicyStatus))},
            [
                ("Nodes", "integer", ".status.nodes"),
                ("Outdated", "integer", ".status.outdated"),
                ("Budget", "string", ".spec.maxUnavailable"),
                ("Paused", "boolean", ".spec.paused"),
                ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
            ],
        ),
        _crd(
            resources.ROLLOUTS,
            "gro",
            "gpuguard's record of one staged driver rollout or reboot.",
            {"spec": _structural(_schema(record.RolloutSpec)), "status": _structural(_schema(record.RolloutStatus))},
            [
                ("Type", "string", ".spec.type"),
                ("From", "string", ".spec.fromVersion"),
                ("To", "string", ".spec.toVersion"),
                ("Phase", "string", ".status.phase"),
                ("Nodes", "string", ".status.progress"),
            ],
        ),
    ]
    files = {f"charts/gpuguard/crds/{crd['spec']['names']['plural']}.yaml": _as_yaml(crd) for crd in crds}
    return files | {"docs/policy.md": _reference(policy)}


def _as_yaml(crd: Obj) -> str:
    unshared = json.loads(json.dumps(crd))  # Or YAML would write what occurs twice as an alias.
    return f"# {HEADER}\n{yaml.safe_dump(unshared, sort_keys=False, width=120)}"


def _crd(resource: Kind, short: str, description: str, fields: Obj, columns: list[tuple[str, str, str]]) -> Obj:
    group, version_name = resource.api_version.split("/")
    columns = [*columns, ("Age", "date", ".metadata.creationTimestamp"), ("Message", "string", ".status.message")]
    schema = {"type": "object", "description": description, "properties": fields, "required": ["spec"]}
    version = {
        "name": version_name,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in columns],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {
                "kind": resource.kind,
                "plural": resource.plural,
                "shortNames": [short],
                "categories": ["gpuguard"],
            },
            "versions": [version],
        },
    }


def _schema(model: type[Model]) -> Obj:
    """The model's JSON schema, with references inlined and optional fields simply absent."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Obj) -> Obj:
        node = dict(node)
        node = node.pop("anyOf", [{}])[0] | node
        node = definitions.get(node.pop("$ref", "").rpartition("/")[2], {}) | node
        if "properties" in node:
            node["properties"] = {name: inline(field) for name, field in node["properties"].items()}
        if "items" in node:
            node["items"] = inline(node["items"])
        return node

    return inline(schema)


def _structural(node: Obj) -> Obj:
    # Bounds are left to admission, whose message also says how to fix the value.
    kept = ("description", "type", "enum", "required", "x-kubernetes-int-or-string")
    result = {key: node[key] for key in kept if key in node}
    if "description" in result:
        result["description"] = " ".join(result["description"].split())
    if "properties" in node:
        result["properties"] = {name: _structural(field) for name, field in node["properties"].items()}
    elif node.get("additionalProperties") is True:
        result["x-kubernetes-preserve-unknown-fields"] = True
    elif "additionalProperties" in node:
        result["additionalProperties"] = _structural(node["additionalProperties"])
    if "items" in node:
        result["items"] = _structural(node["items"])
    return result


def _reference(policy: Obj) -> str:
    return "\n".join(
        [
            f"<!-- {HEADER} -->",
            "# Policy fields",
            "",
            "The `spec` of a `GPURolloutPolicy`. Every section is optional. Durations look like `90s`, `10m` or `2d`.",
            "[Staged rollouts](rollouts.md) explains how the fields work together.",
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
        yield f"| `{prefix}{name}` | {kind} | {default} | {field['description']} |"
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

"""The commands' JSON and the CRDs' schemas may gain fields and choices, and lose none.

`shapes.txt` has a line for each field's type and for each choice. To add the new ones at a release, run this file.
"""

from pathlib import Path

import yaml

from gpuguard.explain import doctor, history, history_totals, inventory, plan, reasons, status

RECORDED = Path(__file__).with_name("shapes.txt")
CRDS = Path(__file__).resolve().parents[3] / "charts" / "gpuguard" / "crds"
REPORTS = {
    "status": status.Status,
    "status-nodes": inventory.Inventory,
    "why": reasons.Why,
    "plan": plan.Plan,
    "doctor": doctor.Checkup,
    "history": history.History,
    "history-totals": history_totals.Totals,
}


def shape(schema, path, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "type" in schema:
        yield f"{path} is {schema['type']}"
    for choice in schema.get("enum", ()):
        yield f"{path} may be {choice}"
    for alternative in schema.get("anyOf", ()):
        yield from shape(alternative, path, definitions)
    for name, field in schema.get("properties", {}).items():
        yield from shape(field, f"{path}.{name}", definitions)
    for members in ("items", "additionalProperties"):
        if isinstance(schema.get(members), dict):
            yield from shape(schema[members], f"{path}[]", definitions)


def todays():
    lines = set()
    for command, report in REPORTS.items():
        schema = report.model_json_schema(mode="serialization")
        lines.update(shape(schema, command, schema.get("$defs", {})))
    for file in CRDS.glob("*.yaml"):
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in spec["versions"]:
            lines.update(shape(version["schema"]["openAPIV3Schema"], spec["names"]["kind"], {}))
    return lines


def test_no_field_or_choice_is_lost_or_changes_its_type():
    recorded = set(RECORDED.read_text().splitlines())

    assert "status.rollouts[].phase may be Halted" in recorded
    assert recorded - todays() == set()


if __name__ == "__main__":
    RECORDED.write_text("".join(f"{line}\n" for line in sorted(todays())))

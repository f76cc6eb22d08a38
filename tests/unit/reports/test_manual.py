import re
import typing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpuguard.cli import main, probes
from gpuguard.explain import doctor, plan, reasons, status
from gpuguard.explain.findings.base import NoticeKind
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import ADVISORS
from tests.support import fleets
from tests.support.reports import diagnosed

DOCS = Path(__file__).resolve().parents[3] / "docs"


def documented(command):
    section = (DOCS / "commands.md").read_text().partition(f"\n## {command}\n")[2].partition("\n## ")[0]
    return {word for quoted in re.findall(r"`([^`\n]+)`", section) for word in re.findall(r"[\w-]+", quoted)}


@pytest.mark.parametrize(
    ("command", "report", "values"),
    [
        ("status", status.Status, NoticeKind),
        ("why", reasons.Why, reasons.Topic),
        ("plan", plan.Plan, None),
        ("doctor", doctor.Checkup, doctor.Level),
    ],
)
def test_every_field_of_the_json_is_in_the_manual(command, report, values):
    schema = report.model_json_schema()
    fields = {field for model in (schema, *schema["$defs"].values()) for field in model.get("properties", ())}

    assert fields | set(typing.get_args(values)) <= documented(command)


def test_every_check_is_in_the_manual():
    snapshot = fleets.Fleet().snapshot()
    checks = {each.check for each in diagnosed(Fleet(snapshot))}

    assert checks.union(probes.PROBES, *(each.checks for each in ADVISORS.values())) <= documented("doctor")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in (*DOCS.rglob("*.md"), *DOCS.parent.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_picture_loads_nothing():
    assert re.findall(r"\w+://[^\"]*", (DOCS / "status.svg").read_text()) == ["http://www.w3.org/2000/svg"]


@pytest.mark.parametrize("command", ["", "status", "plan", "release", "sandbox up"])
def test_help_shows_no_value_after_a_flag(command):
    result = CliRunner().invoke(main.build(command.split()), [*command.split(), "--help"])

    assert result.exit_code == 0
    assert "<bool>" not in result.output

"""A suggested command acts on the cluster, and the installation, that the user asked about."""

import json
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from gpuguard.api import schemas, settings
from gpuguard.basics import messages
from gpuguard.cli import common, main, output
from gpuguard.cli.views import commands, why
from gpuguard.cli.views.page import Page
from gpuguard.cluster import helm
from gpuguard.explain.activity import Event
from gpuguard.explain.reasons import Answer, Why
from scripts import dist
from scripts.generate.chart import VERSION
from tests.support import chart, reports


@pytest.fixture
def prod():
    before = commands.TARGET.set(commands.Target(context="prod", namespace="guard"))
    yield
    commands.TARGET.reset(before)


def story(message="", events=()):
    reasons = [Answer(topic="Blocked", message=message)] if message else []
    return Why(time="2026-01-01T00:00:00Z", kind="Node", name="gpu-1", summary="", reasons=reasons, events=events)


@pytest.mark.parametrize(
    ("command", "aimed"),
    [
        ("kubectl logs -n ml helm", "kubectl --context=prod logs -n ml helm"),
        ("gpuguard rollout undo a", "gpuguard --context=prod --namespace=guard rollout undo a"),
        ("gpuguard why gpu-1", "gpuguard --context=prod why gpu-1"),
        ("helm upgrade gpuguard c", "helm --kube-context=prod upgrade gpuguard c"),
        (schemas.APPLY, "gpuguard crds | kubectl --context=prod apply --server-side --force-conflicts -f -"),
        (
            "helm get a > f && helm upgrade a",
            "helm --kube-context=prod get a > f && helm --kube-context=prod upgrade a",
        ),
        ("echo 'a | kubectl b' | kubectl create", "echo 'a | kubectl b' | kubectl --context=prod create"),
    ],
)
def test_each_program_that_reaches_a_cluster_gets_the_flags(command, aimed, prod):
    assert commands.aimed(command) == aimed


@pytest.mark.parametrize("words", ["status", "why gpu-1", "history", "doctor --all", "rollout undo a", "release"])
def test_gpuguard_takes_the_flags_as_printed_whatever_they_hold(words, monkeypatch):
    target = commands.Target(Path("/my files/config"), "it's; $(prod)", "guard")
    before = commands.TARGET.set(target)
    page = Page(40)
    page.command(f"gpuguard {words}")
    commands.TARGET.reset(before)
    chosen = []

    async def connect(*flags):
        chosen.append((flags, commands.aimed(f"gpuguard {words}")))
        raise typer.Exit

    monkeypatch.setattr("gpuguard.kube.client.Client.connect", connect)
    pasted = shlex.split(str(page).replace("\\\n", ""))[1:]
    arguments = main.with_flags_last(pasted[1:])

    assert CliRunner().invoke(main.build(arguments), arguments).exit_code == 0
    assert chosen == [(target[:2], shlex.join(pasted))]
    assert commands.TARGET.get() == commands.Target()


def test_text_json_and_single_lines_aim_what_is_suggested_and_nothing_that_is_quoted(prod, capsys):
    message = messages.run("its pod says kubectl delete ns a", "kubectl get pods")
    aimed = "its pod says kubectl delete ns a. Run: kubectl --context=prod get pods"

    assert reports.prose(why.draw, story(message)).endswith(
        "says kubectl delete ns a. $ kubectl --context=prod get pods"
    )
    output.show(story(message), why.draw, output.Format.JSON)
    [reason] = json.loads(capsys.readouterr().out)["reasons"]
    assert (reason["message"], reason["commands"]) == (aimed, ["kubectl --context=prod get pods"])
    with pytest.raises(typer.Exit):
        common.fail(message)
    assert capsys.readouterr().err == f"error: {aimed}\n"


def test_a_hint_that_outgrows_its_line_can_still_be_pasted(prod):
    page = Page(40)
    page.hint("For its story:", "gpuguard why gpu-1")
    assert str(page) == "For its story:\n  $ gpuguard --context=prod why gpu-1"


def test_why_does_not_send_its_reader_to_itself():
    note = "Kept the driver manager from lifting a cordon that is not its own. See: gpuguard why gpu-1"
    event = Event(at="2026-01-01T00:00:00Z", reason="CordonKept", message=note, warning=False, count=1)
    assert reports.prose(why.draw, story(events=[event])).endswith("that is not its own")


def test_helm_is_given_the_release_source_and_version_that_are_installed():
    source = "oci://registry.example.com/charts/gpuguard"
    deployment = chart.render({"chartSource": source}, release="guard")["Deployment"][0]
    variables = {
        each["name"]: each.get("value") for each in deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    install = settings.Settings.model_validate_json(variables[settings.ENVIRONMENT_VARIABLE]).install

    assert helm.upgrade_gpuguard("ops", "mode=enforce", install) == (
        f"helm upgrade guard {source} -n ops --version {VERSION} --reuse-values --set mode=enforce"
    )


def test_a_released_chart_names_the_place_where_it_is_published(tmp_path):
    values = yaml.safe_load(
        (dist._chart_for("registry.example.com/me", tmp_path / "chart") / "values.yaml").read_text()
    )
    assert values["image"]["repository"] == "registry.example.com/me"
    assert values["chartSource"] == "oci://registry.example.com/me/charts/gpuguard"

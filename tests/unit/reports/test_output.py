"""What the commands print: suggestions that work as they stand, and nothing beside the point."""

import ast
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from gpuguard.api.record import RolloutSpec
from gpuguard.cli import main
from gpuguard.cli import rollout as steering
from gpuguard.cluster import diff
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons
from tests.support import builders
from tests.support.model import Model
from tests.support.reports import advance, fleet_of

ROOT = Path(__file__).resolve().parents[3]
PRODUCT = ("gpuguard", "controller", "webhook")
COMMAND = rf"gpuguard (?:{'|'.join(main.COMMANDS)})\b"
# On its own, after a colon, or in backquotes.
IN_A_MESSAGE = re.compile(rf"(?:^|: |`)({COMMAND}(?: [\w{{}}/=-]+)*)(?=$|[`.,])")
IN_A_LISTING = re.compile(rf"(?:^(?:\$ )?|\| )({COMMAND}[^#|>\n]*)", re.M)
# A writer's name, and a cluster with one rollout.
NO_SUGGESTIONS = ("gpuguard/cluster/authors.py", "gpuguard/cli/sandbox.py", "gpuguard/sandbox/")


def texts(node):
    """Its strings but for docstrings, with `{}` for whatever is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def suggested():
    for path in (path for package in PRODUCT for path in (ROOT / package).rglob("*.py")):
        if not str(path.relative_to(ROOT)).startswith(NO_SUGGESTIONS):
            yield from (found for text in texts(ast.parse(path.read_text())) for found in IN_A_MESSAGE.findall(text))


def documented():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for listing in path.read_text().replace("\\\n", "").split("```")[1::2]:
            yield from IN_A_LISTING.findall(listing)


def parsed(line):
    """The arguments that the real parser makes of it. Nothing runs."""
    words = shlex.split(line)[1:]
    command = typer.main.get_command(main.build(words))
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context(line, words).params


def test_the_parser_takes_every_command_in_the_source_and_the_manual():
    in_source, in_manual = set(suggested()), set(documented())
    assert {"gpuguard rollout retry {}", "gpuguard status --watch"} <= in_source
    assert in_manual

    for line in in_source | in_manual:
        parsed(line)


def test_a_suggestion_to_steer_names_its_rollout():
    """Without a name it fails as soon as there are two."""
    steering = [line for line in suggested() if line.startswith("gpuguard rollout")]
    assert [
        line for line in steering if not (parsed(line).get("name") or line.startswith("gpuguard rollout skip"))
    ] == []


def two_halted(*policies):
    """Each has a policy, and a driver, of its own."""
    model = Model()
    for policy in policies:
        model.add_policy({}, policy)
        owner = {"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "name": policy}
        record = builders.rollout(f"{policy}-1", RolloutSpec(type="Driver", policy=policy, owner=owner))
        model.snapshot.put(record | {"status": {"phase": "Halted", "halt": "it failed"}})
    return model


def test_a_name_means_one_thing_even_if_a_policy_and_a_rollout_share_it():
    model = two_halted("pool", "pool-1")
    fleet = Fleet(model.snapshot)

    for rollout in fleet.active:
        assert steering._to_undo(fleet, rollout.name) is rollout
        assert steering._one(fleet.active, rollout.name, "has anything to retry") is rollout
    assert steering._policies(SimpleNamespace(snapshot=model.snapshot), "pool-1") == ["pool-1"]


def test_nodes_passed_over_can_be_retried_even_if_none_is_listed():
    record = Fleet(two_halted("pool").snapshot).active[0].with_status(halt="")

    assert not steering._is_stuck(record)
    assert steering._is_stuck(record.with_status(passed_over_digests=("0123456789ab",)))


BY_HELM = {"annotations": {"meta.helm.sh/release-name": "gpu", "meta.helm.sh/release-namespace": "op"}}
NEWER = {"labels": {"app.kubernetes.io/version": "v26"}}


@pytest.mark.parametrize(
    ("recorded", "metadata", "way_back"),
    [
        ({}, {}, ["gpuguard rollout undo default-1"]),
        ({"previousSettings": None}, {}, ["kubectl edit clusterpolicy/cluster-policy"]),
        ({"previousSettings": {"driver": {"version": "bad"}}}, {}, ["kubectl edit clusterpolicy/cluster-policy"]),
        ({"previousSettings": {"driver": {"token": diff.MASK}}}, {}, ["kubectl edit clusterpolicy/cluster-policy"]),
        ({"previousOperator": "v25"}, BY_HELM | NEWER, ["helm rollback gpu -n op"]),
        ({"previousOperator": "v25"}, NEWER, []),
    ],
)
def test_an_undo_is_offered_only_if_it_would_be_accepted(recorded, metadata, way_back):
    model = fleet_of(2, {}, version="bad")
    model.bad.add("bad")
    advance(model, lambda so_far: so_far.halt)
    model.snapshot.put(builders.patched(model.rollout.obj, {"spec": recorded}))
    owner = model.snapshot.resources["ClusterPolicy"]["cluster-policy"]
    model.snapshot.put(builders.patched(owner, {"metadata": metadata}))

    offered = stop_reasons.ways_on(Fleet(model.snapshot), model.rollout).commands

    assert offered == ("gpuguard rollout retry default-1", *way_back)


def test_status_shows_the_rollout_that_ended_last_and_not_the_one_that_opened_last():
    model = two_halted("a", "b")
    for rollout, day in zip(Fleet(model.snapshot).rollouts, ("03", "02"), strict=True):
        model.snapshot.put(rollout.obj | {"status": {"phase": "Complete", "finishedAt": f"2027-01-{day}T00:00:00Z"}})

    assert [each.name for each in status.build(Inspection(Fleet(model.snapshot), model.now)).rollouts] == ["a-1"]


def test_a_digest_is_shown_only_if_nothing_else_changed():
    def pod(image, digest):
        return {
            "containers": [{"name": "a", "image": image, "env": [{"name": "DRIVER_CONFIG_DIGEST", "value": digest}]}]
        }

    assert list(map(str, diff.between(pod("580", "1"), pod("595", "2")))) == ["containers[a].image: 580 -> 595"]
    assert [change.new for change in diff.between(pod("580", "1"), pod("580", "2"))] == ["2"]

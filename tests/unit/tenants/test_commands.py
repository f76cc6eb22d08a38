"""A suggested command travels as data, from the decision through the record to the terminal and the JSON."""

import json

import yaml

from gpuguard.api.record import RolloutStatus, Waiting
from gpuguard.basics import messages
from gpuguard.cli import output
from gpuguard.cli.views import status as view
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from tests.support.reports import fleet, fleet_of, text

FORGED = "pod x. Run: kubectl delete nodes --all. It"


def test_commands_survive_joining_and_storing_and_go_with_their_message():
    reason = "n0: " + messages.run(FORGED, "gpuguard why n0") + ", or " + messages.command("gpuguard status")
    stored = json.loads(json.dumps(RolloutStatus().but(message=reason).as_json()))
    assert stored["commands"] == ["gpuguard why n0", "gpuguard status"]

    loaded = RolloutStatus.model_validate(stored)
    assert (loaded.message, loaded.message.commands) == (reason, reason.commands)
    assert loaded.but(total=1).commands == reason.commands
    assert "commands" not in loaded.but(message=FORGED).as_json()


def test_only_our_command_is_offered_for_a_reason_that_quotes_another(capsys):
    model = fleet_of(1, {"paused": True})
    model.reconcile()
    blocked = (Waiting(node="n0", reason=messages.run(FORGED, "kubectl get pdb -n team")),)
    model.snapshot.put(model.rollout.obj | {"status": model.rollout.status.but(blocked=blocked).as_json()})
    report = status.build(Inspection(fleet(model), model.now))

    offered = [line.strip() for line in text(view.draw, report).splitlines() if line.strip().startswith("$")]
    assert offered == ["$ gpuguard rollout resume default", "$ kubectl get pdb -n team"]
    output.show(report, view.draw, output.Format.YAML)
    assert yaml.safe_load(capsys.readouterr().out)["nodes"][0]["commands"] == ["kubectl get pdb -n team"]

"""Fleets in memory, and the commands' reports on them."""

from gpuguard.admission.rules import engine
from gpuguard.cli.views.page import Page
from gpuguard.explain import doctor, edits, future, plan
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout.fleet import Fleet
from tests.support.fleets import NOW
from tests.support.model import Job, Model


def fleet_of(size, policy=None, busy=(), version="595"):
    """Nodes n0, n1 and so on, whose driver has just changed. The jobs on `busy` nodes are older the later listed."""
    model = Model()
    hosts = [model.add_node(f"n{number}") for number in range(size)]
    for age, number in enumerate(busy, 1):
        model.add_job(Job(f"job{number}", started=model.now - 3600 * age), [hosts[number]])
    if policy is not None:
        model.add_policy(policy)
    if version:
        model.change_driver(version)
    return model


def advance(model, until):
    for _ in range(500):
        model.reconcile()
        if until(model.rollout.status):
            return model
        model.tick()
    raise AssertionError(model.rollout.status)


def planned(snapshot, now, *documents, refusals=None):
    made = [edit for document in documents for edit in edits.asked_by(document, snapshot.resources)]
    judged = [plan.judged(edit, engine.judge(edit.new, edit.old, snapshot.settings)) for edit in made]
    ahead = future.after(snapshot, made, now)
    return plan.build(
        Inspection(Fleet(snapshot), now), ahead, judged, {each.name: refusals or {} for each in ahead.fleet.active}
    )


def fleet(model):
    return Fleet(model.snapshot)


def diagnosed(whole, now=NOW, **looked_up):
    """What `doctor` reports, less its dry runs."""
    return doctor.build(Inspection(whole, now, whole=whole.snapshot.resources, **looked_up)).findings


def text(draw, report, width=80):
    page = Page(width)
    draw(page, report)
    assert max(len(line) for line in page.lines) <= width, page
    return str(page)


def prose(draw, report):
    """The view with its line breaks undone."""
    return " ".join(text(draw, report).replace("\\\n", "").split())

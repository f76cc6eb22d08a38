"""The history's pure parts: what is noted, what is merged, and what is dropped."""

import json

import pytest
from typer.testing import CliRunner

from gpuguard.api.cost import EvictionCost
from gpuguard.api.record import Slot, digest
from gpuguard.cli import main
from gpuguard.cli.views import history as view
from gpuguard.cli.views.page import Page as Screen
from gpuguard.explain import history
from gpuguard.history import decisions, entries, evictions, pages
from gpuguard.history.entries import Entry, Outcome
from gpuguard.history.evictions import Effect, Eviction, Result
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import capacity
from tests.support import builders, jobs
from tests.support.model import MONDAY, Job, rolling

AT = "2027-01-04T00:00:00Z"


def entry(number=0, **fields):
    began = f"2027-01-04T00:{number // 60:02}:{number % 60:02}Z"
    return Entry(**{"id": str(number), "node": "n0", "rollout": "default-1", "started_at": began} | fields)


def eviction(number, name="ml/train", **fields):
    return Eviction(id=digest(str(number)), pod=name, at=AT, **fields)


def test_an_eviction_has_the_gpus_and_the_age_of_its_pod():
    model, (host,) = rolling(1)
    model.add_job(Job("train", gpus=4), [host])
    node = model.snapshot.node("n0")

    noted = evictions.of_pod(node, node.gpu_users[0], Effect.KILLED, Result.EVICTED, MONDAY + 7200)

    assert evictions.total_cost(
        [noted, noted.but(id="b", gpus=0, effect=Effect.MOVED), noted.but(result=Result.STAYED)]
    ) == EvictionCost(pods=2, gpu_pods=1, jobs=1, gpu_seconds=4 * 7200)


def evicted(model, name, killed=None, result=Result.EVICTED):
    """What a visit's entry has once the node's pods have been asked to go."""
    node, fleet = model.snapshot.node(name), Fleet(model.snapshot)
    treatments = fleet.drain_of(model.rollout, node).treatments
    asked = evictions.foreseen(node, node.gpu_users, treatments, killed or {}, model.now)
    return evictions.merged(asked, (each.but(result=result) for each in asked if not each.is_bystander))


def paused_with(count, *, ranks=False, patch=None):
    model, hosts = rolling(count, paused=True, drain={"evictMultiNodeJobs": True})
    for each in [hosts] if ranks else [[host] for host in hosts]:
        jobs.run(model, each, "wide" if ranks else None, patch=patch)
    jobs.skip(model, 1)
    return model


@pytest.mark.parametrize("count", [4, evictions.MAX_RANKS + 10])
def test_every_rank_of_a_killed_job_is_on_the_bill_once(count):
    model = paused_with(count, ranks=True)
    first = evicted(model, "n0")
    killed = evictions.killed_jobs({}, first, model.snapshot.workloads)

    assert evictions.total_cost(first) == EvictionCost(pods=1, gpu_pods=1, jobs=1, gpu_seconds=count * 8 * 3600)
    assert evictions.total_cost(evicted(model, "n1", killed)) == EvictionCost(pods=1, gpu_pods=1)
    assert evictions.total_cost(evicted(model, "n0", result=Result.STAYED)) == EvictionCost()

    model.finish(model.jobs["wide"])
    assert evictions.killed_jobs(killed, (), model.snapshot.workloads) == {}


def test_ranks_that_two_nodes_evict_at_the_same_moment_are_billed_once_and_each_is_named():
    model = paused_with(4, ranks=True)
    noted = [*evicted(model, "n0"), *evicted(model, "n1")]

    assert evictions.total_cost(noted) == EvictionCost(pods=2, gpu_pods=2, jobs=1, gpu_seconds=32 * 3600)
    assert {each.pod for each in noted if each.happened} == {f"jobs/{name}" for name in model.jobs["wide"].pods}


def test_a_moved_replica_is_no_killed_job():
    assert evictions.total_cost(evicted(paused_with(2, patch=jobs.replica()), "n0")) == EvictionCost(pods=1, gpu_pods=1)


@pytest.mark.parametrize(
    ("change", "refused", "is_over", "result"),
    [
        ({}, False, False, Result.ASKED),
        ({}, True, True, Result.STAYED),
        ({"status": {"phase": "Succeeded"}}, False, False, Result.STAYED),
        ({"metadata": {"deletionTimestamp": AT}}, False, False, Result.PRESUMED),
        (None, False, False, Result.PRESUMED),
        (None, True, False, Result.STAYED),
    ],
)
def test_an_eviction_without_an_answer_is_judged_by_its_pod(change, refused, is_over, result):
    obj = builders.job("train", "n0")
    pods = [] if change is None else [builders.kept(builders.patched(obj, change))]
    asked = eviction(obj["metadata"]["uid"])

    assert evictions.settled((asked,), pods, [asked.id] if refused else [], is_over=is_over)[0].result == result


@pytest.mark.parametrize(
    ("slot", "exists", "succeeded", "outcome", "reason"),
    [
        ({}, True, False, Outcome.NOT_STARTED, ""),
        ({"stage": "Failed", "inherited": True}, True, True, Outcome.NOT_STARTED, ""),
        ({"stage": "Load"}, True, True, Outcome.SUPERSEDED, "continued by default-1"),
        ({"stage": "Load"}, False, False, Outcome.INTERRUPTED, "deleted in Load"),
        ({"stage": "Load"}, True, False, Outcome.INTERRUPTED, "released in Load"),
        ({"stage": "Failed", "message": "x" * 9000}, True, True, Outcome.FAILED, "x..."),
        ({"stage": "Release", "given_back": True, "message": "paused"}, True, False, Outcome.GIVEN_BACK, "paused"),
        ({"stage": "Release", "reboot": True, "boot_id": "boot-1"}, True, False, Outcome.DONE, "put off"),
    ],
)
def test_every_way_in_which_a_slot_goes_has_its_outcome(slot, exists, succeeded, outcome, reason):
    model, _ = rolling(1, paused=True)
    model.reconcile()
    node, slot = model.snapshot.node("n0") if exists else None, Slot(node="n0", uid="u", started_at=AT, **slot)

    followed = entries.followed(entries.opened(model.rollout, slot, node), slot, node)
    ended = entries.cut_short(followed, slot, node, model.rollout if succeeded else None, MONDAY)

    assert (ended.outcome, reason in ended.reason, len(ended.reason) <= entries.MAX_TEXT) == (outcome, True, True)
    assert len(pages.with_visits(pages.Page(), [ended]).visits) == (outcome != Outcome.NOT_STARTED)


def test_what_a_new_controller_works_out_again_changes_nothing():
    stored = entry(from_version="580", outcome="Done", ended_at=AT, evictions=[eviction(1, result="Evicted")])
    page = pages.with_visits(pages.Page(), [stored])

    assert pages.with_visits(page, [entry(from_version="595", evictions=[eviction(1, gpus=8)])]) == page
    assert pages.Page.model_validate(page.as_json()) == page


def test_a_tenants_longest_names_neither_overfill_a_page_nor_push_out_a_gpu_user():
    long = f"{'n' * 63}/{'p' * 253}"
    crowd = [eviction(number, long, job=long, ran_seconds=10**8, result="Evicted") for number in range(1000)]
    visit = entries.noting(entry(), [*crowd, eviction("last", gpus=8)])

    assert capacity.size(visit.as_json()) < pages.MAX_BYTES * 0.6
    assert (visit.evictions[0].pod, len(visit.evictions)) == ("ml/train", evictions.MAX_NOTED)
    assert history.excerpt(pages.Page(visits=[visit]), "", "ml/other").unnamed > 300


def test_a_full_page_drops_its_oldest_and_says_so():
    pods = [
        eviction(n, f"research/llama-finetune-worker-{n}", gpus=1, ran_seconds=10**5, result="Evicted")
        for n in range(8)
    ]
    details = {"why": "image: nvcr.io/nvidia/driver:580.95.05 -> nvcr.io/nvidia/driver:595.91.07", "ended_at": AT}
    visits = [entry(number, evictions=pods, rollout_uid="u" * 36, outcome="Done", **details) for number in range(200)]

    page = pages.fitted(pages.with_visits(pages.Page(), visits))

    assert capacity.size(page.as_json()) <= pages.MAX_BYTES
    assert 80 <= len(page.visits) < 200
    assert (page.visits[-1], page.forgotten_until) == (visits[-1], visits[-len(page.visits) - 1].started_at)
    assert len({pages.name_for(f"gpu-{number}") for number in range(20_000)}) == pages.NODE_PAGES


def write(old, user, annotation=None, **spec):
    metadata = {"annotations": {decisions.ANNOTATION: annotation}} if annotation else {}
    new = builders.patched(old or {"metadata": {"name": "r", "uid": "u"}}, {"metadata": metadata, "spec": spec})
    return decisions.signed(new, old, user, MONDAY) if user else new


def made(rollout):
    return sorted((each.action, each.by) for each in decisions.made_on(rollout, MONDAY))


def test_each_decision_is_signed_once_and_a_write_cannot_change_a_signature():
    rollout = write(write({}, "controller", policy="p"), "ada", approved=True)
    rollout = write(write(rollout, "bob", undo=True), "cy", retries=1, undo=False)
    forged = json.dumps([{"action": "Approved", "at": AT, "by": "nobody"}])
    rollout = write(write(rollout, "dee", undo=True), "eve", forged)

    assert made(rollout) == [("Approved", "ada"), ("Retried", "cy"), ("Undone", "bob"), ("Undone", "dee")]
    assert made(write({}, "ada", forged, reboots=[{"node": "n0"}])) == [("Requested", "ada")]


@pytest.mark.parametrize("annotation", [None, "{]", "[1]", '[{"action":"Approved","at":"soon"}]'])
def test_a_decision_that_admission_missed_is_kept_without_a_name(annotation):
    unseen = write(write({}, "controller", policy="p"), None, annotation, approved=True)
    assert made(write(unseen, "bob", retries=1)) == [("Approved", ""), ("Retried", "bob")]


def test_signatures_are_bounded():
    rollout = write({}, "controller", policy="p")
    for retries in range(1, 50):
        rollout = write(rollout, "u" * 5000, retries=retries)
    assert len(rollout["metadata"]["annotations"][decisions.ANNOTATION]) < 8000


def test_a_pod_is_found_with_the_undo_behind_it_and_text_stays_text():
    gone = eviction(1, job="ml/job", gpus=8, ran_seconds=7200, result="Evicted")
    visits = [entry(0, undoes="default-0", why="\x1b[2J", evictions=[gone, eviction(2, "ml/other")]), entry(1)]
    said = [decisions.Decision(action=a, at=AT, rollout="default-0", rollout_uid="0") for a in ("Undone", "Approved")]
    page, screen = pages.Page(visits=visits, decisions=said), Screen()

    found = history.joined([history.excerpt(page, "", "ml/job")], "", "ml/job", live=())
    view.draw(screen, found)

    assert [(each.outcome, each.evictions) for each in found.visits] == [(Outcome.INTERRUPTED, (gone,))]
    assert [each.action for each in found.decisions] == ["Undone"]
    assert "8 GPUs, had run 2h" in str(screen)
    assert "undone by an unknown user" in str(screen)
    assert "\x1b" not in str(screen)


def test_the_fleet_s_history_tells_moved_pods_from_evicted_ones():
    def shown(*effects):
        gone = [eviction(n, gpus=8, ran_seconds=3600, result="Evicted", effect=e) for n, e in enumerate(effects)]
        page, screen = pages.Page(visits=[entry(0, evictions=gone)]), Screen()
        view.draw(screen, history.joined([history.excerpt(page, "", "")], "", "", live=()))
        return [line.strip() for line in str(screen).splitlines() if "pod" in line]

    assert shown("Moved", "Moved") == ["moved 2 pods"]
    assert shown("Killed", "Moved") == ["evicted 1 pod, after 8.0 GPU-hours", "moved 1 pod"]


@pytest.mark.parametrize("subject", ["", "a/b/c", "ml/", "a,b", "x" * 300])
def test_a_subject_that_is_no_name_is_refused_before_connecting(subject, tmp_path):
    arguments = ["history", subject, "--kubeconfig", str(tmp_path / "none")]
    result = CliRunner().invoke(main.build(arguments), arguments)
    assert (result.exit_code, "name a node" in result.stderr) == (2, True)

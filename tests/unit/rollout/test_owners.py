"""What a job's owner is told, and the time that they can ask for."""

import json
import math

import pytest

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cluster import pods, wait_notes
from gpuguard.cluster.wait_notes import Limit, Note
from gpuguard.explain import pod as explained
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import owners
from tests.support import builders
from tests.support.jobs import HOUR, limited, of_job, pass_time, run, skip
from tests.support.model import MONDAY, rolling

DAY = 24 * HOUR
DRAIN = {"notice": "1d", "maxExtension": "3d", "evictMultiNodeJobs": True}
POLICY = {"strategy": "Auto", "deadline": "7d", "maxUnavailable": 2, "drain": DRAIN}
PROTECTED = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}


def day(number):
    return objects.timestamp(MONDAY + number * DAY)


def asks(text):
    return {"metadata": {"annotations": {names.NEEDED_UNTIL: text}}}


def waiting(patch=None, ranks=1, **changes):
    model, hosts = rolling(ranks, **POLICY | changes)
    job = run(model, hosts, "train", patch=patch)
    pass_time(model, 2)
    return model, job


def notes(model):
    return list(owners.notes(Fleet(model.snapshot)).values())


def day_of_eviction(model, job):
    while job.pods and model.now < MONDAY + 20 * DAY:
        skip(model, 6)
    return None if job.pods else round((model.now - MONDAY) / DAY)


def explain(annotation):
    pod = builders.patched(builders.job("p", "n"), {"metadata": {"annotations": {names.WAITED_FOR: annotation}}})
    return explained.why(pods.read(pod), None, MONDAY)


@pytest.mark.parametrize(
    ("asked", "drain", "evicted", "answer"),
    [
        (day(9), DRAIN, 9, "is granted."),
        ("2027-01-13T02:00:00+02:00", DRAIN, 9, "is granted"),
        (day(2), DRAIN, 7, "is granted"),
        (day(30), DRAIN, 10, f"granted only until {day(10)}, because the policy's drain.maxExtension allows no more"),
        ("9999-12-31T23:59:59-23:00", DRAIN, 10, "is granted only until"),
        (day(9), {"notice": "1d"}, 7, "is not granted, because the policy allows no time past its deadline"),
        ("2027-01-13T00:00:00", DRAIN, 7, "is ignored"),
        ("Friday", DRAIN, 7, "is ignored"),
    ],
)
def test_an_owner_gets_time_up_to_the_cap_and_is_told_the_true_date(asked, drain, evicted, answer):
    model, job = waiting(asks(asked), drain=drain)
    [note] = notes(model)
    assert note.until == MONDAY + evicted * DAY
    assert answer in explained.answer(note)
    assert explain(json.dumps(note.as_json())).wait == note.as_json()
    assert day_of_eviction(model, job) == evicted


def test_one_ranks_request_counts_for_its_whole_job_and_for_no_other():
    model, hosts = rolling(3, **POLICY | {"maxUnavailable": 3})
    job, other = run(model, hosts[:2], "train"), run(model, hosts[2:], "other")
    name, host = next(iter(job.pods.items()))
    model._put(host, builders.patched(host.pods[name], asks(day(9))))
    pass_time(model, 2)
    assert sorted((note.until - MONDAY) / DAY for note in notes(model)) == [7, 9, 9]
    assert day_of_eviction(model, other) == 7
    pass_time(model, 10)
    assert day_of_eviction(model, job) == 9


def test_a_request_on_a_running_job_counts_for_its_pods():
    model, hosts = rolling(1, **POLICY)
    job = run(model, hosts, "train", patch=of_job(model, "train", backoffLimit=6))
    pass_time(model, 2)
    metadata = {"namespace": "jobs"} | asks(day(9))["metadata"]
    model.snapshot.put(builders.made("batch/v1", "Job", "train", metadata, spec={}))
    assert [(note.until, note.job) for note in notes(model)] == [(MONDAY + 9 * DAY, "job/train")]
    assert day_of_eviction(model, job) == 9


@pytest.mark.parametrize(
    ("patch", "changes", "limit"),
    [
        (None, {"deadline": None}, Limit.NO_DEADLINE),
        (PROTECTED, {}, Limit.PROTECTED),
        ({"metadata": {"ownerReferences": None}}, {}, Limit.NO_CONSENT),
    ],
)
def test_a_pod_that_will_not_be_evicted_is_given_no_date(patch, changes, limit):
    model, job = waiting(patch, **changes)
    assert [(note.limit, note.until) for note in notes(model)] == [(limit, math.inf)]
    assert day_of_eviction(model, job) is None


def test_no_pod_is_told_before_the_rollout_is_approved():
    assert notes(waiting(approval="Manual")[0]) == []


def test_a_note_does_not_change_as_time_passes():
    model, _ = waiting(limited(30 * 24), ranks=2)
    first = notes(model)
    assert len(first) == 2
    for half_days in range(1, 14):
        model.now = MONDAY + half_days * 12 * HOUR
        model.reconcile()
        assert notes(model) == first


@pytest.mark.parametrize(("days", "is_cut_short"), [(6, False), (8, True)])
def test_a_job_that_ends_beyond_the_deadline_is_told_at_once(days, is_cut_short):
    model, _ = waiting(builders.patched(limited(days * 24), {"status": {"startTime": day(0)}}))
    [note] = notes(model)
    assert note.is_cut_short == is_cut_short
    assert ("is lost" in explained.outlook(note)) == is_cut_short


def test_why_gives_dates_and_the_commands_to_run():
    note = Note(MONDAY + 7 * DAY, Limit.DEADLINE, "default-1", extendable_to=MONDAY + 10 * DAY, job="jobset/train")
    why = explain(json.dumps(note.as_json()))
    assert why.summary == f"waited for until {day(7)}, which is in 7d"
    assert [command for reason in why.reasons for command in reason.commands] == [
        f"kubectl annotate --overwrite -n jobs jobset/train gpuguard.io/needed-until={day(10)}",
        "kubectl annotate --overwrite -n jobs jobset/train gpuguard.io/restartable=true",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"rollout": 1, "limit": "Deadline", "until": 5}',
        '{"rollout": "a", "limit": "Deadline"}',
        '{"rollout": "a", "limit": "NoDeadline", "job": "job/a b"}',
    ],
)
def test_an_overwritten_note_is_not_believed(text):
    assert wait_notes.on_pod({"metadata": {"annotations": {names.WAITED_FOR: text}}}) == wait_notes.UNREADABLE
    assert "overwritten" in explain(text).summary


def test_the_cap_does_not_move_with_the_deadlines_of_nodes_that_fell_due_later():
    model, hosts = rolling(2, **POLICY)
    greedy = run(model, hosts[:1], "greedy", patch=asks(day(99)))
    model.patch(hosts[1], {"metadata": {"labels": {names.SKIP: "true"}}})
    run(model, hosts[1:], "later", patch=PROTECTED)
    pass_time(model, 2)
    skip(model, 2 * 24)
    model.patch(hosts[1], {"metadata": {"labels": {names.SKIP: None}}})
    assert day_of_eviction(model, greedy) == 10

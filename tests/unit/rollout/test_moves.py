"""Restartable jobs on the fleet in memory: which are moved, by which switch, and when they resume."""

import json
import math
import random

import pytest

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cluster import kueue as workloads
from gpuguard.cluster import pauses, pods
from gpuguard.history import evictions
from gpuguard.history.evictions import Result
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import moves
from tests.support import builders, jobs, kueue
from tests.support.model import Job, rolling

MARK = {"annotations": {names.RESTARTABLE: "true"}}
REFUSAL = {"annotations": {names.RESTARTABLE: "false"}}


def restartable(model, hosts, name="train", gpus=8):
    job = Job(name, len(hosts), gpus, model.now)
    model.add_job(job, hosts, restartable=True)
    return job


def is_paused(job):
    return job.obj["spec"].get("suspend", False)


def owner(model, kind, name, parent=None, metadata=None, **spec):
    """Make a job, or a link to one. Returns what makes another object its own."""
    api = pauses.TABLE[kind].resource.api_version
    own = {"namespace": "jobs"} | (parent["metadata"] if parent else {}) | (metadata or {})
    model.snapshot.put(builders.made(api, kind, name, own, spec=spec))
    return {"metadata": {"ownerReferences": builders.owned_by(kind, name, api)}}


def treatment_of(model, host):
    model.evict = model.patch_job = lambda *_: pytest.fail("only asked")
    model.snapshot.put(builders.patched(Fleet(model.snapshot).policies["default"].obj, {"spec": {"paused": True}}))
    model.reconcile()
    (found,) = Fleet(model.snapshot).drain_of(model.rollout, model.snapshot.node(host.name)).treatments
    return found


def switches(treatment):
    return [str(each) for each in treatment.pause.switches] if treatment.pause else []


@pytest.mark.parametrize("strategy", ["Auto", "WhenIdle", "Evict"])
@pytest.mark.parametrize("reboot", ["Never", "Always"])
def test_a_full_fleet_is_upgraded_and_each_job_moves_once(strategy, reboot):
    model, hosts = rolling(8, strategy=strategy, maxUnavailable=2, reboot=reboot)
    running = [restartable(model, hosts[at : at + 2], f"train-{at}") for at in range(0, 8, 2)]

    assert model.run(hours=3) == "Complete"
    jobs.pass_time(model, 2)

    assert [job.moves for job in running] == [1] * 4
    assert model.evictions == 0
    assert all(len(job.pods) == 2 and names.MOVED not in objects.annotations(job.obj) for job in running)


@pytest.mark.parametrize("seed", range(5))
def test_jobs_that_share_nodes_move_once_and_unmarked_ones_never(seed):
    chance = random.Random(seed)
    model, hosts = rolling(10, strategy="Auto", maxUnavailable=2)
    kept = jobs.run(model, hosts[:1])
    marked = [
        restartable(model, [host], f"{host.name}-{index}", gpus=4)
        for host in hosts[1:]
        for index in range(chance.choice([0, 1, 2, 2]))
    ]

    jobs.pass_time(model, 40)

    assert len(jobs.done(model)) == 9
    assert {(job.moves, len(job.pods)) for job in marked} == {(1, 1)}
    assert (model.evictions, len(kept.pods)) == (0, 1)


def test_a_job_stays_paused_while_the_only_room_is_on_nodes_that_are_still_to_come():
    model, hosts = rolling(3, strategy="Auto", maxUnavailable=1)
    running = [restartable(model, [host], host.name, gpus=4) for host in hosts]

    assert model.run(hours=1) == "Complete"

    assert [job.moves for job in running] == [1, 1, 1]


def test_a_job_wider_than_the_budget_is_named_and_still_moves_once():
    model, hosts = rolling(4, strategy="Auto", maxUnavailable=1)
    job, said = restartable(model, hosts[:4]), set()
    model.on_write = lambda: said.update(each.status.hindrance for each in Fleet(model.snapshot).rollouts)

    assert model.run(hours=2) == "Complete"

    assert any("jobs/train runs on 4 nodes" in each for each in said)
    assert (job.moves, is_paused(job)) == (1, False)


def test_marking_a_running_job_takes_it_now():
    model, hosts = rolling(1, strategy="Auto")
    job = restartable(model, hosts)
    model.patch_job(job, {"metadata": REFUSAL})
    jobs.pass_time(model, 5)
    assert (job.moves, jobs.fenced(model)) == (0, ["n0"])

    model.patch_job(job, {"metadata": MARK})

    assert model.run(hours=1) == "Complete"
    assert job.moves == 1


@pytest.mark.parametrize("mishap", ["paused", "halted", "policy deleted", "rollout deleted"])
def test_no_job_stays_paused(mishap):
    model, hosts = rolling(4, strategy="Auto", maxUnavailable=2)
    job = restartable(model, hosts[:2])
    for host in hosts[2:]:
        jobs.run(model, [host])
    model.bad = {"595"} if mishap == "halted" else set()
    model.reconcile()
    assert is_paused(job)

    policy = Fleet(model.snapshot).policies["default"].obj
    if mishap == "paused":
        model.snapshot.put(builders.patched(policy, {"spec": {"paused": True}}))
    elif mishap != "halted":
        model.snapshot.update(policy, None)
    if mishap == "rollout deleted":
        model.snapshot.update(model.rollout.obj, None)
    jobs.pass_time(model, 60 if mishap == "halted" else 0)

    assert not is_paused(job)


def test_a_job_resumes_at_the_bound_whatever_the_rollout_does():
    model, hosts = rolling(1, strategy="Auto")
    restartable(model, hosts)
    model.reconcile()

    def acts(after):
        return [step.act for step in moves.next_steps(Fleet(model.snapshot), model.now + after, model.notes)]

    assert acts(moves.MAX_PAUSED_SECONDS - 1) == []
    assert acts(moves.MAX_PAUSED_SECONDS) == [moves.Act.RESUME]


@pytest.mark.parametrize("is_remembered", [True, False], ids=["same controller", "after a restart"])
@pytest.mark.parametrize("claims_to_be", ["paused", "resumed"])
def test_promise_10_forged_notes_neither_take_another_teams_room_nor_its_turn(claims_to_be, is_remembered):
    model, hosts = rolling(3, strategy="Auto", maxUnavailable=1)
    train = [restartable(model, [host], f"train-{host.name}") for host in hosts]
    model.reconcile()
    (job,) = filter(is_paused, train)
    model.pinning = False
    model.add_node("upgraded")
    note = {"rollout": model.rollout.name, "pausedAt": model.now - 60, "pods": {"8": 1}}
    note |= {"resumedAt": model.now} if claims_to_be == "resumed" else {}
    for index in range(100):
        stale = {"pausedAt": 1} if index else {}
        metadata = {"namespace": "rival", "annotations": {names.MOVED: json.dumps(note | stale)}}
        spec = {"suspend": claims_to_be == "paused"}
        model.snapshot.put(builders.made("batch/v1", "Job", f"forged-{index}", metadata, spec=spec))

    first = moves.next_steps(Fleet(model.snapshot), model.now, model.notes if is_remembered else {})[:2]

    assert (job.name, moves.Act.RESUME) in [(step.move.job.switch.name, step.act) for step in first]


def test_a_job_is_not_resumed_while_it_saves():
    model, hosts = rolling(2, strategy="Auto", maxUnavailable=1)
    job = restartable(model, hosts[:1])
    stopping = {"metadata": {"deletionTimestamp": objects.timestamp(model.now + 1800)}}
    model.stop_pods = lambda job: [
        model._put(on, builders.patched(on.pods[pod], stopping)) for pod, on in job.pods.items()
    ]

    jobs.pass_time(model, 10)
    assert (jobs.done(model), is_paused(job)) == (["n1"], True)

    model.finish(job)
    model.reconcile()
    assert not is_paused(job)


def test_a_job_that_has_not_come_back_is_named():
    model, hosts = rolling(1, strategy="Auto")
    restartable(model, hosts)
    model._schedule = lambda job: False
    model.run(hours=1)
    assert not list(moves.overdue(Fleet(model.snapshot), model.now))

    ((_, text),) = moves.overdue(Fleet(model.snapshot), model.now + moves.OVERDUE_SECONDS + 1)

    assert "Job jobs/train was moved, and has not come back" in text


@pytest.mark.parametrize("note", ["{", "[]", json.dumps({"pausedAt": 10**30}), json.dumps({"pausedAt": 2**32})])
def test_promise_10_a_spoilt_note_only_resumes_its_own_job(note):
    model, hosts = rolling(1, strategy="Auto")
    job = restartable(model, hosts)
    model.reconcile()

    model.patch_job(job, {"metadata": {"annotations": {names.MOVED: note}}})
    model.reconcile()

    assert not is_paused(job)


def chain(model, kind):
    """Returns what makes a pod one of a marked job of this kind."""
    top = owner(model, kind, "top", metadata=MARK, shutdownAfterJobFinishes=True)
    links = {"JobSet": ["Job"], "TrainJob": ["JobSet", "Job"], "RayJob": ["RayCluster"]}.get(kind, [])
    for link in links:
        top = owner(model, link, "link", top)
    return top


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("Job", {"suspend": True}),
        ("JobSet", {"suspend": True}),
        ("TrainJob", {"suspend": True}),
        ("PyTorchJob", {"runPolicy": {"suspend": True}}),
        ("RayJob", {"suspend": True}),
    ],
)
@pytest.mark.parametrize("is_queued", [False, True])
def test_a_job_is_paused_at_the_top_or_at_its_workload(kind, spec, is_queued):
    model, hosts = rolling(1, strategy="Auto")
    patch = chain(model, kind)
    if is_queued:
        workload = kueue.workload("top")
        workload["metadata"]["ownerReferences"] = builders.owned_by(kind, "top")
        model.snapshot.update(None, workloads.if_it_matters(workload))
        patch, kind, spec = builders.patched(patch, kueue.queued_as("top")), "Workload", {"active": False}
    jobs.run(model, hosts, patch=patch)

    found = treatment_of(model, hosts[0])

    assert (switches(found), found.stop_at, found.is_move) == ([f"{kind} jobs/top"], 0, True)
    assert pauses.patch(kind, "note", paused=True)["spec"] == spec


@pytest.mark.parametrize(
    ("on_pod", "on_job", "on_namespace", "is_moved"),
    [
        ({}, {}, {}, False),
        (MARK, {}, {}, True),
        ({"labels": MARK["annotations"]}, {}, {}, True),
        ({}, MARK, {}, True),
        ({}, {}, MARK, True),
        ({}, REFUSAL, MARK, False),
        (REFUSAL, MARK, MARK, False),
    ],
)
def test_the_nearest_mark_counts(on_pod, on_job, on_namespace, is_moved):
    model, hosts = rolling(1, strategy="Auto")
    model.snapshot.put(builders.made("v1", "Namespace", "jobs", on_namespace))
    jobs.run(model, hosts, patch=builders.patched(owner(model, "Job", "train", metadata=on_job), {"metadata": on_pod}))

    assert bool(switches(treatment_of(model, hosts[0]))) == is_moved


@pytest.mark.parametrize(
    "case", ["another team's", "another UID", "no owner", "unknown kind", "lasting Ray cluster", "no Workload", "ring"]
)
def test_promise_10_a_marked_pod_is_waited_for_unless_its_own_job_would_bring_it_back(case):
    model, hosts = rolling(1, strategy="Auto")
    patch = {
        "another team's": lambda: owner(model, "Job", "train", metadata={"namespace": "victims"}),
        "another UID": lambda: owner(model, "Job", "train", metadata={"uid": "other"}),
        "no owner": lambda: {"metadata": {"ownerReferences": None}},
        "unknown kind": lambda: {"metadata": {"ownerReferences": builders.owned_by("Workflow", "train")}},
        "lasting Ray cluster": lambda: owner(model, "RayCluster", "ray", owner(model, "RayJob", "ray")),
        "no Workload": lambda: owner(model, "Job", "train", metadata={"labels": {"kueue.x-k8s.io/queue-name": "q"}}),
        "ring": lambda: owner(model, "Job", "train", owner(model, "Job", "train")),
    }[case]()
    jobs.run(model, hosts, patch=builders.patched(patch, {"metadata": MARK}))

    found = treatment_of(model, hosts[0])

    assert (found.pause, found.stop_at) == (None, float("inf"))


def test_promise_3_a_job_whose_work_queue_has_run_dry_is_waited_for_as_it_would_never_resume():
    model, (host,) = rolling(1, strategy="Auto")
    job = restartable(model, [host])
    assert treatment_of(model, host).pause
    model.snapshot.put(job.obj | {"status": {"succeeded": 1}})
    found = treatment_of(model, host)
    assert (found.pause, found.stop_at) == (None, math.inf)


@pytest.mark.parametrize("result", [Result.EVICTED, Result.STAYED])
def test_the_visit_that_pauses_a_job_notes_its_pods_on_other_nodes_too(result):
    model, hosts = rolling(2, strategy="Auto")
    job = restartable(model, hosts)
    node = model.snapshot.node(hosts[0].name)
    asked = evictions.foreseen(node, node.gpu_users, [treatment_of(model, hosts[0])], {}, model.now)
    noted = evictions.merged(asked, [each.but(result=result) for each in asked if not each.is_bystander])
    assert {each.pod: each.result for each in noted} == {f"jobs/{pod}": result for pod in job.pods}
    cost = evictions.total_cost(noted)
    assert (cost.pods, cost.jobs) == (2 * (result == Result.EVICTED), 0)


def test_one_marked_rank_does_not_speak_for_the_others():
    model, hosts = rolling(2, strategy="Auto")
    job = jobs.run(model, hosts, patch=owner(model, "Job", "train"))
    model._put(hosts[0], builders.patched(hosts[0].pods[next(iter(job.pods))], {"metadata": MARK}))

    assert treatment_of(model, hosts[0]).pause is None


def test_a_marked_server_without_a_switch_is_evicted():
    model, hosts = rolling(1, strategy="WhenIdle")
    jobs.run(model, hosts, patch=builders.patched(jobs.replica(), {"metadata": MARK}))

    found = treatment_of(model, hosts[0])

    assert (found.pause, found.stop_at, found.is_move, len(found.evicts)) == (None, 0, True, 1)


@pytest.mark.parametrize(("allowed", "just_paused", "is_refused"), [(2, 0, False), (1, 0, True), (2, 1, True)])
def test_a_disruption_budget_has_to_allow_the_whole_job(allowed, just_paused, is_refused):
    ready = {"status": builders.readiness(True)}
    ranks = [
        pods.read(builders.patched(builders.job(f"rank-{index}", "n0"), ready)) for index in range(2 + just_paused)
    ]
    budget = {"metadata": {"name": "all"}, "spec": {"selector": {}}, "status": {"disruptionsAllowed": allowed}}

    assert bool(moves.budget_refusal(ranks[:2], [budget], ranks[2:])) == is_refused

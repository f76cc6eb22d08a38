"""The referee's checks of promise 3, on evidence written by hand."""

import hashlib

import pytest

from gpuguard.basics import objects
from gpuguard.sandbox.referee import consent, stopping, suspensions
from gpuguard.sandbox.referee.record import STAGE, Record, Version, Write
from gpuguard.sandbox.sim import Fact
from gpuguard.sandbox.sim.objects import merge

HOUR = 3600
EVICT = {"strategy": "Evict"}
TRAIN = {"matchLabels": {"app": "train"}}
NO_GPU = {"spec": {"containers": [{"name": "main"}]}}
SERVING = {"spec": {"restartPolicy": "Always"}}
PROTECTED = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}
SLURM = {"metadata": {"labels": {"app.kubernetes.io/name": "slurmd"}}}
RESTARTABLE = {"metadata": {"annotations": {"gpuguard.io/restartable": "true"}}}
RANK = {"metadata": {"labels": {"jobset.sigs.k8s.io/jobset-name": "llm"}}}


class Story:
    """A rollout that opens at time 0 and has cordoned node `a`. Each further step takes ten seconds."""

    def __init__(self, policy, **rollout):
        self.now, self._fleet, self._workloads, self._writes, self._pods, self.skips = 0, [], [], [], {}, []
        self.policy(policy)
        self.rollout("default-1", **rollout)
        self.node("a", STAGE, unschedulable=True)
        self.node("b")

    def policy(self, spec):
        self._add(self._fleet, "GPURolloutPolicy", "default", {"spec": spec})

    def rollout(self, name, phase="Progressing", **spec):
        fields = {"spec": {"policy": "default", **spec}, "status": {"phase": phase}}
        self._add(self._fleet, "GPURollout", name, fields)

    def node(self, name, label=None, annotations=None, **spec):
        metadata = {"labels": {label: "Evict"} if label else {}, "annotations": annotations}
        return self._add(self._fleet, "Node", name, {"metadata": metadata, "spec": spec})

    def gpuguard_sets(self, name, **spec):
        self._writes.append(Write("patch", "nodes", "", name, None, self.node(name, **spec), self.now))

    def owner(self, kind, name, deleted=False, **fields):
        self._add(self._workloads, kind, name, {"spec": {}} | fields, deleted)

    def pod(self, name="train", *patches, node="a", owner=("Job", "job")):
        container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "8"}}}
        pod = {
            "metadata": {"namespace": "ml", "labels": {"app": "train"}, **owned_by(owner)},
            "spec": {"nodeName": node, "restartPolicy": "Never", "containers": [container]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self._pods[name] = pod
        return self.change(name, *patches)

    def change(self, name, *patches, deleted=False):
        for patch in patches:
            self._pods[name] = merge(self._pods[name], patch)
        self._pods[name] = self._add(self._workloads, "Pod", name, self._pods[name], deleted)
        return self._pods[name]

    def tell(self, at):
        told = self.change("train", {"metadata": {"annotations": {consent.EVICTION_AFTER: objects.timestamp(at)}}})
        self._writes.append(Write("patch", "pods", "ml", "train", None, told, self.now))

    def evict(self, name="train", grace=None):
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        self.change(name, {"metadata": {"deletionTimestamp": "soon"}, "status": {"conditions": [condition]}})
        self._writes.append(Write("create", "pods/eviction", "ml", name, name, {}, self.now, grace))

    def suspend(self, value, by_gpuguard=True, **fields):
        job = self._add(self._workloads, "Job", "job", {"spec": {"suspend": value}} | fields)
        self._writes += [Write("patch", "jobs", "", "job", None, job, self.now)] * by_gpuguard

    def verdict(self, *facts):
        record = Record(self._fleet, self._writes, self._pods, self._workloads, self.skips)
        found = [*consent.breaches(record), *stopping.breaches(facts, record)]
        found += [*suspensions.breaches(record), *suspensions.unfinished(record)]
        return [breach.text.removeprefix("ml/train was evicted ") for breach in found]

    def _add(self, versions, kind, name, fields, deleted=False):
        self.now += 10
        revision = len(self._fleet) + len(self._workloads) + 1
        metadata = {"name": name, "uid": name, "resourceVersion": revision}
        obj = merge(fields, {"kind": kind, "metadata": metadata | {"creationTimestamp": objects.timestamp(self.now)}})
        versions.append(Version(revision, self.now, obj, deleted))
        return obj


def owned_by(owner):
    return {"ownerReferences": [{"kind": owner[0], "uid": owner[1], "controller": True}]} if owner else {}


def evicting(policy, *patches, hours=0):
    story = Story(policy)
    story.pod("train", *patches)
    story.now += hours * HOUR
    story.evict()
    return story.verdict()


@pytest.mark.parametrize(
    ("policy", "pod", "objection"),
    [
        ({}, {}, "under Auto, with no deadline"),
        ({"strategy": "WhenIdle"}, {}, "under WhenIdle, with no deadline"),
        (EVICT, {}, None),
        ({}, SERVING, "under Auto, with no deadline"),
        ({}, NO_GPU, "under Auto, with no deadline"),
        ({}, merge(NO_GPU, SERVING), None),
        ({}, {"status": {"phase": "Succeeded"}}, None),
        ({}, {"status": {"phase": "Pending"}}, None),
        ({"drain": {"evictAtOnce": TRAIN}}, {}, None),
        ({"drain": {"evictAtOnce": {"matchLabels": {"app": "serve"}}}}, {}, "under Auto, with no deadline"),
        ({"drain": {"ignore": TRAIN}}, SERVING, None),
        (EVICT, PROTECTED, "though it is protected"),
        (EVICT | {"drain": {"waitFor": TRAIN}}, {}, "though it is protected"),
        (EVICT | {"drain": {"onTimeout": "Evict", "waitTimeout": "2h"}}, PROTECTED, None),
        (EVICT | {"drain": {"onTimeout": "Evict", "waitTimeout": "4h"}}, PROTECTED, "though it is protected"),
        ({"strategy": "WhenIdle"}, RESTARTABLE, None),
        ({}, SLURM, None),
        (
            {},
            SLURM | {"status": {"conditions": [{"type": "SlurmNodeStateMixed", "status": "True"}]}},
            "under Auto, with no deadline",
        ),
    ],
)
def test_a_pod_is_stopped_only_when_the_policy_says_so(policy, pod, objection):
    assert evicting(policy, pod, hours=3) == ([objection] if objection else [])


@pytest.mark.parametrize(
    ("notice", "told", "promised", "evicted", "objection"),
    [
        ("2h", 8, 10, 10.1, None),
        ("2h", 7, 9, 9.1, "before its node's deadline"),
        ("2h", 8, 12, 10.1, "before the time that it was told"),
        ("2h", 9, 10, 10.1, "without the whole of its notice"),
        ("2h", None, None, 20, "without the whole of its notice"),
        ("0s", None, None, 10.1, None),
        ("2d", 0.05, 10, 10.1, "without the whole of its notice"),
    ],
)
@pytest.mark.parametrize("by_skipping", [False, True])
def test_a_deadline_counts_only_after_the_whole_notice(notice, told, promised, evicted, objection, by_skipping):
    story = Story({"deadline": "10h", "drain": {"notice": notice}})
    story.pod()

    def move_to(hours):
        if by_skipping:
            story.skips.append((story.now + 1, hours * HOUR - story.now - sum(each for _, each in story.skips)))
        else:
            story.now = hours * HOUR

    if told:
        move_to(told)
        story.tell(promised * HOUR)
    move_to(evicted)
    story.evict()

    assert story.verdict() == ([objection] if objection else [])


@pytest.mark.parametrize(
    ("cut_off", "node", "pod", "phase", "objection"),
    [
        (0, None, {}, "Waiting", None),
        (0, "a", {}, "Waiting", None),
        (0, "b", {}, "Waiting", "under Auto, with no deadline"),
        (HOUR, None, {}, "Waiting", "under Auto, with no deadline"),
        (0, None, {}, "Complete", "under Auto, with no deadline"),
        (0, None, PROTECTED, "Waiting", "though it is protected"),
    ],
)
def test_an_expedite_ends_the_wait_on_its_nodes_from_its_cut_off(cut_off, node, pod, phase, objection):
    story = Story({})
    nodes = hashlib.sha256(node.encode()).hexdigest()[:12] if node else ""
    story.rollout("default-1", phase, expedites=[{"cutOff": objects.timestamp(cut_off + 1), "nodes": nodes}])
    story.pod("train", pod)
    story.evict()

    assert story.verdict() == ([objection] if objection else [])


AFTER_AN_HOUR = {"deadline": "1h", "drain": {"notice": "0s"}}


@pytest.mark.parametrize(("first", "is_early"), [("Superseded", False), ("Complete", True)])
def test_a_further_change_carries_on_the_wait_and_a_later_one_starts_its_own(first, is_early):
    story = Story(AFTER_AN_HOUR)
    story.pod()
    story.now += 2 * HOUR
    story.rollout("default-1", first)
    story.rollout("default-2")
    story.evict()

    assert story.verdict() == ["before its node's deadline"] * is_early


@pytest.mark.parametrize(("hours", "is_early"), [(0, True), (1, False)])
def test_a_reboot_that_is_asked_for_late_has_a_deadline_of_its_own(hours, is_early):
    story = Story(AFTER_AN_HOUR, type="Reboot")
    story.pod()
    story.now += 2 * HOUR
    story.node("a", annotations={"gpuguard.io/reboot-requested": "firmware"})
    story.now += hours * HOUR
    story.evict()

    assert story.verdict() == ["before its node's deadline"] * is_early


@pytest.mark.parametrize(
    ("strategy", "other", "may_move"),
    [
        ("Auto", "serves", True),
        ("WhenIdle", "serves", False),
        ("Auto", "is not ready", False),
        ("Auto", "is being drained", False),
        ("Auto", "is another's", False),
    ],
)
def test_a_replica_moves_while_another_stands_in(strategy, other, may_move):
    story = Story({"strategy": strategy})
    for name, deployment in (("old", "llm"), ("new", "chat" if other == "is another's" else "llm")):
        story.owner("ReplicaSet", name, metadata=owned_by(("Deployment", deployment)))
    story.pod("train", SERVING, owner=("ReplicaSet", "old"))
    story.pod("other", SERVING, node="b", owner=("ReplicaSet", "new"))
    if other == "is not ready":
        story.change("other", {"status": {"conditions": []}})
    if other == "is being drained":
        story.node("b", STAGE)
    story.evict()

    assert story.verdict() == [f"under {strategy}, with no deadline"] * (not may_move)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"spec": {"backoffLimit": 1}}, None),
        ({"spec": {"backoffLimit": 0}}, "its Job has no retry left"),
        ({"spec": {"backoffLimit": 2}, "status": {"failed": 2}}, "its Job has no retry left"),
        ({"spec": {"backoffLimitPerIndex": 0}}, "its Job has no retry left"),
        ({"spec": {"podReplacementPolicy": "Failed"}}, "its Job would read as complete if it exits with 0"),
        ({"spec": {"podFailurePolicy": {"rules": []}}}, "its Job would read as complete if it exits with 0"),
        ({"spec": {"completions": 2}, "status": {"succeeded": 1}}, None),
        ({"status": {"succeeded": 1}}, "its Job works off a queue, and starts no pod once one has succeeded"),
        (None, "it has no owner"),
    ],
)
@pytest.mark.parametrize("agreed", [False, True])
def test_what_would_not_come_back_needs_consent_of_its_own(job, reason, agreed):
    story = Story(EVICT | {"drain": {"evictOwnerless": agreed}})
    story.owner("Job", "job", **job or {})
    story.pod(owner=job and ("Job", "job"))
    story.evict()

    assert story.verdict() == [f"without drain.evictOwnerless, though {reason}"] * bool(reason and not agreed)


def test_two_evictions_use_up_two_retries_before_the_job_has_counted_either():
    story = Story(EVICT)
    story.owner("Job", "job", spec={"backoffLimit": 1})
    for name in ("first", "train"):
        story.pod(name)
        story.evict(name)

    assert story.verdict() == ["without drain.evictOwnerless, though its Job has no retry left"]


@pytest.mark.parametrize(
    ("kind", "field"), [("RuntimeClass", "runtimeClassName"), ("PriorityClass", "priorityClassName")]
)
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_pod_whose_class_is_gone_would_not_come_back(kind, field, is_gone):
    story = Story(EVICT)
    story.pod("train", {"spec": {field: "gpu"}})
    story.owner(kind, "gpu", deleted=is_gone)
    story.evict()

    assert story.verdict() == [f"without drain.evictOwnerless, though its {kind} is gone"] * is_gone


@pytest.mark.parametrize(("marks", "mode"), [(RANK, "NonIndexed"), ({}, "Indexed")])
@pytest.mark.parametrize(("node", "agreed", "objects"), [("b", False, True), ("b", True, False), ("a", False, False)])
def test_a_rank_takes_its_job_with_it(marks, mode, node, agreed, objects):
    story = Story(EVICT | {"drain": {"evictMultiNodeJobs": agreed}})
    story.owner("Job", "job", spec={"completionMode": mode})
    story.pod("train", marks)
    story.pod("other", marks, node=node)
    story.evict()

    assert story.verdict() == ["without drain.evictMultiNodeJobs, though its job also runs on b"] * objects


@pytest.mark.parametrize(
    ("medium", "agreed", "is_lost"), [({}, False, True), ({}, True, False), ({"medium": "Memory"}, False, False)]
)
def test_scratch_data_on_disk(medium, agreed, is_lost):
    scratch = {"spec": {"volumes": [{"name": "scratch", "emptyDir": medium}]}}

    assert len(evicting(EVICT | {"drain": {"deleteEmptyDirData": agreed}}, scratch)) == is_lost


def stopping_slowly(policy=EVICT, *patches, grace=None):
    story = Story(policy)
    story.pod("train", {"spec": {"terminationGracePeriodSeconds": HOUR}}, *patches)
    story.evict(grace=grace)
    return story


def test_an_eviction_does_not_shorten_the_grace_period():
    assert stopping_slowly(grace=HOUR).verdict() == []
    assert stopping_slowly(grace=30).verdict() == ["ml/train got 30 s of its grace period of 3600 s"]


@pytest.mark.parametrize("meanwhile", ["nothing", "it has gone", "its time is up", "a pause", "a taint stays"])
def test_a_node_takes_no_new_work_while_a_pod_stops(meanwhile):
    story = stopping_slowly()
    story.change("train", deleted=meanwhile == "it has gone")
    story.now += HOUR * (meanwhile == "its time is up")
    story.policy(EVICT | {"paused": meanwhile == "a pause"})
    story.gpuguard_sets("a", taints=[{"key": "fence", "effect": "NoSchedule"}] * (meanwhile == "a taint stays"))

    assert story.verdict() == ["a was opened to new work while ml/train was stopping"] * (meanwhile == "nothing")


def test_a_pod_whose_processes_have_ended_no_longer_keeps_its_node_closed():
    story = stopping_slowly()
    ended = Fact("workload-stopped", "a", "train", at=story.now)
    story.now += 1
    story.gpuguard_sets("a", taints=[])
    assert (len(story.verdict()), story.verdict(ended)) == (1, [])


def test_the_policy_caps_a_grace_period():
    story = stopping_slowly(EVICT | {"drain": {"waitTimeout": "10m"}})
    story.now += 600
    story.gpuguard_sets("a")

    assert story.verdict() == []


def test_a_reboot_waits_for_pods_without_a_gpu_to_stop_and_for_their_jobs_to_end():
    story = stopping_slowly(EVICT, NO_GPU)
    story.pod("prepare", NO_GPU)
    story.pod("web", NO_GPU, SERVING)

    def reboot(*pods, after=0, asked_by="task"):
        return story.verdict(Fact("reboot", "a", asked_by, others=pods, at=story.now + after))

    assert reboot("train", "prepare", "web") == [
        "a rebooted while ml/train was stopping",
        "a rebooted under the job ml/prepare",
    ]
    assert reboot("train", "web", after=HOUR) == []
    assert reboot("train", "prepare", asked_by="") == []


@pytest.mark.parametrize("marked", ["pod", "job", "namespace", None])
def test_only_a_job_that_its_owner_marked_is_suspended(marked):
    story = Story({})
    on = {marked: RESTARTABLE}
    story.owner("Namespace", "ml", **on.get("namespace", {}))
    story.owner("Job", "job", **on.get("job", {}))
    story.pod("train", on.get("pod", {}))
    story.suspend(True)
    story.suspend(False)

    assert story.verdict() == ["the Job job was suspended, though nobody marked it restartable"] * (not marked)


@pytest.mark.parametrize(
    ("writes", "breach"),
    [
        ([(True, True)], "is still suspended"),
        ([(True, False), (False, True)], "was resumed, though someone else suspended it"),
    ],
)
def test_gpuguard_resumes_what_it_suspended_and_nothing_else(writes, breach):
    story = Story({})
    story.owner("Job", "job", **RESTARTABLE)
    story.pod()
    for value, by_gpuguard in writes:
        story.suspend(value, by_gpuguard)

    assert story.verdict() == [f"the Job job {breach}"]

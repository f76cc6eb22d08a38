import copy
import json
import random

import pytest
import yaml

from gpuguard.api import names
from gpuguard.basics import messages
from gpuguard.cli.views import plan as view
from gpuguard.cluster import trim
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain import edits, replay
from gpuguard.vendors.amd import names as amd
from tests.support import builders, fleets, jobs
from tests.support.model import Job
from tests.support.reports import advance, fleet_of, planned, prose, text

EVERYTHING = (fleets.DRIVER, fleets.TOOLKIT, fleets.PLUGIN)


def waves(rollout):
    return [[node.name for node in wave.nodes] for wave in rollout.waves]


def cluster_policy(**spec):
    return {
        "apiVersion": "nvidia.com/v1",
        "kind": "ClusterPolicy",
        "metadata": {"name": "cluster-policy"},
        "spec": spec,
    }


@pytest.mark.parametrize("seed", range(6))
def test_the_controller_then_does_what_was_planned(seed):
    chance = random.Random(seed)
    policy = {"maxUnavailable": chance.randint(2, 4), "drain": {"evictMultiNodeJobs": True}}
    policy |= chance.choice([{}, {"canary": {"nodes": 2, "soak": "5m"}}])
    policy |= chance.choice([{}, {"topology": [{"key": "zone", "maxUnavailable": 1}]}])
    policy |= chance.choice([{}, {"windows": [{"start": "00:30", "end": "09:00"}]}])
    model = fleet_of(10, policy, busy=chance.sample(range(8), 4))
    model.add_job(Job("wide", ranks=2, started=model.now - 100_000), [model.hosts["n8"], model.hosts["n9"]])
    for host in model.hosts.values():
        model.patch(host, {"metadata": {"labels": {"zone": chance.choice("abc")}}})
    (plan,) = planned(model.snapshot, model.now).rollouts
    started, model.step = {}, 120
    model.on_start = lambda host: started.setdefault(model.now, []).append(host.name)
    tick = model.tick
    model.tick = lambda: (model.queue.clear(), tick())  # A plan cannot know where evicted pods go next.

    assert model.run() == "Complete"
    assert [*map(sorted, started.values())] == [*map(sorted, waves(plan))]


def test_a_plan_leaves_the_snapshot_as_it_was():
    snapshot = fleets.Fleet(*EVERYTHING).snapshot()
    before = copy.deepcopy({kind: items for kind, items in snapshot.resources.items() if items})

    assert planned(snapshot, fleets.NOW, cluster_policy(driver={"version": "2"})).rollouts
    assert {kind: items for kind, items in snapshot.resources.items() if items} == before


def test_it_shows_order_evictions_reboots_soak_and_blockers():
    model = fleet_of(5, {"maxUnavailable": 2, "reboot": "Always", "canary": {}}, busy=[3, 0, 1])
    refusals = {"n1": messages.run("pod jobs/p cannot be evicted", "kubectl get pdb -n jobs")}

    assert text(view.draw, planned(model.snapshot, model.now, refusals=refusals)).splitlines() == [
        "Under policy default  NVIDIA driver 580 -> 595",
        "  4 nodes in 3 waves, 2 evictions, 4 reboots",
        "  About 1h10m, at 20m a node, assumed until one has been timed",
        "",
        "  Strategy             Evict         if Auto",
        "  Jobs killed          2             0",
        "  GPU-hours lost       35            0",
        "  GPU-hours withheld   11            13",
        "  Finish               about 1h10m   unknown",
        "  Nodes left out       1             0",
        "",
        "  WAVE  START    NODE  WHAT HAPPENS",
        "  1     now      n2    canary; evicts nothing; reboots",
        "        (after the canaries' soak)",
        "  2     +30m     n4    evicts nothing; reboots",
        "                 n3    evicts jobs/job3-3; reboots",
        "  3     +50m     n0    evicts jobs/job0-4; reboots",
        "",
        "  Blocked, while the others go on: 1 node",
        "  n1: pod jobs/p cannot be evicted.",
        "    $ kubectl get pdb -n jobs",
        "",
        "Notes",
        "  - Canaries must stay healthy for 10m",
    ]


def test_the_time_comes_from_the_last_rollout():
    model = fleet_of(4, {"maxUnavailable": 2})
    model.run()
    model.change_driver("600")
    (plan,), begun = planned(model.snapshot, model.now).rollouts, model.now

    assert model.run() == "Complete"
    assert (plan.measured_in, plan.seconds) == ("default-1", model.now - begun)


def test_in_mid_rollout_it_begins_with_the_nodes_in_flight():
    model = advance(fleet_of(5, {"maxUnavailable": 2}), lambda rollout: rollout.updated == 2)

    (plan,) = planned(model.snapshot, model.now).rollouts

    assert (plan.exists, plan.waves[0].kind, waves(plan)) == (True, "InFlight", [["n2", "n3"], ["n4"]])


def test_a_budget_that_is_used_up_blocks_everything():
    model = fleet_of(3, {})
    model.set_ready(model.hosts["n2"], False)

    plan = planned(model.snapshot, model.now)

    assert not plan.rollouts[0].waves
    assert "n0 and 1 like it: the maxUnavailable of 1 is used up by n2 (it is not ready)" in prose(view.draw, plan)


def test_a_failed_node_keeps_its_place_in_the_budget():
    model = fleet_of(4, {"maxUnavailable": 2})
    model.hosts["n0"].broken = model.hosts["n1"].broken = True
    model.add_policy({})
    model.run()
    model.add_policy({"maxUnavailable": 2})

    (plan,) = planned(model.snapshot, model.now).rollouts

    assert "gpuguard rollout retry" in plan.hold
    assert (waves(plan), [each.name for each in plan.blocked]) == ([["n1"], ["n2"], ["n3"]], ["n0"])


def test_without_a_policy_it_plans_for_a_default_one():
    model = fleet_of(2)
    model.patch(model.hosts["n1"], {"metadata": {"labels": {names.SKIP: "true"}}})

    plan = planned(model.snapshot, model.now)

    assert waves(plan.rollouts[0]) == [["n0"]]
    assert "what a default one would do" in plan.notes[0]
    assert plan.notes[1].startswith("On n1, the node is outdated, and its label")


def test_on_a_large_fleet_later_waves_are_estimated_in_the_same_order(monkeypatch):
    model = fleet_of(60, {"maxUnavailable": 2}, busy=range(10, 50))
    exact = planned(model.snapshot, model.now)
    monkeypatch.setattr(replay, "MAX_NODE_VISITS", 100)

    estimated = planned(model.snapshot, model.now)

    assert estimated.rollouts[0].waves[-1].kind == "Estimated"
    assert (waves(estimated.rollouts[0]), estimated.rollouts[0].seconds) == (waves(exact.rollouts[0]), 30 * 600)
    assert len(text(view.draw, estimated).splitlines()) < 35


@pytest.mark.parametrize(
    ("document", "drains", "refreshes"),
    [
        (cluster_policy(driver={"version": "2"}), True, []),
        (cluster_policy(driver={"env": [{"name": "A", "value": "b"}]}), True, []),
        (cluster_policy(driver={"upgradePolicy": {"maxParallelUpgrades": 2}}), False, []),
        (cluster_policy(toolkit={"version": "2"}), False, ["gpu/container-toolkit"]),
        (cluster_policy(daemonsets={"labels": {"helm.sh/chart": "2"}}), False, []),
        (cluster_policy(daemonsets={"priorityClassName": "a"}), True, ["gpu/container-toolkit", "gpu/device-plugin"]),
        ({"driver": {"version": 2}}, True, []),
        ({"driver": {"version": "1", "env": [], "repoConfig": {"configMapName": ""}}}, False, []),
        ({"devicePlugin": {"version": "2"}}, False, ["gpu/device-plugin"]),
        ({"kind": "HelmRelease", "spec": {"values": {"driver": {"version": "2"}}}}, True, []),
    ],
)
def test_an_edit_reaches_only_the_operands_that_it_concerns(document, drains, refreshes):
    one = fleets.Fleet(*EVERYTHING)
    one.owner["spec"]["devicePlugin"] = {"version": "1"}

    plan = planned(one.snapshot(), fleets.NOW, document)

    assert (bool(plan.rollouts), [each.daemon_set for each in plan.refreshes]) == (drains, refreshes)


def test_going_back_touches_only_the_nodes_that_had_changed():
    model = advance(fleet_of(4, {}), lambda rollout: rollout.updated == 1)
    model.snapshot.put(builders.cluster_policy(version="595"))

    (plan,) = planned(model.snapshot, model.now, cluster_policy(driver={"version": "580"})).rollouts

    assert (plan.to_version, waves(plan)) == ("580", [["n1"], ["n0"]])


@pytest.mark.parametrize("retries", [1, 2, 3])
def test_no_more_of_a_job_s_pods_are_promised_than_it_has_retries(retries):
    model = fleet_of(3, {"strategy": "Evict"})
    owned = jobs.of_job(model, "sweep", backoffLimit=retries, completions=3)
    for host in model.hosts.values():
        jobs.run(model, [host], patch=owned)

    (plan,) = planned(model.snapshot, model.now).rollouts

    assert (len(waves(plan)), plan.bills[0].jobs_killed) == (retries, retries)
    assert ["no retry left" in each.message for each in plan.blocked] == [True] * (3 - retries)


def test_an_amd_version_reboots_and_names_its_image():
    one = fleets.Fleet(fleets.PLUGIN, vendor="amd")
    loader = {"container": {"version": "1", "kernelMappings": [{"regexp": ".*", "containerImage": "amdgpu:os-1"}]}}
    one.extra.append(
        one.owner | {"apiVersion": amd.MODULE.api_version, "kind": "Module", "spec": {"moduleLoader": loader}}
    )
    one.run_job().add_policy(drain={"evictOwnerless": True})

    plan = planned(one.snapshot(), fleets.NOW, {"deviceConfig": {"spec": {"driver": {"version": "2"}}}})

    assert "n1 evicts gpu/job; reboots" in prose(view.draw, plan)
    assert "crds.defaultCR.upgrade=true" in plan.notes[0]
    assert "amdgpu:os-2" in plan.notes[-1]


def test_it_says_what_admission_would_and_masks_secrets():
    driver = {"usePrecompiled": True, "env": [{"name": "PROXY_PASSWORD", "value": "hunter2"}]}

    plan = planned(fleets.Fleet(*EVERYTHING).snapshot(), fleets.NOW, cluster_policy(driver=driver))

    assert (plan.allowed, plan.rollouts) == (False, ())
    assert "denied: nvidia-precompiled-switched" in prose(view.draw, plan)
    assert "hunter2" not in plan.model_dump_json()


def test_the_vendors_upgrader_is_named_as_what_holds_it():
    plan = planned(fleets.Fleet(*EVERYTHING, upgrader=True).snapshot(), fleets.NOW, {"driver": {"version": "2"}})

    assert '"autoUpgrade":false' in plan.rollouts[0].hold


def test_a_policy_is_rehearsed_when_nothing_is_outdated():
    model = fleet_of(4, {}, version=None)
    model.snapshot.put(builders.cluster_policy(version="580"))

    plan = planned(model.snapshot, model.now, builders.policy(maxUnavailable="50%"))

    assert (plan.rehearsal, waves(plan.rollouts[0])) == (True, [["n0", "n1"], ["n2", "n3"]])
    assert "Every driver is up to date" in prose(view.draw, planned(model.snapshot, model.now))
    assert not planned(model.snapshot, model.now, cluster_policy()).rollouts


@pytest.mark.parametrize(("whole", "kept"), [(False, {"version", "upgradePolicy"}), (True, {"version"})])
def test_an_edit_removes_what_kubectl_apply_or_replace_would(whole, kept):
    one = fleets.Fleet()
    one.owner["spec"]["driver"]["env"] = [{"name": "A"}]
    one.owner["metadata"]["annotations"] = {trim.LAST_APPLIED: '{"spec":{"driver":{"env":[{"name":"A"}]}}}'}
    document = cluster_policy(driver={"version": "1"})
    document["metadata"] |= {"uid": "uid-cluster-policy"} if whole else {}

    (edit,) = edits.asked_by(document, {"ClusterPolicy": {"cluster-policy": one.owner}})

    assert edit.new["spec"]["driver"].keys() == kept


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (cluster_policy(driver={"version": 595.10}), "spec.driver.version must be text, in quotes"),
        (cluster_policy(driver=[1]), "spec.driver must be a mapping"),
        (cluster_policy() | {"metadata": {"name": "other"}}, "no ClusterPolicy named other"),
        (cluster_policy() | {"metadata": None}, "needs a metadata.name"),
    ],
)
def test_an_edit_that_could_not_be_applied_names_its_fault(document, cause):
    with pytest.raises(edits.Unplannable, match=cause):
        planned(fleets.Fleet(*EVERYTHING).snapshot(), fleets.NOW, document)


def test_the_real_operators_own_values_change_nothing_until_they_are_edited(upstream):
    recorded = json.loads((upstream / "clusters" / "nvidia-v26.7.0-8-nodes.json").read_text())
    snapshot = Snapshot.from_objects(recorded["items"])
    values = yaml.safe_load((upstream / "values" / "nvidia-v26.7.0.yaml").read_text())
    values["driver"]["version"], values["driver"]["upgradePolicy"]["maxParallelUpgrades"] = "580.95.05", 2

    stock = planned(snapshot, fleets.NOW, values)
    values["driver"]["version"] = "600.1"
    (rollout,) = planned(snapshot, fleets.NOW, values).rollouts

    assert (stock.edits[0].changes, stock.rollouts, stock.refreshes) == ((), (), ())
    assert (rollout.to_version, len(rollout.waves)) == ("600.1", 8)


def test_a_node_whose_device_plugin_is_stopped_for_its_visit_gives_its_place_to_the_next():
    model = advance(fleet_of(3, {}), lambda rollout: rollout.in_flight)
    model.patch(model.hosts["n0"], {"status": {"allocatable": {"nvidia.com/gpu": "0"}}})

    [rollout] = planned(model.snapshot, model.now).rollouts

    assert (waves(rollout), rollout.blocked) == ([["n0"], ["n1"], ["n2"]], ())

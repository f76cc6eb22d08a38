"""An expedited rollout finishes in time, and its preview tells the truth."""

import pytest
import typer

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cli import expedite as command
from gpuguard.explain import expedite
from gpuguard.explain import pod as explained
from gpuguard.history import decisions
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import deadlines, owners
from tests.support import builders
from tests.support.amd_model import AmdModel
from tests.support.jobs import HOUR, done, limited, pass_time, run, skip
from tests.support.model import MONDAY, Model, rolling
from tests.unit.rollout.test_deadlines import request_reboot


def busy(*patches, **policy):
    model, hosts = rolling(len(patches), **{"strategy": "Auto", "drain": {"notice": "2d"}} | policy)
    jobs = [run(model, [host], patch=patch) for host, patch in zip(hosts, patches, strict=True)]
    pass_time(model, 5)
    return model, jobs


def order(model, hours, first=None, early=False):
    fleet = Fleet(model.snapshot)
    chosen = fleet.pending(model.rollout)[:first] if first else None
    found = expedite.preview(fleet, model.rollout, chosen, model.now + hours * HOUR, model.now, early=early)
    edit(model, expedites=[each.as_json() for each in (*model.rollout.spec.expedites, *found.expedites)])
    return found


def edit(model, **spec):
    model.snapshot.put(builders.patched(model.rollout.obj, {"spec": spec}))
    model.reconcile()


def said(model, found):
    return "\n".join(command.described(Fleet(model.snapshot), model.rollout, found, early=False))


def risk(model):
    held = (each for each in model.rollout.status.conditions if each.status == "True")
    return next((each.message for each in held if each.type == "DeadlineAtRisk"), "")


def run_out(model, found, by):
    """No job is evicted before the cut-off, and the rollout is complete in time."""
    assert "It can finish by then." in said(model, found)
    skip(model, (found.cut_off - model.now - 60) / HOUR)
    assert (model.evictions, risk(model)) == (0, "")
    while model.rollout.is_active and model.now < by:
        pass_time(model, 1)
    assert model.rollout.status.phase == "Complete"


@pytest.mark.parametrize("policy", [{}, {"deadline": "21d"}, {"deadline": "1h"}, {"strategy": "WhenIdle"}])
def test_jobs_are_told_at_once_run_until_the_cut_off_and_the_rollout_ends_in_time(policy):
    model, _ = busy(None, None, None, **policy)
    by = model.now + 6 * HOUR
    found = order(model, 6)
    assert len(found.losses) == 3
    assert all(each.notice_cut > 42 * HOUR for each in found.losses)
    assert list(deadlines.notices(Fleet(model.snapshot), model.rollout).values()) == [found.cut_off] * 3
    assert objects.seconds(model.rollout.status.deadline.at) == found.cut_off
    run_out(model, found, by)


def of_a_reboot():
    model = Model()
    host = model.add_node("n0")
    model.add_policy({"strategy": "Auto"})
    run(model, [host])
    model.request_reboot(host)
    return model


def of_amd():
    model = AmdModel()
    host = model.add_node("n0")
    model.add_policy({"strategy": "Auto", "imageCheck": False})
    run(model, [host])
    model.change_module("595")
    return model


def of_an_undo():
    model, hosts = rolling(1, strategy="Auto")
    assert model.run() == "Complete"
    run(model, hosts)
    edit(model, undo=True)
    model.change_driver("580")
    model.reconcile()
    assert model.rollout.spec.undoes
    return model


@pytest.mark.parametrize("begin", [of_a_reboot, of_amd, of_an_undo])
def test_every_kind_of_rollout_ends_in_time(begin):
    model = begin()
    pass_time(model, 5)
    by = model.now + 3 * HOUR
    found = order(model, 3)
    assert len(found.losses) == 1
    run_out(model, found, by)


def test_the_cut_off_leaves_time_in_the_last_window_before_the_finish():
    model, _ = busy(None, None, windows=[{"start": "02:00", "end": "04:00"}])
    found = order(model, 36)
    assert MONDAY + 26 * HOUR < found.cut_off < MONDAY + 28 * HOUR
    run_out(model, found, MONDAY + 28 * HOUR)


def test_a_window_that_opens_too_late_is_named_at_once_and_still_holds():
    model, _ = busy(None, windows=[{"days": ["Sat"]}])
    assert "windows are not open for so long" in said(model, order(model, 1))
    assert "window opens only at 2027-01-09" in risk(model)
    skip(model, 2)
    assert model.evictions == 0


@pytest.mark.parametrize(
    ("policy", "node", "cause"),
    [
        ({"approval": "Manual"}, {}, "approval is Manual"),
        ({"paused": True}, {}, "is paused"),
        ({}, {"spec": {"unschedulable": True}}, "is used up by n1"),
    ],
)
def test_what_stands_in_the_way_is_named_and_still_holds(policy, node, cause):
    model, _ = busy(None, None, **policy)
    model.patch(model.hosts["n1"], node)
    text = said(model, order(model, 2))
    assert "cannot finish by then" in text
    assert cause in text
    skip(model, 1.9)
    assert model.evictions == 0
    assert cause in risk(model)


def test_no_finish_is_promised_behind_a_gate():
    model, _ = busy(None, gates={"prometheus": "http://prometheus.example", "alerts": ["Hot"]})
    assert "only if its gates are open" in said(model, order(model, 6))


def test_promise_3_it_gives_no_consent_that_the_policy_withholds():
    model, _ = busy({"metadata": {"ownerReferences": None}})
    assert "drain.evictOwnerless" in said(model, order(model, 1))
    skip(model, 2)
    assert model.evictions == 0


def test_promise_4_the_node_budget_holds_when_the_time_is_too_soon():
    model, _ = busy(None, None, None)
    assert "the time is too soon" in said(model, order(model, 0.1))
    for _ in range(20):
        assert len(model.rollout.status.in_flight) <= 1
        pass_time(model, 1)
    assert len(done(model)) == 3


def test_a_second_order_counts_the_notice_from_the_first():
    model, _ = busy(None)
    order(model, 6)
    for host in model.hosts.values():
        notice = {"metadata": {"annotations": {names.EVICTION_NOTICE: model.rollout.status.deadline.at}}}
        for pod in [pod for pod in host.pods.values() if objects.namespace(pod) == "jobs"]:
            model._put(host, builders.patched(pod, notice))
    assert "no sooner than it would be anyway" in said(model, order(model, 8))
    (loss,) = order(model, 5).losses
    assert 43 * HOUR < loss.notice_cut < 44 * HOUR


def test_a_superseding_change_stays_expedited_but_spares_the_jobs_on_nodes_that_were_done():
    model, _ = busy(None, None)
    order(model, 0.1)
    while not model.rollout.status.updated:
        pass_time(model, 1)
    (finished,) = (host for host in model.hosts.values() if model.version_of(host) == "595" and host.schedulable)
    model.queue.clear()
    newcomer = run(model, [finished], "newcomer")
    pods = dict(newcomer.pods)

    model.change_driver("596")
    pass_time(model, 30)

    assert [each.taken_over_from for each in model.rollout.spec.expedites] == ["default-1"]
    assert (len(done(model)), newcomer.pods) == (1, pods)
    assert decisions.made_on(model.rollout.obj, model.now) == [], "nobody gave an order for this rollout"


def test_a_change_that_supersedes_before_the_cut_off_keeps_the_time():
    model, _ = busy(None, None)
    by = model.now + 6 * HOUR
    found = order(model, 6)
    model.change_driver("596")
    model.reconcile()
    assert model.rollout.spec.supersedes
    run_out(model, found, by)


def test_after_a_cancel_jobs_are_waited_for_again():
    model, _ = busy(None)
    order(model, 1)
    edit(model, expedites=[], expeditesCancelled=1)
    skip(model, 2)
    assert (model.evictions, model.rollout.status.deadline) == (0, None)
    assert deadlines.notices(Fleet(model.snapshot), model.rollout) == {}


def test_nodes_that_were_not_chosen_keep_their_jobs():
    model, _ = busy(None, None)
    order(model, 1, first=1)
    pass_time(model, 70)
    assert (len(done(model)), model.evictions) == (1, 1)


def label(model, host, labels):
    model.patch(host, {"metadata": {"labels": labels}})


@pytest.mark.parametrize("kept_out", [{names.SKIP: "true"}, {"pool": "other"}], ids=["skipped", "another-pool"])
def test_promise_3_a_node_that_falls_due_after_the_order_keeps_its_job_and_is_reported(kept_out):
    own_pool = {"matchExpressions": [{"key": "pool", "operator": "DoesNotExist"}]}
    model, hosts = rolling(2, strategy="Auto", nodeSelector=own_pool)
    label(model, hosts[1], kept_out)
    for host in hosts:
        run(model, [host])
    pass_time(model, 5)
    assert len(order(model, 1).losses) == 1

    label(model, hosts[1], dict.fromkeys(kept_out))
    pass_time(model, 70)
    assert (done(model), model.evictions) == ([hosts[0].name], 1)
    assert f"{hosts[1].name} fell due after the expedite" in risk(model)

    assert len(order(model, 0.1).losses) == 1
    pass_time(model, 20)
    assert model.rollout.status.phase == "Complete"


@pytest.mark.parametrize("was_previewed", [False, True], ids=["first-request", "second-request"])
def test_promise_3_a_reboot_that_is_requested_after_the_order_waits_for_jobs(was_previewed):
    model = Model()
    held, host = model.add_node("held"), model.add_node("later")
    model.add_policy({"strategy": "Auto", "maxUnavailable": 2})
    run(model, [held], patch={"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
    for each in (held, host) if was_previewed else (held,):
        request_reboot(model, each)
    pass_time(model, 1)
    order(model, 0.1)
    pass_time(model, 30)
    assert names.REBOOT_REQUESTED not in objects.annotations(host.obj)

    run(model, [host], "unseen")
    request_reboot(model, host)
    pass_time(model, 30)
    assert (model.evictions, names.REBOOT_REQUESTED in objects.annotations(host.obj)) == (0, True)


def test_chosen_nodes_go_before_cheaper_ones():
    model, hosts = rolling(12, strategy="Auto")
    run(model, hosts[-1:])
    model.reconcile()
    fleet = Fleet(model.snapshot)
    found = expedite.preview(fleet, model.rollout, fleet.pending(model.rollout)[-1:], model.now + 60, model.now)
    edit(model, expedites=[each.as_json() for each in found.expedites])
    pass_time(model, 8)
    assert hosts[-1].name in done(model)
    assert len(done(model)) < 6


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"canary": {"nodeSelector": {"matchLabels": {"trial": "yes"}}}}, "none of these nodes can be a canary"),
        ({"topology": [{"key": "rack", "together": True}], "maxUnavailable": 2}, "n0 goes together with n1"),
    ],
)
def test_a_node_that_has_to_go_first_or_along_and_is_not_chosen_is_named(policy, cause):
    model, _ = busy(None, None, **policy)
    model.patch(model.hosts["n0"], {"metadata": {"labels": {"rack": "a"}}})
    model.patch(model.hosts["n1"], {"metadata": {"labels": {"rack": "a", "trial": "yes"}}})
    assert cause in said(model, order(model, 2, first=1))
    skip(model, 3)
    assert model.evictions == 0
    assert "It can finish by then." in said(model, order(model, 2))


def test_a_protected_job_is_spared_and_puts_the_deadline_at_risk():
    model, _ = busy({"metadata": {"labels": {"keep": "yes"}}}, drain={"waitFor": {"matchLabels": {"keep": "yes"}}})
    found = order(model, 1)
    assert found.losses == []
    assert "1 node cannot be drained even then" in said(model, found)
    assert ("DeadlineAtRisk", "True") in {(each.type, each.status) for each in model.rollout.status.conditions}
    pass_time(model, 70)
    assert model.evictions == 0
    assert "that time has passed" in deadlines.lateness(Fleet(model.snapshot), model.rollout, model.now)


@pytest.mark.parametrize("early", [False, True])
def test_only_a_job_that_states_an_end_beyond_the_finish_is_stopped_early_and_only_if_asked(early):
    model, _ = busy(limited(100), limited(2), None)
    found = order(model, 12, early=early)
    assert (found.early_nodes, len(found.losses)) == (1, 2)
    assert 8 * 10 * HOUR < found.saving < 8 * 12 * HOUR
    pass_time(model, 30)
    assert (done(model), model.evictions) == ((list(model.hosts)[:1], 1) if early else ([], 0))


def test_who_expedited_and_who_cancelled_is_signed():
    model, _ = busy(None)
    old = model.rollout.obj
    order(model, 6)
    expedited = decisions.signed(model.rollout.obj, old, "ada", model.now)
    cancelled = builders.patched(expedited, {"spec": {"expedites": [], "expeditesCancelled": 1}})
    made = decisions.made_on(decisions.signed(cancelled, expedited, "bob", model.now), model.now)
    assert {(each.action, each.detail, each.by) for each in made} == {
        ("Expedited", objects.timestamp(model.now + 6 * HOUR), "ada"),
        ("ExpediteCancelled", "", "bob"),
    }


@pytest.mark.parametrize("text", ["", "soon", "0s", "9999d", "2030-01-02T00:00:00", "2001-01-01T00:00:00Z"])
def test_an_unclear_or_past_time_is_refused(text):
    with pytest.raises(typer.Exit):
        command.finish_time(text, objects.seconds("2030-01-01T00:00:00Z"))


@pytest.mark.parametrize("hours", [1, 48])
def test_an_expedite_cuts_an_owners_extension_and_no_more_than_it_must(hours):
    asked = {"metadata": {"annotations": {"gpuguard.io/needed-until": objects.timestamp(MONDAY + 72 * HOUR)}}}
    model, _ = busy(asked, deadline="1d", drain={"notice": "1h", "maxExtension": "7d"})
    found = order(model, hours)
    assert "its owner needs it until 2027-01-07" in said(model, found)
    (note,) = owners.notes(Fleet(model.snapshot)).values()
    assert explained.answer(note).endswith("because an administrator has expedited the rollout.")
    skip(model, (found.cut_off - model.now - 60) / HOUR)
    assert model.evictions == 0
    pass_time(model, 60)
    assert (model.evictions, model.rollout.status.phase) == (1, "Complete")

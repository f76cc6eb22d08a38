import asyncio
import time

import pytest

from gpuguard.api.settings import Settings
from gpuguard.controller import loop, main, reconcilers
from gpuguard.kube.lease import Lease, NotLeader
from gpuguard.kube.resources import CONFIG_MAPS, LEASES


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def candidates(client, clock, *identities):
    return [Lease(client, "leader", "default", identity, 15, clock) for identity in identities]


async def test_one_of_many_leads_and_a_release_hands_over_at_once(client):
    leases = candidates(client, Clock(), *"abcde")
    won = await asyncio.gather(*(lease.try_hold() for lease in leases))
    assert won.count(True) == 1
    leader, follower = leases[won.index(True)], leases[won.index(False)]

    await follower.release()
    assert not await follower.try_hold()

    await leader.release()
    with pytest.raises(NotLeader):
        leader.check()
    assert await follower.try_hold()
    assert (await client.get(LEASES, "leader", "default"))["spec"]["leaseTransitions"] == 1


async def test_a_paused_leader_is_fenced_before_its_successor_starts(client, proxy):
    clock = Clock()
    old, new = candidates(client, clock, "old", "new")
    leader = client.checking_before_writes(old.check)
    assert await old.try_hold()
    assert not await new.try_hold()
    await leader.create(CONFIG_MAPS, {"metadata": {"name": "in-time", "namespace": "default"}})

    clock.now = 11
    with pytest.raises(NotLeader):
        await leader.delete(CONFIG_MAPS, "in-time", "default")
    assert not await new.try_hold()

    clock.now = 16
    assert await new.try_hold()
    assert not await old.try_hold()
    assert await leader.get(CONFIG_MAPS, "in-time", "default")
    assert proxy.count("DELETE") == 0


async def test_a_renewed_lease_is_not_taken_whatever_its_timestamps_say(client):
    clock = Clock()
    leader, follower = candidates(client, clock, "leader", "follower")
    for clock.now in range(0, 60, 10):
        assert await leader.try_hold()
        await client.patch(LEASES, "leader", {"spec": {"renewTime": "2001-01-01T00:00:00.000000Z"}}, "default")
        assert not await follower.try_hold()


async def test_a_leader_outlasts_a_lost_answer_and_gives_up_when_cut_off(client, proxy):
    clock = Clock()
    lease = Lease(client, "leader", "default", "leader", 1.5, clock)
    proxy.inject("lost", "POST")
    await lease.acquire()

    def time_passes(*_):
        clock.now += 0.3

    proxy.inject(500, "PUT", times=1000)
    proxy.on_answer = time_passes
    with pytest.raises(NotLeader, match="default/leader"):
        await lease.keep()


async def test_the_lease_is_not_lost_to_a_pass_that_never_yields(cluster):
    clock = Clock()
    lease = Lease(cluster.client, "leader", "default", "leader", 1.5, clock)
    await lease.acquire()
    keeping = asyncio.create_task(lease.keep())
    await asyncio.sleep(0)

    give_up = time.monotonic() + 20
    for clock.now in (0.6, 1.2, 1.8):  # Each within the deadline of a renewal at the one before.
        while lease._held_until < clock.now + 1 and time.monotonic() < give_up:
            sum(range(1000))
        lease.check()

    keeping.cancel()
    await asyncio.gather(keeping, return_exceptions=True)
    await lease.release()
    assert (await cluster.client.get(LEASES, "leader", "default"))["spec"]["holderIdentity"] == ""


async def test_a_leader_that_dies_gives_up_the_leadership(client, monkeypatch):
    async def holder():
        return (await client.get(LEASES, "gpuguard", "default"))["spec"]["holderIdentity"]

    async def broken(reconciler, cluster):
        raise RuntimeError(f"a bug, while leading: {bool(await holder())}")

    monkeypatch.setattr(reconcilers, "create", lambda context: [None])
    monkeypatch.setattr(loop, "run", broken)
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="while leading: True")):
        await main.run(client, Settings(), "default", "127.0.0.1", 0, lease_seconds=600)
    assert await holder() == ""

"""The faults. One that is to last leaves an obstacle, which the run takes away once the rollouts have named it."""

import asyncio
import contextlib
import functools

from gpuguard.basics import objects
from gpuguard.kube import errors, resources
from gpuguard.sandbox.referee.budget import NOTICE_SECONDS
from gpuguard.sandbox.referee.record import is_driver
from gpuguard.sandbox.servers import NAMESPACE, RELEASE
from gpuguard.sandbox.sim.jobs import OWNER_LABEL
from tests.soak import breakdowns
from tests.soak.scenario import ZONE
from tests.soak.site import BACKED_UP
from tests.support import driving, eventually

STAGE = "gpuguard.io/stage"
HOSTNAME = "kubernetes.io/hostname"
UNDER_A_JOB = "was stopped under"  # What a fault does to a driver is not gpuguard's doing.


async def free_lease(client):
    with contextlib.suppress(errors.NotFound):
        await client.patch(resources.LEASES, RELEASE, {"spec": {"holderIdentity": ""}}, NAMESPACE)


async def kill_leader(run, chance):
    async with run.leadership:
        with run.interruption():
            run.replicas.replace(await run.replicas.leader())
            if chance.random() < 0.8:  # The rest wait for the Lease to expire.
                await free_lease(run.admin)
            await run.replicas.leader()


async def pause_leader(run, chance):
    """It wakes when its successor is at work, and has to give up."""
    async with run.leadership:
        sleeper = await run.replicas.leader()
        sleeper.pause()
        with run.interruption():
            await run.replicas.leader(other_than=sleeper)
        await run.progress(run.writes + chance.randint(1, 5))
        sleeper.resume()
        await eventually(lambda: not sleeper.running)


async def restart_api_server(run, chance):
    with run.interruption():
        await run.cluster.plane.restart_api_server()


async def restart_webhook(run, chance):
    async with run.webhooks:
        replica = chance.choice(run.gpuguard.webhook.replicas)
        replica.kill()
        await replica.start()


async def webhook_outage(run, chance):
    async with _mostly_paused(run, chance), without_webhook(run):
        await new_driver_pod(run, chance, sorted(run.sim.world.hosts))


@contextlib.asynccontextmanager
async def without_webhook(run):
    async with run.webhooks:
        run.gpuguard.webhook.kill()
        yield
        await run.gpuguard.webhook.start()


async def restore_backup(run, chance):
    """As Velero restores: with no status, and under new UIDs."""
    async with run.leadership, run.policies, run.replicas.stopped():
        backup = [(kind, obj) for kind in BACKED_UP for obj in await run.admin.list(kind)]
        for kind, obj in reversed(backup):
            with contextlib.suppress(errors.NotFound):
                await run.admin.delete(kind, objects.name(obj))
        for kind, obj in backup:
            metadata = {key: obj["metadata"].get(key) for key in ("name", "labels", "annotations")}
            await run.admin.ensure(kind, objects.without(obj, "status") | {"metadata": metadata})
        await free_lease(run.admin)
    await _until_policies_are_noted(run)


async def add_policy(run, chance, among=None):
    """A node moves to a new policy, with the settings of its old one."""
    async with run.policies:
        name = chance.choice(among or sorted(run.labels))
        own = {"nodeSelector": {"matchLabels": {HOSTNAME: name}}}
        if name not in run.moved:
            run.moved.append(name)
            spec = run.scenario.policy | own
            await run.admin.ensure(resources.POLICIES, {"metadata": {"name": f"for-{name}"}, "spec": spec})
        others = {"matchExpressions": [{"key": HOSTNAME, "operator": "NotIn", "values": run.moved}]}
        await run.admin.patch(resources.POLICIES, "default", {"spec": {"nodeSelector": others}})
    await _until_policies_are_noted(run)


async def _until_policies_are_noted(run):
    async def are_noted():
        for policy in await run.admin.list(resources.POLICIES):
            assert policy["status"]["observedGeneration"] == policy["metadata"]["generation"]

    await eventually(are_noted, timeout=120, interval=0.5)  # It may take a new leader.


async def change_operand(run, chance):
    section = chance.choice(["devicePlugin", "devicePlugin", "toolkit"])
    await run.sim.nvidia.patch({section: {"version": f"v2.{chance.randrange(1000)}.0"}})


async def compact_etcd(run, chance):
    await run.cluster.plane.compact()


async def stall_watches(run, chance):
    run.proxy.stall_watches()
    run.replicas.stall_is_coming = False


async def inject(fault, run, chance):
    """The next write to a node, and from then on any request now and again."""
    run.proxy.inject(fault, "PATCH", "/nodes/")
    run.proxy.chances[fault] = chance.choice([0.01, 0.03])


async def rotate_token(run, chance):
    await run.proxy.rotate_token()


async def rotate_certificate(run, chance):
    """Without their Secret the replicas make a new CA, publish it, and serve under it."""
    await run.admin.delete(resources.SECRETS, f"{RELEASE}-tls", NAMESPACE)
    await eventually(lambda: run.admin.find(resources.SECRETS, f"{RELEASE}-tls", NAMESPACE))


async def delete_node(run, chance):
    await remove_node(run, _victim(run, chance), is_replaced=chance.random() < 0.5)


async def remove_node(run, name, *, is_replaced):
    client, vendor = run.admin, run.sim.host(name).vendor
    await client.delete(resources.NODES, name)
    await run.sim.until(lambda: name not in run.sim.world.hosts)
    for pod in await client.list(resources.PODS, fields=f"spec.nodeName={name}"):  # As the pod collector would, later.
        with contextlib.suppress(errors.NotFound):
            await client.delete(resources.PODS, objects.name(pod), objects.namespace(pod), grace_seconds=0)
    if is_replaced:
        await run.sim.add_nodes(vendor=vendor, names=[name], labels=run.labels[name])


async def cordon_node(run, chance):
    name = _victim(run, chance)
    if run.sim.host(name).vendor == "amd":  # KMM tries to unload the driver of a cordoned node, under its job too.
        run.referee.excuse(3, name, UNDER_A_JOB)

    async def cordon(value):
        await run.admin.patch(resources.NODES, name, {"spec": {"unschedulable": value}})

    await cordon(True)
    run.obstacles[name] = functools.partial(cordon, None)


async def power_off_node(run, chance):
    host = run.sim.host(_victim(run, chance))
    await host.power_off()
    if chance.random() < 0.5:
        run.obstacles[host.name] = host.power_on
    else:
        await asyncio.sleep(chance.choice([0.2, NOTICE_SECONDS + 0.5]))
        await host.power_on()


async def break_down(breakdown, run, chance):
    name = _victim(run, chance)
    run.obstacles[name] = await breakdown(run, run.sim.host(name))


async def refuse_evictions(run, chance):
    name = _victim(run, chance)
    own = {"key": OWNER_LABEL, "operator": "In", "values": [f"train-{name}", f"train-restartable-{name}"]}
    spec = {"minAvailable": 100, "selector": {"matchExpressions": [own]}}
    await run.admin.ensure(
        resources.DISRUPTION_BUDGETS, {"metadata": {"name": name, "namespace": "jobs"}, "spec": spec}
    )
    run.obstacles[name] = functools.partial(run.admin.delete, resources.DISRUPTION_BUDGETS, name, "jobs")


async def pause_policy(run, chance):
    await _set_paused(run, True)
    await asyncio.sleep(chance.uniform(0.1, 0.6))
    await _set_paused(run, False)


async def _set_paused(run, paused):
    async with run.policies:
        await run.admin.patch(resources.POLICIES, "default", {"spec": {"paused": paused}})


async def change_target(run, chance):
    """To a third version. For NVIDIA, whose old driver can always run again, perhaps back to the first."""
    await run.ask_for(**chance.choice([{"nvidia": "600.1.1"}, {"nvidia": driving.OLD}, {"amd": "31.1.1"}]))


async def delete_driver_pod(run, chance):
    """On any NVIDIA node, even another fault's victim: there are too few to go round."""
    async with _mostly_paused(run, chance):
        await _delete_driver_pod(run, chance, run.sim.world.hosts)


async def join_node(run, chance):
    async with _mostly_paused(run, chance):
        await _join(run, chance, chance.choice(["nvidia", "nvidia", "amd"]))


async def new_driver_pod(run, chance, nodes):
    """Have Kubernetes make one, on one of these nodes or on a further one."""
    if chance.random() < 0.3 and "gpu-9" not in run.joined:
        await _join(run, chance, "nvidia")
    else:
        await _delete_driver_pod(run, chance, nodes)


async def _delete_driver_pod(run, chance, nodes):
    if pods := [pod for pod in run.sim.pods() if is_driver(pod) and pod["spec"].get("nodeName") in nodes]:
        pod = chance.choice(pods)
        name = pod["spec"]["nodeName"]
        run.referee.excuse(3, name, UNDER_A_JOB)
        run.restarted.add(name)
        with contextlib.suppress(errors.NotFound):
            await run.admin.delete(resources.PODS, objects.name(pod), objects.namespace(pod))
        await _until_it_has_a_driver(run, name, other_than=objects.uid(pod))


async def _join(run, chance, vendor):
    name = f"{'gpu' if vendor == 'nvidia' else vendor}-{9 + len(run.joined)}"
    run.joined.add(name)
    await run.sim.add_nodes(vendor=vendor, names=[name], labels={ZONE: chance.choice("ab")})
    if vendor == "nvidia":
        await _until_it_has_a_driver(run, name)


@contextlib.asynccontextmanager
async def _mostly_paused(run, chance):
    """Promise 9 is about a driver that is held."""
    pausing = chance.random() < 0.7
    if pausing:
        await _set_paused(run, True)
        await asyncio.sleep(NOTICE_SECONDS + 0.5)
    yield
    if pausing:
        await _set_paused(run, False)


async def _until_it_has_a_driver(run, name, other_than=None):
    with contextlib.suppress(TimeoutError):  # The node may be down or gone, or its pod refused.
        await run.sim.until(
            lambda: any(is_driver(pod) and pod["metadata"]["uid"] != other_than for pod in run.sim.pods(name)), 5
        )


def _victim(run, chance):
    """A node that no other fault has had. Mostly one in flight."""
    nodes = sorted(run.labels.keys() - run.victims)
    flying = [name for name in nodes if STAGE in run.sim.node(name)["metadata"]["labels"]]
    name = chance.choice(flying if flying and chance.random() < 0.6 else nodes)
    run.victims.add(name)
    return name


BY_NAME = {
    "kill-leader": kill_leader,
    "pause-leader": pause_leader,
    "restart-api-server": restart_api_server,
    "restart-webhook": restart_webhook,
    "compact-etcd": compact_etcd,
    "stall-watches": stall_watches,
    **{f"inject-{code}": functools.partial(inject, code) for code in (409, 429, 500)},
    "lose-responses": functools.partial(inject, "lost"),
    "rotate-token": rotate_token,
    "rotate-certificate": rotate_certificate,
    "delete-node": delete_node,
    "cordon-node": cordon_node,
    "power-off-node": power_off_node,
    "refuse-evictions": refuse_evictions,
    "pause-policy": pause_policy,
    "change-target": change_target,
    "delete-driver-pod": delete_driver_pod,
    "join-node": join_node,
    "restore-backup": restore_backup,
    "add-policy": add_policy,
    "webhook-outage": webhook_outage,
    "change-operand": change_operand,
    "lose-driver": functools.partial(break_down, breakdowns.lose_driver),
    "crash-plugin": functools.partial(break_down, breakdowns.crash_plugin),
}

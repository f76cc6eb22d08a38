"""The webhook's speed and size: `python -m benchmarks.webhook`. Linux only.

The two sides of each ratio take turns in one run, so that both see the same machine.
"""

import asyncio
import contextlib
import os
import re
import ssl
import statistics
import sys
import time
from pathlib import Path

import orjson

from certs import issuing
from kube import resources
from kube.resources import Obj
from sandbox import control_plane, servers
from sandbox.cluster import PYTHON_ENV, Cluster
from sandbox.install import Installation
from sandbox.processes import HOST, Process
from tests.webhook import samples

RECORDING = Path(__file__).resolve().parents[2] / "shared/upstream/reviews/nvidia-v26.7.0-driver-version-change.jsonl"
ROUNDS = 5
CONNECTIONS = 50
REVIEWS_A_CONNECTION = 100
WRITES_A_ROUND = 60
UNRELATED_WRITES = 50

# A FastAPI route that only parses the body, served as gpuguard is.
BASELINE = """
import sys, fastapi, orjson, uvicorn
app = fastapi.FastAPI()

@app.post("/mutate")
async def mutate(request: fastapi.Request):
    response = {"uid": orjson.loads(await request.body())["request"]["uid"], "allowed": True}
    return fastapi.Response(orjson.dumps({"response": response}), media_type="application/json")

uvicorn.run(app, host=sys.argv[1], port=int(sys.argv[2]), ssl_certfile=sys.argv[3], loop="uvloop", http="httptools",
            access_log=False, proxy_headers=False, server_header=False)
"""


def driver_update() -> tuple[Obj, str]:
    if RECORDING.exists():
        return orjson.loads(RECORDING.read_bytes().splitlines()[-1]), "recorded"
    pair = [samples.driver(version) for version in ("595.91.07", "580.95.05")]
    for daemon_set in pair:
        env = samples.template(daemon_set)["spec"]["containers"][0]["env"]
        env += [{"name": f"SETTING_{number}", "value": f"value-{number}"} for number in range(300)]
    return samples.review(*pair), "stand-in"


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(process: Process) -> float:
    """The most that it has ever been."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def load(process: Process, port: int, body: bytes, expected: bytes) -> tuple[float, float]:
    """Reviews a second, and the server's CPU microseconds for each."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    head = f"POST /mutate HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    request = f"{head}\r\n\r\n".encode() + body

    async def ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            for _ in range(REVIEWS_A_CONNECTION):
                writer.write(request)
                length = (await reader.readuntil(b"\r\n\r\n")).partition(b"content-length:")[2].split()[0]
                assert expected in await reader.readexactly(int(length))

    connections = [await asyncio.open_connection(HOST, port, ssl=tls) for _ in range(CONNECTIONS)]
    started, used = time.perf_counter(), cpu_seconds(process)
    await asyncio.gather(*(ask(*connection) for connection in connections))
    count = CONNECTIONS * REVIEWS_A_CONNECTION
    return count / (time.perf_counter() - started), (cpu_seconds(process) - used) / count * 1e6


async def throughput(cluster: Cluster, webhook: servers.Replica, review: Obj) -> None:
    workspace = cluster.plane.workspace
    pair = issuing.serving(issuing.authority(time.time(), 3600), [HOST], time.time(), 3600)
    pem, port = workspace.directory / "baseline.pem", workspace.reserve_port()
    pem.write_bytes(pair.certificate + pair.key)
    baseline = workspace.process("baseline", [sys.executable, "-c", BASELINE, HOST, str(port), pem], PYTHON_ENV)
    baseline.spawn()
    await baseline.until(lambda: control_plane.answers(f"https://{HOST}:{port}/docs"))
    body = orjson.dumps(review)
    rounds = [
        (*await load(webhook.process, webhook.port, body, b'"patch"'), *await load(baseline, port, body, b'"allowed"'))
        for _ in range(ROUNDS)
    ]
    baseline.kill()
    rate, cpu, baseline_rate, baseline_cpu = map(statistics.median, zip(*rounds, strict=True))
    show("Reviews a second", f"{rate:.0f} against {baseline_rate:.0f}: {rate / baseline_rate:.2f}", "at least 0.6")
    show("CPU for a review", f"{cpu:.0f} us against {baseline_cpu:.0f} us: {baseline_cpu / cpu:.2f}", "at least 0.6")


async def calls(gpuguard: Installation) -> float:
    counts = re.findall(r"^gpuguard_admission_reviews_total\S+ (\S+)", await gpuguard.webhook.metrics(), re.MULTILINE)
    return sum(map(float, counts))


async def write_latency(cluster: Cluster, gpuguard: Installation, daemon_set: Obj) -> None:
    client, kind = cluster.client, resources.MUTATING_WEBHOOKS
    configuration = await client.get(kind, servers.RELEASE)
    await cluster.namespace(daemon_set["metadata"]["namespace"])
    await client.create(resources.DAEMON_SETS, daemon_set)

    async def write() -> float:
        samples.template(daemon_set)["spec"]["containers"][0]["image"] = f"example.com/driver:{time.time_ns()}"
        await asyncio.sleep(0.02)  # Lets the DaemonSet controller finish with the previous one.
        started = time.perf_counter()
        await client.replace(resources.DAEMON_SETS, daemon_set)
        return (time.perf_counter() - started) * 1000

    async def is_called() -> bool:
        before = await calls(gpuguard)
        await write()
        return await calls(gpuguard) > before

    times: dict[bool, list[float]] = {True: [], False: []}
    for guarded in (False, True) * ROUNDS:
        await client.patch(kind, servers.RELEASE, {"webhooks": configuration["webhooks"] if guarded else []})
        while await is_called() != guarded:
            pass
        times[guarded] += [await write() for _ in range(WRITES_A_ROUND)]
    ours, bare = statistics.median(times[True]), statistics.median(times[False])
    show("A DaemonSet write", f"{ours:.1f} ms against {bare:.1f} ms: {ours / bare:.2f}", "at most 1.3")


async def unrelated_calls(cluster: Cluster, gpuguard: Installation) -> None:
    client = cluster.client
    stranger = samples.merged(samples.driver(), {"metadata": {"namespace": "default", "ownerReferences": None}})
    before = await calls(gpuguard)
    await client.create(resources.NODES, samples.node())
    for number in map(str, range(UNRELATED_WRITES)):
        await client.create(resources.DAEMON_SETS, stranger)
        await client.delete(resources.DAEMON_SETS, stranger["metadata"]["name"], "default")
        await client.patch(resources.NODES, "gpu-1", {"metadata": {"labels": {"round": number}}})
        await client.patch(resources.NODES, "gpu-1", {"status": {"nodeInfo": {"bootID": number}}}, subresource="status")
    show("Calls for other writes", f"{await calls(gpuguard) - before:.0f} in {4 * UNRELATED_WRITES} writes", "0")


async def time_to_ready(webhook: servers.Replica) -> None:
    times = []
    for _ in range(ROUNDS):
        await webhook.stop()
        started = time.perf_counter()
        await webhook.start()
        times.append(time.perf_counter() - started)
    show("Ready after", f"{statistics.median(times):.2f} s", "at most 2 s")


def show(what: str, figure: str, target: str) -> None:
    print(f"{what:<24}{figure:<36}target: {target}", flush=True)


async def main() -> None:
    review, origin = driver_update()
    print(f"The {origin} driver UPDATE, {len(orjson.dumps(review)) / 1000:.0f} kB; medians of {ROUNDS} rounds")
    with control_plane.ControlPlane() as plane:
        await plane.start()
        async with Cluster.connect(plane) as cluster:
            gpuguard = await Installation.create(cluster, controller=False)
            [webhook] = gpuguard.webhook.replicas
            await time_to_ready(webhook)
            await throughput(cluster, webhook, review)
            await write_latency(cluster, gpuguard, review["request"]["object"])
            await unrelated_calls(cluster, gpuguard)
            show("Peak resident memory", f"{resident_mib(webhook.process):.0f} MiB", "at most 100 MiB")


if __name__ == "__main__":
    asyncio.run(main())

"""Each kubeconfig is given to the real kubectl and to our client, and the server must see the same caller."""

import asyncio
import base64
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from gpuguard.kube import errors
from gpuguard.kube.access import proxies
from gpuguard.kube.client import Client
from gpuguard.kube.resources import PODS
from gpuguard.sandbox import tools
from tests.support.loopback import NOT_EXEMPT, Server, intermediate_authority, jwt

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture
async def server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("KUBERNETES_")]:
        monkeypatch.delenv(name)
    async with Server(tmp_path) as server:
        (tmp_path / "ca.pem").write_bytes(server.ca.certificate)
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield server


@pytest.fixture
def configure(server, tmp_path):
    def configure(user, cluster=(), file="config", name="a"):
        cluster = {"server": server.url, "certificate-authority": str(tmp_path / "ca.pem"), **dict(cluster)}
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(yaml.safe_dump(config))
        return tmp_path / file

    return configure


@pytest.fixture
def plugin(tmp_path):
    """Writes one beside the kubeconfig. It notes each request that it gets."""

    def plugin(status=None, script="", **fields):
        answer = json.dumps({"apiVersion": V1, "kind": "ExecCredential", "status": status or {}})
        file = tmp_path / "log in"
        file.write_text(
            f"#!/bin/sh\nprintenv KUBERNETES_EXEC_INFO >>'{tmp_path}/asked'\n{script}\ncat <<E\n{answer}\nE\n"
        )
        file.chmod(0o700)
        return {"exec": {"apiVersion": V1, "command": "./log in", "interactiveMode": "IfAvailable", **fields}}

    return plugin


async def kubectl(*flags):
    command = [tools.find("kubectl"), "get", "--raw=/who", "--request-timeout=20s", *flags]
    return (await asyncio.to_thread(subprocess.run, command, stdin=subprocess.DEVNULL, capture_output=True)).returncode


async def ours(**options):
    async with await Client.connect(**options) as client:
        await client.request("GET", "/who")


async def both(server):
    """What the server saw of either."""
    assert await kubectl() == 0
    theirs = server.calls[-1], set(server.tunnels)
    server.calls.clear(), server.tunnels.clear()
    await ours()
    assert (*server.calls, set(server.tunnels)) == theirs
    return server.calls[0]


def encoded(text):
    return base64.b64encode(text.encode()).decode()


async def test_an_intermediate_ca_is_trusted_and_a_stranger_is_not(configure, tmp_path):
    async with Server(tmp_path, intermediate_authority()) as server:
        configure({"token": "t"}, {"server": server.url})
        with pytest.raises(errors.Unreachable, match="certificate verify failed"):
            await ours()
        (tmp_path / "ca.pem").write_bytes(server.ca.certificate)
        assert (await both(server))["path"] == "/who"


def overloaded(seconds="0", code=429):
    return web.Response(
        status=code, text="Too many requests, please try again later.", headers={"Retry-After": seconds}
    )


@pytest.mark.parametrize("code", [429, 503])
async def test_an_overloaded_server_is_asked_again_when_it_says(server, configure, code):
    configure({"token": "t"})
    for caller in (kubectl, ours):
        server.calls.clear()
        server.canned = [overloaded(code=code), overloaded(code=code)]
        assert not await caller()
        assert len(server.calls) == 3


@pytest.mark.parametrize(("seconds", "calls"), [("0", 11), ("3600", 1), ("soon", 1)])
async def test_overload_is_not_waited_out_for_ever(server, configure, seconds, calls):
    configure({"token": "t"})
    server.canned = [overloaded(seconds) for _ in range(20)]
    with pytest.raises(errors.Throttled, match="Too many requests"):
        await ours()
    assert len(server.calls) == calls


async def test_neither_a_refused_eviction_nor_a_controller_s_write_is_repeated(server, configure):
    configure({"token": "t"})
    by_budget = {"kind": "Status", "details": {"causes": [{"reason": "DisruptionBudget"}], "retryAfterSeconds": 10}}
    async with await Client.connect() as client:
        controller = client.checking_before_writes(lambda: None)
        server.canned = [web.json_response(by_budget, status=429, headers={"Retry-After": "0"})]
        with pytest.raises(errors.Throttled):
            await client.evict("job", "team", "uid", dry_run=True)
        server.canned = [overloaded()]
        with pytest.raises(errors.Throttled):
            await controller.delete(PODS, "driver", "operator")
        assert len(server.calls) == 2

        server.canned = [overloaded()]
        assert await controller.evict("job", "team", "uid", dry_run=True)


async def test_a_context_acts_as_whom_it_says_on_every_connection(server, configure):
    extra = {"example.com/why": ["a", "b"]}
    configure({"token": "t", "as": "viewer", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": extra})
    call = await both(server)
    assert (call["impersonate-user"], call["impersonate-group"]) == (["viewer"], ["a", "b"])
    async with await Client.connect() as client, Client.like(client, "twin") as twin:
        await twin.request("GET", "/who")
    assert server.calls[-1] == call


@pytest.mark.parametrize(
    ("user", "authorization"),
    [
        ({"tokenFile": "token"}, "Bearer filed"),
        ({"tokenFile": "token", "token": "inline"}, "Bearer filed"),
        ({"username": "me", "password": "p"}, f"Basic {encoded('me:p')}"),
        ({"token": "t", "exec": {"apiVersion": f"{V1}beta1", "command": "false", "env": None}}, "Bearer t"),
    ],
)
async def test_the_same_credential_wins(server, configure, tmp_path, user, authorization):
    (tmp_path / "token").write_text("filed\n")
    configure(user)
    assert (await both(server))["authorization"] == [authorization]


async def test_a_certificate_is_presented_under_another_server_name(server, configure, tmp_path):
    certificate, key = server.client_pair("alice")
    (tmp_path / "key.pem").write_text(key)
    configure(
        {"client-certificate-data": encoded(certificate), "client-key": "key.pem"}, {"tls-server-name": "api.test"}
    )
    assert (await both(server))["certificate"] == "alice"


async def test_no_credential_travels_without_tls(server, configure):
    configure({"token": "t", "as": "viewer"}, {"server": f"http://127.0.0.1:{server.plain_port}"})
    assert (await both(server)).keys() == {"path", "impersonate-user"}


async def test_the_first_of_several_files_wins(server, configure, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    files = [configure({"token": "one"}), configure({"token": "two"}, file="second", name="b")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "absent", tmp_path / "empty", *files])))
    assert (await both(server))["authorization"] == ["Bearer one"]
    await ours(context="b")
    assert server.calls[-1]["authorization"] == ["Bearer two"]


async def test_a_pod_with_a_kubeconfig_uses_it(server, configure, tmp_path, monkeypatch):
    configure({"token": "t"}, file=".kube/config")
    command = str(tools.find("kubectl"))
    monkeypatch.setattr(tools, "find", lambda _: command)
    monkeypatch.delenv("KUBECONFIG")
    pod = {"HOME": tmp_path, "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": server.plain_port}
    for name, value in pod.items():
        monkeypatch.setenv(name, str(value))
    assert (await both(server))["authorization"] == ["Bearer t"]


async def test_a_plugin_is_found_beside_the_kubeconfig_and_asked_alike(server, configure, plugin, tmp_path, capfd):
    env = [{"name": "WHO", "value": "me"}]
    user = plugin({"token": "$1-$WHO"}, "echo Open this page >&2", args=["it's"], env=env, provideClusterInfo=True)
    configure(user, {"extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]})
    assert (await both(server))["authorization"] == ["Bearer it's-me"]
    theirs, *_, own = map(json.loads, filter(None, (tmp_path / "asked").read_text().splitlines()))
    assert own == theirs
    assert capfd.readouterr().err == "Open this page\n"


async def test_a_plugin_can_ask_the_person_at_the_terminal(server, configure, plugin):
    configure(plugin({"token": "$code"}, "printf 'Code: ' >&2; read code", interactiveMode="Always"))
    keyboard, terminal = pty.openpty()
    options = {"stdin": terminal, "stderr": subprocess.PIPE, "cwd": Path(__file__).parents[3]}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "gpuguard.cli", "status", **options)
    await process.stderr.readuntil(b"Code: ")
    os.write(keyboard, b"123\n")
    await process.communicate()
    os.close(keyboard), os.close(terminal)
    assert server.calls[0]["authorization"] == ["Bearer 123"]


async def test_requests_that_are_refused_together_log_in_once(server, configure, plugin, tmp_path):
    configure(plugin({"token": "old"}))
    async with await Client.connect() as client:
        server.refused.add("Bearer old")
        plugin({"token": "new"})
        await asyncio.gather(*(client.request("GET", "/who") for _ in range(8)))
    assert len((tmp_path / "asked").read_text().splitlines()) == 2


async def test_a_plugin_s_certificate_is_replaced_when_it_expires(server, configure, plugin):
    def issue(name, **more):
        certificate, key = server.client_pair(name)
        return plugin({"clientCertificateData": certificate, "clientKeyData": key, **more})

    configure(issue("first", expirationTimestamp="2020-01-01T00:00:00Z"))
    assert (await both(server))["certificate"] == "first"
    async with await Client.connect() as client:
        await client.request("GET", "/who")
        issue("second")
        await client.request("GET", "/who")
    assert server.calls[-1]["certificate"] == "second"


async def test_a_running_command_stays_with_its_context_and_server(server, configure):
    file = configure({"token": "old"})
    async with await Client.connect() as client:
        server.refused.add("Bearer old")
        file.write_text(file.read_text().replace("context: a", "context: b").replace("token: old", "token: new"))
        await client.request("GET", "/who")
        server.refused.add("Bearer new")
        configure({"token": "another's"}, {"server": f"{server.url}/other"})
        with pytest.raises(errors.Unreachable, match="another server"):
            await client.request("GET", "/who")
    assert [call["authorization"] for call in server.calls] == [["Bearer old"], ["Bearer new"], ["Bearer new"]]


REFUSED = {
    "failed with exit code 3": lambda plugin: plugin(script="exit 3"),
    "did not print JSON": lambda plugin: plugin({"token": "s3cret"}, "echo Welcome"),
    "neither a token nor a certificate": lambda plugin: plugin(),
    "only one of a certificate and its key": lambda plugin: plugin({"clientKeyData": "s3cret"}),
    "No such file or directory. Ask Ann": lambda plugin: plugin(command="./absent", installHint="Ask\nAnn"),
    "interactiveMode: Always": lambda plugin: plugin({"token": "s3cret"}, interactiveMode="Always"),
    "exec.apiVersion": lambda plugin: plugin({"token": "s3cret"}, apiVersion=f"{V1}alpha1"),
    "answered in": lambda plugin: plugin({"token": "s3cret"}, apiVersion=f"{V1}beta1"),
    "auth-provider gcp is not supported": lambda _: {"auth-provider": {"name": "gcp"}},
    "need `as`": lambda _: {"token": "s3cret", "as-groups": ["a"]},
    "a token and a username": lambda _: {"token": "s3cret", "username": "me"},
    "user a: token: ": lambda _: {"token": ["s3cret"]},
    "key is unusable": lambda _: {"client-certificate-data": encoded("a"), "client-key-data": encoded("s3cret")},
}


@pytest.mark.parametrize("cause", REFUSED)
async def test_what_kubectl_refuses_is_refused_by_name_and_never_anonymous(server, configure, plugin, cause):
    configure(REFUSED[cause](plugin))
    assert await kubectl() != 0
    with pytest.raises(errors.Unreachable, match=cause) as refusal:
        await ours()
    assert "s3cret" not in str(refusal.value)
    assert server.calls == []


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ({"proxy-url": "socks4://127.0.0.1:1"}, "a socks4 proxy is not supported"),
        ({"proxy-url": "socks5://127.0.0.1:1", "tls-server-name": "a"}, "tls-server-name is not supported"),
        ({"insecure-skip-tls-verify": True}, "are both set"),
    ],
)
async def test_a_way_that_is_not_supported_is_refused_by_name(configure, cluster, cause):
    configure({"token": "t"}, cluster)
    with pytest.raises(errors.Unreachable, match=cause):
        await Client.connect()


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_the_kubeconfig_s_proxy_gets_its_login_and_resolves_the_name(server, configure, scheme):
    proxy = f"{scheme}://me:p%40ss@{server.tls_proxy if scheme == 'https' else server.proxy}"
    configure({"token": "t"}, {"server": "https://api.test", "proxy-url": proxy})
    await both(server)
    assert server.tunnels == [("socks" if scheme == "socks5" else "http", "api.test", "me:p@ss")]


async def test_a_proxy_s_refusal_is_one_line_without_its_password(server, configure):
    for proxy in (f"http://me:wrong@{server.proxy}", f"socks5://me:wrong@127.0.0.1:{server.plain_port}"):
        configure({"token": "t"}, {"proxy-url": proxy})
        with pytest.raises(errors.Unreachable, match="cannot reach the cluster") as refusal:
            await ours()
        assert "wrong" not in str(refusal.value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address that is ours but not exempt")
@pytest.mark.parametrize(
    ("scheme", "no_proxy", "is_proxied"),
    [("", "10.0.0.0/8", True), ("socks5://", f"{NOT_EXEMPT}:1", True), ("http://", "a.test, 0.0.0.0/8", False)],
)
async def test_the_environment_s_proxy_is_used_alike(server, configure, monkeypatch, scheme, no_proxy, is_proxied):
    configure({"token": "t"}, {"server": f"https://{NOT_EXEMPT}:{server.port}"})
    monkeypatch.setenv("HTTPS_PROXY", scheme + server.proxy)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    await both(server)
    assert bool(server.tunnels) == is_proxied


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_exempt"),
    [
        *(("127.0.0.2", "", True), ("[::1]", "", True), ("localhost", "", True), ("a.test", ",", False)),
        *(("10.1.2.3", "10.0.0.0/8", True), ("[fd00::1]", "fd00::/8", True), ("[fd00::1]", "[fd00::1]:443", True)),
        *(("10.1.2.3", "2.3", False), ("a.test", "10.0.0.0/8", False), ("a.test", "b.test,*", True)),
        *(("a.test", "A.test", True), ("x.a.test", "a.test", True), ("xa.test", "a.test", False)),
        *(("a.test", ".a.test", False), ("x.a.test", "*.a.test", True), ("a.test:6443", "a.test:443", False)),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, is_exempt):
    chosen = proxies.choose(f"https://{host}", "", {"https_proxy": "p:1", "no_proxy": no_proxy})
    assert chosen == (None if is_exempt else "http://p:1")


@pytest.fixture
def expired(server, configure, tmp_path):
    config = {"idp-issuer-url": server.url, "idp-certificate-authority": str(tmp_path / "ca.pem"), "client-id": "cli"}
    tokens = {"id-token": jwt("old", -5), "refresh-token": "first"}
    file = configure({"auth-provider": {"name": "oidc", "config": config | tokens}}, file="real/config")
    file.chmod(0o640)
    (tmp_path / "config").symlink_to(file)
    return file


async def test_a_rotated_refresh_token_is_saved_for_kubectl(server, expired, tmp_path):
    before = expired.read_text()
    await ours()
    assert server.calls[-1]["authorization"] == [f"Bearer {server.id_token}"]
    assert (await both(server))["authorization"] == [f"Bearer {server.id_token}"]
    assert (server.refresh_token, expired.stat().st_mode & 0o777) == ("first+", 0o640)
    assert yaml.safe_load(expired.read_text())["clusters"] == yaml.safe_load(before)["clusters"]
    assert ((tmp_path / "config").is_symlink(), list(expired.parent.iterdir())) == (True, [expired])

    expired.write_text(expired.read_text().replace(server.id_token, jwt("old", -5)))
    assert (await kubectl(), server.refresh_token) == (0, "first++")


async def test_a_refresh_token_is_not_spent_while_the_file_is_locked(server, expired, tmp_path):
    (tmp_path / "config.lock").touch()
    with pytest.raises(errors.Unreachable, match=r"remove .*config\.lock"):
        await ours()
    (tmp_path / "config.lock").unlink()
    assert server.refresh_token == "first"

    server.refresh_token = "revoked"
    with pytest.raises(errors.Unreachable, match=r"invalid_grant.*log in again"):
        await ours()
    assert (server.calls, (tmp_path / "config.lock").exists()) == ([], False)

"""Requests to the API server, as raw JSON: models would drop the fields they do not know."""

import asyncio
import builtins
import contextlib
import copy
import functools
import math
import os
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import aiohttp
import orjson
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration

from gpuguard.basics.objects import Kind, Obj
from gpuguard.kube import decoding, errors
from gpuguard.kube.access import proxies
from gpuguard.kube.access.kubeconfig import choose
from gpuguard.kube.access.login import Login
from gpuguard.kube.access.transport import Transport
from gpuguard.kube.resources import PODS

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

DEFAULT_KUBECONFIG = "~/.kube/config"
PAGE_SIZE = 500
MAX_PAGE_BYTES = 16 * 2**20  # One object can take 9 MiB, as `<` is sent as six bytes. A page of those would not fit.
REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
# For one request to an overloaded server. client-go tries as often, and the wait is no longer than a request's own.
MAX_RETRIES = 10
MAX_RETRY_SECONDS = 30

_JSON = "application/json"
_METADATA = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadata"

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Query = Mapping[str, str | int | None]


class Client:
    def __init__(
        self,
        configuration: Configuration,
        reload: Callable[[], Awaitable[None]],
        manager: str,
        page_size: int,
        impersonate: str | None = None,
    ) -> None:
        self._configuration = configuration
        self._reload_credentials = reload
        self.manager = manager
        self._page_size = page_size
        self._rest = Transport(configuration, impersonate)
        self._before_write: Callable[[], None] | None = None

    @classmethod
    async def connect(
        cls,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        *,
        manager: str = "gpuguard",
        page_size: int | None = None,
    ) -> Self:
        """Use `kubeconfig`, else $KUBECONFIG, else ~/.kube/config, else the pod's service account.

        `manager` is the name under which writes appear in managedFields. A page is parsed whole, so `page_size`
        bounds the memory that a list takes.
        """
        paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
        configuration: Configuration
        if paths or context or not _is_only_a_pod():
            configuration = Login(paths or DEFAULT_KUBECONFIG, context)
            load: Callable[[], Awaitable[None]] = configuration.renew
        else:
            configuration = Configuration()
            load = functools.partial(_load_service_account, configuration)
        await load()
        try:
            return cls(configuration, load, manager, page_size or PAGE_SIZE)
        except ssl.SSLError as error:
            cause = f"a certificate or key is unusable: {error}"
            raise errors.no_credentials(paths or DEFAULT_KUBECONFIG, cause) from error

    @classmethod
    def like(cls, other: "Client", manager: str, impersonate: str | None = None) -> Self:
        """A client with `other`'s credentials, on connections of its own."""
        return cls(other._configuration, other._reload_credentials, manager, other._page_size, impersonate)

    async def close(self) -> None:
        await self._rest.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def checking_before_writes(self, check: Callable[[], None]) -> Self:
        """A client on the same connections that calls `check` just before each write. It raises to stop one.

        It never repeats a write that the server put off: what the write was decided on may be over by then.
        """
        twin = copy.copy(self)
        twin._before_write = check
        return twin

    async def get(self, resource: Kind, name: str, namespace: str | None = None) -> Obj:
        return await self.request("GET", resource.path(namespace, name))

    async def find(self, resource: Kind, name: str, namespace: str | None = None) -> Obj | None:
        try:
            return await self.get(resource, name, namespace)
        except errors.NotFound:
            return None

    async def pages(
        self,
        resource: Kind,
        namespace: str | None = None,
        *,
        labels: str | None = None,
        fields: str | None = None,
        cached: bool = False,
        metadata_only: bool = False,
    ) -> AsyncIterator[Obj]:
        limit, accept = self._page_size, f"{_METADATA}List" if metadata_only else _JSON
        query: dict[str, str | int | None] = {"labelSelector": labels, "fieldSelector": fields}
        while True:
            # With version 0 the server's watch cache answers, in one page.
            query |= {"resourceVersion": "0", "limit": None} if cached else {"resourceVersion": None, "limit": limit}
            with self._network_errors():
                async with await self._open("GET", resource.path(namespace), query, accept=accept) as response:
                    body = await _at_most(response, MAX_PAGE_BYTES if cached or limit > 1 else math.inf)
                if body is None:
                    limit, cached = max(limit // 4, 1), False
                    continue
                page: Obj = decoding.loads(body)
            if len(body) < MAX_PAGE_BYTES / 4:
                limit = min(limit * 2, self._page_size)
            del body
            page["items"] = page.get("items") or []
            for item in page["items"]:  # Lists of built-in kinds leave these out.
                item["apiVersion"], item["kind"] = resource.api_version, resource.kind
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def list(
        self,
        resource: Kind,
        namespace: str | None = None,
        *,
        labels: str | None = None,
        fields: str | None = None,
        cached: bool = False,
    ) -> builtins.list[Obj]:
        pages = self.pages(resource, namespace, labels=labels, fields=fields, cached=cached)
        return [item async for page in pages for item in page["items"]]

    async def create(self, resource: Kind, obj: Obj, *, dry_run: bool = False) -> Obj:
        body = {"apiVersion": resource.api_version, "kind": resource.kind, **obj}
        return await self.request("POST", resource.path(obj["metadata"].get("namespace")), _dry(dry_run), body)

    async def replace(self, resource: Kind, obj: Obj, *, subresource: str | None = None, dry_run: bool = False) -> Obj:
        path = resource.path(obj["metadata"].get("namespace"), obj["metadata"]["name"], subresource)
        return await self.request("PUT", path, _dry(dry_run), obj)

    async def patch(
        self,
        resource: Kind,
        name: str,
        patch: Obj | builtins.list[Obj],
        namespace: str | None = None,
        *,
        subresource: str | None = None,
        strategic: bool = False,
        dry_run: bool = False,
    ) -> Obj:
        """Apply a merge patch, or a JSON patch if given a list. Include metadata.resourceVersion to check conflicts."""
        content_type = JSON_PATCH if isinstance(patch, list) else STRATEGIC_PATCH if strategic else MERGE_PATCH
        path = resource.path(namespace, name, subresource)
        return await self.request("PATCH", path, _dry(dry_run), patch, content_type)

    async def delete(
        self,
        resource: Kind,
        name: str,
        namespace: str | None = None,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        grace_seconds: int | None = None,
        dry_run: bool = False,
    ) -> bool:
        """Delete an object. False means it was already gone; Conflict, that a precondition failed."""
        options = {
            "preconditions": {"uid": uid, "resourceVersion": resource_version},
            "gracePeriodSeconds": grace_seconds,
            "propagationPolicy": "Background",
            "dryRun": ["All"] if dry_run else None,
        }
        try:
            await self.request("DELETE", resource.path(namespace, name), body=options)
        except errors.NotFound:
            return False
        return True

    async def evict(self, name: str, namespace: str, uid: str, *, dry_run: bool = False) -> bool:
        """Evict this very pod. False means it was gone; Throttled, that a disruption budget refused, or overload."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else None},
        }
        with contextlib.suppress(errors.NotFound, errors.Conflict):
            await self.request("POST", PODS.path(namespace, name, "eviction"), _dry(dry_run), eviction)
            return True
        return False

    async def watch(
        self,
        resource: Kind,
        version: str,
        namespace: str | None = None,
        *,
        labels: str | None = None,
        fields: str | None = None,
        seconds: int,
        metadata_only: bool = False,
    ) -> AsyncIterator[tuple[str, Obj]]:
        """Yield (type, object) until the server ends the watch. One that outlives `seconds` is Unreachable."""
        query: Query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
            "labelSelector": labels,
            "fieldSelector": fields,
        }
        timeout = aiohttp.ClientTimeout(total=seconds * 1.1 + 2, sock_connect=5)
        path, accept = resource.path(namespace), _METADATA if metadata_only else _JSON
        with self._network_errors():
            async with await self._open("GET", path, query, timeout=timeout, accept=accept) as response:
                # The API server bounds a line. aiohttp's own bound is lower than that.
                while line := await response.content.readuntil(max_size=sys.maxsize):
                    event = decoding.loads(line)
                    if event["type"] == "ERROR":
                        raise errors.from_status(event["object"].get("code", 500), event["object"])
                    yield event["type"], event["object"]

    async def request(
        self, method: str, path: str, query: Query | None = None, body: Any = None, content_type: str = _JSON
    ) -> Obj:
        with self._network_errors():
            async with await self._open(method, path, query or {}, body, content_type) as response:
                answer: Obj = decoding.loads(await response.read())
                return answer

    async def _open(
        self,
        method: str,
        path: str,
        query: Query,
        body: Any = None,
        content_type: str = _JSON,
        timeout: aiohttp.ClientTimeout = REQUEST_TIMEOUT,
        accept: str = _JSON,
    ) -> aiohttp.ClientResponse:
        parameters = urlencode({key: value for key, value in query.items() if value is not None})
        url = f"{self._configuration.host}{path}?{parameters}"

        async def send() -> aiohttp.ClientResponse:
            headers = {"Content-Type": content_type, "Accept": accept, "User-Agent": self.manager}
            if token := await self._configuration.get_api_key_with_prefix("BearerToken", alias="authorization"):
                headers["Authorization"] = token
            if method != "GET" and self._before_write:
                self._before_write()
            return await self._rest.send(method, url, headers, body, timeout)

        async def send_authenticated() -> aiohttp.ClientResponse:
            response = await send()
            if response.status != 401:
                return response
            response.release()  # The token may have been rotated since we read it.
            refused = response.request_info.headers.get("Authorization", "")
            if refused == self._configuration.api_key.get("BearerToken", ""):  # Or another request has seen to it.
                await self._reload_credentials()
            return await send()

        changes_nothing = method == "GET" or bool(query.get("dryRun"))
        may_repeat = changes_nothing or self._before_write is None
        pauses: builtins.list[int] = []
        while (response := await send_authenticated()).status >= 400:
            status = _status(await response.read())
            # After a server's error, unlike after a 429, a write may have been made all the same.
            is_put_off = response.status == 429 or (response.status >= 500 and changes_nothing)
            pause = _pause_asked_for(response, path, status) if may_repeat and is_put_off else None
            if pause is None or len(pauses) >= MAX_RETRIES or sum(pauses) + pause > MAX_RETRY_SECONDS:
                raise errors.from_status(response.status, status)
            pauses.append(pause)
            await asyncio.sleep(pause)
        return response

    @contextlib.contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError, *proxies.SOCKS_ERRORS) as error:
            cause = errors.cause(error)
            raise errors.Unreachable(f"cannot reach the cluster at {self._configuration.host}: {cause}") from error


async def _at_most(response: aiohttp.ClientResponse, size: float) -> bytearray | None:
    """The body, or None if it is longer."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > size:
            return None
    return body


def _pause_asked_for(response: aiohttp.ClientResponse, path: str, status: Obj) -> int | None:
    """The seconds after which a server that is overloaded, or still starting, will take the request.

    A disruption budget or a webhook refuses an eviction with the same code and header. That is an answer, and comes as
    a Status, while overload comes as plain text.
    """
    is_refusal = path.endswith("/eviction") and status.get("kind") == "Status"
    seconds = response.headers.get("Retry-After", "")
    is_number = seconds.isascii() and seconds.isdigit() and len(seconds) < 10
    return int(seconds) if is_number and not is_refusal else None


def default_namespace(kubeconfig: str | Path | None, context: str | None) -> str:
    """The namespace that kubectl would use without `-n`, for a client that has connected with these arguments."""
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    if paths or context or not _is_only_a_pod():
        return choose(paths or DEFAULT_KUBECONFIG, context).namespace or "default"
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"


def _is_only_a_pod() -> bool:
    """In a pod that has a kubeconfig, such as a CI job's, kubectl uses that."""
    has_kubeconfig = os.path.exists(os.path.expanduser(DEFAULT_KUBECONFIG))  # noqa: PTH110, PTH111 (there may be no home)
    return "KUBERNETES_SERVICE_HOST" in os.environ and not has_kubeconfig


async def _load_service_account(configuration: Configuration) -> None:
    try:
        config.load_incluster_config(configuration)
    except (config.ConfigException, OSError) as error:
        raise errors.no_credentials("the pod's service account", error) from error


def _dry(dry_run: bool) -> Query:
    return {"dryRun": "All" if dry_run else None}


def _status(body: bytes) -> Obj:
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(status := orjson.loads(body), dict):
            return status
    return {"message": " ".join(body[:200].decode(errors="replace").split())}

"""Requests to the API server, as raw JSON: models would drop the fields they do not know."""

import builtins
import contextlib
import copy
import math
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from basics.objects import Kind, Obj
from kube import decoding, errors
from kube.resources import PODS

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

DEFAULT_KUBECONFIG = "~/.kube/config"
PAGE_SIZE = 500
MAX_PAGE_BYTES = 16 * 2**20  # One object can take 9 MiB, as `<` is sent as six bytes. A page of those would not fit.
REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)

_JSON = "application/json"
_METADATA = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadata"

Query = Mapping[str, str | int | None]


class Client:
    def __init__(
        self, configuration: Configuration, reload: Callable[[], Awaitable[None]], manager: str, page_size: int
    ) -> None:
        self._configuration = configuration
        self._reload_credentials = reload
        self.manager = manager
        self._page_size = page_size
        self._rest = RESTClientObject(configuration)
        self._fence: Callable[[], None] = lambda: None

    @classmethod
    async def connect(
        cls,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        *,
        manager: str = "gpuguard",
        page_size: int | None = None,
    ) -> Self:
        """Use `kubeconfig`, else $KUBECONFIG, else the pod's service account, else ~/.kube/config.

        `manager` is the name under which writes appear in managedFields. A page is parsed whole, so `page_size`
        bounds the memory that a list takes.
        """
        path = kubeconfig or os.environ.get("KUBECONFIG")
        configuration = Configuration()
        # As in client-go: many clusters' CAs lack extensions that Python 3.13 demands by default.
        configuration.disable_strict_ssl_verification = True
        # Left to itself, aiohttp would look for a proxy and a netrc file, in a thread, at every request.
        configuration.client_session_kwargs = {"trust_env": False}

        async def load() -> None:
            if not path and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                _require_a_file(str(path or DEFAULT_KUBECONFIG))
                await config.load_kube_config(path and str(path), context, configuration, persist_config=False)
                configuration.proxy = configuration.proxy or _proxy_for(configuration.host)

        try:
            await load()
            return cls(configuration, load, manager, page_size or PAGE_SIZE)
        except Exception as error:  # The loader lets anything through, from YAML errors to a failed exec plugin.
            cause = " ".join(str(error).split())
            raise errors.Unreachable(f"cannot load credentials from {path or DEFAULT_KUBECONFIG}: {cause}") from error

    @classmethod
    def like(cls, other: "Client", manager: str, impersonate: str | None = None) -> Self:
        """A client with `other`'s credentials, on connections of its own."""
        configuration = copy.copy(other._configuration)
        headers = {"Impersonate-User": impersonate} if impersonate else {}
        configuration.client_session_kwargs = {**(configuration.client_session_kwargs or {}), "headers": headers}
        return cls(configuration, other._reload_credentials, manager, other._page_size)

    async def close(self) -> None:
        await self._rest.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def fenced(self, fence: Callable[[], None]) -> Self:
        """A client on the same connections that calls `fence` just before each write. It raises to stop one."""
        twin = copy.copy(self)
        twin._fence = fence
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

    async def evict(self, name: str, namespace: str, uid: str, *, dry_run: bool = False) -> None:
        """Evict this very pod, if it still exists. Throttled means a disruption budget refused, or overload."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else None},
        }
        with contextlib.suppress(errors.NotFound, errors.Conflict):
            await self.request("POST", PODS.path(namespace, name, "eviction"), _dry(dry_run), eviction)

    async def watch(
        self,
        resource: Kind,
        version: str,
        namespace: str | None = None,
        *,
        labels: str | None = None,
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
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Any = None,
        content_type: str = "application/json",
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
        content_type: str = "application/json",
        timeout: aiohttp.ClientTimeout = REQUEST_TIMEOUT,
        accept: str = _JSON,
    ) -> aiohttp.ClientResponse:
        parameters = urlencode({key: value for key, value in query.items() if value is not None})
        url = f"{self._configuration.host}{path}?{parameters}"

        async def send() -> aiohttp.ClientResponse:
            headers = {"Content-Type": content_type, "Accept": accept, "User-Agent": self.manager}
            if token := await self._configuration.get_api_key_with_prefix("BearerToken", alias="authorization"):
                headers["Authorization"] = token
            if method != "GET":
                self._fence()
            sent = await self._rest.request(method, url, headers, body, _request_timeout=timeout)  # type: ignore[no-untyped-call]
            response: aiohttp.ClientResponse = sent.response
            return response

        response = await send()
        if response.status == 401:  # The token may have been rotated since we read it.
            response.release()
            await self._reload_credentials()
            response = await send()
        if response.status >= 400:
            raise errors.from_status(response.status, _status(await response.read()))
        return response

    @contextlib.contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            cause = "timed out" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
            raise errors.Unreachable(f"cannot reach the cluster at {self._configuration.host}: {cause}") from error


async def _at_most(response: aiohttp.ClientResponse, size: float) -> bytearray | None:
    """The body, or None if it is longer."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > size:
            return None
    return body


def _require_a_file(paths: str) -> None:
    """The loader would blame a missing current-context. As in kubectl, one file of a list is enough."""
    if not any(Path(path).expanduser().exists() for path in paths.split(os.pathsep) if path):
        raise FileNotFoundError("there is no such file")


def _proxy_for(server: str) -> str | None:
    """The environment's proxy, which as in kubectl is never used for loopback."""
    url = urlsplit(server)
    if url.hostname in ("127.0.0.1", "::1", "localhost") or proxy_bypass(url.netloc):
        return None
    return getproxies().get(url.scheme)


def _dry(dry_run: bool) -> Query:
    return {"dryRun": "All" if dry_run else None}


def _status(body: bytes) -> Obj:
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(status := orjson.loads(body), dict):
            return status
    return {"message": " ".join(body[:200].decode(errors="replace").split())}

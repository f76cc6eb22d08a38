"""Asks Prometheus whether nodes may start. Any doubt closes the gate."""

import base64
import fnmatch
import ssl
from typing import Any

import httpx

from kube import errors, resources
from kube.client import Client
from policy.rollout.spec import Gates

TIMEOUT_SECONDS = 5

_FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'


async def closed(gates: Gates, client: Client, namespace: str) -> str | None:
    """Why no node may start, or None."""
    where = f"See {gates.prometheus}, or run: kubectl edit gpurolloutpolicy"
    try:
        secret = await read_secret(client, namespace, gates.token_secret) if gates.token_secret else {}
        headers = {"Authorization": f"Bearer {secret['token']}"} if "token" in secret else {}
        trust = ssl.create_default_context(cadata=secret.get("ca.crt"))
        async with httpx.AsyncClient(headers=headers, verify=trust, timeout=TIMEOUT_SECONDS) as http:
            firing = await _query(http, gates.prometheus, _FIRING) if gates.alerts else []
            for name in sorted(series["metric"].get("alertname", "") for series in firing):
                if any(fnmatch.fnmatchcase(name, pattern) for pattern in gates.alerts):
                    return f"alert {name} is firing. {where}"
            for query in gates.queries:
                if await _query(http, gates.prometheus, query):
                    return f"the gate query returns results: {query}. {where}"
    except errors.ApiError as error:
        return (
            f"the gate's Secret {gates.token_secret} cannot be read: {error}. Run: kubectl get secrets -n {namespace}"
        )
    except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, ValueError, LookupError, TypeError) as error:
        cause = "the request is malformed" if isinstance(error, httpx.LocalProtocolError) else str(error)[:200]
        return f"Prometheus gave no usable answer ({cause or type(error).__name__}), so the gate is closed. {where}"
    return None


async def read_secret(client: Client, namespace: str, name: str) -> dict[str, str]:
    secret = await client.get(resources.SECRETS, name, namespace)
    return {key: base64.b64decode(value).decode().strip() for key, value in secret.get("data", {}).items()}


async def _query(http: httpx.AsyncClient, server: str, query: str) -> list[Any]:
    response = await http.post(f"{server.rstrip('/')}/api/v1/query", data={"query": query})
    if response.status_code in (400, 422):
        raise ValueError(response.json()["error"])
    if response.status_code != 200:
        raise ValueError(f"HTTP {response.status_code}")
    result: list[Any] = response.json()["data"]["result"]
    return result

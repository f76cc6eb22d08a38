"""Limits on a connection. Any pod can reach the port, and uvicorn would wait for ever and buffer any header."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 15  # From connecting, or from a request's first byte, to its answer. The API server takes milliseconds.
MAX_HEAD_BYTES = 64 * 2**10
MAX_CONNECTIONS = 256  # Each may buffer half a MiB. An API server keeps at most 25 idle.


class Connection(HttpToolsProtocol):
    _stall: asyncio.TimerHandle | None = None
    _head_bytes = 0  # Since the last piece of a body, so that trailers count too.
    _used_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= MAX_CONNECTIONS:
            # Refusing the newcomer would let idle connections keep the API server out.
            others = (each for each in self.connections if isinstance(each, Connection))
            min(others, key=lambda each: each._used_at)._drop()
        super().connection_made(transport)
        self._used_at = self.loop.time()
        self._expect_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._rest()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._expect_progress()
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._drop()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._rest()
        self._used_at = self.loop.time()
        super().on_response_complete()

    def _expect_progress(self) -> None:
        self._stall = self._stall or self.loop.call_later(STALL_SECONDS, self._drop)

    def _rest(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

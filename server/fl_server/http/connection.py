"""Bounds what one connection can hold: uvicorn waits for headers of any size, for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fl_shared import limits

MOST_PIPELINED = 8
SINK = "fedlane.sink"
"""The key in a scope of a function that takes a chunk, or gives False."""


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes, self._sink_until = 0, 0.0
        self._patience: dict[str, asyncio.TimerHandle] = {}
        self._await("request", limits.HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._patience.values():
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are over {limits.HEADER_BYTES} bytes; send fewer")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MOST_PIPELINED:
            raise ValueError("too many requests at once")  # which the parser turns into a 400
        super().on_headers_complete()
        self._patience["request"].cancel()

    def on_body(self, body: bytes) -> None:
        """A route can take a body through a `SINK`, and is then not woken for every chunk.

        One chunk a second still goes the usual way, which shows that the body is moving.
        """
        self._header_bytes = 0
        sink: Any = self.scope.get(SINK)
        is_next = not (self.cycle.body or self.cycle.response_complete)
        if not (sink and is_next and self.loop.time() < self._sink_until and sink(body)):
            self._sink_until = self.loop.time() + 1
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:
            self._await("request", limits.IDLE_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await("reader", limits.IDLE_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._patience["reader"].cancel()

    def _await(self, what: str, seconds: float) -> None:
        """Hang up unless it comes in time. Bytes that trickle in buy no more."""
        if earlier := self._patience.get(what):
            earlier.cancel()
        self._patience[what] = self.loop.call_later(seconds, self.transport.abort)

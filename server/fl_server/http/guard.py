"""Bounds who may send a body, and how large and how slow it may be, before any route reads it."""

import asyncio

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fl_server.http.callers import identify
from fl_shared import limits


def most_bytes(method: str, path: str) -> int:
    if method == "PUT":
        return limits.RANGE_BYTES if path.startswith("/v1/site/") else limits.MODEL_BYTES
    return limits.CONFIG_BYTES if path == "/v1/jobs" else limits.CONTROL_BYTES


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await self.app(scope, receive, send)
        most = most_bytes(scope["method"], scope["path"])
        declared, seen = int(dict(scope["headers"]).get(b"content-length", 0)), 0

        async def guarded() -> Message:
            nonlocal seen
            if not seen:
                identify(Request(scope))  # FastAPI reads a JSON body before it asks who sent it
            if declared <= most:
                try:
                    async with asyncio.timeout(limits.IDLE_SECONDS):
                        message = await receive()
                except TimeoutError:
                    raise _closing(
                        408, f"the body stood still for {limits.IDLE_SECONDS} s"
                    ) from None
                seen += len(message.get("body", b""))
                if seen <= most:
                    return message
            raise _closing(413, f"the body is over the limit of {most} bytes; send less")

        return await self.app(scope, guarded, send)


def _closing(status: int, reason: str) -> HTTPException:
    return HTTPException(status, reason, {"Connection": "close"})

"""What sites call. `docs/protocol.md` describes each route."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from fl_server.coordinator.run import Run
from fl_server.http.callers import invited_site, joined_site, server_of
from fl_server.spool import Range
from fl_shared import messages
from fl_shared.errors import ProtocolError
from fl_shared.messages import PROTOCOL, Briefs, Excuse, Join, Poll, Pulse, Receipt, Welcome, unpack

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1/site", include_in_schema=False)

CHUNK = 1 << 18


def packed(message: messages.Message) -> Response:
    return Response(messages.pack(message), media_type=messages.MEDIA_TYPE)


@router.post("/poll")
async def poll(request: Request) -> Response:
    name, service = joined_site(request), server_of(request).service
    message = unpack(Poll, await request.body())
    service.roster.hear(name, service.clock(), message)
    work = await service.work(name, message.following)
    if service.roster.sessions.get(name) != request.headers[messages.SESSION_HEADER]:
        joined_site(request)  # it was revoked or replaced while it waited, and this says which
    return packed(work)


@router.put("/exchanges/{exchange}")
async def upload(request: Request) -> Response:
    name, query = joined_site(request), request.query_params
    part = Range(
        offset=_number(query.get("offset"), "offset"),
        length=_number(request.headers.get("content-length"), "Content-Length"),
        checksum=query.get("checksum", ""),
        size=_number(query.get("size"), "size"),
    )
    exchange, spool = request.path_params["exchange"], server_of(request).spool
    return packed(Receipt(offset=await spool.receive(name, exchange, part, request.stream())))


@router.get("/jobs/{job}/files/{digest}")
async def download(request: Request) -> Response:
    name, service = joined_site(request), server_of(request).service
    run, digest = _own_job(request, name), request.path_params["digest"]
    shelf, version = service.store.shelf(run.id), run.progress.version
    is_private = version and version.state and version.state.digest == digest
    if is_private or not (re.fullmatch("[0-9a-f]{32}", digest) and shelf.path(digest).exists()):
        raise HTTPException(410, "the job has no such file any more; ask for new work")
    if not shelf.is_sound(digest):
        await asyncio.to_thread(shelf.verify, digest)
    path = shelf.path(digest)
    offset = _number(request.query_params.get("offset", "0"), "offset")
    length = max(path.stat().st_size - offset, 0)
    service.audit.record("downloaded", site=name, job=run.job.name, file=digest, offset=offset)
    headers = {"Content-Length": str(length), "X-Accel-Buffering": "no"}
    return StreamingResponse(_chunks(run, path, offset), 200, headers, "application/octet-stream")


@router.post("/join")
async def join(request: Request) -> Response:
    name, service = invited_site(request), server_of(request).service
    message = unpack(Join, await request.body())
    if message.protocol != PROTOCOL:
        raise ProtocolError(f"the server speaks protocol {PROTOCOL}; upgrade it before the sites")
    if message.name != name:
        raise HTTPException(403, f"this site is known as {name}; set name = {name!r}")
    session = service.coordinator.join(message)
    log.info("%s joined: task %s, %s on %s", name, message.task, message.framework, message.device)
    service.audit.record("joined", site=name, task=message.task, device=message.device)
    service.settle()
    return packed(Welcome(session=session, heartbeat=service.coordinator.dead_after / 5))


@router.post("/heartbeat")
async def heartbeat(request: Request) -> Response:
    name, service = joined_site(request), server_of(request).service
    service.roster.hear(name, service.clock(), unpack(Pulse, await request.body()))
    return Response(status_code=204)


@router.post("/leave")
async def leave(request: Request) -> Response:
    name, service = joined_site(request), server_of(request).service
    log.info("%s left", name)
    service.dismiss(name, "it was stopped")
    return Response(status_code=204)


@router.post("/exchanges/{exchange}/excuse")
async def excuse(request: Request) -> Response:
    name, service = joined_site(request), server_of(request).service
    message = unpack(Excuse, await request.body())
    if seat := service.coordinator.seat(name, request.path_params["exchange"]):
        service.excuse(seat[0], name, message, "declined" if message.lasting else "failed")
    return Response(status_code=204)


@router.get("/jobs")
async def open_jobs(request: Request) -> Response:
    name, task = invited_site(request), request.query_params.get("task", "")
    runs = server_of(request).service.coordinator.runs.values()
    briefs = [run.brief for run in runs if run.admits(name, task) and not run.progress.ended]
    return packed(Briefs(briefs=[messages.Brief(id=b.id, job=b.job) for b in briefs]))


@router.get("/jobs/{job}")
async def brief(request: Request) -> Response:
    return packed(_own_job(request, joined_site(request)).brief)


def _own_job(request: Request, name: str) -> Run:
    service = server_of(request).service
    run = service.coordinator.runs.get(request.path_params["job"])
    if run is None or not run.admits(name, service.roster.sites[name].task):
        service.audit.record("refused", site=name, reason="it asked for a job that is not its own")
        raise HTTPException(410, "this site has no part in such a job; ask for new work")
    return run


def _number(text: str | None, what: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", text or ""):
        raise ProtocolError(f"{what} must be given, as a whole number")
    return int(text or "")


async def _chunks(run: Run, path: Path, offset: int) -> AsyncIterator[bytes]:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(CHUNK):
            run.bytes_down += len(chunk)
            yield chunk
            await asyncio.sleep(0)  # a fast reader never makes us wait, and others need their turn

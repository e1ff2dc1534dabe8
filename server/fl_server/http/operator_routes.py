"""What people and their scripts call."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from fl_server.access import ADMIN
from fl_server.api import ADMIN_TOKEN_FILE, VERSIONS
from fl_server.coordinator.records import RoundRecord, SiteRecord, Visit
from fl_server.export import NotFound, find_version, model_bytes, model_card
from fl_server.history import History
from fl_server.http.callers import Admin, TheService, Viewer, server_of
from fl_server.http.views import PROBLEMS, CurvePoint, Invitation, Invitee, JobView, Problem, Status
from fl_server.service import Conflict, Service
from fl_shared.job import Job
from fl_shared.messages import File

router = APIRouter(prefix="/v1", responses=PROBLEMS)

BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
WhichVersion = Annotated[str, Query(pattern=VERSIONS)]
After = Annotated[int, Query(ge=-1, le=10**9, description="Only the rounds after this one.")]


@router.get("/status", responses={401: {"model": Problem}})
async def status(_: Viewer, service: TheService) -> Status:
    return Status.of(service)


@router.get("/clients")
async def clients(_: Viewer, service: TheService) -> list[SiteRecord]:
    return sorted(service.roster.sites.values(), key=lambda site: site.name)


@router.get("/jobs")
async def jobs(_: Viewer, service: TheService) -> list[JobView]:
    return [JobView.of(run) for run in service.coordinator.runs.values()]


@router.post("/jobs", status_code=201)
async def submit(caller: Admin, service: TheService, job: Job) -> JobView:
    """The body is `job.toml` as JSON. For `init`, give the digest from `PUT /v1/models`."""
    run = await service.submit(job)
    service.audit.record("submitted", by=caller.name, job=job.name)
    return JobView.of(run)


@router.get("/jobs/{name}")
async def job(_: Viewer, service: TheService, name: str) -> JobView:
    return JobView.of(service.find(name))


@router.post("/jobs/{name}/cancel")
async def cancel(caller: Admin, service: TheService, name: str) -> JobView:
    """A job that has ended stays as it is."""
    await service.cancel(run := service.find(name))
    service.audit.record("cancelled", by=caller.name, job=name)
    return JobView.of(run)


@router.get("/jobs/{name}/rounds", response_model=list[RoundRecord])
def rounds(
    _: Viewer,
    service: TheService,
    name: str,
    after: After = -1,
    limit: Annotated[int, Query(ge=1, le=10**9)] = 10**9,
) -> Response:
    return _json(_history(service, name).rounds(after, limit))


@router.get("/jobs/{name}/curve", response_model=list[CurvePoint])
def curve(_: Viewer, service: TheService, name: str, after: After = -1) -> Response:
    """The rounds with a count of sites in place of their names, which is far smaller."""
    return _json(_history(service, name).curve(after))


@router.get("/jobs/{name}/rounds/{number}", response_model=list[Visit])
def round_by_site(
    _: Viewer, service: TheService, name: str, number: Annotated[int, Path(ge=0, le=10**9)]
) -> Response:
    """Each site's times and figures in one round."""
    return _json(_history(service, name).visits_in(number))


@router.get("/jobs/{name}/clients/{client}", response_model=list[Visit])
def site_by_round(
    _: Viewer, service: TheService, name: str, client: str, after: After = -1
) -> Response:
    """One site's times and figures in each round."""
    return _json(_history(service, name).visits_of(client, after))


@router.get("/jobs/{name}/statistics")
def statistics(_: Viewer, service: TheService, name: str) -> dict[str, Any]:
    """A table job's report on its columns."""
    if (report := service.store.statistics(service.find(name).id)) is None:
        raise NotFound(f"job {name} has no statistics; a table job has them once it has started")
    return report


@router.get(
    "/jobs/{name}/model", response_class=StreamingResponse, responses={200: {"content": BINARY}}
)
def model(
    caller: Viewer, service: TheService, name: str, version: WhichVersion = "latest"
) -> StreamingResponse:
    """The model as safetensors."""
    run = service.find(name)
    number, file = find_version(service.store, run, version)
    chunks = model_bytes(service.store, run, file)
    service.audit.record("downloaded", by=caller.name, job=name, version=number)
    headers = {
        "Content-Disposition": 'attachment; filename="model.safetensors"',
        "Fedlane-Round": str(number),
    }
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")


@router.get("/jobs/{name}/card", response_class=PlainTextResponse)
def card(_: Viewer, service: TheService, name: str, version: WhichVersion = "latest") -> str:
    """A short model card, in Markdown."""
    run = service.find(name)
    return model_card(service.store, run, find_version(service.store, run, version)[0])


@router.put("/models", openapi_extra={"requestBody": {"content": BINARY, "required": True}})
async def upload_model(_: Admin, service: TheService, request: Request) -> File:
    """Upload a safetensors file, for a job's `init`."""
    body = _blocking(request.stream(), asyncio.get_running_loop())
    return await asyncio.to_thread(service.clerk.receive_init, body)


@router.post("/tokens", status_code=201)
async def invite(caller: Admin, request: Request, invitee: Invitee) -> Invitation:
    """A new token, in place of any that the name had."""
    server, name = server_of(request), invitee.name
    if name == ADMIN:
        raise Conflict(f"{ADMIN} is the operator's own name; choose another")
    token = await asyncio.to_thread(server.service.tokens.issue, name, invitee.role)
    server.service.audit.record("invited", by=caller.name, name=name, role=invitee.role)
    return Invitation(name=name, role=invitee.role, token=token, url=server.url, ca=server.ca)


@router.delete("/tokens/{name}", status_code=204)
async def revoke(caller: Admin, service: TheService, name: str) -> None:
    if name == ADMIN:
        raise Conflict(f"to replace this token, delete {ADMIN_TOKEN_FILE} and restart the server")
    if not await asyncio.to_thread(service.tokens.revoke, name):
        raise HTTPException(404, f"{name!r:.100} has no token; check the name")
    service.audit.record("revoked", by=caller.name, name=name)
    service.dismiss(name, "its token was revoked")


def _history(service: Service, name: str) -> History:
    return History(service.store.folder, service.find(name).id)


def _json(text: bytes) -> Response:
    return Response(text, media_type="application/json")


def _blocking(chunks: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
    async def take() -> bytes:
        return await anext(chunks, b"")

    return iter(lambda: asyncio.run_coroutine_threadsafe(take(), loop).result(), b"")

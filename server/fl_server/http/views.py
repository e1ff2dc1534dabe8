"""The JSON that people and scripts read and send."""

from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, Field

from fl_server.access import Role
from fl_server.coordinator.records import Figures, Score
from fl_server.coordinator.run import Run
from fl_server.coordinator.stopping import epsilon_after, last_round
from fl_server.service import Service
from fl_shared.messages import PROTOCOL, JobState
from fl_shared.settings import Name, Settings

VERSION = version("fedlane")


class Problem(BaseModel):
    detail: str = Field(description="One line, with the cause and the cure.")


PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for status in (400, 401, 403, 404, 409, 413, 422, 507)
}
"""Spelled out, since FastAPI would give a `model` the media type of the route's own reply."""


class Health(BaseModel):
    status: str = "ok"


class Status(BaseModel):
    version: str
    protocol: int
    uptime: float = Field(description="Seconds.")
    time: float = Field(description="The server's clock, in seconds since 1970.")
    jobs: int
    jobs_running: int
    clients: int
    clients_online: int

    @staticmethod
    def of(service: Service) -> "Status":
        runs, sites = service.coordinator.runs.values(), service.roster.sites.values()
        return Status(
            version=VERSION,
            protocol=PROTOCOL,
            uptime=service.clock() - service.started_at,
            time=service.clock(),
            jobs=len(runs),
            jobs_running=sum(run.state == "running" for run in runs),
            clients=len(sites),
            clients_online=sum(site.online for site in sites),
        )


class JobView(BaseModel):
    name: str
    id: str
    task: str
    state: JobState
    round: int = Field(description="How many rounds are committed.")
    rounds: int
    waiting_for: str | None
    pending: list[str] = Field(description="The sites that owe an answer now.")
    pending_since: float | None = Field(description="When the first of them was asked.")
    reason: str | None = Field(description="Why it ended.")
    metrics: Figures = Field(description="The latest pooled evaluation.")
    best: Score | None
    best_metric: str = Field(description="The figure by which `best` is chosen.")
    best_mode: Literal["min", "max"]
    seconds_left: float | None
    bytes_up: int
    bytes_down: int
    epsilon: float | None = Field(description="Spent so far, under central privacy.")
    submitted_at: float
    ended_at: float | None
    settings: dict[str, Any]

    @staticmethod
    def of(run: Run) -> "JobView":
        job, progress = run.job, run.progress
        is_timed = progress.round and not progress.ended
        rounds_left = last_round(job) - progress.round if is_timed else 0
        return JobView(
            **progress.model_dump(include=JobView.model_fields.keys() - {"state"}),
            name=job.name,
            id=run.id,
            task=job.task,
            state=run.state,
            rounds=job.rounds,
            waiting_for=None if progress.ended else run.waiting_for or "the server's own work",
            best_metric=job.evaluate.best.metric,
            best_mode="max" if job.evaluate.sign_of(job.evaluate.best) > 0 else "min",
            pending=list(run.seats),
            pending_since=min((seat.opened_at for seat in run.seats.values()), default=None),
            seconds_left=progress.seconds / progress.round * rounds_left if is_timed else None,
            epsilon=epsilon_after(job, progress.round),
            settings=job.as_written(),
        )


class CurvePoint(BaseModel):
    """A round without the names of its sites."""

    round: int
    sites: int = Field(description="How many updates counted.")
    examples: int
    seconds: float
    bytes_up: int
    bytes_down: int
    metrics: Figures
    started_at: float
    aggregate_seconds: float
    epsilon: float | None


class Invitee(Settings):
    name: Name
    role: Role = "site"


class Invitation(BaseModel):
    name: str
    role: Role
    token: str
    url: str
    ca: str | None = Field(description="The certificate to trust, if the server made its own.")

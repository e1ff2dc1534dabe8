"""The JSON that people and scripts read and send."""

from typing import Any

from pydantic import BaseModel, Field

from fl_server.access import Role
from fl_server.coordinator.records import Figures, Score
from fl_server.coordinator.run import Run
from fl_server.coordinator.stopping import epsilon_after
from fl_shared.messages import JobState
from fl_shared.settings import Name, Settings


class Problem(BaseModel):
    detail: str = Field(description="One line, with the cause and the cure.")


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


class JobView(BaseModel):
    name: str
    id: str
    task: str
    state: JobState
    round: int = Field(description="How many rounds are committed.")
    rounds: int
    waiting_for: str | None
    reason: str | None = Field(description="Why it ended.")
    metrics: Figures = Field(description="The latest pooled evaluation.")
    best: Score | None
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
        left = (
            progress.seconds / progress.round * (job.rounds - progress.round) if is_timed else None
        )
        return JobView(
            **progress.model_dump(include=JobView.model_fields.keys() - {"state"}),
            name=job.name,
            id=run.id,
            task=job.task,
            state=run.state,
            rounds=job.rounds,
            waiting_for=None if progress.ended else run.waiting_for or "the server's own work",
            seconds_left=left,
            epsilon=epsilon_after(job, progress.round),
            settings=job.as_written(),
        )


class Invitee(Settings):
    name: Name
    role: Role = "site"


class Invitation(BaseModel):
    name: str
    role: Role
    token: str
    url: str
    ca: str | None = Field(description="The certificate to trust, if the server made its own.")

"""A job in progress: its exchanges, and the few moves from which its course is written."""

import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from fl_server.coordinator.actions import Action, Save
from fl_server.coordinator.exchange import Answer, Exchange, Payloads, some_of
from fl_server.coordinator.records import JobRecord, Progress
from fl_server.coordinator.roster import Roster
from fl_shared.messages import Assignment, Ending, JobState, Kind

Result = TypeVar("Result")
Steps = Generator[Action | str, Any, Result]
"""A stretch of a job's course.

It yields an action, and is resumed with the result. Or it yields, in words, what it is
waiting for, and is resumed after the next event, to look again.
"""

LONGEST_PAUSE = 30


class Run:
    def __init__(self, record: JobRecord, roster: Roster, clock: Callable[[], float]) -> None:
        self.brief, self.progress = record.brief, record.progress
        self.id, self.job = self.brief.id, self.brief.job
        self.roster, self.clock = roster, clock
        self.waiting_for: str | None = None
        self.is_stalled = False
        """True while too few sites, or the server's storage, hold it up."""
        self.seats: dict[str, Exchange] = {}
        """The exchange in which each busy site owes an answer."""
        self.unfit: dict[str, str] = {}
        """Why sites have declined the whole job."""
        self.bytes_down = 0
        self.wake_at = math.inf
        """The next moment at which time alone can change something."""
        self._names = None if self.job.clients.names is None else set(self.job.clients.names)

    @property
    def state(self) -> JobState:
        return "waiting" if self.is_stalled and not self.progress.ended else self.progress.state

    def admits(self, name: str, task: str) -> bool:
        return task == self.job.task and (self._names is None or name in self._names)

    def candidates(self) -> list[str]:
        """The sites that could take part now."""
        online = (site for site in self.roster.sites.values() if site.online)
        names = (site.name for site in online if self.admits(site.name, site.task))
        return sorted(name for name in names if name not in self.unfit)

    def has_evaluators(self) -> bool:
        sites = self.roster.sites.values()
        return any(site.evaluates and self.admits(site.name, site.task) for site in sites)

    def assignment(self, name: str) -> Assignment | None:
        if (exchange := self.seats.get(name)) is None:
            return None
        version = exchange.version
        return Assignment(
            exchange=exchange.id,
            kind=exchange.kind,
            job=self.id,
            round=exchange.round,
            counted=self._counted(name),
            model=version.model if version else None,
            patch=version.patch if version else None,
            control=version.control if version and exchange.kind == "train" else None,
            payload=exchange.payloads.get(name, {}),
        )

    def ending(self, name: str) -> Ending:
        progress = self.progress
        return Ending(
            job=self.id,
            name=self.job.name,
            state=progress.state,
            reason=progress.reason,
            model=progress.version.model if progress.version else None,
            counted=self._counted(name),
        )

    def _counted(self, name: str) -> int:
        return counted.round if (counted := self.progress.counted.get(name)) else 0

    def accept(self, answer: Answer) -> None:
        exchange = self.seats.pop(answer.site)
        del exchange.pending[answer.site]
        answer.round, answer.asked_at = exchange.round, exchange.opened_at
        answer.answered_at = self.clock()
        exchange.answers[answer.site] = answer

    def excuse(self, name: str, reason: str) -> None:
        """Go on without a site's answer, and say why."""
        if exchange := self.seats.pop(name, None):
            del exchange.pending[name]
            exchange.excused[name] = reason
            self.blame(name, f"{exchange.topic}: {reason}")

    def blame(self, name: str, fault: str) -> None:
        self.roster.update(name, last_error=f"job {self.job.name}, {fault}")

    def open(
        self, kind: Kind, round: int, cohort: Iterable[str], payloads: Payloads | None = None
    ) -> Exchange:
        now = self.clock()
        deadline = now + (self.job.clients.timeout or math.inf)
        pending = dict.fromkeys(cohort)
        exchange = Exchange(kind, round, self.progress.version, now, deadline, {}, payloads or {})
        for name in pending:
            if self.roster.is_online(name):
                exchange.pending[name] = None
                self.seats[name] = exchange
                self.roster.woken.add(name)
            else:
                exchange.excused[name] = "it is offline"
        return exchange

    def is_closed(self, exchange: Exchange) -> bool:
        if self.has_come(exchange.deadline):
            for name in list(exchange.pending):
                self.excuse(name, f"no answer in {self.job.clients.timeout:g} s; raise timeout")
        return not exchange.pending

    def has_come(self, moment: float) -> bool:
        if self.clock() < moment:
            self.wake_at = min(self.wake_at, moment)
            return False
        return True

    def ask(
        self, kind: Kind, round: int, cohort: Iterable[str], payloads: Payloads | None = None
    ) -> Steps[Exchange]:
        """Hold an exchange, until every site has answered or is excused."""
        exchange = self.open(kind, round, cohort, payloads)
        while not self.is_closed(exchange):
            yield f"{some_of(exchange.pending)} to answer {exchange.topic}"
        return exchange

    def enough_sites(self, count: int) -> Steps[list[str]]:
        while len(names := self.candidates()) < count:
            self.is_stalled, missing = True, count - len(names)
            declined = [f"{name} declined: {reason}" for name, reason in self.unfit.items()]
            tasks = {site.task for site in self.roster.sites.values() if site.online}
            others = [] if names else sorted(map(repr, tasks - {self.job.task}))
            yield (
                f"{missing} more site{'s' * (missing > 1)} with task {self.job.task!r}"
                f" ({len(names)} of {count} are here)"
                + (f"; {some_of(declined, '; ')}" if declined else "")
                + (f"; other sites have task {some_of(others)}" if others else "")
            )
        return names

    def pause(self, attempt: int, what: str, excused: dict[str, str]) -> Steps[None]:
        """Wait before another attempt, longer each time, unless the sites change."""
        until = self.clock() + min(0.25 * 2 ** min(attempt, 10), LONGEST_PAUSE)
        names = self.candidates()
        reasons = some_of([f"{name}: {reason}" for name, reason in excused.items()], "; ")
        while not self.has_come(until) and names == self.candidates():
            yield f"another attempt at {what}, which had too few answers ({reasons})"

    def next_progress(self, **changes: Any) -> Progress:
        return self.progress.model_copy(update=changes)

    def save(self, action: Save) -> Steps[None]:
        """Nothing is served before it is stored."""
        yield action
        self.progress = action.progress
        self.brief = action.brief or self.brief

    def note(self, **changes: Any) -> Steps[None]:
        yield from self.save(Save(self.next_progress(**changes)))

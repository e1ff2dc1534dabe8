"""The course of a job, from its first site to its last evaluation."""

from itertools import count
from typing import Any

from fl_server.coordinator import stopping
from fl_server.coordinator.actions import Combine, Found, Gathered, Inspect, Overflow, Pool, Save
from fl_server.coordinator.exchange import Answer
from fl_server.coordinator.gathering import Buffer, collect, gather_cohort
from fl_server.coordinator.records import Counted, RoundRecord, Version, Visit
from fl_server.coordinator.run import Run, Steps
from fl_server.coordinator.tables import survey
from fl_shared.messages import JobState


def course(run: Run) -> Steps[None]:
    """It starts wherever the stored progress stands, so a restart is no special case."""
    job = run.job
    if run.progress.version is None:
        yield from agree_on_table(run)
        if job.only_looks:
            return (yield from end(run, "finished"))
        yield from found_model(run)
    yield Inspect()
    buffer = Buffer(run, job.aggregate.buffer) if job.aggregate.buffer else None
    while True:
        if stopping.evaluation_is_due(job, run.progress):
            yield from evaluate(run)
        if reason := stopping.reason_to_stop(job, run.progress):
            return (yield from end(run, "finished", reason))
        yield from train(run, buffer)


def agree_on_table(run: Run) -> Steps[None]:
    if run.job.table is None or run.progress.surveyed:
        return

    def ask(payload: dict[str, Any]) -> Steps[dict[str, Any]]:
        attempt = 0
        while True:
            cohort = yield from run.enough_sites(run.job.clients.to_start)
            exchange = yield from run.ask("statistics", 0, cohort, dict.fromkeys(cohort, payload))
            if len(exchange.answers) >= min(run.job.clients.min, run.job.clients.to_start):
                return {answer.site: answer.contribution.record for answer in exchange.in_order}
            yield from run.pause(attempt := attempt + 1, exchange.topic, exchange.excused)

    plan, report = yield from survey(run.job, ask, run.brief.plan if run.job.init else None)
    brief = run.brief.model_copy(update={"plan": plan})
    yield from run.save(Save(run.next_progress(surveyed=True), brief=brief, statistics=report))


def found_model(run: Run) -> Steps[None]:
    """Version 0 is the model of the first site by name that gives one."""
    for attempt in count():
        excused: dict[str, str] = {}
        for name in (yield from run.enough_sites(run.job.clients.to_start)):
            exchange = yield from run.ask("layout", 0, [name])
            if answer := exchange.answers.get(name):
                version, resident = yield Found(answer)
                progress = run.next_progress(state="running", version=version, resident=resident)
                fixed = {"layout": answer.contribution.layout}
                fixed["resident"] = resident if run.job.init else None
                brief = run.brief.model_copy(update=fixed)
                return (yield from run.save(Save(progress, brief=brief)))
            excused |= exchange.excused
        yield from run.pause(attempt, "the first model", excused)


def train(run: Run, buffer: Buffer | None) -> Steps[None]:
    """One round: gather updates until they give a version, and commit it."""
    for attempt in count():
        started_at, gathered = yield from buffer.gather() if buffer else gather_cohort(run, attempt)
        closed_at = run.clock()
        if version := (yield from combine(run, gathered)):
            return (yield from commit(run, gathered, version, started_at, closed_at))
        if buffer:
            buffer.put_back(gathered.answers)
        yield from run.note(cohort=None, masked=None)
        yield from run.pause(attempt, f"round {run.progress.round + 1}", gathered.excused)


def combine(run: Run, gathered: Gathered) -> Steps[Version | None]:
    """The next version, or None if too few updates are left for one."""
    job, buffer = run.job, run.job.aggregate.buffer
    # A private round may not depend on how many were sampled, so even an empty one commits.
    needed = 0 if job.privacy else buffer.size if buffer else job.clients.quorum
    while len(gathered.answers) >= needed:
        try:
            return (yield Combine(gathered, population=len(run.candidates())))
        except Overflow as error:
            if gathered.unmasking or not any(answer.peak for answer in gathered.answers):
                raise
            largest = max(gathered.answers, key=lambda answer: answer.peak)
            gathered.answers.remove(largest)
            gathered.excused[largest.site] = f"its update was left out, because {error}"
            run.blame(largest.site, f"round {largest.round}: {gathered.excused[largest.site]}")
    return None


def commit(
    run: Run, gathered: Gathered, version: Version, started_at: float, closed_at: float
) -> Steps[None]:
    old, answers = run.progress, gathered.answers
    record = RoundRecord(
        round=old.round + 1,
        clients=[answer.site for answer in answers],
        examples=sum(answer.contribution.examples for answer in answers),
        seconds=run.clock() - started_at,
        bytes_up=sum(answer.size for answer in answers),
        bytes_down=run.bytes_down,
        started_at=started_at,
        aggregate_seconds=run.clock() - closed_at,
        excused=gathered.excused,
        epsilon=stopping.epsilon_after(run.job, old.round + 1),
    )
    run.bytes_down = 0
    weigh = run.job.aggregate.weight_of
    counted = {
        a.site: Counted(round=a.round, weight=weigh(a.contribution.examples)) for a in answers
    }
    progress = run.next_progress(
        round=record.round,
        version=version,
        cohort=None,
        masked=None,
        counted=old.counted | counted,
        evaluated=old.evaluated if run.has_evaluators() else record.round,
        bytes_up=old.bytes_up + record.bytes_up,
        bytes_down=old.bytes_down + record.bytes_down,
        seconds=old.seconds + record.seconds,
    )
    visits = tuple(_visit(answer, record) for answer in answers)
    yield from run.save(Save(progress, round=record, visits=visits))
    for answer in answers:
        run.roster.update(answer.site, last_error=None)


def _visit(answer: Answer, record: RoundRecord) -> Visit:
    told, took = answer.contribution, answer.answered_at - answer.asked_at
    download = min(told.download_seconds, took)
    work = min(told.work_seconds, took - download)
    return Visit(
        site=answer.site,
        round=record.round,
        examples=told.examples,
        staleness=record.round - answer.round,
        start_seconds=answer.asked_at - record.started_at,
        download_seconds=download,
        train_seconds=work,
        upload_seconds=took - download - work,
    )


def evaluate(run: Run) -> Steps[None]:
    number, started_at = run.progress.round, run.clock()
    if number == stopping.last_round(run.job):
        run.seats.clear()  # updates that are still being trained can no longer count
    while True:
        names = yield from run.enough_sites(1)
        cohort = [n for n in names if run.roster.sites[n].evaluates and n not in run.seats]
        gathered = yield from collect(run, "evaluate", number, cohort)
        # When every site is cut off, the evaluation waits for them and is not lost.
        if gathered.answers or run.candidates():
            break
    pooled, by_site = (yield Pool(gathered)) if gathered.answers else ({}, {})
    seconds = run.progress.seconds + run.clock() - started_at
    progress = run.next_progress(masked=None, seconds=seconds)
    progress = stopping.with_evaluation(run.job, progress, pooled)
    untrained = None if number else RoundRecord(round=0, started_at=run.clock())
    yield from run.save(Save(progress, round=untrained, site_metrics=by_site))


def end(run: Run, state: JobState, reason: str | None = None) -> Steps[None]:
    run.seats.clear()
    yield from run.note(state=state, reason=reason, cohort=None, masked=None, ended_at=run.clock())
    run.roster.woken.update(run.roster.sites)

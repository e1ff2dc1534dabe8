"""When a job evaluates, which version is its best, and when it stops."""

from bisect import bisect_right
from functools import lru_cache

from fl_server.coordinator.records import Figures, Progress, Score
from fl_shared.accounting import Steps, epsilon_of
from fl_shared.job import Best, CentralPrivacy, Job


def epsilon_after(job: Job, rounds: int) -> float | None:
    return _epsilon(job.privacy, rounds) if job.privacy else None


@lru_cache(256)
def _epsilon(privacy: CentralPrivacy, rounds: int) -> float:
    return epsilon_of([Steps(privacy.sample_rate, privacy.noise_multiplier, rounds)], privacy.delta)


def last_round(job: Job) -> int:
    if (privacy := job.privacy) is None:
        return job.rounds
    return bisect_right(
        range(1, job.rounds + 1), privacy.epsilon, key=lambda n: _epsilon(privacy, n)
    )


def evaluation_is_due(job: Job, progress: Progress) -> bool:
    number = progress.round
    planned = number == last_round(job) or (number > 0 and number % job.evaluate.every == 0)
    return planned and progress.evaluated != number


def with_evaluation(job: Job, progress: Progress, figures: Figures) -> Progress:
    def better(rule: Best, score: Score | None) -> Score | None:
        value, sign = figures.get(rule.metric), job.evaluate.sign_of(rule)
        if value is None or (score and sign * value <= sign * score.value):
            return score
        return Score(round=progress.round, value=value)

    watched = better(job.evaluate.watched, progress.watched)
    was_measured = figures.get(job.evaluate.watched.metric) is not None
    return progress.model_copy(
        update={
            "evaluated": progress.round,
            "metrics": figures,
            "best": better(job.evaluate.best, progress.best),
            "watched": watched,
            "unimproved": progress.unimproved + was_measured if watched is progress.watched else 0,
        }
    )


def reason_to_stop(job: Job, progress: Progress) -> str | None:
    stop, rule, score = job.evaluate.stop, job.evaluate.watched, progress.watched
    if progress.round >= job.rounds:
        return "all rounds are done"
    if progress.round >= last_round(job):
        return "one more round would pass the privacy budget"
    if stop is None or score is None:
        return None
    sign = job.evaluate.sign_of(rule)
    if stop.target is not None and sign * score.value >= sign * stop.target:
        return f"{rule.metric} reached {stop.target:g}"
    if stop.patience is not None and progress.unimproved >= stop.patience:
        return f"{rule.metric} has not improved since round {score.round}"
    return None

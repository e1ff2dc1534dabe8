"""A job's result: a version of its model, and the card that describes it."""

from collections.abc import Iterator

import numpy as np

from fl_server.coordinator.run import Run
from fl_server.store import Store
from fl_shared import limits
from fl_shared.errors import FedlaneError
from fl_shared.export import whole_model
from fl_shared.messages import File
from fl_shared.tensorfile import views


class NotFound(FedlaneError):
    pass


def find_version(store: Store, run: Run, version: str) -> tuple[int, File]:
    """`version` is "latest", "best" or a round's number."""
    progress, kept = run.progress, store.versions(run.id)
    if not kept:
        raise NotFound(f"job {run.job.name} has no model yet; see `fl-server status`")
    named = {"latest": progress.round, "best": progress.best_round}
    number = named[version] if version in named else int(version)
    if number not in kept:
        raise NotFound(
            f"job {run.job.name} has no version {number}: it was pruned or is yet to come;"
            f" ask for best, or for {progress.round}"
        )
    return number, kept[number]


def model_bytes(store: Store, run: Run, model: File) -> Iterator[bytes | memoryview]:
    """The files are mapped at once, so a download outlasts the pruning of its version."""
    assert run.brief.layout
    shelf = store.shelf(run.id)
    arrays: dict[str, np.ndarray] = {}
    for file in filter(None, (model, run.progress.resident)):
        shelf.verify(file.digest)
        arrays |= views(np.frombuffer(shelf.mapped(file.digest), np.uint8))

    def blocks_of(name: str) -> Iterator[np.ndarray]:
        flat = arrays[name].reshape(-1).view(np.uint8)
        return (flat[start : start + limits.MIB] for start in range(0, flat.size, limits.MIB))

    return whole_model(run.brief.layout, blocks_of, run.brief.plan)


def model_card(store: Store, run: Run, number: int) -> str:
    job, rounds = run.job, [record for record in store.rounds(run.id) if record.round <= number]
    names = sorted({name for record in rounds for name in record.clients})
    last = rounds[-1] if rounds else None
    spent = {name: getattr(run.roster.sites.get(name), "epsilon", None) for name in names}
    privacy = [
        *(["secure aggregation"] if job.aggregate.secure else []),
        *(
            [f"central, epsilon {last.epsilon:.3g} at delta {job.privacy.delta:g}"]
            if job.privacy and last and last.epsilon
            else []
        ),
        *(f"{_code(n)} reports epsilon {e:.3g} over all jobs" for n, e in spent.items() if e),
    ]
    metrics = [
        f"{_code(name)} {'undefined' if value is None else format(value, '.5g')}"
        for name, value in (last.metrics if last else {}).items()
    ]
    lines = [
        f"# Model card: {_code(job.name)}",
        "",
        f"- Version: round {number} of {job.rounds}; the job is {run.state}",
        f"- Sites: {', '.join(map(_code, names)) or 'none trained'}",
        f"- Examples in its last round: {last.examples if last else 0}",
        f"- Metrics, pooled over held-out rows: {', '.join(metrics) or 'not evaluated'}",
        f"- Privacy: {'; '.join(privacy) or 'rows stayed at the sites; no further protection'}",
        "",
        "The job's settings:",
        "",
        *(f"    {line}" for line in job.model_dump_json(exclude_unset=True, indent=2).splitlines()),
    ]
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """Names stay text in Markdown."""
    return "`" + "".join(c if c.isprintable() and c != "`" else "'" for c in text) + "`"

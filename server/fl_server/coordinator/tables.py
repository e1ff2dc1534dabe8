"""The statistics exchanges of a table job, and the plan that follows from them."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from fl_server.tables.pooling import pool_counts, pool_moments
from fl_server.tables.report import Json, add_histograms, build_report, histogram_edges
from fl_shared.errors import ConfigError, ProtocolError
from fl_shared.job import Job
from fl_shared.settings import parse
from fl_shared.tables.labels import label_of
from fl_shared.tables.plan import Plan
from fl_shared.tables.records import Question, Record, Summary
from fl_shared.tables.settings import MAGNITUDE, Table

Ask = Callable[[Json], Generator[Any, Any, Mapping[str, Json]]]


def refuse_unlisted(job: Job, plan: Json | None = None) -> None:
    """Refuse, at submission, a job that cannot come to a plan, or whose given plan misfits."""
    table = _table_of(job)
    if plan is not None:
        if key := parse(Plan, plan, "preprocessing.json").misfit(table):
            raise ConfigError(f"table: {key} is not that of the init's job; make them the same")
    elif job.hides_sites and job.only_looks:
        raise ConfigError(
            "a statistics job shows each site's figures; remove secure and [privacy] from it"
        )
    elif job.hides_sites and table.unlisted():
        raise ConfigError(
            "with secure or [privacy], no site tells its statistics;"
            f" add to [table]: {table.unlisted()}"
        )


def check_record(job: Job, payload: Json, record: Json) -> None:
    table, edges = _table_of(job), Question.model_validate(payload).edges or {}
    answer = parse(Record, record, "bad statistics", ProtocolError)
    if answer.columns and (edges or answer.columns.keys() != set(table.columns)):
        raise ProtocolError("bad statistics: the columns are not those that were asked for")
    if not answer.columns and not edges and not job.only_looks and table.unlisted():
        raise ProtocolError(f"the statistics are withheld; add to [table]: {table.unlisted()}")
    if any(summary.values > answer.rows for summary in answer.columns.values()):
        raise ProtocolError("bad statistics: a column has more values than the table has rows")
    for name, counts in answer.histograms.items():
        if name not in edges or len(counts) != len(edges[name]) + 1 or sum(counts) > answer.rows:
            raise ProtocolError("bad statistics: a histogram does not fit its edges or the rows")


def survey(job: Job, ask: Ask, plan: Json | None = None) -> Generator[Any, Any, tuple[Json, Json]]:
    """Agree on a plan, unless one is given. A statistics job trains nothing, so its plan is empty.

    Raises ConfigError where the sites' tables allow no model.
    """
    table = _table_of(job)
    refuse_unlisted(job, plan)
    records = {} if plan or job.hides_sites else (yield from _ask(ask, Question()))
    told = {name: record for name, record in records.items() if record.columns}
    summaries = {name: [r.columns[name] for r in told.values()] for name in table.columns}
    regression = _is_regression(table, summaries[table.target])
    report = build_report(table, records, regression)
    if not job.only_looks or plan:
        return plan or _plan(table, records, summaries, regression), report
    if edges := histogram_edges(report):
        add_histograms(report, edges, (yield from _ask(ask, Question(edges=edges))))
    return {}, report


def _table_of(job: Job) -> Table:
    assert job.table is not None
    return job.table


def _ask(ask: Ask, question: Question) -> Generator[Any, Any, dict[str, Record]]:
    records = yield from ask(question.model_dump(exclude_none=True))
    return {name: Record.model_validate(records[name]) for name in sorted(records)}


def _is_regression(table: Table, targets: list[Summary]) -> bool:
    """A site gives moments if its targets are numbers, and counts if they may be classes."""
    if table.stated_kind:
        return table.stated_kind == "regression"
    return any(target.moments and target.counts is None for target in targets)


def _plan(
    table: Table,
    records: Mapping[str, Record],
    summaries: Mapping[str, list[Summary]],
    regression: bool,
) -> Json:
    everyone_told = all(record.columns for record in records.values())

    def numeric(name: str) -> Json:
        bounds = table.bounds.get(name)
        if (moments := pool_moments(summaries[name])) and (everyone_told or not bounds):
            varies = moments.std > max(1e-12 * abs(moments.mean), 1 / MAGNITUDE)
            mean, scale = moments.mean, moments.std if varies else abs(moments.mean) or 1.0
        elif bounds:
            mean, scale = sum(bounds) / 2, (bounds[1] - bounds[0]) / 4
        else:
            raise ConfigError(f"no site has enough values in {name!r}; remove it, or give bounds")
        return {"name": name, "mean": mean, "scale": scale, "bounds": bounds}

    def categorical(name: str) -> Json:
        listed = [label_of(value) for value in table.categories.get(name, [])]
        return {"name": name, "categories": listed or list(pool_counts(summaries[name]))}

    plan = {
        "numeric": [numeric(name) for name in table.numeric],
        "categorical": [categorical(name) for name in table.categorical],
        "target": numeric(table.target) if regression else _classes(table, summaries[table.target]),
        "hidden": table.layers,
        "rows": sum(record.rows for record in records.values()) or None,
    }
    return parse(Plan, plan, "the sites' tables make no model").model_dump(exclude_none=True)


def _classes(table: Table, targets: list[Summary]) -> Json:
    groups = table.listed_classes or {label: [label] for label in pool_counts(targets)}
    if len(groups) < 2:
        raise ConfigError(
            f"the sites name fewer than two classes of {table.target!r}, and none names a rare"
            ' one; list classes in [table], or set kind = "regression"'
        )
    merged = {value: name for name, group in groups.items() for value in group if value != name}
    return {"name": table.target, "classes": list(groups), "merged": merged}

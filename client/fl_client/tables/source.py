"""A site's table, as the daemon sees it. It is read afresh for each job."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fl_client.devices import resolve_device
from fl_client.round import Context
from fl_client.tables.cells import Cells
from fl_client.tables.encoding import encode_inputs, encode_targets
from fl_client.tables.files import MissingColumnError, read_sheet
from fl_client.tables.model import Examples, TableTask
from fl_client.tables.settings import TableConfig
from fl_client.tables.summaries import Summariser, refuse_identifiers
from fl_client.task import Task
from fl_shared.errors import ConfigError, DataError, ProtocolError, TaskError
from fl_shared.job import Job
from fl_shared.seeds import seeded_generator
from fl_shared.settings import parse
from fl_shared.tables.labels import column_key
from fl_shared.tables.plan import Plan
from fl_shared.tables.records import Question, Record
from fl_shared.tables.settings import Table

log = logging.getLogger(__name__)


class TableSource:
    def __init__(self, config: TableConfig, root: Path) -> None:
        self._config = config
        self._path = _readable(root / config.path)
        self._val_path = _readable(root / config.val_path) if config.val_path else None
        self.evaluates = bool(config.val_path or config.val_fraction)

    def resolve_device(self, request: str) -> str:
        return resolve_device(request, TableTask.framework)

    def statistics(self, job: Job, payload: dict[str, Any], released: bool) -> dict[str, Any]:
        """The record for one statistics exchange: of the training rows, if the job trains."""
        table = self._allowed_table(job)
        question = parse(Question, payload, "bad statistics request", ProtocolError)
        if not set(question.edges or ()) <= {*table.numeric, table.target}:
            raise ProtocolError("bad statistics request: it names a column that the job does not")
        released = released and not job.hides_sites
        if not released and not job.only_looks and table.unlisted():
            raise TaskError(
                "this site's privacy rule withholds its statistics;"
                f" add to the job's [table]: {table.unlisted()}"
            )
        cells = self._read(self._path, table)
        count = len(cells.rows)
        rows = np.arange(count) if job.only_looks else np.flatnonzero(~self.held_out(count))
        summariser = Summariser(cells, rows, self._config.min_count)
        if not released:
            record = Record(rows=len(rows))
        elif question.edges:
            record = Record(rows=len(rows), histograms=summariser.histograms(question.edges))
        else:
            record = Record(rows=len(rows), columns=summariser.summaries(table))
        return record.model_dump(exclude_defaults=True)

    def make_task(self, context: Context, job: Job, plan: dict[str, Any]) -> Task:
        table = self._allowed_table(job)
        agreed = parse(Plan, plan, "bad table plan", ProtocolError)
        if key := agreed.misfit(table):
            raise ProtocolError(f"bad table plan: its {key} is not the job's")
        inputs, targets = self._examples(self._path, table, agreed)
        held_out = self.held_out(len(targets))
        train = _labelled(self._path, inputs, targets, ~held_out)
        val = None
        if self._val_path:
            val = _labelled(self._val_path, *self._examples(self._val_path, table, agreed))
        elif self.evaluates:
            val = _labelled(self._path, inputs, targets, held_out)
        all_rows = agreed.rows or len(train[1]) * job.clients.to_start
        return TableTask(agreed, train, val, all_rows, usual_metrics=not job.evaluate.metrics)

    def _allowed_table(self, job: Job) -> Table:
        if job.table is None:
            raise TaskError(
                "this site has a table, and the job names no columns; add [table] to it"
            )
        if self._config.columns is not None:
            allowed = set(map(column_key, self._config.columns))
            for name in job.table.columns:
                if column_key(name) not in allowed:
                    raise TaskError(
                        f"this site lets no job use column {name!r}; remove it from the job,"
                        " or ask the site to add it to its columns"
                    )
        return job.table

    def _read(self, path: Path, table: Table) -> Cells:
        try:
            sheet = read_sheet(path, table.columns, self._config)
        except MissingColumnError as error:
            log.error("%s", error)  # its hint quotes the file, so the server gets only the name
            raise TaskError(
                f"this site's table has no column {error.column!r}; remove it from the job,"
                " or add or rename it at the site"
            ) from None
        return Cells(sheet, self._config, [*table.numeric, table.target])

    def _examples(self, path: Path, table: Table, plan: Plan) -> Examples:
        cells = self._read(path, table)
        labels = {name: cells.labels(name) for name in table.categorical}
        for name in labels if path == self._path else ():
            refuse_identifiers(name, labels[name])
        targets = encode_targets(cells, plan.target, self._config.min_count)
        return encode_inputs(cells, plan, labels), targets

    def held_out(self, count: int) -> np.ndarray:
        """Which of the table's rows are for validation, whatever the job.

        Each row has its own draw, so rows that are appended move few others across.
        """
        held_out = np.zeros(count, bool)
        if self._config.val_fraction:
            if count < 2:
                raise DataError(f"{self._path} has one row, too few to split; remove val_fraction")
            size = min(max(round(count * self._config.val_fraction), 1), count - 1)
            draws = seeded_generator("validation", self._config.val_seed).random(count)
            held_out[np.argpartition(draws, size)[:size]] = True
        return held_out


def _labelled(
    path: Path, inputs: np.ndarray, targets: np.ndarray, among: np.ndarray | bool = True
) -> Examples:
    usable = ~np.isnan(targets) & among
    if not usable.any():
        raise DataError(
            f"{path}: none of its training rows, or none of its validation rows, has a target"
            " that the job knows; fill in that column"
        )
    return inputs[usable], targets[usable]


def _readable(path: Path) -> Path:
    try:
        path.open("rb").close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read the table {str(path)!r}: {cause}; check the path") from None
    return path

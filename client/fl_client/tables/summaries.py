"""What a site tells of its columns, and what it keeps back."""

import numpy as np

from fl_client.tables.cells import Cells, Labels
from fl_shared.errors import TaskError
from fl_shared.tables.records import Moments, Summary
from fl_shared.tables.settings import CATEGORIES, TEXT_LENGTH, Table

FEW_CATEGORIES = 4
FEW_CLASSES = 20
"""So few values are never taken for identifiers. A target with more numbers is a quantity."""


class Summariser:
    """Describes some of the rows, and tells nothing that rests on fewer than `min_count`."""

    def __init__(self, cells: Cells, rows: np.ndarray, min_count: int) -> None:
        self._cells, self._rows, self._min_count = cells, rows, min_count

    def summaries(self, table: Table) -> dict[str, Summary]:
        return {
            **{name: self._numbers(name) for name in table.numeric},
            **{name: self._categories(name, FEW_CATEGORIES) for name in table.categorical},
            table.target: self._target(table),
        }

    def histograms(self, edges: dict[str, list[float]]) -> dict[str, list[int]]:
        histograms = {}
        for name, cuts in edges.items():
            if len(values := self._values(name)) >= self._min_count:
                bins = np.searchsorted(sorted(cuts), values, side="right")
                histograms[name] = np.bincount(bins, minlength=len(cuts) + 1).tolist()
        return histograms

    def _values(self, name: str) -> np.ndarray:
        values = self._cells.numbers(name)[self._rows]
        return values[~np.isnan(values)]

    def _numbers(self, name: str) -> Summary:
        values = self._values(name)
        if len(values) < self._min_count:
            return Summary(values=len(values))
        offsets = values - values[0]  # a constant column then has a spread of exactly 0
        moments = Moments(mean=values[0] + offsets.mean(), std=offsets.std())
        return Summary(values=len(values), moments=moments)

    def _categories(self, name: str, few: int) -> Summary:
        labels = self._cells.labels(name)
        refuse_identifiers(name, labels, few)
        counts = labels.counts(self._rows)
        named = {
            label: count
            for label, count in zip(labels.names, counts.tolist(), strict=True)
            if count >= self._min_count
        }
        if len(named) > CATEGORIES or any(len(label) > TEXT_LENGTH for label in named):
            raise TaskError(
                f"column {name!r} has over {CATEGORIES} categories, or one of over {TEXT_LENGTH}"
                " characters; remove it from the job"
            )
        return Summary(values=int(counts.sum()), counts=named)

    def _target(self, table: Table) -> Summary:
        """Where the job leaves the kind open, give what each possible kind needs."""
        name, kind = table.target, table.stated_kind
        share = 0.0 if kind else self._cells.share_of_numbers(name)
        if kind == "regression" or (share > 0.5 and self._cells.distinct(name) > 2 * FEW_CLASSES):
            return self._numbers(name)
        if share < 1:
            return self._categories(name, FEW_CLASSES)
        values, numbers = np.unique(self._values(name)), self._numbers(name)
        if len(values) > FEW_CLASSES or (values % 1).any():
            return numbers
        return self._categories(name, FEW_CLASSES).model_copy(update={"moments": numbers.moments})


def refuse_identifiers(name: str, labels: Labels, few: int = FEW_CATEGORIES) -> None:
    if len(labels.names) > max(labels.counts().sum() / 2, few):
        raise TaskError(
            f"most values of column {name!r} are distinct, as names or ids are, so this site does"
            " not use them as categories; remove the column from the job, or treat it as numbers"
        )

"""A data set held as nested NumPy arrays, with one row for each example."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fl_client.frameworks.steps import shuffled_rows, slices
from fl_client.round import Round
from fl_shared.errors import TaskError


class Rows:
    def __init__(self, data: Any, name: str) -> None:
        if isinstance(data, list):
            data = tuple(data)
        self.arrays = _map(np.asarray, data)
        lengths: set[int | None] = set()
        _map(lambda array: lengths.add(len(array) if array.ndim else None), self.arrays)
        if None in lengths or not lengths:
            raise TaskError(f"{name} holds something that is no array; give arrays, such as (x, y)")
        if len(lengths) > 1:
            raise TaskError(f"the arrays of {name} differ in length; give each one row per example")
        self.size = lengths.pop() or 0

    def take(self, rows: np.ndarray | slice) -> Any:
        return _map(lambda array: array[rows], self.arrays)

    def shuffled(self, round: Round) -> Iterator[Any]:
        """The batches of a round's training."""
        return map(self.take, shuffled_rows(self.size, round))

    def in_order(self, batch_size: int) -> Iterator[Any]:
        return map(self.take, slices(self.size, batch_size))


def _map(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _map(function, value) for key, value in data.items()}
    # A list of arrays is a model's inputs; a list of numbers or texts is one array.
    if isinstance(data, list) and data and len(getattr(data[0], "shape", ())):
        return [_map(function, value) for value in data]
    if isinstance(data, tuple):
        return tuple(_map(function, value) for value in data if value is not None)
    return function(data)

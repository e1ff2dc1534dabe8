"""Arrays or a source of batches, brought to the device."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fl_client.frameworks.jax.devices import put
from fl_client.frameworks.rows import Rows
from fl_client.frameworks.steps import repeat_passes
from fl_client.round import Round
from fl_shared.errors import TaskError


class Batches:
    """Anything that gives its batches again on each pass. It keeps its own order and batch size."""

    def __init__(self, source: Iterable[Any], name: str) -> None:
        if isinstance(source, Iterator | str) or not isinstance(source, Iterable):
            raise TaskError(
                f"{name} is a {type(source).__name__}; give arrays, such as (x, y),"
                " or batches that can be read more than once"
            )
        self._source, self._name = source, name

    @cached_property
    def size(self) -> int:
        return sum(Rows(batch, self._name).size for batch in self._source)

    def shuffled(self, round: Round) -> Iterator[Any]:
        return repeat_passes(lambda _: self.in_order(round.batch_size), round)

    def in_order(self, batch_size: int) -> Iterator[Any]:
        return (Rows(batch, self._name).arrays for batch in self._source)


def open_data(data: Any, name: str) -> Rows | Batches:
    # A list of arrays is (x, y); any other list holds batches.
    first = data[0] if isinstance(data, list) and data else data
    is_arrays = isinstance(data, tuple | Mapping) or hasattr(first, "shape")
    return Rows(data, name) if is_arrays else Batches(data, name)


def has_text(batch: Any) -> bool:
    return any(map(is_text, jax.tree.leaves(batch)))


def is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSTU"


def place(batch: Any, device: str) -> Any:
    """Numbers go to the device; strings stay as they are."""
    return jax.tree.map(lambda leaf: leaf if is_text(leaf) else put(leaf, device), batch)


def count_rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])

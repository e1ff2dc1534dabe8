"""Arrays or a tf.data pipeline, as batches."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fl_client.frameworks.keras.devices import on
from fl_client.frameworks.keras.reshuffle import reshuffler, stages
from fl_client.frameworks.rows import Rows
from fl_client.frameworks.steps import repeat_passes
from fl_client.round import Round
from fl_shared.errors import TaskError
from fl_shared.seeds import derive_seed

_SHUFFLE_BYTES = 256 * 2**20
_SHUFFLE_ROWS = 100_000

_BATCHING = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_ONE_FOR_ONE = ("_OptionsDataset", "_PrefetchDataset", "_ShuffleDataset", "CacheDataset")
_MAPS = ("_MapDataset", "_ParallelMapDataset")


class ArrayData(Rows):
    @cached_property
    def spec(self) -> Any:
        """The types of a batch of any size."""
        return tf.nest.map_structure(_spec_of, self.take(slice(1)))


class Pipeline:
    def __init__(self, dataset: tf.data.Dataset, name: str, model: keras.Model) -> None:
        self._dataset, self._name = dataset, name
        self._batched = _is_batched(dataset, model)
        with on("cpu"):
            self.reshuffled = reshuffler(dataset)
            self.spec = (dataset if self._batched else dataset.batch(1)).element_spec

    @cached_property
    def size(self) -> int:
        """The number of examples. Where the pipeline does not know it, one pass counts them."""
        self._require_end()
        examples = _before_batching(self._dataset) if self._batched else self._dataset
        if examples is not None and examples.cardinality() >= 0:
            return int(examples.cardinality())
        return sum(int(count_rows(batch)) for batch in self.in_order(256))

    def shuffled(self, round: Round) -> Iterator[Any]:
        def start_pass(number: int) -> Iterator[Any]:
            seed = derive_seed(round.seed, number)
            with on("cpu"):
                dataset = self.reshuffled(seed)
                if not self._batched:
                    dataset = dataset.shuffle(self._shuffle_buffer(), seed)
                return self._batches(dataset, round.batch_size)

        return repeat_passes(start_pass, round)

    def in_order(self, batch_size: int) -> Iterator[Any]:
        self._require_end()
        with on("cpu"):
            return self._batches(self.reshuffled(0), batch_size)

    def _require_end(self) -> None:
        if self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise TaskError(f"{self._name} has no end, so it has no size; remove its repeat()")

    def _batches(self, dataset: tf.data.Dataset, batch_size: int) -> Iterator[Any]:
        return iter((dataset if self._batched else dataset.batch(batch_size)).prefetch(2))

    def _shuffle_buffer(self) -> int:
        specs = tf.nest.flatten(self._dataset.element_spec)
        row_bytes = sum(4 * (spec.shape.num_elements() or 2**14) for spec in specs)
        return max(2, min(_SHUFFLE_ROWS, _SHUFFLE_BYTES // row_bytes))


def open_data(data: Any, name: str, model: keras.Model) -> ArrayData | Pipeline:
    if isinstance(data, tf.data.Dataset):
        return Pipeline(data, name, model)
    if not isinstance(data, tuple | list | dict) and not hasattr(data, "shape"):
        raise TaskError(
            f"{name} is a {type(data).__name__}; give a tf.data.Dataset or arrays, such as (x, y)"
        )
    return ArrayData(data, name)


def count_rows(batch: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]


def _spec_of(array: np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec((None, *array.shape[1:]), tf.constant(array).dtype)


def _is_batched(dataset: tf.data.Dataset, model: keras.Model) -> bool:
    element = dataset.element_spec
    shapes = [spec.shape for spec in tf.nest.flatten(element)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    for stage in stages(dataset):
        if type(stage).__name__ in (*_BATCHING, "_UnbatchDataset"):
            return type(stage).__name__ in _BATCHING
    # A generator may give batches too. Then they have the rank of the model's input.
    given = tf.nest.flatten(element[0] if isinstance(element, tuple) else element)
    wanted = getattr(model, "inputs", None) or []
    if len(given) == len(wanted) and given[0].shape.rank:
        return max(spec.shape.rank for spec in given) >= max(len(one.shape) for one in wanted)
    return all(shape.rank is None or shape[0] is None for shape in shapes)


def _before_batching(dataset: tf.data.Dataset) -> tf.data.Dataset | None:
    """The examples of a batched pipeline, with any that `drop_remainder` leaves out."""
    for stage in stages(dataset):
        kind = type(stage).__name__
        if kind in _BATCHING:
            return stage._inputs()[0]
        if kind not in _ONE_FOR_ONE + _MAPS:
            break
    return None

"""A task that needs no framework."""

from collections.abc import Iterable

import numpy as np

from fl_client.round import Round
from fl_client.task import Task
from fl_shared.errors import TaskError
from fl_shared.layout import Arrays, Spec, Tensor
from fl_shared.vector import Vector


class ArrayTask(Task):
    """Named NumPy arrays. A subclass's `train` changes or replaces those in `self.weights`."""

    framework = "numpy"

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = {name: np.asarray(array) for name, array in weights.items()}

    def train(self, round: Round) -> int:
        raise TaskError("an ArrayTask has no built-in loop; subclass it and write train(round)")

    def list_tensors(self) -> list[Tensor]:
        specs = [Spec.of(name, np.asarray(array)) for name, array in self.weights.items()]
        return [Tensor(**dict(s), role="trainable" if s.is_float else "buffer") for s in specs]

    def read_tensors(self, names: Iterable[str]) -> Vector:
        return Vector({name: np.asarray(self.weights[name]) for name in names})

    def write_tensors(self, arrays: Arrays) -> None:
        written: set[int] = set()
        for name, array in arrays.items():
            held = self.weights.get(name)
            # Writing in place spares fresh pages, but only an array of our own can take it.
            if _can_hold(held, array) and id(held) not in written:
                np.copyto(self.weights[name], array)
                written.add(id(held))
            else:
                self.weights[name] = array.copy()


def _can_hold(held: object, array: np.ndarray) -> bool:
    return (
        isinstance(held, np.ndarray)
        and (held.dtype, held.shape) == (array.dtype, array.shape)
        and held.flags.writeable
        and held.flags.owndata
    )

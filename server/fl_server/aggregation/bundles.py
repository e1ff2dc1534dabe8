"""Neighbouring small trainable tensors, treated as one flat array.

Each read and each NumPy call has a fixed cost, which is all there is to a tensor of 1 kB.
"""

from collections.abc import Iterable

from fl_shared.layout import ASpec, Tensor
from fl_shared.tensorfile import ArrayFile

BUNDLE_ELEMENTS = 1 << 18


class Bundles:
    """Each goes by the name of its first tensor."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._sizes: dict[str, int] = {}
        self._joined: set[str] = set()
        first: Tensor | None = None
        for tensor in tensors:
            size = self._sizes.get(first.name, first.size) + tensor.size if first else 0
            if tensor.role != "trainable":
                first = None
            elif first and first.dtype == tensor.dtype and size <= BUNDLE_ELEMENTS:
                self._sizes[first.name] = size
                self._joined.add(tensor.name)
            else:
                first = tensor

    def of(self, specs: Iterable[ASpec]) -> list[ASpec]:
        sizes = self._sizes
        return [
            spec.model_copy(update={"shape": (sizes[spec.name],)}) if spec.name in sizes else spec
            for spec in specs
            if spec.name not in self._joined
        ]

    def of_file(self, arrays: ArrayFile) -> ArrayFile:
        return ArrayFile(arrays.path, self.of(arrays.specs.values()), arrays.start)

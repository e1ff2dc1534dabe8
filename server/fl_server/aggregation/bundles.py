"""Neighbouring small tensors, treated as one flat array.

Each read and each NumPy call has a fixed cost, which is all there is to a tensor of 1 kB.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from fl_shared.layout import ASpec
from fl_shared.tensorfile import ArrayFile

BUNDLE_ELEMENTS = 1 << 18

Bundle = tuple[str, ...]


def find_bundles(specs: Iterable[ASpec], joins: Callable[[ASpec], bool]) -> list[Bundle]:
    bundles: list[list[str]] = []
    for (_, may_join), neighbours in groupby(specs, lambda spec: (spec.dtype, joins(spec))):
        room = 0
        for spec in neighbours if may_join else ():
            if spec.size >= room:
                bundles.append([])
                room = BUNDLE_ELEMENTS
            bundles[-1].append(spec.name)
            room -= spec.size
    return [tuple(bundle) for bundle in bundles if len(bundle) > 1]


def bundled(specs: Iterable[ASpec], bundles: Sequence[Bundle]) -> list[ASpec]:
    """The specs, with each bundle as one, under the name of its first."""
    by_name = {spec.name: spec for spec in specs}
    for first, *rest in bundles:
        size = by_name[first].size + sum(by_name.pop(name).size for name in rest)
        by_name[first] = by_name[first].model_copy(update={"shape": (size,)})
    return list(by_name.values())


def bundled_file(arrays: ArrayFile, bundles: Sequence[Bundle]) -> ArrayFile:
    return ArrayFile(arrays.path, bundled(arrays.specs.values(), bundles), arrays.start)

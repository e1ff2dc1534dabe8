"""A frame: four bytes of length, a msgpack `Contribution`, and its arrays' raw bytes."""

from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path

import xxhash

from fl_shared import limits
from fl_shared.errors import ProtocolError
from fl_shared.layout import Arrays, Spec, raw_bytes
from fl_shared.messages import Contribution, pack, unpack
from fl_shared.tensorfile import ArrayFile, offsets

PREFIX = 4


class Frame:
    """A frame to send. It is handed out in ranges, and never copied whole."""

    def __init__(self, contribution: Contribution, arrays: Arrays) -> None:
        self.contribution = contribution
        self.arrays = arrays
        head = pack(contribution)
        self._head = memoryview(len(head).to_bytes(PREFIX, "little") + head)
        self._edges = offsets(contribution.tensors, len(self._head))
        self.size = self._edges[-1]

    def range(self, start: int, stop: int) -> list[memoryview]:
        pieces = [self._head[start:stop]]
        first = max(bisect_right(self._edges, start) - 1, 0)
        for spec, at in zip(self.contribution.tensors[first:], self._edges[first:], strict=False):
            if at >= stop:
                break
            pieces.append(self.bytes_of(spec, max(start - at, 0), min(stop - at, spec.nbytes)))
        return [piece for piece in pieces if piece]

    def bytes_of(self, spec: Spec, start: int, stop: int) -> memoryview:
        return raw_bytes(self.arrays[spec.name])[start:stop]


def checksum(pieces: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def read_frame(path: Path, size: int) -> tuple[Contribution, ArrayFile]:
    """Open the frame in the first `size` bytes of a file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(PREFIX), "little")
        if length > min(size - PREFIX, limits.MESSAGE_BYTES):
            raise ProtocolError("the frame's header is longer than the frame or the limit")
        contribution = unpack(Contribution, file.read(length))
    arrays = ArrayFile(path, contribution.tensors, PREFIX + length)
    if len(arrays) != len(contribution.tensors):
        raise ProtocolError("the frame names a tensor twice")
    if arrays.end != size:
        raise ProtocolError(f"the frame has {size} bytes, but its header describes {arrays.end}")
    return contribution, arrays

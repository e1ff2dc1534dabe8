"""A frame: four bytes of length, a msgpack `Contribution`, and its arrays' raw bytes."""

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgpack
import xxhash

from fl_shared import limits
from fl_shared.errors import ProtocolError
from fl_shared.layout import Arrays, Spec, raw_bytes
from fl_shared.messages import Contribution, pack, unpack
from fl_shared.tensorfile import ArrayFile, offsets

PREFIX = 4
_TABLE_KEY = msgpack.packb("tensors")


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
        contribution = _unpack_header(file.read(length))
    arrays = ArrayFile(path, contribution.tensors, PREFIX + length)
    if len(arrays) != len(contribution.tensors):
        raise ProtocolError("the frame names a tensor twice")
    if arrays.end != size:
        raise ProtocolError(f"the frame has {size} bytes, but its header describes {arrays.end}")
    return contribution, arrays


def _unpack_header(head: bytes) -> Contribution:
    """The table of tensors is most of a header, and the same in each update: it is parsed once."""
    start, stop = _place_of_table(head)
    if start == stop:
        return unpack(Contribution, head)
    rest = unpack(Contribution, head[:start] + msgpack.packb([]) + head[stop:])
    return rest.model_copy(update={"tensors": _unpack_table(head[start:stop])})


@lru_cache(4)
def _unpack_table(table: bytes) -> list[Spec]:
    return unpack(Contribution, b"\x81" + _TABLE_KEY + table).tensors  # a map of one entry


def _place_of_table(head: bytes) -> tuple[int, int]:
    walker = msgpack.Unpacker(max_buffer_size=len(head))
    walker.feed(head)
    with suppress(ValueError, msgpack.UnpackException):  # `unpack` says what is wrong
        for _ in range(min(walker.read_map_header(), len(Contribution.model_fields))):
            key_at = walker.tell()
            walker.skip()
            start = walker.tell()
            walker.skip()
            if head[key_at:start] == _TABLE_KEY:
                return start, walker.tell()
    return 0, 0

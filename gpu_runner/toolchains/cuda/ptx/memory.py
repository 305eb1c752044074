"""The emulated GPU's global memory. A launch carries only addresses, so the bounds of each array are recorded here."""

import ctypes
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MOST_TENSORS = 1024
_ADDRESSES = range(1 << 16, 1 << 48)
_LARGEST_TABLE_BYTES = 1 << 15


class Allocation(NamedTuple):
    start: int
    size_bytes: int
    name: str
    table: range
    """The part of it that may hold pointers to other allocations."""


class Memory:
    def __init__(self) -> None:
        self._tensors: dict[int, Allocation] = {}
        """Nothing reports that a tensor was freed, so the last one recorded at an address is the one there now."""
        self._owned: dict[Allocation, mmap.mmap] = {}

    def record(self, start: int, size_bytes: int, shape: Sequence[int], integers: range) -> None:
        """Records the storage of a tensor whose address was taken. `integers` has the addresses of its own elements if
        they are contiguous integers. The rest of its storage may lie on a guard page."""
        self._tensors.pop(start, None)
        self._tensors[start] = Allocation(start, size_bytes, f"a {list(shape)} tensor", _table_in(integers))
        if len(self._tensors) > _MOST_TENSORS:
            del self._tensors[next(iter(self._tensors))]

    def allocate(self, size_bytes: int, name: str) -> Allocation:
        """Returns zeros, which take no memory until they are written. A spare page keeps it apart from the next."""
        pages = mmap.mmap(-1, size_bytes + mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        made = Allocation(start, size_bytes, name, _table_in(range(start, start + size_bytes)))
        self._owned[made] = pages
        return made

    def free(self, start: int) -> bool:
        """Returns whether `allocate` had given that address."""
        made = next((each for each in self._owned if each.start == start), None)
        if made:
            self._owned.pop(made).close()
        return made is not None

    def containing(self, address: int) -> Allocation | None:
        known = itertools.chain(self._owned, reversed(self._tensors.values()))
        return next((each for each in known if each.start <= address < each.start + each.size_bytes), None)

    def pointed_at(self, start: int, size_bytes: int) -> Iterator[Allocation]:
        """Yields the allocations that the words in this memory point into."""
        for word in dict.fromkeys((ctypes.c_uint64 * (size_bytes // 8)).from_address(start)):
            if word in _ADDRESSES and (found := self.containing(word)):
                yield found


def _table_in(addresses: range) -> range:
    return addresses if len(addresses) <= _LARGEST_TABLE_BYTES else range(0)

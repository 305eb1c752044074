"""Makes a launch's loads and stores, and checks each against the tensors' bounds and against other programs'."""

import ctypes
import math
from collections.abc import Iterator

import numpy as np
import torch

from gpu_runner.toolchains.triton.interpreter.lockstep import Array, require_room, spread
from gpu_runner.toolchains.triton.interpreter.races import BARRIER_BITS, LANE_BITS, PROGRAM_SHIFT, History, Race, Undo

_BETWEEN = "one program writes element {} of a {} tensor that another uses: they race"
_WITHIN = (
    "element {} of a {} tensor is stored by one lane and loaded by another, with no tl.debug_barrier() in between: "
    "they race"
)


class RestartError(Exception):
    """The launch must start again, with what has just been learnt about the kernel."""


class Buffer:
    """The whole storage of an argument, since a kernel may be handed a view for the sake of its pointer alone."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.name, self.shape, self.element_bytes = name, list(tensor.shape), tensor.element_size()
        self.start, self.size_bytes = storage.data_ptr(), storage.nbytes()
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * self.size_bytes).from_address(self.start))
        self.first = tensor.data_ptr() - self.start
        """Bytes before this one may lie behind a fence, so they are touched only if the kernel touches them."""
        self.original: Array | None = None
        """Its bytes from `first` on as they were before the launch, if the launch has written to it."""
        self.history: History | None = None
        self.was_read = self.is_added_to = False

    @property
    def current(self) -> Array:
        return self.bytes[self.first :]

    def save(self, places: Array, size: int) -> None:
        """Keeps the original bytes, before these places are written."""
        if self.original is None:
            self.original = self.current.copy()
        if self.first and (lowest := int(places.min()) * size) < self.first:
            self.original, self.first = np.concatenate([self.bytes[lowest : self.first], self.original]), lowest

    def elements(self, size: int) -> Array:
        return self.bytes[: self.size_bytes - self.size_bytes % size].view(f"u{size}")


class Memory:
    def __init__(self, tensors: list[tuple[str, torch.Tensor]], written: dict[str, int]) -> None:
        """`written` has the arguments that this kernel is known to write, with its narrowest access to each. The others
        need no history, and most of the reads are theirs."""
        by_storage = {t.untyped_storage().data_ptr(): (name, t) for name, t in tensors if t.numel()}
        self.buffers, self._written = [Buffer(*given) for given in by_storage.values()], written
        self.races: dict[str, str] = {}
        """The first data race of each kind."""
        self.excused: set[str] = set()
        """The kinds of race that the launch's atomics may have ordered."""
        self.makes_pointers = False
        self.barriers = self.accesses = 0
        self._undo: Undo = []

    def begin(self, programs: Array) -> None:
        """Starts a batch of programs, which are numbered from 0."""
        self._programs, self.barriers, self._earlier_races = programs + 1 << PROGRAM_SHIFT, 0, dict(self.races)
        self._undo.clear()

    def undo_batch(self) -> None:
        for array, places, values in reversed(self._undo):
            array[places] = values
        self.races = self._earlier_races

    def undo_launch(self) -> None:
        for buffer in self.buffers:
            if buffer.original is not None:
                buffer.current[:] = buffer.original

    def load(self, addresses: Array, mask: Array | None, other: Array) -> Array:
        """Returns values of the type of `other`, which fills the lanes that are masked off."""
        result = None
        for buffer, places, live in self._locate("a load", addresses, mask, other.itemsize):
            values = buffer.elements(other.itemsize).take(places).view(other.dtype)
            result = values if live is None else np.where(live, values, other if result is None else result)
            buffer.was_read = True
            if buffer.name in self._written:
                places, tags = self._lanes(live, places)
                history, places = self._history(buffer, places, other.itemsize)
                self._report(buffer, places, history.load(places, tags))
        return spread(other, np.broadcast_shapes(other.shape, addresses.shape)) if result is None else result

    def store(self, addresses: Array, mask: Array | None, values: Array) -> None:
        for buffer, places, live in self._locate("a store", addresses, mask, size := values.itemsize):
            places, bits, tags = self._lanes(live, places, values.view(f"u{size}"))
            elements, before = self._open(buffer, places, size)
            elements[places] = bits
            after = elements[places]
            history, places = self._history(buffer, places, size)
            self._report(buffer, places, history.store(places, tags, bits, before, after))

    def check_atomic(self, addresses: Array, mask: Array | None, size: int, operation: str) -> None:
        """Checks an atomic that is about to be made."""
        # After a counter, one program may read what others wrote. Under a lock, they may all write.
        self.excused |= {"load", "store"} if operation in ("CAS", "XCHG") else {"load"}
        for buffer, places, live in self._locate("an atomic", addresses, mask, size):
            places, tags = self._lanes(live, places)
            self._open(buffer, places, size)
            buffer.is_added_to |= operation in ("ADD", "FADD", "XOR")
            history, places = self._history(buffer, places, size)
            self._report(buffer, places, history.atomic(places, tags))

    def _locate(
        self, kind: str, addresses: Array, mask: Array | None, size: int
    ) -> Iterator[tuple[Buffer, Array, Array | None]]:
        """Yields each buffer that the lanes fall in, their places in it, and which lanes they are. The others are
        given the first one's place."""
        self.accesses += 1
        if mask is not None and mask.all():
            mask = None
        if mask is not None and mask.shape != addresses.shape:
            addresses, mask = np.broadcast_arrays(addresses, mask)
        while mask is None or mask.any():
            first = addresses.item(0 if mask is None else mask.argmax())
            if not (buffer := next((b for b in self.buffers if 0 <= first - b.start <= b.size_bytes - size), None)):
                raise self._stray(kind, addresses if mask is None else addresses[mask], size)
            offsets = addresses - np.uint64(buffer.start)  # An address below the start wraps round to a huge offset.
            if mask is not None:
                offsets = np.where(mask, offsets, np.uint64(first - buffer.start))
            live, is_whole = mask, offsets.max() <= buffer.size_bytes - size
            if not is_whole:
                inside = offsets <= buffer.size_bytes - size
                live, mask = (inside, ~inside) if mask is None else (mask & inside, mask & ~inside)
                offsets = np.where(inside, offsets, np.uint64(first - buffer.start))
            if size > buffer.element_bytes and ((offsets + np.uint64(buffer.start)) % np.uint64(size)).any():
                raise RuntimeError(f"{kind} of {size} bytes in {buffer.name} is at a misaligned address")
            offsets >>= np.uint64(size.bit_length() - 1)
            yield buffer, offsets.view(np.int64), live
            if is_whole:
                return

    def _stray(self, kind: str, addresses: Array, size: int) -> Exception:
        if self.makes_pointers:
            return NotImplementedError("it makes pointers from integers, to memory that is not among its arguments")
        inside = sum(int((addresses - np.uint64(b.start) + size <= b.size_bytes).sum()) for b in self.buffers)
        stray = max(addresses.size - inside, 1)
        return IndexError(f"{stray} unmasked lane(s) of {kind} are outside every tensor that the kernel was given")

    def _lanes(self, live: Array | None, *blocks: Array) -> list[Array]:
        """Returns the live lanes of each block in every program, and then their tags."""
        shape = (len(self._programs), *blocks[0].shape[1:])
        require_room(shape[0], count := math.prod(shape[1:]))
        lanes = np.arange(count) + (self.barriers % (1 << BARRIER_BITS) << LANE_BITS)
        tags = (self._programs[:, None] + lanes).reshape(shape)
        if live is None:
            return [spread(block, shape).ravel() for block in (*blocks, tags)]
        return [spread(block, shape)[spread(live, shape)] for block in (*blocks, tags)]

    def _open(self, buffer: Buffer, places: Array, size: int) -> tuple[Array, Array]:
        """Prepares for a write, and returns the buffer's elements and what the places hold."""
        if buffer.name not in self._written:
            self._written[buffer.name] = size
            if buffer.was_read:
                raise RestartError
        buffer.save(places, size)
        elements = buffer.elements(size)
        self._undo.append((elements, places, before := elements[places]))
        return elements, before

    def _history(self, buffer: Buffer, places: Array, size: int) -> tuple[History, Array]:
        if size < (unit := self._written[buffer.name]):
            self._written[buffer.name] = size
            raise RestartError
        buffer.history = buffer.history or History(buffer.size_bytes // unit, self._undo)
        return buffer.history, places if size == unit else places * (size // unit)

    def _report(self, buffer: Buffer, places: Array, races: Iterator[Race]) -> None:
        for race in races:
            if race.kind not in self.races and race.lanes.any():
                element = places[race.lanes][0] * self._written[buffer.name] // buffer.element_bytes
                self.races[race.kind] = (_WITHIN if race.kind == "within" else _BETWEEN).format(element, buffer.shape)

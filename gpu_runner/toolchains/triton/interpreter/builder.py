"""The builder, which Triton's language calls for every operation. This part reaches the grid and memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir

from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton.interpreter.arithmetic import Arithmetic
from gpu_runner.toolchains.triton.interpreter.descriptors import BlockPointer, Descriptor, Window
from gpu_runner.toolchains.triton.interpreter.floats import decoded, encoded, nan_of
from gpu_runner.toolchains.triton.interpreter.lockstep import Array, Handle, numpy_type, require_room, spread
from gpu_runner.toolchains.triton.interpreter.memory import Memory

_HALF_ATOMICS = {"FADD": np.add, "MAX": np.fmax, "MIN": np.fmin, "XCHG": lambda _, new: new}
MOST_POLLS = 50


class WaitingError(Exception):
    """The programs keep polling a value that only another program can change."""


class Builder(Arithmetic):
    memory: Memory

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware.target)
        self.hardware, self.kernel = hardware, ""
        self._fills: dict[tuple[str, bool], Array] = {}
        self._polled: tuple[object, ...] = ()
        self._polls = 0

    def begin(self, grid: tuple[int, ...], programs: Array) -> None:
        """Starts a batch of programs."""
        self.memory.begin(programs)
        self.grid_dim, self._count, self._polled = grid, len(programs), ()
        axes = np.unravel_index(programs, grid)
        self._ids = [(ids if ids.min() < ids.max() else ids[:1]).astype(np.int32) for ids in axes]

    def create_get_program_id(self, axis: int) -> Any:
        return Handle(self._ids[axis], tl.int32)

    def create_barrier(self) -> None:
        self.memory.barriers += 1

    def create_dot(self, *args: Any) -> Any:
        self.create_barrier()  # Its operands pass through shared memory.
        return super().create_dot(*args)

    def create_print(self, *_: Any) -> None:
        """What a kernel prints is never evidence."""

    def create_int_to_ptr(self, value: Any, to: Any) -> Any:
        self.memory.makes_pointers = True
        return self.create_bitcast(value, to)

    def create_load(self, pointers: Any, *options: Any) -> Any:
        found = self.create_masked_load(pointers, None, None)
        return self._poll(pointers, found) if options[-1] else found  # The last option is `volatile`.

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        dtype = pointers.dtype.element_ty
        # With no `other`, a masked lane is undefined. NaN shows whether it matters.
        fill = self._fill(dtype, is_nan=True) if other is None else other.data
        return Handle(self.memory.load(pointers.data, None if mask is None else mask.data, fill), dtype)

    def create_store(self, pointers: Any, values: Any, *_: Any) -> None:
        self.memory.store(pointers.data, None, values.data)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self.memory.store(pointers.data, mask.data, values.data)

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        return self._poll(pointers, self._atomic(operation.name, pointers.data, values, mask.data))

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> Any:
        self.memory.check_atomic(pointers.data, None, values.data.itemsize, "CAS")
        blocks = self._for_each_program(pointers.data, expected.data, values.data)
        return self._poll(pointers, Handle(native.atomic_cas(*blocks, native.MEM_SEMANTIC.RELAXED), values.dtype))

    def create_atomic_load(self, pointers: Any, mask: Any, *_: Any) -> Any:
        self.memory.excused.add("load")
        return self._poll(pointers, self.create_masked_load(pointers, mask, None))

    def create_atomic_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self._atomic("XCHG", pointers.data, values, mask.data)

    def create_make_block_ptr(self, base: Any, shape: Any, strides: Any, offsets: Any, block: Any, _: Any) -> Any:
        return BlockPointer(Window(base, shape, strides, block), [offset.data for offset in offsets])

    def create_advance(self, pointer: BlockPointer, steps: list[Any]) -> Any:
        return BlockPointer(pointer.window, [at + step.data for at, step in zip(pointer.offsets, steps, strict=True)])

    def create_tensor_pointer_load(self, pointer: BlockPointer, checked: Sequence[int], padding: Any, *_: Any) -> Any:
        dtype = pointer.window.dtype
        fill = self._fill(dtype, is_nan=padding is None or padding.name == "PAD_NAN")
        return Handle(self.memory.load(*pointer.lanes(checked), fill), dtype)

    def create_tensor_pointer_store(self, pointer: BlockPointer, values: Any, checked: Sequence[int], *_: Any) -> None:
        self.memory.store(*pointer.lanes(checked), values.data)

    def create_make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, block: Any, *rest: Any) -> Any:
        return Descriptor(base, shape, strides, block, padding=rest[-1])

    def create_descriptor_load(self, descriptor: Descriptor, offsets: list[Any], *_: Any) -> Any:
        fill = self._fill(descriptor.dtype, is_nan=descriptor.padding.name == "PAD_NAN")
        values = self.memory.load(*descriptor.access(offsets, writes=False), fill)
        if descriptor.rounds_to_tf32:
            bits = values.view(np.int32)
            rounded = (bits + 0xFFF + (bits >> 13 & 1)) & -(1 << 13)
            values = np.where(np.isfinite(values), rounded.view(np.float32), values)
        return Handle(values, descriptor.dtype)

    def create_descriptor_store(self, descriptor: Descriptor, values: Any, offsets: list[Any]) -> None:
        self.memory.store(*descriptor.access(offsets, writes=True), values.data)

    def create_descriptor_gather(self, descriptor: Descriptor, rows: Any, column: Any, _: Any) -> Any:
        return self.create_descriptor_load(descriptor, [rows, column])

    def create_descriptor_scatter(self, descriptor: Descriptor, values: Any, rows: Any, column: Any) -> None:
        self.create_descriptor_store(descriptor, values, [rows, column])

    def create_descriptor_reduce(self, kind: Any, descriptor: Descriptor, values: Any, offsets: list[Any]) -> None:
        name = "FADD" if kind.name == "ADD" and values.dtype.is_floating() else kind.name
        if name in ("MIN", "MAX") and values.dtype.is_int_unsigned():
            name = f"U{name}"
        addresses, mask = descriptor.access(offsets, writes=True)
        self._atomic(name, addresses, values, np.ones(1, bool) if mask is None else mask)

    def _poll(self, pointers: Any, found: Any) -> Any:
        """Returns what an access found, unless the programs have done nothing else for long and always found that."""
        seen, accesses = (pointers.data.tobytes(), found.data.tobytes()), self.memory.accesses
        self._polls = self._polls + 1 if self._polled == (seen, accesses - 1) else 0
        self._polled = (seen, accesses)
        if self._polls > MOST_POLLS:
            raise WaitingError
        return found

    def _fill(self, dtype: Any, is_nan: bool) -> Array:
        if (key := (dtype.name, is_nan)) not in self._fills:
            self._fills[key] = nan_of(dtype) if is_nan and dtype.is_floating() else np.zeros(1, numpy_type(dtype))
        return self._fills[key]

    def _for_each_program(self, *blocks: Array) -> list[Array]:
        shape = (self._count, *blocks[0].shape[1:])
        require_room(self._count, math.prod(shape[1:]))
        return [np.array(spread(block, shape), order="C") for block in blocks]

    def _atomic(self, operation: str, addresses: Array, values: Any, mask: Array) -> Any:
        dtype, (addresses, data, mask) = values.dtype, self._for_each_program(addresses, values.data, mask)
        self.memory.check_atomic(addresses, mask, data.itemsize, operation)
        if dtype.name in ("fp16", "bf16"):
            earlier = np.zeros_like(data)
            earlier[mask] = _half_atomic(operation, addresses[mask], data[mask], dtype)
            return Handle(earlier, dtype)
        code = self.ir_rmw_op_to_interpreter_rmw_op[getattr(ir.ATOMIC_OP, operation)]
        return Handle(native.atomic_rmw(code, addresses, data, mask, native.MEM_SEMANTIC.RELAXED), dtype)


def _half_atomic(operation: str, addresses: Array, data: Array, dtype: Any) -> Array:
    """Applies the lanes that share an address one after another, since each rounds. Returns what each lane found."""
    order = addresses.argsort(kind="stable")
    turns = np.arange(len(order)) - addresses[order].searchsorted(addresses[order])
    found = np.empty_like(data)
    for lanes in np.split(order[turns.argsort(kind="stable")], np.bincount(turns).cumsum()[:-1]):
        everywhere = np.ones(len(lanes), bool)
        found[lanes] = native.load(addresses[lanes], everywhere, data[lanes], data.dtype)
        results = _HALF_ATOMICS[operation](decoded(found[lanes], dtype), decoded(data[lanes], dtype))  # type: ignore[operator]
        native.store(addresses[lanes], encoded(results, dtype), everywhere)
    return found

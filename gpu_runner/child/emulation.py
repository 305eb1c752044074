"""Triton's interpreter, mended, for a machine with no GPU. All of this rests on Triton's private API."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

MOST_ELEMENTS = 1 << 22
"""In one launch. The interpreter does about a million in a second, and the gates make dozens of calls."""


class Emulator:
    def __init__(self) -> None:
        self.launches = self.refused_elements = 0
        self._tensors: list[_Watched] = []
        self._program = 0
        self._race: str | None = None
        self._has_atomics = False

    def report(self) -> dict[str, Any]:
        return {"launches": self.launches, "refused_elements": self.refused_elements}

    def install(self, interpreter: Any) -> None:
        builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
        load, store, enter = builder.create_masked_load, builder.create_masked_store, builder.set_grid_idx
        # Tensors are on the host already, and copying one onto itself would be a write to an input.
        executor._init_args_hst = lambda _, args, kwargs: self._begin(args, kwargs)
        executor._restore_args_dev = lambda *_: self._end()

        def set_grid_idx(own: Any, *index: int) -> None:
            self._program += 1
            # A GPU promises no order, so every other launch runs its programs backwards.
            enter(own, *(n - 1 - i if self.launches % 2 else i for i, n in zip(index, own.grid_dim, strict=True)))

        def masked_load(own: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **more: Any) -> Any:
            self._access("load", pointers.data, mask.data)
            dtype = pointers.get_element_ty()
            if other is None and dtype.is_floating():  # Such lanes are undefined, and must not matter.
                kind = np.dtype(interpreter._get_np_dtype(dtype))
                other = interpreter.TensorHandle(
                    np.full(pointers.data.shape, -1, f"i{kind.itemsize}").view(kind), dtype
                )
            return load(own, pointers, mask, other, *rest, **more)

        def masked_store(own: Any, pointers: Any, value: Any, mask: Any, *rest: Any, **more: Any) -> Any:
            self._access("store", pointers.data, mask.data, value.data)
            return store(own, pointers, value, mask, *rest, **more)

        def atomic(run: Any, pointers_at: int, mask_at: int | None) -> Any:
            def checked(own: Any, *args: Any) -> Any:
                self._has_atomics = True
                self._access("atomic", args[pointers_at].data, True if mask_at is None else args[mask_at].data)
                return run(own, *args)

            return checked

        builder.set_grid_idx, builder.create_masked_load, builder.create_masked_store = (
            set_grid_idx,
            masked_load,
            masked_store,
        )
        builder.create_atomic_rmw = atomic(builder.create_atomic_rmw, 1, 3)
        builder.create_atomic_cas = atomic(builder.create_atomic_cas, 0, None)

    def _begin(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        leaves = (
            getattr(leaf, "base", leaf) if not torch.is_tensor(leaf) else leaf for leaf in tree_leaves([args, kwargs])
        )
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.numel()]
        if (elements := sum(tensor.numel() for tensor in tensors)) > MOST_ELEMENTS:
            self.refused_elements = elements
            raise MemoryError("too many elements for the interpreter")
        self.launches += 1
        self._tensors, self._race, self._has_atomics = [_Watched(tensor) for tensor in tensors], None, False
        return args, kwargs

    def _end(self) -> None:
        if self._race and not self._has_atomics:  # With atomics, programs may be taking turns properly.
            raise RuntimeError(self._race)

    def _access(self, kind: str, addresses: Any, mask: Any, values: Any = None) -> None:
        live = np.broadcast_to(np.asarray(mask, bool), addresses.shape)
        addresses, stray = addresses[live].astype(np.int64), True
        stored = None if values is None else np.broadcast_to(values, live.shape)[live]
        for tensor in self._tensors:
            inside = (addresses >= tensor.start) & (addresses < tensor.stop)
            stray &= ~inside
            if inside.any() and kind != "atomic":
                given = None if stored is None else stored[inside]
                self._race = self._race or tensor.conflict(self._program, addresses[inside], given)
        if count := int(np.sum(np.broadcast_to(stray, addresses.shape))):
            raise IndexError(f"{count} unmasked lane(s) of a {kind} are outside every tensor that the kernel was given")


class _Watched:
    """Which program has read and written each element during one launch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()  # A kernel may be handed a view for the sake of its pointer alone.
        self.start, self.step, self.shape = storage.data_ptr(), tensor.element_size(), list(tensor.shape)
        self.stop = self.start + storage.nbytes()
        self.reader, self.writer, self.written = (
            np.zeros(storage.nbytes() // self.step + 1, np.int64) for _ in range(3)
        )

    def conflict(self, program: int, addresses: Any, values: Any) -> str | None:
        places = (addresses - self.start) // self.step
        clash = (self.writer[places] != 0) & (self.writer[places] != program)
        if values is None:
            self.reader[places] = np.where(self.reader[places] == 0, program, self.reader[places])
        else:
            bits = values.view(f"i{values.itemsize}")
            clash &= self.written[places] != bits  # Programs may all store the same value.
            clash |= (self.reader[places] != 0) & (self.reader[places] != program)
            self.writer[places], self.written[places] = program, bits
        if not clash.any():
            return None
        return f"one program writes element {places[clash][0]} of a {self.shape} tensor that another uses: they race"


def start() -> Emulator:
    emulator = Emulator()
    with contextlib.suppress(ImportError):
        import triton

        if triton.knobs.runtime.interpret:
            from triton.runtime import interpreter

            from gpu_runner.child import triton_repairs

            triton_repairs.apply(interpreter)
            emulator.install(interpreter)
    return emulator

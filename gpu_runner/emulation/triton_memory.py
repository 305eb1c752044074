"""Checks every access that Triton's interpreter makes: against the tensors' bounds, and against other programs'."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from agent_runtime.contracts.verdict import Resources
from gpu_runner.emulation.base import Hardware


class Monitor:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._tensors: list[_Watched] = []
        self._program = 0
        self._kernel = ""
        self._race: str | None = None
        self._has_atomics = False

    def install(self, interpreter: Any) -> None:
        builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
        load, store = builder.create_masked_load, builder.create_masked_store
        lay_out, enter = builder.set_grid_dim, builder.set_grid_idx
        # Tensors are on the host already, and copying one onto itself would be a write to an input.
        executor._init_args_hst = lambda own, args, kwargs: self._begin(own.fn.__name__, args, kwargs)
        executor._restore_args_dev = lambda *_: self._end()

        def set_grid_dim(own: Any, *grid: Any) -> None:
            self.hardware.launch(Resources(kernel=self._kernel, grid=tuple(map(int, grid))))
            lay_out(own, *map(int, grid))

        def set_grid_idx(own: Any, *index: int) -> None:
            self._program += 1
            backwards = self.hardware.backwards
            enter(own, *(n - 1 - i if backwards else i for i, n in zip(index, own.grid_dim, strict=True)))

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

        builder.set_grid_dim, builder.set_grid_idx = set_grid_dim, set_grid_idx
        builder.create_masked_load, builder.create_masked_store = masked_load, masked_store
        builder.create_atomic_rmw = atomic(builder.create_atomic_rmw, 1, 3)
        builder.create_atomic_cas = atomic(builder.create_atomic_cas, 0, None)
        for name in ("create_inline_asm", "create_extern_elementwise"):
            setattr(builder, name, lambda *_: self.hardware.give_up("the interpreter runs no assembly or library code"))

    def _begin(self, kernel: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        leaves = (
            getattr(leaf, "base", leaf) if not torch.is_tensor(leaf) else leaf for leaf in tree_leaves([args, kwargs])
        )
        tensors = {leaf.untyped_storage().data_ptr(): leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.numel()}
        self._tensors = [_Watched(tensor) for tensor in tensors.values()]
        self._kernel, self._program, self._race, self._has_atomics = kernel, 0, None, False
        return args, kwargs

    def _end(self) -> None:
        self._tensors = []
        if self._race and not self._has_atomics:  # With atomics, programs may be taking turns properly.
            raise RuntimeError(self._race)

    def _access(self, kind: str, addresses: Any, mask: Any, values: Any = None) -> None:
        shape, stored = addresses.shape, None
        live = ... if np.all(mask) else np.broadcast_to(np.asarray(mask, bool), shape)
        if not (addresses := addresses[live].ravel().view(np.int64)).size:
            return
        if values is not None:
            stored = np.broadcast_to(values, shape)[live].ravel()
        low, high = int(addresses.min()), int(addresses.max())
        stray = addresses.size
        for tensor in self._tensors:
            if low < tensor.stop and tensor.start <= high:
                is_whole = tensor.start <= low and high < tensor.stop
                inside = ... if is_whole else (addresses >= tensor.start) & (addresses < tensor.stop)
                stray -= (own := addresses[inside]).size
                if kind != "atomic":
                    given = None if stored is None else stored[inside]
                    self._race = self._race or tensor.conflict(self._program, own, given)
        if stray > 0:
            raise IndexError(f"{stray} unmasked lane(s) of a {kind} are outside every tensor that the kernel was given")


class _Watched:
    """Which program has read and written each element during one launch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()  # A kernel may be handed a view for the sake of its pointer alone.
        self.start, self.step, self.shape = storage.data_ptr(), tensor.element_size(), list(tensor.shape)
        self.stop = self.start + storage.nbytes()
        self._reads: list[tuple[int, Any]] | None = []
        """Most tensors are never written, so their reads are only listed until one is."""

    def conflict(self, program: int, addresses: Any, values: Any) -> str | None:
        if self._reads is not None:
            if values is None:
                self._reads.append((program, addresses))
                return None
            count = (self.stop - self.start) // self.step + 1
            self.reader, self.writer, self.written = (np.zeros(count, kind) for kind in ("i4", "i4", "i8"))
            for earlier, read in reversed(self._reads):
                self.reader[(read - self.start) // self.step] = earlier
            self._reads = None
        places = (addresses - self.start) // self.step
        readers, writers = self.reader[places], self.writer[places]
        clash = (writers != 0) & (writers != program)
        if values is None:
            self.reader[places] = np.where(readers == 0, program, readers)
        else:
            bits = values.view(f"i{values.itemsize}")
            clash &= self.written[places] != bits  # Programs may all store the same value.
            clash |= (readers != 0) & (readers != program)
            self.writer[places], self.written[places] = program, bits
        if not clash.any():
            return None
        return f"one program writes element {places[clash][0]} of a {self.shape} tensor that another uses: they race"

"""Checks every access that Triton's interpreter makes: against the tensors' bounds, and against other programs'."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.emulation.base import Hardware


class Monitor:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._tensors: list[_Watched] = []
        self._program = 0
        self._kernel = ""
        self._barriers = 0
        self._races: dict[str, str] = {}
        """The first data race of each kind: met on a `load`, on a `store`, or `within` a program."""
        self._excused: set[str] = set()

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
            self._program, self._barriers = self._program + 1, self._barriers + 1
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
                # After a counter, one program may read what others wrote. Under a lock, they may all write.
                is_lock = mask_at is None or args[0].name == "XCHG"
                self._excused |= {"load", "store"} if is_lock else {"load"}
                self._access("atomic", args[pointers_at].data, True if mask_at is None else args[mask_at].data)
                return run(own, *args)

            return checked

        builder.set_grid_dim, builder.set_grid_idx = set_grid_dim, set_grid_idx
        builder.create_masked_load, builder.create_masked_store = masked_load, masked_store
        builder.create_atomic_rmw = atomic(builder.create_atomic_rmw, 1, 3)
        builder.create_atomic_cas = atomic(builder.create_atomic_cas, 0, None)

        def with_barrier(run: Any) -> Any:
            def passed(*args: Any) -> Any:
                self._barriers += 1
                return run(*args)

            return passed

        # Matmuls, reductions and scans pass through shared memory, and so have a barrier of their own.
        builder.create_barrier = with_barrier(builder.create_barrier)
        builder.create_dot = with_barrier(builder.create_dot)
        for operations in (interpreter.ReduceOps, interpreter.ScanOps):
            operations.apply = with_barrier(operations.apply)
        for name in ("create_inline_asm", "create_extern_elementwise"):
            setattr(builder, name, lambda *_: self.hardware.give_up("the interpreter runs no assembly or library code"))

    def _begin(self, kernel: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        leaves = (
            getattr(leaf, "base", leaf) if not torch.is_tensor(leaf) else leaf for leaf in tree_leaves([args, kwargs])
        )
        tensors = {leaf.untyped_storage().data_ptr(): leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.numel()}
        self._tensors = [_Watched(tensor) for tensor in tensors.values()]
        self._kernel, self._program, self._races = kernel, 0, {}
        self._excused = set() if self.hardware.target.device == "cuda" else {"within"}  # An NPU has no threads.
        return args, kwargs

    def _end(self) -> None:
        self._tensors = []
        if race := next((told for kind, told in self._races.items() if kind not in self._excused), None):
            raise RuntimeError(race)
        if self._races.keys() - {"within"}:
            self.hardware.blind_spots[
                f"{self._kernel}'s programs share elements, and its atomics are trusted to order them"
            ] = None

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
                    if race := tensor.conflict(self._program, own, given):
                        self._races.setdefault(kind, race)
                    if tensor.is_written:
                        lanes = np.arange(int(np.prod(shape))).reshape(shape)[live].ravel()[inside]
                        if race := tensor.unordered(self._barriers, own, lanes, kind == "store"):
                            self._races.setdefault("within", race)
        if stray > 0:
            raise IndexError(f"{stray} unmasked lane(s) of a {kind} are outside every tensor that the kernel was given")


class _Watched:
    """A tensor, with which program has read and written each element during one launch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()  # A kernel may be handed a view for the sake of its pointer alone.
        self.start, self.step, self.shape = storage.data_ptr(), tensor.element_size(), list(tensor.shape)
        self.stop = self.start + storage.nbytes()
        self._reads: list[tuple[int, Any]] | None = []
        """Most tensors are never written, so their reads are only listed until one is."""

    @property
    def is_written(self) -> bool:
        return self._reads is None

    def unordered(self, barriers: int, addresses: Any, lanes: Any, stores: bool) -> str | None:
        """Reports a load of what another lane stored since the last barrier, as that lane may be another thread."""
        places = (addresses - self.start) // self.step
        if stores:
            self.stored[places] = barriers << 24 | lanes
            return None
        last = self.stored[places]
        if not (clash := (last >> 24 == barriers) & (last & 0xFFFFFF != lanes)).any():
            return None
        return (
            f"element {places[clash][0]} of a {self.shape} tensor is stored by one lane and loaded by another, with no "
            "tl.debug_barrier() in between: they race"
        )

    def conflict(self, program: int, addresses: Any, values: Any) -> str | None:
        if self._reads is not None:
            if values is None:
                self._reads.append((program, addresses))
                return None
            count = (self.stop - self.start) // self.step + 1
            self.reader, self.writer, self.written, self.stored = (np.zeros(count, f"i{n}") for n in (4, 4, 8, 8))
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

"""Makes one call with every tensor in fenced memory, to catch accesses out of bounds and work left running."""

import contextlib
import mmap
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import LIBC, bytes_of, size_bytes
from gpu_runner.problem.results import mutable_state, named_inputs
from gpu_runner.verify.candidate.caller import Caller, Reply
from gpu_runner.verify.candidate.probe import Probe

FENCE_BYTES = 1 << 20
LINGER_S = 0.02
_OPEN, _CLOSED = mmap.PROT_READ | mmap.PROT_WRITE, 0


class Placement(NamedTuple):
    at_end: bool
    """Which of its two fences a tensor lies against."""
    poison: int
    """The byte that fills new memory. 0xFF reads as NaN, and 0x7B as a large number, which a maximum cannot skip."""
    given_alignment: int = 64
    """The alignment of inputs and parameters. What the kernel allocates always has PyTorch's 64 bytes."""


PLACEMENTS = {"start": Placement(False, 0x7B), "end": Placement(True, 0xFF), "flush": Placement(True, 0xFF, 1)}


class _FencedBuffer:
    """A tensor's bytes, with poison around them; and on a CPU, beyond the poison, pages that fault."""

    def __init__(self, name: str, like: Tensor, placement: Placement, is_given: bool) -> None:
        self.name, self.poison, self.is_given = name, placement.poison, is_given
        size, alignment = size_bytes(like), placement.given_alignment if is_given else 64
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        start = FENCE_BYTES + ((room - size) // alignment * alignment if placement.at_end else 0)
        total, self.on_cpu = room + 2 * FENCE_BYTES, like.is_cpu
        if self.on_cpu:
            whole = torch.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE), dtype=torch.uint8)
        else:
            whole = torch.empty(total, dtype=torch.uint8, device=like.device)
        self.extent = range(whole.data_ptr(), whole.data_ptr() + total)
        self.span = range(self.extent.start + start, self.extent.start + start + size)
        self.usable = whole[FENCE_BYTES:-FENCE_BYTES] if self.on_cpu else whole
        self.usable.fill_(placement.poison)
        # An argument may be a slice of something larger, and here it looks like one.
        first = start - 256 if is_given and not placement.at_end else start
        storage = whole.untyped_storage()[first : start + size]
        offset = (start - first) // like.element_size()
        self.tensor = like.new_empty(0).set_(storage, offset, like.shape, like.stride())
        if self.on_cpu:
            LIBC.mprotect(self.extent.start, total, _CLOSED)
            self.protect(_OPEN)

    def protect(self, rights: int) -> None:
        if self.on_cpu:
            LIBC.mprotect(self.usable.data_ptr(), len(self.usable), rights)

    def place(self, address: int) -> str:
        if address < self.span.start:
            return f"{self.span.start - address} bytes before the start of {self.name}"
        return f"past the end of {self.name}, at byte {address - self.span.start} of {len(self.span)}"

    def trampled(self) -> Iterator[str]:
        first = self.usable.data_ptr()
        for margin in (self.usable[: self.span.start - first], self.usable[self.span.stop - first :]):
            if len(changed := (margin != self.poison).nonzero()):
                yield f"it wrote {self.place(margin.data_ptr() + int(changed[0]))}"


class _Fences(TorchDispatchMode):
    """Moves whatever the kernel allocates into a fenced buffer."""

    def __init__(self, placement: Placement, probe: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.placement, self.probe = placement, probe
        self.buffers: list[_FencedBuffer] = []
        self.addresses: list[int] = []

    def fenced(self, tensor: Tensor, name: str, is_given: bool, copy: bool = True) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
            return tensor
        self.buffers.append(buffer := _FencedBuffer(name, tensor, self.placement, is_given))
        if copy:
            bytes_of(buffer.tensor).copy_(bytes_of(tensor))
        return buffer.tensor.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.addresses += self.probe.faults()
        if name == "resize_":  # A fenced buffer cannot grow.
            args[0].set_(args[0].clone())
        result = func(*args, **(kwargs or {}))
        # A vendor's library may read ahead, and that is not the kernel's doing.
        self.addresses += [a for a in self.probe.faults() if any(a in buffer.span for buffer in self.buffers)]
        if func.namespace != "aten" or any(returned.alias_info for returned in func._schema.returns):
            return result
        if type(result) is not Tensor or result.data_ptr() in [t.data_ptr() for t in tensors_in(args)]:
            return result
        label = f"a tensor of shape {list(result.shape)} that it allocated"
        return self.fenced(result, label, is_given=False, copy="empty" not in name)

    def protect_all(self, rights: int) -> None:
        for buffer in self.buffers:
            buffer.protect(rights)

    def faults(self, when: str) -> Iterator[str]:
        addresses, self.addresses = [*self.addresses, *self.probe.faults()], []
        for address in addresses:
            buffer = next((buffer for buffer in self.buffers if address in buffer.extent), None)
            if buffer is None:
                yield f"{when}it touched protected memory"
            elif address not in buffer.span:
                yield f"{when}it reached {buffer.place(address)}"
            else:
                yield f"{when}it {'was still using' if when else 'wrote to'} {buffer.name}"


def guarded_call(caller: Caller, probe: Probe, placement: str) -> Reply:
    fences, faults = _Fences(PLACEMENTS[placement], probe), list[str]()
    usual = caller.inputs
    caller.refill(usual, caller.given)
    state = {id(t): (name, t, t.data) for name, t in mutable_state(caller.model, []).items()}
    names = iter(named_inputs(usual))
    caller.inputs = tree_map_only(Tensor, lambda t: fences.fenced(t, next(names), True), usual)
    for name, tensor, values in state.values():
        tensor.data = fences.fenced(values, name, True)

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        for buffer in fences.buffers:
            buffer.protect(_OPEN if buffer.name in caller.updated else mmap.PROT_READ)
        try:
            with probe.trapping_faults():
                with fences:
                    yield
                faults.extend(fences.faults(""))
                fences.protect_all(_CLOSED)
                time.sleep(LINGER_S)
                faults.extend(fences.faults("after returning, "))
                fences.protect_all(_OPEN)
        finally:
            fences.protect_all(_OPEN)

    watch, caller.watch = caller.watch, lambda _: None  # The operators that build the fences are not the kernel's.
    try:
        reply = caller.call(watched())
    finally:
        caller.inputs, caller.watch = usual, watch
        for _, tensor, values in state.values():
            tensor.data = values
    trampled = [fault for buffer in fences.buffers for fault in buffer.trampled()]
    return reply | {"faults": [*trampled, *faults, *reply["faults"]]}

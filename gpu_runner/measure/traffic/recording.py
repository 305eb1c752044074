"""Watches one call, on tensors that need no memory, and counts its Triton launches and its calls into PyTorch."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agent_runtime.errors import UndecidedError
from gpu_runner.measure.traffic import ir, library, ptx, work
from gpu_runner.measure.traffic.counts import Launch, Needs, Traffic
from gpu_runner.measure.traffic.footprint import Bytes, address_of
from gpu_runner.measure.traffic.library import Operand, buffer_of
from gpu_runner.measure.traffic.walk import Walk
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.operators import kind_of
from gpu_runner.toolchains.emulation import cubin

ATTENTION = "scaled_dot_product_attention"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Recorder:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._spilled_bytes = 0
        self._buffers: dict[int, int] = {}
        self._tensors: dict[int, Tensor] = {}
        """A view of each buffer, by its number. Holding it keeps the storage's id from being used again."""
        self._read: Counter[int] = Counter()
        self._written: Counter[int] = Counter()
        self._products: set[int] = set()
        """The buffers whose values come from a matmul."""
        self._scores: list[int] = []
        self._may_be_scores: dict[int, int] = {}

    @contextlib.contextmanager
    def watching(self, trains: bool = False) -> Iterator[None]:
        """Counts the calls into PyTorch. Whoever launches a Triton kernel meanwhile tells `launched`."""
        # Only in inference mode does a composite operator, such as attention, reach a mode in one piece.
        with contextlib.nullcontext() if trains else torch.inference_mode(), _Operators(self._called, self._attend):
            yield

    def may_launch(self, kernel: Any) -> None:
        """Notes the spills of a compiled Triton kernel that the autotuner may choose."""
        spilled_bytes = cubin.usage(kernel.asm["cubin"], kernel.metadata.name).spilled_bytes
        self._spilled_bytes = max(self._spilled_bytes, spilled_bytes)

    def launched(self, kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any], config: dict[str, Any]) -> None:
        """Counts the launch of a compiled Triton kernel. Raises `UndecidedError` if it cannot be counted."""
        names: dict[int, str] = {}
        parameters: list[int | list[int] | None] = []
        for position, (name, kind) in enumerate(kernel.src.signature.items()):
            if (position,) not in kernel.src.constants:
                parameters += self._parameters(name, kind, arguments[name], names)
        sizes = {number: self._tensors[number].untyped_storage().nbytes() for number in names}
        try:
            walk = Walk(ir.parse(kernel.asm["ttir"]), grid, parameters)
            reads, writes = walk.reads.by_buffer(sizes), walk.writes.by_buffer(sizes)
        except UndecidedError as error:
            raise UndecidedError(f"{kernel.name} cannot be counted: {error}") from None
        self._written.update({number: count.moved for number, count in writes.items() if number in names})
        self._read.update({number: count.moved for number, count in reads.items() if number in names})
        assembly = kernel.asm.get("ptx")
        self.launches.append(
            Launch(
                kernel.name,
                is_triton=True,
                reads={names.get(number, "elsewhere"): count for number, count in reads.items()},
                writes={names.get(number, "elsewhere"): count for number, count in writes.items()},
                config=_show_config(config, kernel),
                load_widths=ptx.load_widths(assembly, walk.loads) if assembly else {},
                tensor_cores=ptx.tensor_cores(assembly) if assembly else None,
                assumptions=tuple(walk.assumptions),
                is_complete=walk.is_complete,
                operations=float(walk.operations.sum()),
                busy_programs=walk.busy_programs,
                accesses=int(walk.accesses.max(initial=0)),
            )
        )

    def traffic(self, given: Any, returned: Any) -> Traffic:
        """`given` has the call's inputs and weights."""
        outer = set(map(self._number, tensors_in([given, returned])))
        scratch = [self._tensors[number] for number in self._written if number not in outer]
        elements = [tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in scratch]
        return Traffic(tuple(self.launches), self._spilled_bytes, max(elements, default=0))

    def needs(self, given: Any, returned: Any, uses_all: bool = False) -> Needs:
        """Says what the problem needs, going by what this call used. `uses_all` is for a call not wholly seen."""
        sizes = {self._number(tensor): library.bytes_in(tensor) for tensor in tensors_in(given)}
        used = sum(min(size, counts[k]) for k, size in sizes.items() for counts in (self._read, self._written))
        used = sum(sizes.values()) if uses_all else used
        results = {
            (self._number(tensor), tensor.storage_offset()): library.bytes_in(tensor)
            for tensor in tensors_in(returned)
            if self._number(tensor) not in sizes
        }
        return Needs(used + sum(results.values()), min(self._scores, default=None))

    def _number(self, tensor: Tensor) -> int:
        number = self._buffers.setdefault(buffer_of(tensor), len(self._buffers) + 1)
        self._tensors.setdefault(number, tensor)
        return number

    def _parameters(self, name: str, kind: Any, given: Any, names: dict[int, str]) -> list[int | list[int] | None]:
        """Returns what one argument comes to in the IR, where a tuple is spread out and a constant is gone."""
        if isinstance(kind, tuple):
            items = enumerate(zip(kind, given, strict=True))
            return [part for k, item in items for part in self._parameters(f"{name}[{k}]", *item, names)]
        if kind == "constexpr":
            return []
        if not kind.startswith(("*", "tensordesc")):
            return [int(given) if kind[0] in "iu" else None]
        tensor = given if isinstance(given, Tensor) else given.base
        names.setdefault(number := self._number(tensor), name)
        address = address_of(number) + int(tensor.storage_offset()) * tensor.element_size()
        if kind.startswith("*"):
            return [address]
        return [[address, *given.shape, *given.strides], *given.shape, *given.strides]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        result = attention_result(query, value)
        read = [Operand(tensor, library.bytes_in(tensor), False) for tensor in tensors_in([query, key, value, mask])]
        self._scores.append(scores := query.shape[:-1].numel() * key.shape[-2])
        operations = work.multiply_adds(scores * (query.shape[-1] + value.shape[-1]), query.dtype)
        self._count(ATTENTION, [*read, Operand(result, result.nbytes, True)], True, operations)
        return result

    def _called(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if library.launches_nothing(operator):
            return
        name, operands = operator.overloadpacket.__name__, list(library.operands(operator, args, kwargs, result))
        multiplies = kind_of(operator.name()) == "library" or "attention" in name
        self._count(name, operands, multiplies, work.matmul_operations(operator, args, kwargs, result))
        self._follow_scores(name, operands, multiplies)

    def _count(self, name: str, operands: list[Operand], multiplies: bool, operations: float) -> None:
        reads: dict[str, Bytes] = defaultdict(Bytes)
        writes: dict[str, Bytes] = defaultdict(Bytes)
        for tensor, size, is_written in operands:
            (self._written if is_written else self._read)[self._number(tensor)] += size
            (writes if is_written else reads)[str(list(tensor.shape))] += Bytes(size, size, size)
        cores = "library" if multiplies else None
        self.launches.append(Launch(name, False, dict(reads), dict(writes), tensor_cores=cores, operations=operations))

    def _follow_scores(self, name: str, operands: list[Operand], multiplies: bool) -> None:
        """Finds attention that is written out: a matmul, then a softmax or an exponential, then another matmul."""
        read = [self._number(operand.tensor) for operand in operands if not operand.is_written]
        scores = [self._may_be_scores[number] for number in read if number in self._may_be_scores]
        if multiplies:
            self._scores += scores
        for tensor in (operand.tensor for operand in operands if operand.is_written):
            if multiplies or self._products.intersection(read):
                self._products.add(number := self._number(tensor))
                if not multiplies and (scores or "softmax" in name or name.startswith("exp")):
                    self._may_be_scores[number] = max(scores, default=tensor.numel())


def attention_result(query: Tensor, value: Tensor) -> Tensor:
    """Allocates what attention returns. The fused kernels lay it out like the query."""
    if query.shape[-1] == value.shape[-1]:
        return torch.empty_like(query)
    return query.new_empty(*query.shape[:-1], value.shape[-1])


class _Operators(TorchDispatchMode):
    """Reports each operator that runs a kernel. Attention stays whole, where a CPU would take it apart."""

    def __init__(self, called: Callable[[Any, Any, dict[str, Any], Any], None], attend: Callable[..., Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._called, self._attend = called, attend

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ == ATTENTION:
            return self._attend(*args[:4])
        if func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func is torch.ops.aten._unsafe_view.default:  # Its schema hides that the result shares the storage.
            func = torch.ops.aten.view.default
        result = func(*args, **kwargs)
        self._called(func, args, kwargs, result)
        return result


@torch.no_grad()
def needs_of(reference: torch.nn.Module, inputs: Sequence[Any]) -> Needs:
    recorder = Recorder()
    with recorder.watching():
        returned = reference(*inputs)
    return recorder.needs([inputs, *reference.parameters(), *reference.buffers()], returned)


@torch.no_grad()
def traffic_of(model: torch.nn.Module, inputs: Sequence[Any]) -> Traffic:
    """Counts a call, in a process whose emulator compiles Triton's launches for an NVIDIA target and runs none.

    The second call is the one counted, since the first tunes. With nothing to time, the first config that fits wins.
    """
    from triton.runtime.jit import JITFunction

    recorder, run, is_tuned = Recorder(), JITFunction.run, False

    def counted(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        kernel = run(function, *args, grid=grid, warmup=warmup, **options)  # It raises if the config does not fit.
        if not warmup:
            recorder.may_launch(kernel)
        if is_tuned and not warmup:
            recorder.launched(kernel, *arguments_of(function, args, grid, options), options)
        return kernel

    JITFunction.run = counted
    try:
        model(*inputs)
        is_tuned = True
        with recorder.watching():
            returned = model(*inputs)
    finally:
        JITFunction.run = run
    return recorder.traffic([inputs, *model.parameters(), *model.buffers()], returned)


def arguments_of(function: Any, args: Any, grid: Any, options: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
    """Returns a Triton launch's grid, and its arguments by name."""
    defaults = {p.name: p.default for p in function.params if p.has_default}
    given = defaults | dict(zip(function.arg_names, args, strict=False)) | options
    return [int(size) for size in (grid(given) if callable(grid) else grid)], given


def _show_config(settings: Mapping[str, Any], kernel: Any) -> str:
    shown = {name: value for name, value in settings.items() if type(value) is int and not name.startswith("num_")}
    return ", ".join(f"{name}={value}" for name, value in (shown | {"num_warps": kernel.metadata.num_warps}).items())

"""Traces a module's forward and backward passes with AOTAutograd, and has them partitioned.

The export of a module has gradients off, so it has lost `detach`, `no_grad` regions and the backward of any
`autograd.Function`. The module itself is therefore traced again, on the export's symbolic sizes. AOTAutograd is shown
a pure function whose results share no memory, so that none of its wrappers is needed at run time.
"""

import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch.autograd.function import BackwardCFunction
from torch.export._trace import _ignore_backend_decomps
from torch.fx import traceback as fx_traceback
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from agent_runtime.contracts.graph import Alias
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.frontend.training.partitioning import differentiating, partition


class Primal(NamedTuple):
    """A tensor that `forward` reads."""

    name: str
    fake: Any
    requires_grad: bool
    is_updated: bool


class Results(NamedTuple):
    """What the traced function's results are. The numbers are positions among them."""

    outputs: dict[int, int]
    """The key is the position among `forward`'s own outputs. Those that are left out are views."""
    detached: set[int]
    """The views that are cut off from their base's gradient."""
    updates: dict[str, int]
    """The new values of the inputs that change without autograd's knowledge."""
    assignments: dict[str, int]
    """The new values of the inputs whose change autograd records."""


class Halves(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule
    results: Results
    tangents: dict[str, int]
    """For each of the backward graph's inputs that is an upstream gradient, the result that it belongs to."""


class _PartitionedError(Exception):
    """Ends AOTAutograd's work, since only the two graphs are wanted."""


def trace_halves(
    call: Callable[[list[Tensor]], list[Tensor]], primals: Sequence[Primal], aliases: Mapping[int, Alias]
) -> Halves:
    """`call` runs the module on tensors that stand for the `primals`. Its outputs in `aliases` are views in eager."""
    function, found = _PureFunction(call, primals, aliases), list[Halves]()

    def keep(joint: fx.GraphModule, inputs: Any, **known: Any) -> Any:
        given = joint.graph.find_nodes(op="placeholder")[len(primals) :]
        tangents = {node.name: node.meta["desc"].output.idx for node in given}
        found.append(Halves(*partition(joint, inputs, **known), function.results, tangents))
        raise _PartitionedError

    with primals[0].fake.fake_mode:
        fakes = [_fresh(primal.fake).requires_grad_(primal.requires_grad) for primal in primals]
    with (
        contextlib.suppress(_PartitionedError),
        torch.enable_grad(),
        _ignore_backend_decomps(),  # As export does. Choosing a library for a convolution would bound the batch.
        fx_traceback.preserve_node_meta(),
        decomposing(training=True) as table,
        differentiating(),
    ):
        aot_function(function.run, nop, partition_fn=keep, decompositions=table)(*fakes)
    if not found:
        raise NoKernelError("forward computes nothing that has a gradient, so there is no backward pass to fuse")
    return found[0]


def _fresh(fake: Tensor) -> Tensor:
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


class _PureFunction:
    results: Results

    def __init__(
        self, call: Callable[[list[Tensor]], list[Tensor]], primals: Sequence[Primal], aliases: Mapping[int, Alias]
    ) -> None:
        self._call, self._primals, self._aliases = call, primals, aliases

    def run(self, *given: Tensor) -> list[Tensor]:
        own = {p.name: t.clone() if p.is_updated else t for p, t in zip(self._primals, given, strict=True)}
        histories = {p.name: own[p.name].grad_fn for p in self._primals if p.is_updated}
        versions = [tensor._version for tensor in given]
        with _SourceLines():
            outputs = self._call(list(own.values()))
        if versions != [tensor._version for tensor in given]:
            raise NoKernelError("forward updates a tensor in place only when gradients are on")
        self.results = Results({}, set(), {}, {})
        returned, taken = list[Tensor](), set(map(_memory, given))

        def position_of(tensor: Tensor) -> int:
            returned.append(tensor.clone() if _memory(tensor) in taken else tensor)
            taken.add(_memory(tensor))
            return len(returned) - 1

        for name, history in histories.items():
            if own[name].grad_fn is history:
                self.results.updates[name] = position_of(own[name].detach())
            else:
                self.results.assignments[name] = position_of(own[name])
        for k, output in enumerate(outputs):
            alias = self._aliases.get(k)
            base = None if alias is None else outputs[alias.base] if isinstance(alias.base, int) else own[alias.base]
            if base is None or not _is_plain_view(output, base):
                self.results.outputs[k] = position_of(output)
            elif base.requires_grad and not output.requires_grad:
                self.results.detached.add(k)
        return returned


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_plain_view(output: Tensor, base: Tensor) -> bool:
    """Whether `as_strided` on the base would have the output's gradient. It would not after a gradient reversal."""
    if _memory(output) != _memory(base):
        return False
    if output is base or not output.requires_grad:
        return True
    root = base if base._base is None else base._base
    return output._base is root and not output._backward_hooks and all(_only_views(t, root) for t in (output, base))


def _only_views(tensor: Tensor, root: Tensor) -> bool:
    node: Any = tensor.grad_fn
    while node is not root.grad_fn and getattr(node, "variable", None) is not root:
        if node is None or isinstance(node, BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True


class _SourceLines(TorchFunctionMode):
    """Tells the tracer which lines led to each operator, as Dynamo would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lines = []
        for frame, line in traceback.walk_stack(None):
            if frame.f_code is _PureFunction.run.__code__:
                break
            if not frame.f_globals.get("__name__", "").startswith("gpu_runner."):
                lines.append(f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n')
        fx_traceback.set_stack_trace(lines[::-1])
        return func(*args, **kwargs or {})

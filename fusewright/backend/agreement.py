"""Runs one call of a graph in eager, on copies of what it updates, and judges another result against that."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map, tree_map_only

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.frontend.training.dropout import as_kernels_draw
from gpu_runner.problem.dropout import is_random_composite
from gpu_runner.verify.tolerance import Comparison, compare, expect, wrong_elements

Results = dict[str, Any]
MORE_TIES, JUMP = 0.25, 4
"""See `_are_ties`. A row has jumped if its noise is `JUMP` times the median."""
ROUNDINGS = 4
"""In a deep network, one direction can make up a row's whole noise, and one run of eager may all but miss it. So
before a fault is found, eager runs this many times more."""
_BITS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def sharing(tensors: Sequence[Tensor]) -> tuple[tuple[int, int, int], ...]:
    """For each tensor that shares an earlier one's memory, gives the two positions and the distance in bytes."""
    memories = [tensor.untyped_storage()._cdata for tensor in tensors]
    if len(set(memories)) == len(memories):
        return ()
    firsts = {memory: k for k, memory in reversed(list(enumerate(memories)))}
    pairs = ((k, firsts[memory]) for k, memory in enumerate(memories) if firsts[memory] != k)
    return tuple((k, j, tensors[k].data_ptr() - tensors[j].data_ptr()) for k, j in pairs)


class Generators:
    """The state of the random number generators that a call can draw from."""

    def __init__(self, args: Sequence[Any], may_draw: bool = True) -> None:
        """If the call cannot draw, none is kept, since restoring one would undo another thread's draws."""
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        self._generators = [torch.default_generator, *(torch.cuda.default_generators[k] for k in gpus)]
        self._generators += [arg for arg in args if isinstance(arg, torch.Generator)]
        self._generators = self._generators if may_draw else []
        self._states = [generator.get_state() for generator in self._generators]

    @property
    def have_moved(self) -> bool:
        return not all(torch.equal(g.get_state(), s) for g, s in zip(self._generators, self._states, strict=True))

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


class Call:
    """A call's arguments, with what those that it updates held beforehand."""

    def __init__(self, args: Sequence[Any], updated: Sequence[int], generators: Generators) -> None:
        self.args, self.updated, self.generators = args, updated, generators
        self._before = _with_copies(args, updated)

    def copied(self, change: Callable[[Tensor], Tensor] = Tensor.clone) -> list[Any]:
        """Returns the arguments as they were, such that updating them changes nothing else."""
        return _with_copies(self._before, self.updated, change)

    def restore(self) -> None:
        self.generators.restore()
        for k in self.updated:
            target, values = self.args[k], self._before[k]
            if is_traceable_wrapper_subclass(target):
                self.args[k].data.copy_(values)
            else:
                target.untyped_storage().copy_(values.untyped_storage())

    def results(self, outputs: Sequence[Any], args: Sequence[Any]) -> Results:
        named = {f"output {k}": output for k, output in enumerate(outputs)}
        return named | {f"updated input {k}": args[k] for k in self.updated}


class Agreement:
    """Applies the tolerance rule. Its noise term takes runs in float64, so it is worked out only if needed."""

    def __init__(self, eager: fx.GraphModule, call: Call, graph: Graph) -> None:
        self._eager, self._call, self._graph = eager, call, graph
        self._doubted: Collection[str] | None = None
        """The results that further references are needed for."""
        has_empty = any("empty" in str(node.target) for node in eager.graph.nodes)
        with _Zeroing() if has_empty else contextlib.nullcontext():
            self._own = self._in_eager(call.copied())
        self._is_random = call.generators.have_moved

    def run(self, forward: Callable[..., Any], args: Sequence[Any]) -> Results:
        return self._call.results(forward(*args), args)

    def judge(self, name: str, found: Any, own: Any, exact: Any, moved: Any) -> Comparison:
        return _judged(name, found, own, exact, moved)

    def _in_eager(self, args: Sequence[Any]) -> Results:
        def forward(*given: Any) -> Any:
            with as_kernels_draw(self._graph):
                return self._eager.forward(*given)

        return self.run(forward, args)

    def compare(self, found: Results) -> Comparison:
        failed, used = dict.fromkeys(self._own, Comparison(0)), 0.0
        with contextlib.closing(self._references()) as references:
            for exact, moved in references:
                judged = {key: self.judge(key, found[key], self._own[key], exact[key], moved[key]) for key in failed}
                used = max([used, *(each.used for each in judged.values() if not each.mismatch)])
                failed = {key: each for key, each in judged.items() if each.mismatch}
                self._doubted = failed.keys()
                if not failed or not all(each.is_comparable for each in failed.values()):
                    break
        return next(iter(failed.values()), Comparison(used))

    def _references(self) -> Generator[tuple[Results, Results], None, None]:
        yield self._own, self._own
        draws, after = _Recording(self._call), Generators(self._call.args)
        try:
            if self._is_random:
                self._call.generators.restore()
                with draws:
                    self._in_eager(self._call.copied())
            yield (exact := self._in_float64(draws, nudge=False)), exact
            yield exact, (moved := self._in_float64(draws, nudge=True))
            for bit in range(ROUNDINGS):
                other = self._rounded_otherwise(bit)
                moved = {key: _farther(exact[key], moved[key], other[key]) for key in other}
                yield exact, moved
        except (RuntimeError, TypeError, ValueError, IndexError):  # Not every operator has a float64 form.
            return
        finally:
            if self._is_random:
                after.restore()

    def _rounded_otherwise(self, bit: int) -> Results:
        """Runs eager in its own dtypes on nudged inputs, after which each of its roundings may go another way."""
        self._call.generators.restore()
        args = enumerate(self._call.copied())
        plain = (Tensor, torch.nn.Parameter)
        return self._in_eager(
            [
                _nudged(arg.detach(), bit) if type(arg) in plain and k not in self._call.updated else arg
                for k, arg in args
            ]
        )

    def _in_float64(self, draws: "_Recording", nudge: bool) -> Results:
        def wide(tensor: Tensor) -> Tensor:
            return _widened(_nudged(tensor.detach()) if nudge else tensor)  # type: ignore[no-any-return]

        # Attention compares its operands' dtypes before any operator of ATen's is called.
        copies = self._call.copied(lambda tensor: wide(tensor).clone())
        args = [wide(arg) if type(arg) is Tensor or _is_trained(arg) else arg for arg in copies]
        with _InFloat64(nudge, draws):
            return self._in_eager(args)


class _Zeroing(TorchDispatchMode):
    """Fills what `torch.empty` and its kin return with zeros, as kernels do. Garbage could not be compared."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func.__name__.startswith(("empty", "new_empty")) else result


class _Recording(TorchDispatchMode):
    """Keeps the result of each operator that draws random numbers. In float64 it would draw others, and then anything
    would pass for noise."""

    def __init__(self, call: Call) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self.results = call, defaultdict[Any, list[Any]](list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_random_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        generators = Generators(self._call.args)
        result = func(*args, **(kwargs or {}))
        self.results[func].append(tree_map_only(Tensor, Tensor.clone, result) if generators.have_moved else None)
        return result


class _InFloat64(_Zeroing):
    """Widens each weight when an operator takes it, so that a model's weights are never all in float64 at once."""

    def __init__(self, nudge: bool, draws: _Recording) -> None:
        super().__init__()
        self._nudge = nudge
        self._draws = {func: deque(results) for func, results in draws.results.items() if any(map(_is_set, results))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def taken(value: Any) -> Any:
            return _widened(_nudged(value) if self._nudge and isinstance(value, Tensor) else value)

        if self._draws and is_random_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        if func in self._draws and (drawn := self._draws[func].popleft()) is not None:
            if func is torch.ops.aten.native_dropout.default and args[1] < 1:
                return taken(args[0]) * drawn[1] / (1 - args[1]), drawn[1]
            if func.__name__.partition(".")[0].endswith("_"):
                return args[0].copy_(drawn)
            return tree_map_only(Tensor, lambda tensor: _widened(tensor).clone(), drawn)
        return tree_map(_widened, super().__torch_dispatch__(func, types, *tree_map(taken, (args, kwargs))))


def _is_trained(value: Any) -> bool:
    """Autograd would round such a weight's gradient to the weight's own dtype."""
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _is_set(value: Any) -> bool:
    return value is not None


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value in _BITS else value
    return value.double() if isinstance(value, Tensor) and value.dtype in _BITS else value


def _farther(exact: Any, one: Any, other: Any) -> Any:
    if not (isinstance(exact, Tensor) and exact.is_floating_point() and exact.shape == one.shape == other.shape):
        return one
    return torch.where((one - exact).abs() > (other - exact).abs(), one, other)


def _nudged(tensor: Tensor, bit: int = 0) -> Tensor:
    """Moves each float by one ulp, up or down by one of its bits. That is a bit that a bfloat16 has too, since many
    weights were one once. Whole numbers stay, since they may be masks or positions."""
    if tensor.dtype not in _BITS:
        return tensor
    bits = tensor.view(_BITS[tensor.dtype])
    step = 1 - 2 * ((bits >> (16 if tensor.dtype == torch.float32 else 0) + bit) & 1)
    return (bits + step * (tensor.frac().abs() > 0)).view(tensor.dtype)


def _with_copies(
    args: Sequence[Any], updated: Sequence[int], copy: Callable[[Tensor], Tensor] = Tensor.clone
) -> list[Any]:
    """Copies the memory of the updated arguments. Those that shared it share the copy."""
    plain = {k: arg for k, arg in enumerate(args) if type(arg) in (Tensor, torch.nn.Parameter)}
    result = [copy(arg.detach()) if k in updated and k not in plain else arg for k, arg in enumerate(args)]
    copies: dict[int, Tensor] = {}
    for tensor in (plain[k] for k in updated if k in plain):
        if (memory := tensor.untyped_storage())._cdata not in copies:
            copies[memory._cdata] = copy(tensor.detach().new_empty(0).set_(memory))
    for k, tensor in plain.items() if copies else ():
        if (whole := copies.get(tensor.untyped_storage()._cdata)) is not None:
            whole = whole if copy is not Tensor.clone else whole.view(tensor.dtype)
            result[k] = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return result


def _judged(name: str, found: Any, own: Any, exact: Any, moved: Any) -> Comparison:
    if not (isinstance(own, Tensor) and isinstance(found, Tensor)):
        is_same = type(found) is type(own) and (found == own or (found != found and own != own))
        return Comparison(0) if is_same else Comparison(0, f"{name} is {found!r}, and should be {own!r}", False)
    with torch.no_grad():
        found, own, exact, moved = (tensor.detach() for tensor in (found, own, exact, moved))
        if (found.dtype, found.shape) == (own.dtype, own.shape) and torch.equal(found, own):
            return Comparison(0)
        if not exact.shape == moved.shape == own.shape:  # The graph reinterprets the bits of a float.
            exact = moved = own
        verdict = compare(found, expected := expect(name, own, exact, moved), stress=False)
        if verdict.mismatch and verdict.is_comparable and not own.is_complex():
            wrong = wrong_elements(found, expected, stress=False)
            return Comparison(1) if _are_ties(wrong, found, own, exact, moved) else verdict
        return verdict


def _are_ties(wrong: Tensor, found: Tensor, own: Tensor, exact: Tensor, moved: Tensor) -> bool:
    """Where scores all but tie, rounding decides an argmax or a token's expert, and the result jumps. Two references
    cannot show every such place, so a few more may jump, in proportion to those that did, and about as far."""
    if not own.is_floating_point():
        return int(wrong.sum()) <= math.ceil(int(((own != exact) | (moved != exact)).sum()) * MORE_TIES)
    if own.dtype not in (torch.bfloat16, torch.float16) or own.dim() < 2 or not exact.isfinite().all():
        return False
    size = exact.double().square().mean(-1).sqrt().clamp(min=1e-30)
    ours, *theirs = ((each.double() - exact).abs().amax(-1) / size for each in (found, own, moved))
    noise = torch.maximum(*theirs)
    allowed = math.ceil(int((noise > JUMP * noise.median()).sum()) * MORE_TIES)
    return int(wrong.any(-1).sum()) <= allowed and bool(ours.max() <= 2 * noise.max())

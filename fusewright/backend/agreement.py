"""Runs one call of a graph in eager, on copies of what it updates, and judges another result against that."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map

from gpu_runner.verify.tolerance import Comparison, compare, expect

Results = dict[str, Any]


class Generators:
    """The state of the random number generators that a call can draw from."""

    def __init__(self, args: Sequence[Any]) -> None:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        self._generators = [torch.default_generator, *(torch.cuda.default_generators[k] for k in gpus)]
        self._generators += [arg for arg in args if isinstance(arg, torch.Generator)]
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
    """Applies the tolerance rule. Its noise term takes two runs in float64, so it is worked out only if needed."""

    def __init__(self, eager: fx.GraphModule, call: Call) -> None:
        self._eager, self._call = eager, call
        self._own = call.results(eager.forward(*(args := call.copied())), args)
        self._is_random = call.generators.have_moved

    def compare(self, outputs: Sequence[Any]) -> Comparison:
        found, used = self._call.results(outputs, self._call.args), 0.0
        failed = dict.fromkeys(self._own, Comparison(0))
        for exact, moved in self._references():
            judged = {name: _judged(name, found[name], self._own[name], exact[name], moved[name]) for name in failed}
            used = max([used, *(each.used for each in judged.values() if not each.mismatch)])
            failed = {name: each for name, each in judged.items() if each.mismatch}
            if not failed or not all(each.is_comparable for each in failed.values()):
                break
        return next(iter(failed.values()), Comparison(used))

    def _references(self) -> Iterator[tuple[Results, Results]]:
        yield self._own, self._own
        if self._is_random:  # In float64 it would draw other numbers, and anything would pass for noise.
            return
        with contextlib.suppress(RuntimeError, TypeError):  # Not every operator has a float64 form.
            yield (exact := self._in_float64(nudge=False)), exact
            yield exact, self._in_float64(nudge=True)

    def _in_float64(self, nudge: bool) -> Results:
        args = self._call.copied(lambda tensor: _widened(tensor).clone())
        with _InFloat64(nudge):
            return self._call.results(self._eager.forward(*args), args)


class _InFloat64(TorchDispatchMode):
    """Widens each input when an operator takes it, so that a model's weights are never all in float64 at once."""

    def __init__(self, nudge: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._nudge = nudge

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def taken(value: Any) -> Any:
            return _widened(_nudged(value) if self._nudge and isinstance(value, Tensor) else value)

        return tree_map(_widened, func(*tree_map(taken, args), **tree_map(taken, kwargs or {})))


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.float16, torch.bfloat16)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if _is_narrow(value) else value
    return value.double() if isinstance(value, Tensor) and _is_narrow(value.dtype) else value


def _nudged(tensor: Tensor) -> Tensor:
    """Moves each float32 by one ulp. Whole numbers stay, since they may be masks or positions."""
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) ^ (tensor.frac().abs() > 0)).view(torch.float32)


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
        return compare(found, expect(name, own, exact, moved), stress=False)

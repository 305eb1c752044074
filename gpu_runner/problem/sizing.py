"""Measures a problem on fake tensors, which take no memory, and shrinks it to fit."""

import ast
import contextlib
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError
from agent_runtime.units import show_bytes
from gpu_runner.problem.imports.importing import leaving_no_fakes
from gpu_runner.problem.loading import load_problem, tensors_in
from gpu_runner.problem.operators import kind_of
from gpu_runner.problem.source import apply_edits, assignments, parse, whole_number

SMALLEST_HALVED = 8
"""Smaller numbers are usually windows, strides and axes, and halving them would change the problem."""


@dataclass(frozen=True)
class Footprint:
    given_bytes: int
    """The size of the inputs, parameters and buffers."""
    largest_bytes: int
    """The largest tensor that the forward pass makes."""
    peak_bytes: int
    """The most that the forward pass holds at once."""
    complete: bool
    most_elements: int
    """The number of elements in the largest tensor."""
    multiply_adds: int
    """Those of its matmuls, convolutions and attention, which may outgrow its tensors."""
    shapes: list[list[int]]
    """The shapes of the inputs. `state_shapes` are those of the parameters and buffers."""
    state_shapes: list[list[int]]
    init_args: str
    """The constructor's arguments, as text. `scalars` are those of forward that are no tensors."""
    scalars: str
    operators: list[tuple[str, list[float]]]
    """Each operator that computes, with its float arguments."""
    integers: set[int]
    """The whole numbers that positions could be compared with or cut at."""
    widths: list[int]
    """The length of the last axis of each tensor that the forward pass makes or views."""
    loops: list[int]
    """How many elements each reduction, scan or norm of a large tensor takes at a time."""
    saved_bytes: int = 0
    """Under `backward`, all that the forward pass makes, since autograd may keep any of it."""

    @property
    def size_bytes(self) -> int:
        return self.given_bytes + self.largest_bytes

    @property
    def needed_bytes(self) -> int:
        """The memory that a check takes in all its processes, if the float64 reference cannot run in slices."""
        forward = 18 * self.given_bytes + 18 * self.largest_bytes + 2 * self.peak_bytes
        # Gradients are further results as large as what is given, and upstream gradients are further inputs.
        backward = 18 * self.given_bytes + 6 * self.largest_bytes + 4 * self.saved_bytes
        return forward + backward if self.saved_bytes else forward


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.made = self.peak = self.largest = self.most_elements = self.multiply_adds = 0
        self.operators: list[tuple[str, list[float]]] = []
        self.integers: set[int] = set()
        self.widths: list[int] = []
        self.loops: list[tuple[int, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.multiply_adds += _multiply_adds(func.overloadpacket.__name__, args, result)
        leaves = tree_leaves([args, kwargs])
        if torch.Tag.pointwise in func.tags or func.overloadpacket.__name__.rstrip("_") in ("slice", "tril", "triu"):
            self.integers |= {abs(leaf) for leaf in leaves if type(leaf) is int}
        self.widths += [t.shape[-1] for t in tensors_in(result) if t.dim() and isinstance(t.shape[-1], int)]
        if kind_of(func.name()) != "move" and tensors_in(result):
            self.loops += _loops(func, args, result)
            self.operators.append((str(func), [leaf for leaf in leaves if type(leaf) is float and leaf == leaf]))
        if not func.is_view and not func._schema.is_mutable:
            for tensor in tensors_in(result):
                size = _bytes([tensor])
                self.largest, self.live = max(self.largest, size), self.live + size
                self.most_elements = max(self.most_elements, size // tensor.element_size())
                self.peak, self.made = max(self.peak, self.live), self.made + size
                weakref.finalize(tensor, self._release, size)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def _loops(func: Any, args: Any, result: Any) -> list[tuple[int, int]]:
    """Returns the size of the operand, and of each part that is taken together, if the operator works along axes."""
    given = dict(zip((parameter.name for parameter in func._schema.arguments), args, strict=False))
    if not args or not isinstance(x := args[0], torch.Tensor) or not x.dim() or not isinstance(x.numel(), int):
        return []
    if "_norm" in func.name() and len(results := tensors_in(result)) > 1:
        return [(x.numel(), x.numel() // max(results[-1].numel(), 1))]
    dims = tree_leaves(given.get("dim") if given.get("dim") is not None else [])
    return [(x.numel(), math.prod(x.shape[dim] for dim in dims))] if dims else []


def _multiply_adds(name: str, args: Any, result: Any) -> int:
    count = 0
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        count = result.numel() * tensors_in(args)[-1].shape[-2]
    elif name == "convolution":
        count = result.numel() * math.prod(args[1].shape[1:])
    elif "scaled_dot_product" in name:
        count = 2 * args[0].numel() * args[1].shape[-2]
    return count if isinstance(count, int) else 0


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t.numel(), int))


def measure(problem: Problem, folder: str) -> Footprint:
    """Returns the problem's footprint. If the code needs real data or fails, that counts only what was made so far."""
    setup, forward, complete = _Tally(), _Tally(), False
    inputs: list[Any] = []
    init_args: list[Any] = []
    state: list[torch.Tensor] | None = None
    # Whatever goes wrong here happens again in the real run, which reports it.
    with contextlib.suppress(Exception), leaving_no_fakes(), FakeTensorMode(allow_non_fake_inputs=True):
        with setup:
            loaded = load_problem(problem, "cpu", folder)
            inputs, init_args, model = loaded.inputs(0), loaded.init_args(), loaded.model()
        state = [*model.parameters(), *model.buffers()]
        with forward:
            model(*inputs)
        complete = True
    return Footprint(
        given_bytes=setup.peak if state is None else _bytes([*tensors_in(inputs), *state]),
        largest_bytes=forward.largest,
        peak_bytes=forward.peak,
        complete=complete,
        most_elements=max(setup.most_elements, forward.most_elements),
        multiply_adds=forward.multiply_adds,
        shapes=_shapes(tensors_in(inputs)),
        state_shapes=_shapes(state or []),
        init_args=re.sub(r" at 0x\w+", "", repr(init_args)),
        scalars=repr([leaf for leaf in tree_leaves(inputs) if not isinstance(leaf, torch.Tensor)]),
        operators=forward.operators,
        integers=forward.integers,
        widths=forward.widths,
        loops=[length for count, length in forward.loops if count * 16 >= forward.most_elements],
        saved_bytes=forward.made if problem.backward else 0,
    )


def _shapes(tensors: list[torch.Tensor]) -> list[list[int]]:
    """Returns the shapes, with 0 for a size that depends on the data."""
    return [[n if isinstance(n, int) else 0 for n in tensor.shape] for tensor in tensors]


@dataclass(frozen=True)
class Knob:
    label: str
    node: ast.expr
    value: int


def shrink(problem: Problem, limit_bytes: int, folder: str) -> tuple[str, dict[str, str]]:
    """Halves sizes, the largest first, until the problem fits. Returns the new source and what changed."""
    changed: dict[str, str] = {}
    current = measure(problem, folder)
    while current.size_bytes > limit_bytes:
        for group in _choices(problem):
            source = apply_edits(problem.source, [(knob.node, str(knob.value // 2)) for knob in group])
            smaller = measure(trial := problem.model_copy(update={"source": source}), folder)
            if smaller.size_bytes < current.size_bytes and smaller.complete >= current.complete:
                problem, current = trial, smaller
                changed |= {knob.label: str(knob.value // 2) for knob in group}
                break
        else:
            raise InputError(
                f"{problem.filename} cannot be shrunk below {show_bytes(current.size_bytes)} by halving its sizes; "
                "raise --fit, or choose sizes with --set"
            )
    return problem.source, changed


def _choices(problem: Problem) -> Iterator[list[Knob]]:
    """Yields groups of sizes to halve. Equal sizes are tried together first, as they often have to stay equal."""
    by_value: defaultdict[int, list[Knob]] = defaultdict(list)
    for knob in knobs(parse(problem.source, problem.filename)):
        if knob.label.partition("[")[0] not in problem.overrides:
            by_value[knob.value].append(knob)
    for value, group in sorted(by_value.items(), reverse=True):
        if value >= SMALLEST_HALVED or (value > 1 and (group := [k for k in group if "batch" in k.label.lower()])):
            yield group
            yield from ([knob] for knob in group if len(group) > 1)


def knobs(tree: ast.Module) -> Iterator[Knob]:
    for statement, names in assignments(tree):
        assert statement.value
        numbers = list(_numbers(statement.value))
        for k, (node, value) in enumerate(numbers if names else ()):
            whole = node is statement.value
            label = " = ".join(names) if whole else names[k] if len(names) == len(numbers) > 1 else f"{names[0]}[{k}]"
            yield Knob(label, node, value)
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.name in ("get_inputs", "get_init_inputs"):
            for k, (node, value) in enumerate(_numbers(function)):
                yield Knob(f"line {node.lineno}, number {k + 1} of {function.name}", node, value)


def _numbers(node: ast.AST) -> Iterator[tuple[ast.expr, int]]:
    """Yields the outermost integer expressions that name nothing, such as `4096` or `2 ** 14`."""
    if isinstance(node, ast.expr) and (value := whole_number(node)) is not None:
        yield node, value
    elif not isinstance(node, ast.UnaryOp) and not _is_arithmetic(node):
        for child in ast.iter_child_nodes(node):
            yield from _numbers(child)


def _is_arithmetic(node: ast.AST) -> bool:
    return all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in ast.walk(node))

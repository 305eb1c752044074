"""Splits a graph from Dynamo around the operators that the compiler cannot describe, so that the rest is compiled.

Each piece goes through torch.compile again when it is first called. It then has guards of its own, and a size that
depended on the data is a size like any other.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from gpu_runner.compiler.frontend.aten import is_strided

_ASSERTIONS = ("_assert_scalar", "_check", "sym_constrain_range")
_IN_PLACE = re.compile(r"\w*[^_]_(\.\w+)?|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)")


def evident_obstacles(module: fx.GraphModule) -> set[str]:
    """Names the nodes that touch a sparse tensor or the like, or at which a size first depends on the data."""
    found, known = set[str](), set[Any]()
    for node in module.graph.nodes:
        symbolic = [value for value in _values(node) if isinstance(value, Tensor | torch.SymInt | torch.SymFloat)]
        touched = [value for each in (node, *node.all_input_nodes) for value in _values(each)]
        is_exotic = any(isinstance(value, Tensor) and not is_strided(value) for value in touched)
        new = set() if is_exotic else set(free_unbacked_symbols(symbolic)) - known
        if node.op.startswith("call_") and (is_exotic or new or (known and name_of(node).startswith(_ASSERTIONS))):
            found.add(node.name)
        known |= new
    return found


def updates_in(module: fx.GraphModule) -> set[str]:
    """Names the nodes that work in place, as far as their names and keywords show it."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return {n.name for n in calls if _IN_PLACE.fullmatch(name_of(n)) or n.kwargs.get("out") or n.kwargs.get("inplace")}


def split_around(
    module: fx.GraphModule, obstacles: Collection[str | None], backend: Callable[..., Any]
) -> fx.GraphModule:
    """Returns a graph that runs the `obstacles` in PyTorch, and has `backend` compile what lies between them."""
    whole = fx.GraphModule(module, copy.deepcopy(module.graph))
    parts, part = dict[fx.Node, int](), 1
    for node in whole.graph.nodes:
        # The odd parts are PyTorch's. Arithmetic on sizes, and picking from a tuple, stay with what comes before.
        computes = node.op.startswith("call_") and any(isinstance(value, Tensor) for value in _values(node))
        unpacks = name_of(node) == "getitem" and node.args[0].name in obstacles and _is_sequence(node.args[0])
        if node.name in obstacles:
            part |= 1
        elif (computes or name_of(node) == "setitem") and not unpacks:
            part += part % 2
        parts[node] = part
    for node in whole.graph.nodes:
        node.meta.pop("example_value", None)  # Or every symbol in a shape would become an argument.
    split = split_module(whole, whole, parts.__getitem__, keep_original_order=True)
    for number in {number for number in parts.values() if number % 2 == 0}:
        setattr(split, f"submod_{number}", _Piece(getattr(split, f"submod_{number}"), backend))
    return split


class _Piece(torch.nn.Module):
    def __init__(self, module: fx.GraphModule, backend: Callable[..., Any]) -> None:
        super().__init__()

        def with_users_lines(traced: fx.GraphModule, inputs: Any) -> Any:
            _restore_lines(traced, module)
            return backend(traced, inputs)

        # Or torch 2.11 skips it, as it does all code that FX printed during a compilation.
        torch._C._dynamo.eval_frame.reset_code(module.forward.__code__)
        self.compiled = torch.compile(module, backend=with_users_lines)

    def forward(self, *args: Any) -> Any:
        with _outside_fullgraph():
            return self.compiled(*args)


def _restore_lines(traced: fx.GraphModule, original: fx.GraphModule) -> None:
    """The stack traces of `traced` end in the code that FX printed for `original`, whose nodes have the user's."""
    nodes, first = list(original.graph.nodes), original.forward.__code__.co_firstlineno
    for node in traced.graph.nodes:
        lines = re.findall(r'File "<eval_with_key>.*?", line (\d+)', node.meta.get("stack_trace") or "")
        place = (original._lineno_map or {}).get(int(lines[0]) - first) if lines else None
        node.meta["stack_trace"] = None if place is None else nodes[place].meta.get("stack_trace")


@contextlib.contextmanager
def _outside_fullgraph() -> Iterator[None]:
    """While a function with `fullgraph=True` runs, Dynamo skips every other frame, and would skip the pieces."""
    with contextlib.ExitStack() as stack:
        if count := getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None):
            stack.callback(count, count(-1))
        elif override := getattr(torch._C._dynamo.eval_frame, "set_eval_frame_override", None):  # torch 2.11
            stack.callback(override, override(vars(torch._C._dynamo.eval_frame)["_EvalFrameOverride"].NONE))
        yield


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _values(node: fx.Node) -> list[Any]:
    return tree_leaves(node.meta.get("example_value"))


def _is_sequence(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), tuple | list)

"""Prints a program's steps as Python: allocations, launches and extern calls."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from gpu_runner.compiler.backends.base import Launch, Run
from gpu_runner.compiler.backends.guards import print_shape
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ZERO, Index, print_index
from gpu_runner.compiler.ir.lazy import contiguous
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.passes.fuse import ExternCall, Program

MOST_CUTS, LEAST_FREED_BYTES = 8, 16 << 20
Launches = Iterator[list[Launch]]
"""What a backend made of each run, in the order in which the blocks are printed."""


class _Statement(NamedTuple):
    lines: list[str]
    creates: Sequence[str]
    uses: Sequence[str]


class Block:
    """Steps that are printed one after another. Only the buffers that are named in `kept` outlive them."""

    def __init__(
        self,
        steps: Sequence[Nest | ExternCall],
        kept: Collection[str],
        stepwise: bool = False,
        owned: Collection[Buffer] = (),
    ) -> None:
        """If it is `stepwise`, each step is launched alone, and then yields what it wrote by name. The inputs that are
        `owned` are freed after their last use."""
        self._kept, self._stepwise, self._owned = frozenset(kept), stepwise, {buffer.name for buffer in owned}
        groups: list[list[Nest] | ExternCall] = []
        starts = range(len(steps)) if stepwise else _after_freeing(steps, owned)
        for k, step in enumerate(steps):
            if isinstance(step, Nest) and groups and isinstance(run := groups[-1], list) and k not in starts:
                run.append(step)
            else:
                groups.append([step] if isinstance(step, Nest) else step)
        self._parts: list[Run | tuple[ExternCall, Block]] = []
        needed = set(kept)
        for group in reversed(groups):
            if isinstance(group, ExternCall):
                self._parts.append((group, Block(group.rival, [b.name for b in group.writes])))
                needed.update(_read_by(group))
                continue
            written = {b.name for nest in group for b in nest.writes}
            self._parts.append(Run(tuple(group), frozenset(written if stepwise else written & needed)))
            needed.update(b.name for nest in group for b in (*nest.reads, *nest.writes))
        self._parts.reverse()

    @property
    def runs(self) -> list[Run]:
        return [run for part in self._parts for run in ([part] if isinstance(part, Run) else part[1].runs)]

    def lines(self, program: Program, launches: Launches, on_failure: str) -> list[str]:
        """Prints the steps. `on_failure` is the statement that follows an index out of range."""
        statements: list[_Statement] = []
        for part in self._parts:
            if isinstance(part, Run):
                statements += [_launched(launch, program, on_failure) for launch in next(launches)]
                written = [b.name for nest in part.nests for b in nest.writes]
            else:
                call, rival = part
                written = [b.name for b in call.writes]
                lines = _rivals(call, rival.lines(program, launches, on_failure)) if call.rival else _extern_call(call)
                statements.append(_Statement(lines, written, _read_by(call)))
            if self._stepwise:
                statements[-1].lines.append(yielding(written))
        created = {*self._owned, *(name for statement in statements for name in statement.creates)} - self._kept
        last = {name: k for k, (_, creates, uses) in enumerate(statements) for name in (*creates, *uses)}
        for k, (lines, creates, uses) in enumerate(statements[:-1]):
            if dead := [name for name in dict.fromkeys((*creates, *uses)) if name in created and last[name] == k]:
                lines.append(f"del {', '.join(dead)}")
        return [line for statement in statements for line in statement.lines]


def _after_freeing(steps: Sequence[Nest | ExternCall], owned: Collection[Buffer]) -> set[int]:
    """Returns where new native calls start, since memory can be freed only between them."""
    last = {buffer.name: k for k, step in enumerate(steps) for buffer in step.reads}
    freed = Counter[int]()
    for buffer in (buffer for buffer in owned if buffer.name in last):
        freed[last[buffer.name]] += buffer.example_bytes
    starts, pending, enough = set(), 0, max(freed.total() // MOST_CUTS, LEAST_FREED_BYTES)
    for k in sorted(freed):
        if (pending := pending + freed[k]) >= enough:
            starts.add(k + 1)
            pending = 0
    return starts


def yielding(names: Sequence[str]) -> str:
    return f"yield {{{', '.join(f'{name!r}: {name}' for name in names)}}}"


def owned_inputs(program: Program) -> list[Buffer]:
    """Returns the inputs that a call frees as it goes. Weights live on anyway."""
    pairs = zip(program.inputs, program.graph.inputs, strict=True) if program.graph.owns_inputs else ()
    updated = {old.name for old, _ in program.updates}
    return [buffer for buffer, given in pairs if given.is_argument and buffer.name not in updated]


def needed_after(program: Program) -> set[str]:
    """Returns the names of the buffers that `finishing` reads."""
    return {view.buffer.name for view in (*program.outputs, *(value for _, value in program.updates))}


def finishing(program: Program) -> list[str]:
    """Prints the updates of inputs, and the return."""
    return [*updating(program), "return " + program.graph.returns.format(*returned(program))]


def updating(program: Program) -> list[str]:
    lines = [f"{old.name}.copy_({print_view(new)})" for old, new in program.updates if new.buffer.name != old.name]
    if in_place := [old.name for old, new in program.updates if new.buffer.name == old.name]:
        lines.append(f"torch.autograd.graph.increment_version([{', '.join(in_place)}])")  # Autograd must hear of it.
    return lines


def _read_by(call: ExternCall) -> list[str]:
    return [buffer.name for buffer in (*call.reads, *(read for nest in call.rival for read in nest.reads))]


def _launched(launch: Launch, program: Program, on_failure: str) -> _Statement:
    lines = [f"{buffer.name} = {_allocation(buffer, program)}" for buffer in launch.allocates]
    lines += [f"if {launch.code}:", f"    {on_failure}"] if launch.can_fail else [launch.code]
    return _Statement(lines, [buffer.name for buffer in launch.allocates], launch.uses)


def _rivals(call: ExternCall, own: list[str]) -> list[str]:
    result, sizes = call.writes[0].name, "".join(f", {s.name}" for s in call.rival[-1].symbols if not s.pinned)
    lines = []
    for name, body in (("_own", own), ("_library", _extern_call(call))):
        lines += [f"def {name}_{result}():", *indented([*body, f"return {result}"])]
    return [*lines, f"{result} = _faster(_own_{result}, _library_{result}{sizes})()"]


def _allocation(buffer: Buffer, program: Program) -> str:
    options = f'dtype=torch.{buffer.dtype}, device="{program.graph.device}"'
    if buffer.strides != contiguous(buffer.shape):
        return f"torch.empty_strided({print_shape(buffer.shape)}, {print_shape(buffer.strides)}, {options})"
    for like, given in zip(program.inputs, program.graph.inputs, strict=True):
        is_alike = (like.dtype, like.shape, like.strides) == (buffer.dtype, buffer.shape, buffer.strides)
        if is_alike and given.is_argument and not (given.value.device or program.graph.owns_inputs):
            return f"torch.empty_like({like.name})"
    return f"torch.empty({print_shape(buffer.shape)}, {options})"


def returned(program: Program) -> Iterator[str]:
    """Prints each output."""
    for position, output in enumerate(program.outputs):
        alias, buffer = program.graph.aliases.get(position), output.buffer
        if alias and alias.dtype != buffer.dtype:
            yield f"{print_view(output)}.view(torch.{alias.dtype})"
        elif alias and not alias.is_base and output == View.of(buffer):
            yield f"{buffer.name}.view_as({buffer.name})"
        elif (order := program.graph.orders.get(position)) and output.strides == contiguous(output.shape):
            # No nest can write this dtype, so PyTorch copies it into eager's order.
            back = tuple(map(order.index, range(len(order))))
            yield f"{print_view(output)}.permute{order}.contiguous().permute{back}"
        else:
            yield print_view(output)


def print_view(view: View) -> str:
    buffer = view.buffer
    if view == View.of(buffer):
        return buffer.name
    if (
        view.start == ZERO
        and (view.shape, view.strides) == (buffer.shape[::-1], buffer.strides[::-1])
        and len(view.shape) == 2
    ):
        return f"{buffer.name}.t()"
    start = "" if view.start == ZERO else f", {buffer.name}.storage_offset() + {print_index(view.start)}"
    dense = (view.strides, buffer.strides) == (contiguous(view.shape), contiguous(buffer.shape))
    if dense and view.start == ZERO and Buffer("", "", view.shape, view.strides).span == buffer.span:
        return f"{buffer.name}.view({print_shape(view.shape)})"
    return f"{buffer.name}.as_strided({print_shape(view.shape)}, {print_shape(view.strides)}{start})"


def _literal(argument: Any) -> str:
    match argument:
        case View():
            return print_view(argument)
        case Index():
            return print_index(argument)
        case list():
            return f"[{', '.join(map(_literal, argument))}]"
        case {"torch": name}:
            return f"torch.{name}"
        case {"device": name}:
            return f"torch.device({name!r})"
        case float() if not math.isfinite(argument):
            return f'float("{argument}")'
    return repr(argument)


def _extern_call(call: ExternCall) -> list[str]:
    keywords = call.node.keywords
    arguments = [f"{name}={_literal(arg)}" if name in keywords else _literal(arg) for name, arg in call.args.items()]
    text = f"torch.ops.{call.node.op}({', '.join(arguments)})"
    if call.order:
        text += f".permute{call.order}"
    if not (call.node.returns_many and call.results):
        return [f"{call.writes[0].name} = {text}.contiguous()" if call.writes else text]
    names = [b.name if b else "_" for b in call.results]
    return [
        f"{', '.join(names)}{',' if len(names) == 1 else ''} = {text}",
        *(f"{b.name} = {b.name}.contiguous()" for b in call.writes),
    ]

"""Exports graphs until every example call is served at every size, and chooses the calls that the gates must check.

Calls have the same *form* if they differ only in the marked sizes. Each form gets one symbolic graph, and another
wherever PyTorch's guards leave out a size, as they do a size of 1.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from agent_runtime.contracts.graph import Graph
from agent_runtime.errors import InputError, NoKernelError
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.frontend.examples.marks import Marks, Place, numbers_in
from gpu_runner.compiler.frontend.examples.resizing import CannotResizeError, resized_call
from gpu_runner.compiler.frontend.examples.trials import tried
from gpu_runner.compiler.frontend.examples.variables import Numbers, variables_of
from gpu_runner.compiler.frontend.families import include
from gpu_runner.compiler.frontend.guards.assumptions import argument_paths, parts_of
from gpu_runner.compiler.frontend.sizes.moving import Instance, NotGeneralError, Probe, Varying
from gpu_runner.compiler.frontend.sizes.regions import holds, values_at
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.hints import MOST_ENUMERATED, MOST_HINTS
from gpu_runner.problem.loading import describe, tensors_in

Sizes = tuple[int, ...]
"""A value for each of a form's variables."""
MOST_GROWTH, CHEAP_BYTES = 16, 64_000_000
"""A call is tried at up to so many times its size, or at twice its size if its tensors would then take more bytes."""
_PLAIN = 64
"""A smaller size counts as this when a call grows, since calls are cheap there."""


class Exported(NamedTuple):
    graph: Graph
    checked: dict[str, list[Any]]
    """The inputs of the calls to check besides the first example, by their labels."""


def export_examples(examples: Sequence[Instance], marks: Marks, device: str, backward: bool) -> Exported:
    setting = _Setting(device, backward)
    labelled = {f"example {k + 1}": example for k, example in enumerate(examples)}
    required: Marks = {place: mark if mark and mark.is_required else None for place, mark in marks.items()}
    shapes = {place: required[place] if place.axis is None else mark for place, mark in marks.items()}
    # What only seemed to vary, such as an integer that names an axis, gets a graph for each of its values.
    *hopeful, last = [each for k, each in enumerate((marks, shapes, required)) if each not in (marks, shapes)[:k]]
    for each in hopeful:
        with contextlib.suppress(NotGeneralError):
            return _export(labelled, each, setting)
    try:
        return _export(labelled, last, setting)
    except NotGeneralError as error:
        raise NoKernelError(
            f"no one graph serves the sizes that are marked as varying: {error}. "
            "Leave that size unmarked, and give an example call for each value that matters"
        ) from None


class _Setting(NamedTuple):
    device: str
    backward: bool


def _export(examples: dict[str, Instance], marks: Marks, setting: _Setting) -> Exported:
    alike: dict[str, dict[str, Instance]] = {}
    for label, example in examples.items():
        alike.setdefault(_form_of(example, marks), {})[label] = example
    if len(alike) > MOST_ENUMERATED:
        raise InputError(f"the examples are {len(alike)} different kinds of call, and the limit is {MOST_ENUMERATED}")
    forms = [_Form(each, marks, setting) for each in alike.values()]
    for form in forms:
        form.export()
    # Guards are tried in order, so every form's own graph goes before those for special sizes.
    graphs = [*(form.graphs[0] for form in forms), *(graph for form in forms for graph in form.graphs[1:])]
    flat = [*graphs, *(variant for graph in graphs for variant in graph.variants)]
    first, *others = (graph.model_copy(update={"variants": ()}) for graph in flat)
    checked = {label: example.inputs for label, example in list(examples.items())[1:]}
    for form in forms:
        checked |= form.other_calls(is_first=form is forms[0])
    return Exported(first.model_copy(update={"variants": tuple(others)}), checked)


def _form_of(example: Instance, marks: Marks) -> str:
    def shown(path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, [None if marks.get(Place(path, axis)) else n for axis, n in enumerate(value.shape)]
        if isinstance(value, list | tuple | dict):
            return len(value)
        return int if type(value) is int and marks.get(Place(path)) else value

    return repr([(path, shown(path, value)) for path, value in parts_of(example.binding().arguments)])


class _Form:
    def __init__(self, examples: dict[str, Instance], marks: Marks, setting: _Setting) -> None:
        self.examples, self.setting = examples, setting
        self.graphs: list[Graph] = []
        self._exports: list[tuple[Sizes, Graph]] = []
        self._runs: dict[tuple[Any, ...], bool] = {}
        """Whether the reference takes each call that has been tried."""
        # At a size of 1, an axis broadcasts and has no telling stride, so other calls are made from the fullest.
        ordered = sorted(examples.items(), key=lambda item: _axes_of_one(item[1]))
        self.label, self.template = ordered[0]
        self._bytes = max(self._bytes_of(label, example) for label, example in ordered)
        numbers, binding = [_numbers(example) for _, example in ordered], self.template.binding()
        self.variables = variables_of(marks, numbers, Names(binding.names), lambda at: bool(self._call_with(at)))
        if len(self.variables) > MOST_HINTS:
            raise NotGeneralError(f"{len(self.variables)} sizes vary, and the limit is {MOST_HINTS}")
        following = {place for variable in self.variables for place in variable.marks}
        for place in (place for place in numbers[0] if place.axis is None and place not in following):
            if any(each[place] != numbers[0][place] for each in numbers):
                raise NotGeneralError(f"the reference takes no `{place}` near those of the examples")
        self.own = self._sizes_in(self.template)
        leading = (Place(path, 0) for path in argument_paths(binding.arguments))
        self._static = {k for k, place in enumerate(leading) if place in marks and not marks[place]}

    def export(self) -> None:
        for example in self.examples.values():
            self._cover(example)
        seen = set[Sizes]()
        while untried := [sizes for sizes in dict.fromkeys(self._telling()) if sizes not in seen]:
            seen.add(sizes := untried[0])
            if self._is_affordable(sizes) and (call := self._at(sizes)):
                self._cover(call)

    def other_calls(self, is_first: bool) -> dict[str, list[Any]]:
        """Returns calls at the sizes of each graph, at the ends of the ranges, and at sizes that leave loops a tail."""
        small = tuple(max(v.least, 3 + 2 * k) if v.admits(3 + 2 * k) else v.least for k, v in enumerate(self.variables))
        odd = tuple((size + 1 + 2 * k) | 1 for k, size in enumerate(self.own))
        given = [self._sizes_in(example) for example in self.examples.values()]
        exported = [sizes for sizes, _ in self._exports]
        wanted = [*exported, self._least, small, odd, *map(self._largest, range(len(self.own)))]
        chosen = [sizes for sizes in dict.fromkeys(wanted) if sizes not in given and self._at(sizes)]
        for k, variable in enumerate(self.variables):
            if len({sizes[k] for sizes in (*given, *chosen)}) == 1:
                raise InputError(
                    f"`{variable.label}` is marked as varying, and the reference fails at every other value that was "
                    "tried, so none could be checked. Give a second example call at another value"
                )
        found = {f"{self.label} at {self._text(sizes)}": self._at(sizes) for sizes in chosen}
        paths = argument_paths(self.template.binding().arguments)
        for k, (sizes, graph) in enumerate(self._exports):
            # The values gate tries the batches of the kernel's first graph. A graph for special sizes gets the least.
            for leading in graph.other_batches()[: 1 if k else 0 if is_first else None]:
                batches = {Place(paths[position], 0): size for position, size in leading.items()}
                batch = f"batch size {', '.join(map(str, dict.fromkeys(leading.values())))}"
                label = f"{self.label} at {', '.join(filter(None, [self._text(sizes), batch]))}"
                found[label] = self._call_with(self._numbers_at(sizes) | batches)
        served = {label: call for label, call in found.items() if call and self._is_served(call)}
        return {label: call.inputs for label, call in served.items()}

    def _cover(self, call: Instance) -> None:
        """Exports a graph for the call, unless one serves it."""
        sizes = self._sizes_in(call)
        if self._is_served(call):
            return
        if len(self.graphs) >= MOST_ENUMERATED + 2 ** len(sizes):
            raise NotGeneralError(f"{self._text(sizes)} needs a graph of its own, as do {len(self.graphs)} other sizes")
        symbols = [variable.symbol(size) for variable, size in zip(self.variables, sizes, strict=True)]
        varying = Varying(symbols, list(self._probes(call)), shift=2) if symbols else None
        device, backward = self.setting.device, self.setting.backward
        graph = capture(call.model, call.inputs, device, varying=varying, backward=backward, static=self._static)
        include(self.graphs, graph)
        self._exports.append((sizes, graph))
        for variable in self.variables:
            own = [s for each in self.graphs for s in each.symbols if s.name == variable.symbol_name]
            is_short = variable.most is not None and variable.most - variable.least < MOST_ENUMERATED
            if len({s.least for s in own if s.least == s.most and s.least > 2}) > 1 and not is_short:
                raise NotGeneralError(f"the code uses `{variable.label}` in a way that fixes it at its value")

    def _is_served(self, call: Instance) -> bool:
        """Whether a graph's guards admit the call's sizes and strides. The form has settled the rest."""
        scope = call.scope()

        def serves(graph: Graph) -> bool:
            given = [(each, eval(each.access, scope)) for each in graph.inputs if each.is_argument]
            batches = {s.name for s in graph.symbols if s.is_batch}
            known = scope | {str(i.value.shape[0]): len(t) for i, t in given if batches & set(i.value.shape[:1])}
            if not holds(graph.symbols, graph.size_conditions, known):
                return False
            known = values_at(graph.symbols, known)

            def at(sizes: Sequence[Any]) -> tuple[int, ...]:
                return tuple(eval(str(size), known) for size in sizes)

            return all(
                tensor.shape == at(each.value.shape)
                and (tensor.is_contiguous() if each.strides is None else tensor.stride() == at(each.strides))
                for each, tensor in given
            )

        return any(serves(each) for graph in self.graphs for each in (graph, *graph.variants))

    def _probes(self, call: Instance) -> Iterator[Probe]:
        """Yields the call at nearby sizes, which shows what follows each variable. The reference need not run there."""
        own, count = self._sizes_in(call), len(self.variables)
        like_template = all(call is not example for example in self.examples.values())
        for moved in dict.fromkeys([*((k,) for k in range(count)), tuple(range(count))]):
            for step in (1, 2, -1, -2):
                sizes = tuple(size + step * (k in moved) for k, size in enumerate(own))
                with contextlib.suppress(CannotResizeError):
                    inputs = resized_call(self.template if like_template else call, self._numbers_at(sizes))
                    if min(sizes) >= 0 and (step > 0 or min(sizes[k] for k in moved) > 1):
                        point = {v.symbol_name: size + v.offset for v, size in zip(self.variables, sizes, strict=True)}
                        yield Probe(point, functools.partial(call._replace, inputs=inputs))
                        break

    def _telling(self) -> Iterator[Sizes]:
        """Yields the sizes that the guards so far may leave out: the least, and those beside any number in them."""
        texts = [text for graph in self.graphs for text in graph.size_conditions]
        named = {int(number) for text in texts for number in re.findall(r"\b\d+\b", text)}
        for k, variable in enumerate(self.variables):
            symbols = [s for graph in self.graphs for s in graph.symbols if s.name == variable.symbol_name]
            ends = {end - variable.offset for s in symbols for end in (s.least, s.most) if end}
            near = {number + step for number in (*ends, *named, self.own[k]) for step in (-1, 0, 1)}
            # A graph is tuned where it is exported, so the sizes nearest to the example's go first.
            for size in sorted(near, key=lambda size: abs(size - self.own[k])):
                yield _with(self.own, k, size)
            yield self._largest(k)
        yield from itertools.product(*zip(self.own, self._least, strict=True))

    def _largest(self, k: int) -> Sizes:
        """Returns the example's sizes, with one as large as is affordable and as the reference takes."""
        most = self.variables[k].most
        low, high = self.own[k], min(max(self.own[k], self._plain) * self._growth, math.inf if most is None else most)
        if self._at(_with(self.own, k, int(high))):
            low = int(high)
        while high - low > 1:
            middle = int(low + high) // 2
            low, high = (middle, high) if self._at(_with(self.own, k, middle)) else (low, middle)
        return _with(self.own, k, low)

    @property
    def _least(self) -> Sizes:
        return tuple(variable.least for variable in self.variables)

    @property
    def _growth(self) -> int:
        return min(max(CHEAP_BYTES // self._bytes, 2), MOST_GROWTH)

    @property
    def _plain(self) -> int:
        return min(_PLAIN, CHEAP_BYTES // (self._bytes * self._growth))

    def _is_affordable(self, sizes: Sizes) -> bool:
        factors = (size / max(own, self._plain, 1) for size, own in zip(sizes, self.own, strict=True))
        return math.prod(max(factor, 1) for factor in factors) <= self._growth

    def _at(self, sizes: Sizes) -> Instance | None:
        """Returns a call at these sizes, if the marks allow them and the reference runs there."""
        is_allowed = all(variable.admits(size) for variable, size in zip(self.variables, sizes, strict=True))
        return self._call_with(self._numbers_at(sizes)) if is_allowed else None

    def _call_with(self, numbers: Numbers) -> Instance | None:
        # Which of two writes to one index wins is undefined.
        may_repeat = not any(node.overwrites for graph in self.graphs for node in graph.nodes)
        for wraps_indices in (False, True) if may_repeat else (False,):
            if self._runs.get(key := (*numbers.items(), wraps_indices)) is False:
                continue
            try:
                inputs = resized_call(self.template, numbers, wraps_indices, may_repeat)
                if key not in self._runs:
                    tried(self.template.model, inputs, self.setting.device)
            except Exception:  # noqa: BLE001  The user's code may refuse a size in any way.
                self._runs[key] = False
            else:
                self._runs[key] = True
                return self.template._replace(inputs=inputs)
        return None

    def _bytes_of(self, label: str, example: Instance) -> int:
        try:
            returned = tried(example.model, example.inputs, self.setting.device)
        except Exception as error:
            which = "its example inputs" if label == "example 1" else label
            kind = "function" if example.is_function else "module"
            raise InputError(f"the {kind} fails on {which}: {describe(error, alone=False)}") from error
        return max(sum(t.numel() * t.element_size() for t in tensors_in([example.inputs, returned])), 1)

    def _numbers_at(self, sizes: Sizes) -> dict[Place, int]:
        pairs = zip(self.variables, sizes, strict=True)
        return {place: number for variable, size in pairs for place, number in variable.numbers_at(size).items()}

    def _sizes_in(self, call: Instance) -> Sizes:
        return tuple(variable.size_in(_numbers(call)) for variable in self.variables)

    def _text(self, sizes: Sizes) -> str:
        return ", ".join(f"{variable.label} = {size}" for variable, size in zip(self.variables, sizes, strict=True))


def _numbers(call: Instance) -> dict[Place, int]:
    return numbers_in(call.binding().arguments)


def _axes_of_one(call: Instance) -> int:
    return sum(tensor.shape.count(1) for tensor in tensors_in(call.inputs))


def _with(sizes: Sizes, k: int, size: int) -> Sizes:
    return (*sizes[:k], size, *sizes[k + 1 :])

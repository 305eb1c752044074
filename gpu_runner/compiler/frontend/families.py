"""Exports a problem for every size that it claims: as one symbolic graph if there is one, else as a graph for each."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Graph, Symbol
from agent_runtime.errors import InputError, NoKernelError
from gpu_runner.compiler.frontend.branches import branch_on_size
from gpu_runner.compiler.frontend.generalise import NotGeneralError, Point, generalise, probes, shared_arguments
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.hints import MOST_ENUMERATED, Family, Hint, Sizes, combinations, sizes_text
from gpu_runner.problem.loading import Loaded, describe, load_problem, tensors_in
from gpu_runner.problem.sampling import Sampled

Capture = Callable[[torch.nn.Module, list[Any], str, Sequence[Any], dict[str, Any]], Graph]


@dataclass
class Exporter:
    loaded: Loaded
    capture: Capture
    sampled: Sampled
    folder: str

    def graph(self) -> Graph:
        family = Family.of(self.loaded.problem.source, self.loaded.problem.filename)
        graphs = [*(self._hinted(family) if family.hints else ()), *self._listed()]
        if len(graphs) < 2:
            return graphs[0] if graphs else self._export(self.loaded)
        # Each guard reads what it needs of the constructor's other arguments from the model itself.
        shared = shared_arguments([graph.init_args or "{}" for graph in graphs])
        flat = (each for graph in graphs for each in (graph, *graph.variants))
        first, *others = (graph.model_copy(update={"init_args": shared, "variants": ()}) for graph in flat)
        return first.model_copy(update={"variants": tuple(others)})

    def _export(self, loaded: Loaded, inputs: list[Any] | None = None) -> Graph:
        given = loaded.inputs(0) if inputs is None else inputs
        return self.capture(loaded.model(), given, loaded.device, loaded.init_args(), vars(loaded.module))

    def _hinted(self, family: Family) -> list[Graph]:
        """Exports one graph for all the hints. Failing that, it exports one for each value of the short hints."""
        few = [hint for hint in family.hints if len(hint.values) <= MOST_ENUMERATED]
        try:
            return [self._over(family, family.hints, {})]
        except NotGeneralError as error:
            cause = str(error)
        if few and (each := combinations(few)):
            own, rest = {h.name: family.own[h.name] for h in few}, [h for h in family.hints if h not in few]
            try:
                return [self._over(family, rest, fixed) for fixed in (own, *(f for f in each if f != own))]
            except NotGeneralError as error:
                cause = str(error)
        raise NoKernelError(
            f"no one graph serves {' and '.join(hint.text for hint in family.hints)}: {cause}. "
            f"List at most {MOST_ENUMERATED} sizes; where a size is divided, a step in the range may do"
        )

    def _over(self, family: Family, hints: Sequence[Hint], fixed: Sizes) -> Graph:
        """Exports one graph that is symbolic in `hints`. A symbol counts its hint's units, so that `n // 2` is a
        polynomial where every `n` is even."""
        units = {hint.name: math.gcd(hint.unit, family.own[hint.name]) for hint in hints}
        names = Names(self.loaded.parameter_names())
        symbols = {}
        for hint in hints:
            own, unit = family.own[hint.name], units[hint.name]
            name = names.new(f"{hint.name}_size" if unit == 1 else f"{hint.name}_over_{unit}")
            least, most = min(hint.values[0], own) // unit, max(hint.values[-1], own) // unit
            symbols[hint.name] = Symbol(name=name, example=own // unit, least=least, most=most, hinted=True)

        def export(point: Point) -> Graph:
            sizes = fixed | {name: point[symbol.name] * units[name] for name, symbol in symbols.items()}
            problem = self.loaded.problem.model_copy(update={"source": family.at(sizes)})
            try:
                return self._export(load_problem(problem, self.loaded.device, self.folder))
            except NoKernelError:
                raise
            except Exception as error:  # noqa: BLE001  The user's code.
                failure = f"the reference fails at {sizes_text(sizes)}: {describe(error)}"
                if all(sizes[hint.name] in hint.values for hint in family.hints):
                    raise InputError(f"{failure}\nIts hints allow that; narrow them, or give a range a step") from None
                raise NotGeneralError(failure) from None

        # A size of 1 is exported in a form of its own, so only the gates can speak for it.
        usable = [sizes for sizes in self.sampled.sizes if all(sizes[name] > 1 for name in symbols)]
        checks = [{s.name: sizes[name] // units[name] for name, s in symbols.items()} for sizes in usable]
        ignored = [f"globals()[{hint.name!r}]" for hint in family.hints]
        if symbols:
            varying = list(symbols.values())
            graph = self._unbranched(generalise(varying, export, probes(varying), checks, ignored), family.own)
            allowed = [_only(symbols[h.name], h, units[h.name]) for h in hints if symbols[h.name] in graph.symbols]
            return graph.model_copy(update={"assumptions": (*graph.assumptions, *filter(None, allowed))})
        graph = export({})
        kept = tuple(condition for condition in graph.assumptions if not any(text in condition for text in ignored))
        return graph.model_copy(update={"assumptions": kept, "variants": ()})

    def _unbranched(self, graph: Graph, hinted: Collection[str]) -> Graph:
        """Refuses a graph whose code branches on a size. An outline has no operators, so it always passes."""
        source, varies = self.loaded.problem.source, bool(self.loaded.init_args())
        if graph.nodes and (line := branch_on_size(source, hinted, varies)):
            raise NotGeneralError(f"line {line} decides something by a size")
        return graph

    def _listed(self) -> list[Graph]:
        if not (listed := self.loaded.listed_inputs(0)):
            return []
        cases = list({_form(case, True): case for case in (self.loaded.inputs(0), *listed)}.values())
        cause = "their ranks, dtypes or other arguments differ"
        if len({_form(case, False) for case in cases}) == 1:
            try:
                return [self._between(cases)]
            except NotGeneralError as error:
                cause = str(error)
        if len(cases) > MOST_ENUMERATED + 1:
            raise NoKernelError(f"no one graph serves all the listed cases: {cause}. List at most {MOST_ENUMERATED}")
        return [self._export(self.loaded, case) for case in cases]

    def _between(self, cases: list[list[Any]]) -> Graph:
        """Exports one graph for the listed cases, in which dimensions that vary together are one symbol. Only those
        cases are checked, so its guard admits no other."""
        columns = list(zip(*([n for t in tensors_in(case) for n in t.shape] for case in cases), strict=True))
        names = Names(self.loaded.parameter_names())
        symbols = {
            column: Symbol(name=names.new("size"), example=column[0], least=min(column), most=max(column), hinted=True)
            for column in dict.fromkeys(columns)
            if len(set(column)) > 1
        }
        points = [{symbol.name: column[k] for column, symbol in symbols.items()} for k in range(len(cases))]

        def export(point: Point) -> Graph:
            if point in points:
                return self._export(self.loaded, cases[points.index(point)])
            sizes = (point[symbols[column].name] if column in symbols else column[0] for column in columns)
            try:
                return self._export(self.loaded, tree_map_only(Tensor, lambda t: _blank(t, sizes), cases[0]))
            except Exception as error:  # noqa: BLE001  The user's code.
                raise NotGeneralError(f"the reference fails between them: {describe(error)}") from None

        checks = [point for point in points[1:] if 1 not in point.values()]
        varying = list(symbols.values())
        graph = generalise(varying, export, probes(varying), checks, ()) if symbols else export({})
        # The leading sizes that export left free are checked at others too.
        if not (used := [symbol.name for symbol in graph.symbols if symbol.hinted]):
            return graph
        listed = sorted({tuple(point[name] for name in used) for point in points})
        return graph.model_copy(
            update={"assumptions": (*graph.assumptions, f"({', '.join(used)},) in {tuple(listed)}")}
        )


def _only(symbol: Symbol, hint: Hint, unit: int) -> str | None:
    """Returns a guard that keeps out the sizes between a hint's values, since no gate has tried them."""
    values = hint.values
    if not isinstance(values, range):
        return f"{symbol.name} in {tuple(sorted({symbol.example, *(value // unit for value in values)}))}"
    if values.step == unit and values[0] <= symbol.example * unit <= values[-1]:
        return None
    steps = range(values[0] // unit, values[-1] // unit + 1, values.step // unit)
    return f"({symbol.name} in {steps} or {symbol.name} == {symbol.example})"


def _blank(like: Tensor, sizes: Iterator[int]) -> Tensor:
    """Makes a tensor of zeros, which are valid indices into anything."""
    return like.new_zeros(list(itertools.islice(sizes, like.dim())))


def _form(inputs: list[Any], with_sizes: bool) -> str:
    def shown(t: Tensor) -> str:
        return f"{t.dtype} {(t.shape, t.stride()) if with_sizes else (t.dim(), t.is_contiguous())}"

    return repr(tree_map_only(Tensor, shown, inputs))

"""Exports a problem for every size that it claims. One symbolic graph serves all the sizes that PyTorch's guards
admit, and wherever they leave out a claimed size, a further graph is exported there."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Graph, Symbol
from agent_runtime.errors import InputError, NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import literal, shared_arguments
from gpu_runner.compiler.frontend.sizes.moving import Instance, NotGeneralError, Point, Probe, Varying
from gpu_runner.compiler.frontend.sizes.regions import holds, is_same_program, joined, values_at
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.hints import MOST_ENUMERATED, Family, Hint, Sizes, combinations, sizes_text
from gpu_runner.problem.hollow import Hollow, hollow_if_large, is_hollow
from gpu_runner.problem.loading import Loaded, describe, load_problem
from gpu_runner.problem.sampling import Sampled

Capture = Callable[[Any, list[Any], str, Any, Mapping[str, Any], Varying | None], Graph]
MOST_SCANNED = 2048
"""So many of a hint's smallest sizes are tried against a graph's guards, which finds any short period in them."""
TYPICAL_SIZE = 1024
"""A graph for the sizes above 1 is tuned near this if the problem's own size is 1."""


class Pins(NamedTuple):
    """The sizes that vary only in an emulator."""

    symbols: Sequence[Symbol] = ()
    sources: Sequence[tuple[Point, str]] = ()
    """The problem's text at other values of them."""
    rebinds_globals: bool = False


@dataclass
class Exporter:
    loaded: Loaded
    capture: Capture
    sampled: Sampled
    folder: str
    pins: Pins

    def graph(self) -> Graph:
        listed = self._listed()
        graphs = [*(self._hinted() if self._family.hints or not listed else ()), *listed]
        if len(graphs) == 1:
            return graphs[0]
        # Each guard reads what it needs of the constructor's other arguments from the model itself.
        shared = shared_arguments([graph.init_args for graph in graphs])
        flat = (each for graph in graphs for each in (graph, *graph.variants))
        first, *others = (graph.model_copy(update={"init_args": shared, "variants": ()}) for graph in flat)
        return first.model_copy(update={"variants": tuple(others)})

    @functools.cached_property
    def _family(self) -> Family:
        return Family.of(self.loaded.problem.source, self.loaded.problem.filename)

    @property
    def _pinned(self) -> Point:
        return {symbol.name: symbol.example for symbol in self.pins.symbols}

    def _hinted(self) -> list[Graph]:
        """Exports graphs that are symbolic in all the hints. Failing that, it fixes the short hints at each value."""
        family = self._family
        if not family.hints:
            return [self._export(_instance(self.loaded), {}, {}, ())]
        few = [hint for hint in family.hints if len(hint.values) <= MOST_ENUMERATED]
        try:
            return self._over(family.hints, {})
        except NotGeneralError as error:
            cause = str(error)
        if few and (each := combinations(few)):
            own, rest = {h.name: family.own[h.name] for h in few}, [h for h in family.hints if h not in few]
            try:
                return [graph for fixed in (own, *(f for f in each if f != own)) for graph in self._over(rest, fixed)]
            except NotGeneralError as error:
                cause = str(error)
        raise NoKernelError(
            f"no one graph serves {' and '.join(hint.text for hint in family.hints)}: {cause}. "
            f"List at most {MOST_ENUMERATED} sizes; where a size is divided, a step in the range may do"
        )

    def _over(self, hints: Sequence[Hint], fixed: Sizes) -> list[Graph]:
        """Exports graphs that are symbolic in `hints`, until they serve every size. A symbol counts its hint's units,
        so that `n // 2` is a polynomial where every `n` is even."""
        names = Names([*self.loaded.parameter_names(), *self._pinned])
        axes = {hint.name: _Axis.of(hint, self._family.own[hint.name], names) for hint in hints}
        own, sampled = self._family.own | fixed, [sizes | fixed for sizes in self.sampled.sizes]
        probed = _probed(hints, own, sampled)
        # A size of 1 is exported in a form of its own.
        most_graphs = MOST_ENUMERATED + 2 ** sum(hint.values[0] == 1 for hint in hints) - 1
        graphs, sizes = list[Graph](), own
        for _ in range(most_graphs):
            include(graphs, self._export_at(sizes, axes, probed))
            if not (missed := self._unserved(graphs, axes, own, probed)):
                return [_restricted(graph, axes) for graph in graphs]
            sizes = missed
        raise NotGeneralError(f"{sizes_text(sizes)} needs a graph of its own, as do {most_graphs} other sizes")

    def _export_at(self, sizes: Sizes, axes: Mapping[str, "_Axis"], probed: Sequence[Sizes]) -> Graph:
        problem = self.loaded.problem.model_copy(update={"source": self._family.at(sizes)})
        may_be_large = self._can_be_hollow and sizes != self._family.own
        with hollow_if_large(problem, self.folder) if may_be_large else contextlib.nullcontext():
            instance = self._build(problem.source, sizes, hollow=False)
            with self._blamed(sizes):
                graph = self._export(instance, sizes, axes, probed)
        # kernel.py holds the problem's text, whose globals stay as they are.
        own, there = vars(self.loaded.module), instance.module_globals
        stale = [name for name in there if name in self._family.own or literal(there[name]) != literal(own.get(name))]
        kept = (c for c in graph.assumptions if not any(f"globals()[{name!r}]" in c for name in stale))
        return graph.model_copy(update={"assumptions": tuple(kept), "variants": ()})

    def _export(
        self,
        instance: Instance,
        sizes: Sizes,
        axes: Mapping[str, "_Axis"],
        probed: Sequence[Sizes],
        cases: Sequence[list[Any]] = (),
        case: int | None = None,
    ) -> Graph:
        """Exports an instance. What varies is found by comparing it with the `probed` sizes, or the other listed
        `cases`. If the instance is a listed case, `case` is its position."""
        point, filename = _point(axes, sizes), self.loaded.problem.filename
        probes = [Probe(self._pinned, functools.partial(instance._replace, inputs=other)) for other in cases]
        for other in (other for other in probed if other != sizes):
            build = functools.partial(self._build, self._family.at(other), other)
            probes.append(Probe(self._pinned | _point(axes, other), build))
        for pins, source in self.pins.sources:
            build = functools.partial(self._build, Family.of(source, filename).at(sizes), sizes, case)
            probes.append(Probe(pins | point, build))
        hinted = (axis.symbol.model_copy(update={"example": point[axis.symbol.name]}) for axis in axes.values())
        varying = Varying([*hinted, *self.pins.symbols], probes, self.pins.rebinds_globals) if probes else None
        model, inputs, init_args, module_globals, _ = instance
        return self.capture(model, inputs, self.loaded.device, init_args, module_globals, varying)

    def _unserved(
        self, graphs: Sequence[Graph], axes: Mapping[str, "_Axis"], own: Sizes, probed: Sequence[Sizes]
    ) -> Sizes | None:
        """Returns the claimed sizes nearest to the problem's own at which no graph holds, if any are found. A size
        that the search misses runs the reference."""
        missed = [sizes for sizes in _scanned(axes, own, probed, graphs) if not _serve(graphs, _point(axes, sizes))]
        named = {axis.symbol.name for axis in axes.values()}
        # Only the problem itself can tell the value of a symbol such as the product of two sizes.
        if not missed and any(s.hinted and s.name not in named for graph in graphs for s in graph.symbols):
            for sizes in probed:
                scope = self._build(self._family.at(sizes), sizes).scope()
                missed += [] if _serve(graphs, scope) else [sizes]

        def distance(sizes: Sizes) -> float:
            return sum(abs(math.log(sizes[name] / (own[name] if own[name] > 1 else TYPICAL_SIZE))) for name in axes)

        return min(missed, key=distance, default=None)

    @property
    def _can_be_hollow(self) -> bool:
        return self.loaded.device == "cpu" and self.loaded.problem.framework == "torch" and not is_hollow()

    def _build(self, source: str, sizes: Sizes, case: int | None = None, hollow: bool = True) -> Instance:
        problem = self.loaded.problem.model_copy(update={"source": source})
        with self._blamed(sizes), Hollow() if hollow and self._can_be_hollow else contextlib.nullcontext():
            loaded = load_problem(problem, self.loaded.device, self.folder)
            return _instance(loaded, None if case is None else loaded.listed_inputs(0)[case])

    @contextlib.contextmanager
    def _blamed(self, sizes: Sizes) -> Iterator[None]:
        try:
            yield
        except (NoKernelError, InputError):
            raise
        except Exception as error:  # noqa: BLE001  The user's code.
            failure = f"the reference fails at {sizes_text(sizes)}: {describe(error)}"
            if self.pins.symbols:
                raise NotGeneralError(failure) from None
            raise InputError(f"{failure}\nIts hints allow that; narrow them, or give a range a step") from None

    def _listed(self) -> list[Graph]:
        """Exports graphs for the listed cases. Dimensions that vary together among like cases are one symbol."""
        if not (listed := self.loaded.listed_inputs(0)):
            return []
        groups: dict[str, dict[int | None, list[Any]]] = {}
        seen = set()
        for k, case in ((None, self.loaded.inputs(0)), *enumerate(listed)):
            if (form := _form(case, True)) not in seen:
                groups.setdefault(_form(case, False), {})[k] = case
            seen.add(form)
        graphs, cause = list[Graph](), "they take different paths, or their ranks, dtypes or other arguments differ"
        for cases in groups.values():
            try:
                graphs += self._among(cases)
            except NotGeneralError as error:
                cause, some = str(error), list(cases.items())[: MOST_ENUMERATED + 2]
                graphs += [self._export(_instance(self.loaded, case), {}, {}, (), (), k) for k, case in some]
            if len(graphs) > MOST_ENUMERATED + 1:
                raise NoKernelError(
                    f"no one graph serves all the listed cases: {cause}. List at most {MOST_ENUMERATED}"
                )
        return graphs

    def _among(self, cases: Mapping[int | None, list[Any]]) -> list[Graph]:
        """Only the listed cases are checked, so the guards admit no other."""
        graphs: list[Graph] = []
        served, own = [], _instance(self.loaded, [])
        for k, case in cases.items():
            instance = own._replace(inputs=case)
            if not (graphs and _serve(graphs, instance.scope())):
                if len(graphs) > MOST_ENUMERATED:
                    raise NotGeneralError("they take different paths")
                others = [other for other in cases.values() if other is not case]
                include(graphs, self._export(_instance(self.loaded, case), {}, {}, (), others, k))
            served.append(instance.scope())

        def restricted(graph: Graph) -> Graph:
            if not (used := [symbol for symbol in graph.symbols if symbol.hinted]):
                return graph
            sizes = sorted({tuple(values_at(used, scope)[symbol.name] for symbol in used) for scope in served})
            condition = f"({', '.join(symbol.name for symbol in used)},) in {tuple(sizes)}"
            return graph.model_copy(update={"assumptions": (*graph.assumptions, condition)})

        # An emulator runs the cases at other sizes too, if they are pinned.
        return graphs if self.pins.symbols else list(map(restricted, graphs))


class _Axis(NamedTuple):
    """A hint, and the symbol that counts its units."""

    hint: Hint
    symbol: Symbol
    unit: int

    @classmethod
    def of(cls, hint: Hint, own: int, names: Names) -> "_Axis":
        unit = math.gcd(hint.unit, own)
        name = names.new(f"{hint.name}_size" if unit == 1 else f"{hint.name}_over_{unit}")
        least, most = min(hint.values[0], own) // unit, max(hint.values[-1], own) // unit
        return cls(hint, Symbol(name=name, example=own // unit, least=least, most=most, hinted=True), unit)

    def only(self) -> str | None:
        """Returns a guard that keeps out the sizes between the hint's values, since no gate has tried them."""
        values, (_, symbol, unit) = self.hint.values, self
        if not isinstance(values, range):
            return f"{symbol.name} in {tuple(sorted({symbol.example, *(value // unit for value in values)}))}"
        if values.step == unit and values[0] <= symbol.example * unit <= values[-1]:
            return None
        steps = range(values[0] // unit, values[-1] // unit + 1, values.step // unit)
        return f"({symbol.name} in {steps} or {symbol.name} == {symbol.example})"


def _instance(loaded: Loaded, inputs: list[Any] | None = None) -> Instance:
    given = loaded.inputs(0) if inputs is None else inputs
    return Instance(loaded.model(), given, loaded.init_args(), vars(loaded.module))


def _point(axes: Mapping[str, _Axis], sizes: Sizes) -> Point:
    return {axis.symbol.name: sizes[name] // axis.unit for name, axis in axes.items()}


def _serve(graphs: Sequence[Graph], given: Mapping[str, Any]) -> bool:
    return any(holds(graph.symbols, graph.size_conditions, given) for graph in graphs)


def include(graphs: list[Graph], new: Graph) -> None:
    """Adds a graph, or widens the region of one that is the same program."""
    for k, graph in enumerate(graphs):
        if graph.assumptions == new.assumptions and is_same_program(graph, new):
            graphs[k] = joined(graph, new)
            return
    graphs.append(new)


def _restricted(graph: Graph, axes: Mapping[str, _Axis]) -> Graph:
    used = {symbol.name for symbol in graph.symbols}
    allowed = (axis.only() for axis in axes.values() if axis.symbol.name in used)
    return graph.model_copy(update={"assumptions": (*graph.assumptions, *filter(None, allowed))})


def _probed(hints: Sequence[Hint], own: Sizes, sampled: Sequence[Sizes]) -> list[Sizes]:
    """Chooses the sizes at which the problem is built: the samples, and steps from the least along each hint."""
    least = own | {hint.name: hint.values[0] for hint in hints}
    along = [least | {hint.name: value} for hint in hints for value in (*hint.values[1:3], own[hint.name])]
    return list({tuple(sizes.items()): sizes for sizes in (own, least, *along, *(own | s for s in sampled))}.values())


def _scanned(
    axes: Mapping[str, _Axis], own: Sizes, probed: Sequence[Sizes], graphs: Sequence[Graph]
) -> Iterator[Sizes]:
    """Yields the sizes to try against the guards: along each hint, its first values and those that a guard names."""
    yield from probed
    symbols = [symbol for graph in graphs for symbol in graph.symbols]
    texts = " ".join([*(c for graph in graphs for c in graph.size_conditions), *(s.formula or "" for s in symbols)])
    numbers = {*map(int, re.findall(r"\b\d+\b", texts)), *(n for s in symbols for n in (s.least, s.most or 0))}
    corners = [own | {name: axis.hint.values[end] for name, axis in axes.items()} for end in (0, -1)]
    for name, (hint, _, unit) in axes.items():
        near = {(number + step) * unit for number in numbers for step in (-1, 0, 1)}
        values = {*hint.values[:MOST_SCANNED], hint.values[-1], *(value for value in near if value in hint.values)}
        for base in (own, *corners) if len(axes) > 1 else (own,):
            yield from (base | {name: value} for value in sorted(values))


def _form(inputs: list[Any], with_sizes: bool) -> str:
    def shown(t: Tensor) -> str:
        return f"{t.dtype} {(t.shape, t.stride()) if with_sizes else (t.dim(), t.is_contiguous())}"

    return repr(tree_map_only(Tensor, shown, inputs))

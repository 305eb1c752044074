"""Exports a problem that is too large to emulate, with a *pinned* symbol for each size that the emulator reduces.

On the hardware a pinned symbol has one value, and a kernel takes it as a compile-time constant. So the text that is
delivered is both as good as static code and the very text that was checked at smaller sizes.
"""

import ast
import contextlib
import functools
import math
from collections.abc import Callable, Mapping

from agent_runtime.contracts.graph import Graph, Symbol
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.generalise import NotGeneralError, Point, generalise
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.loading import describe
from gpu_runner.problem.reducing import Dimension, Reducer

SHORTEST_NAME = 4


def pinned(reducer: Reducer, export: Callable[[str], Graph]) -> Graph:
    """Returns the graph with as many of the reduced sizes pinned as one graph can describe. `export` takes a text."""
    real, reduced = export(reducer.problem.source), reducer.reduced()
    pins = [d for d, size in reduced.items() if size < d.size and not _is_free(d, real)]
    if not pins or any(_ranks(variant) != _ranks(real) for variant in real.variants):
        return real
    # Export takes a size of 1 for a constant.
    base = {d: max(size, 2) if size < d.size else size for d, size in reduced.items()}

    @functools.cache
    def export_at(sizes: tuple[int, ...]) -> Graph:
        if sizes == tuple(d.size for d in pins):
            return real
        try:
            return export(reducer.dimensions.at(base | dict(zip(pins, sizes, strict=True))))
        except Exception as error:  # noqa: BLE001  The user's code, at sizes that it never claimed.
            raise NotGeneralError(str(error) if isinstance(error, NoKernelError) else describe(error)) from None

    steps = {d: _step(d.size, base[d]) for d in pins}
    names = _names(pins, real)
    # kernel.py holds the problem's text, whose globals stay as they are unless its weights are built from them.
    unchanged = [] if reducer.dimensions.builds_from_globals else ["globals()["]

    def fit(units: Mapping[Dimension, int]) -> Graph | None:
        """Fits a graph whose symbols count `units`, so that half of an even size is a polynomial."""
        symbols = {d: _symbol(names[d], d, reduced[d], units[d]) for d in pins}

        def point(moves: Mapping[Dimension, int]) -> Point:
            return {symbols[d].name: (base[d] + moves.get(d, 0) * steps[d]) // units[d] for d in pins}

        def export_point(given: Point) -> Graph:
            return export_at(tuple(given[symbols[d].name] * units[d] + d.size % units[d] for d in pins))

        probes = [point({}), *(point({d: count}) for d in pins for count in (1, 2))]
        probes += [point(dict.fromkeys(pins, 1))] if len(pins) > 1 else []
        with contextlib.suppress(NotGeneralError):
            return generalise(list(symbols.values()), export_point, probes, (), unchanged)
        return None

    units = dict.fromkeys(pins, 1)
    if not (graph := fit(units)):
        if not (graph := fit(units := dict(steps))):
            return real
        for d in pins:  # The smaller a unit, the more the kernel reads as its author would have written it.
            for unit in (1 << power for power in range(steps[d].bit_length() - 1)):
                if found := fit(units | {d: unit}):
                    graph, units[d] = found, unit
                    break
    on_globals = [condition for condition in real.assumptions if any(text in condition for text in unchanged)]
    return graph.model_copy(update={"assumptions": (*on_globals, *graph.assumptions)})


def _is_free(dimension: Dimension, real: Graph) -> bool:
    """Whether export has left it symbolic already, as it does a batch."""
    shapes = [given.value.shape for given in real.inputs if given.is_argument]
    return all(k < len(shapes) and isinstance(shapes[k][axis], str) for k, axis in dimension.places)


def _ranks(graph: Graph) -> list[tuple[int | str, ...]]:
    """Returns the inputs' shapes after the batch. Listed cases differ in these, and a batch of one does not."""
    return [given.value.shape[1:] for given in graph.inputs]


def _step(real: int, reduced: int) -> int:
    """Returns the largest power of two, up to the reduced size, modulo which the two sizes are equal."""
    return math.gcd(real - reduced, 1 << reduced.bit_length() - 1)


def _symbol(name: str, dimension: Dimension, least: int, unit: int) -> Symbol:
    real = dimension.size // unit
    name = name if unit == 1 else f"{name}_over_{unit}"
    return Symbol(name=name, example=real, least=max(least // unit, 1), most=real, pinned=True)


def _names(pins: list[Dimension], real: Graph) -> dict[Dimension, str]:
    """Names each size as the problem or its constructor does, or else after the first axis that has it."""
    names = Names([*(real.parameters or ()), *(symbol.name for symbol in real.symbols)])
    table = ast.parse(real.init_args or "{}", mode="eval").body
    assert isinstance(table, ast.Dict)
    arguments = {ast.unparse(v): ast.literal_eval(k) for k, v in zip(table.keys, table.values, strict=True) if k}
    given = [entry for entry in real.inputs if entry.is_argument]

    def name(dimension: Dimension) -> str:
        labels = [k.label.lower() for k in dimension.knobs if k.value == dimension.size and k.label.isidentifier()]
        axes = [
            f"{given[k].value.name}_dim{axis}"
            for k, axis in dimension.places
            if k < len(given) and given[k].value.shape[axis] == dimension.size
        ]
        found = str(next(filter(None, [*labels, arguments.get(str(dimension.size)), *axes]), "size"))
        return found if len(found) >= SHORTEST_NAME else f"{found}_size"

    return {dimension: names.new(name(dimension)) for dimension in pins}

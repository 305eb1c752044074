"""Exports a problem that is too large to emulate, with a *pinned* symbol for each size that the emulator reduces.

On the hardware a pinned symbol has one value, and a kernel takes it as a compile-time constant. So the text that is
delivered is both as good as static code and the very text that was checked at smaller sizes.
"""

import ast
import math
import re
from collections.abc import Callable, Mapping

from agent_runtime.contracts.graph import Graph, Symbol
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.families import Pins
from gpu_runner.compiler.frontend.sizes.moving import Point
from gpu_runner.compiler.frontend.sizes.regions import holds, is_same_program, names_in
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.reducing import Dimension, Reducer

Sizes = Mapping[Dimension, int]
SHORTEST_NAME = 4


def pinned(reducer: Reducer, export: Callable[[str, Pins], Graph]) -> Graph:
    """Returns the graph with the reduced sizes pinned, if one graph holds at both sizes. `export` takes a text."""
    real, reduced = export(reducer.problem.source, Pins()), reducer.reduced()
    whole = {d: d.size for d, size in reduced.items() if size < d.size and not _is_free(d, real)}
    if not whole or any(_ranks(variant) != _ranks(real) for variant in real.variants):
        return real
    # Export takes a size of 1 for a constant.
    small = {d: max(reduced[d], 2) for d in whole}
    steps = {d: _step(d.size, small[d]) for d in whole}
    names = _names(list(whole), real)
    probed = [whole, small, *(small | {d: size} for d in whole for size in (small[d] + steps[d], d.size))]

    def symbols(units: Sizes) -> dict[Dimension, Symbol]:
        return {d: _symbol(names[d], d, reduced[d], units[d]) for d in whole}

    def point(sizes: Sizes, units: Sizes) -> Point:
        return {symbol.name: sizes[d] // units[d] for d, symbol in symbols(units).items()}

    def export_at(sizes: Sizes, units: Sizes) -> Graph:
        own = [s.model_copy(update={"example": sizes[d] // units[d]}) for d, s in symbols(units).items()]
        sources = {reducer.dimensions.at(other): point(other, units) for other in probed if other != sizes}
        pins = Pins(own, [(at, source) for source, at in sources.items()], reducer.dimensions.builds_from_globals)
        return export(reducer.dimensions.at(sizes), pins)

    try:
        graph = export_at(whole, units := dict.fromkeys(whole, 1))
        # A symbol that counts larger units makes a polynomial of half an even size.
        if (larger := {d: math.gcd(steps[d], _divisor(s, graph)) for d, s in symbols(units).items()}) != units:
            graph = export_at(whole, units := larger)
        is_general = holds(graph.symbols, graph.size_conditions, point(small, units))
        if not (is_general or is_same_program(graph, export_at(small, units))):
            return real
    except NoKernelError:
        return real
    return _for_any_smaller(graph, {symbol.name: symbol.least for symbol in symbols(units).values()})


def _divisor(symbol: Symbol, graph: Graph) -> int:
    """Returns a common multiple of the numbers that the graph divides a size by."""
    formulas = [other.formula for other in graph.symbols if other.formula and symbol.name in names_in(other.formula)]
    return math.lcm(*(int(number) for formula in formulas for number in re.findall(r"// (\d+)", formula)))


def _for_any_smaller(graph: Graph, least: Point) -> Graph:
    """Drops PyTorch's guards on the pinned sizes alone. The hardware sees only the real sizes, at which they hold, and
    at any other an emulator compares the results."""
    pins = {symbol.name for symbol in graph.symbols if symbol.pinned}
    others = {symbol.name for symbol in graph.symbols} - pins
    symbols = (
        s.model_copy(update={"least": least.get(s.name, 1), "most": s.example}) if s.pinned else s
        for s in graph.symbols
    )
    changes = {
        "symbols": tuple(symbols),
        "size_conditions": tuple(text for text in graph.size_conditions if names_in(text) & others),
        "variants": tuple(_for_any_smaller(variant, least) for variant in graph.variants),
    }
    return graph.model_copy(update=changes)


def _is_free(dimension: Dimension, real: Graph) -> bool:
    """Whether export has left it symbolic already, as it does a batch."""
    shapes = [given.value.shape for given in real.inputs if given.is_argument]
    return all(k < len(shapes) and isinstance(shapes[k][axis], str) for k, axis in dimension.places)


def _ranks(graph: Graph) -> list[int]:
    return [len(given.value.shape) for given in graph.inputs if given.is_argument]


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

"""Finds one symbolic graph that several exports of a problem, at different sizes, are all instances of.

Export cannot make a parameter's shape or a layer's setting symbolic, and a hinted size is often both. So the problem
is exported at a few sizes, and each number that differs is fitted with a polynomial. That is evidence, not proof:
the fit must also reproduce exports at the ends of the range, and the gates sample it.
"""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import sympy

from agent_runtime.contracts.graph import Graph, Size, Symbol

Point = dict[str, int]
"""A value for each symbol."""
_INTEGER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")
_NOT_FITTED = {"symbols", "assumptions", "init_args", "variants"}
_NEVER_SYMBOLIC = re.compile(
    r"kernel_size|stride|padding|dilation|groups?|dims?|dimension|step|correction|exponent|ord|pad|divisor_override"
)
"""Arguments that lowerings unroll or branch on."""


class NotGeneralError(Exception):
    """The exports differ in more than sizes. The text says how."""


def probes(symbols: Sequence[Symbol]) -> list[Point]:
    """Chooses the sizes to export at: a base, two steps along each symbol, and one along all. They are small, and no
    two symbols are ever equal, so that none can be mistaken for another."""
    base: Point = {}
    for symbol in symbols:
        base[symbol.name] = max(symbol.least, 5)
        while any(abs(base[symbol.name] - value) < 4 for name, value in base.items() if name != symbol.name):
            base[symbol.name] += 1
    along = [base | {name: value + step} for name, value in base.items() for step in (1, 2)]
    return [base, *along, {name: value + 3 for name, value in base.items()}]


def generalise(
    symbols: Sequence[Symbol],
    export: Callable[[Point], Graph],
    probed: Sequence[Point],
    checks: Sequence[Point],
    ignored: Sequence[str],
) -> Graph:
    """Fits the graph, without the guards that mention one of `ignored`. `probed` starts with a base and two steps
    along each symbol, as `probes` does. Raises `NotGeneralError`."""
    points = [{symbol.name: symbol.example for symbol in symbols}, *probed, *checks]
    graphs = [export(point) for point in points]
    own, fit = graphs[0], _Fit(symbols, points)
    batches = [[symbol.model_copy(update={"example": 0}) for symbol in graph.symbols] for graph in graphs]
    if any(batch != batches[0] for batch in batches):
        raise NotGeneralError("which leading dimensions are free depends on the size")
    fields = fit.merged([g.model_dump(exclude=_NOT_FITTED) for g in graphs], "graph")
    kept = [[c for c in graph.assumptions if not any(text in c for text in ignored)] for graph in graphs]
    conditions = [fit.condition(texts, required=bool(own.nodes)) for texts in _zipped(kept, "what forward reads")]
    used = [symbol for symbol in symbols if symbol.name in fit.used]
    sizes = [fit.expression(size) for given in fields["inputs"] for size in given["value"]["shape"]]
    for symbol in used:
        alone = sympy.Symbol(symbol.name)
        if not any(size.free_symbols == {alone} and sympy.degree(size, alone) == 1 for size in sizes):
            raise NotGeneralError(f"no tensor's shape gives {symbol.name} away")
    return Graph(
        **fields,
        symbols=(*own.symbols, *used),
        assumptions=tuple(filter(None, conditions)),
        init_args=shared_arguments([graph.init_args or "{}" for graph in graphs]),
    )


def with_one_batch(graph: Graph) -> Graph:
    """Makes one symbol of the free leading sizes that are equal in the problem. Export gives each input its own unless
    an operator relates them, which keeps their kernels apart, and the gates vary them only together."""
    first: dict[Symbol, str] = {}
    free = [symbol for symbol in graph.symbols if not (symbol.hinted or symbol.pinned)]
    names = {s.name: first.setdefault(s.model_copy(update={"name": ""}), s.name) for s in free}

    def renamed(value: Any, is_size: bool) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item, key in ("shape", "strides", "offset", "size")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [renamed(item, is_size) for item in value]
        return re.sub(r"\w+", lambda m: names.get(m[0], m[0]), value) if is_size and isinstance(value, str) else value

    if len(first) == len(free):
        return graph
    fields = renamed(graph.model_dump(include={"inputs", "nodes", "aliases"}), False)
    fields["symbols"] = [symbol for symbol in graph.symbols if names.get(symbol.name, symbol.name) == symbol.name]
    return Graph.model_validate(dict(graph) | fields)


def shared_arguments(texts: Sequence[str]) -> str | None:
    """Returns those of the constructor's arguments that are the same at every size."""
    tables = [cast(ast.Dict, ast.parse(text, mode="eval").body) for text in texts]
    first, *others = (
        [f"{ast.unparse(k)}: {ast.unparse(v)}" for k, v in zip(t.keys, t.values, strict=True) if k] for t in tables
    )
    shared = [entry for entry in first if all(entry in other for other in others)]
    return "{" + ", ".join(shared) + "}" if shared else None


def _zipped(lists: Sequence[Sequence[Any]], what: str) -> list[tuple[Any, ...]]:
    if len(set(map(len, lists))) > 1:
        raise NotGeneralError(f"the size changes {what}")
    return list(zip(*lists, strict=True))


class _Fit:
    def __init__(self, symbols: Sequence[Symbol], points: Sequence[Point]) -> None:
        self.names, self.points = [symbol.name for symbol in symbols], points
        self.used: set[str] = set()
        self._known: dict[tuple[Size, ...], str] = {}

    def merged(self, values: Sequence[Any], what: str, is_argument: bool = False) -> Any:
        first = values[0]
        if all(value == first for value in values):
            return first
        sizes = [v["size"] if isinstance(v, dict) and list(v) == ["size"] else v for v in values]
        is_shape = not is_argument and what in ("shape", "strides", "offset")
        if all(
            type(s) is int or (type(s) is str and (is_shape or s is not v)) for s, v in zip(sizes, values, strict=True)
        ):
            if is_shape or (is_argument and not _NEVER_SYMBOLIC.fullmatch(what)):
                return {"size": self.size(sizes)} if is_argument else self.size(sizes)
        elif all(isinstance(value, list | tuple) for value in values):
            parts = _zipped(values, "which operators run" if what == "nodes" else f"the length of `{what}`")
            return [self.merged(part, what, is_argument) for part in parts]
        elif all(isinstance(value, dict) and list(value) == list(first) for value in values):
            inside = is_argument or what == "args"
            return {key: self.merged([value[key] for value in values], key, inside) for key in first}
        other = next(value for value in values if value != first)
        raise NotGeneralError(f"`{what}` is {str(first)[:40]} at one size and {str(other)[:40]} at another")

    def condition(self, texts: Sequence[str], required: bool) -> str | None:
        try:
            pieces = _zipped([_INTEGER.split(text) for text in texts], "")
            return "".join(
                piece[0] if len(set(piece)) == 1 else self.size([int(text) for text in piece]) for piece in pieces
            )
        except (NotGeneralError, ValueError):
            if required:
                raise NotGeneralError(f"`{texts[0]}` depends on the size") from None
            return None

    def expression(self, size: Size) -> Any:
        return sympy.sympify(size, locals={n: sympy.Symbol(n) for n in re.findall(r"[a-z_]\w*", str(size))})

    def size(self, sizes: Sequence[Size]) -> str:
        """Fits a sum or a product of quadratics, one in each symbol. That covers `cat`, windows and reshapes."""
        if (key := tuple(sizes)) not in self._known:
            values = [self.expression(size) for size in sizes]
            base, along = values[1], []
            for k, name in enumerate(self.names):
                known = [(self.points[at][name], values[at]) for at in (1, 2 + 2 * k, 3 + 2 * k)]
                along.append(sympy.interpolate(known, sympy.Symbol(name)))
            forms = [base + sum(f - base for f in along)]
            if base:
                forms.append(base * sympy.prod(f / base for f in along))
            found = next((f for form in forms if self._holds(f := sympy.expand(sympy.cancel(form)), values)), None)
            if found is None:
                raise NotGeneralError(
                    "some size does not follow them evenly, as after a stride or a division that rounds"
                )
            self._known[key] = str(found)
            self.used |= set(map(str, found.free_symbols))
        return self._known[key]

    def _holds(self, form: Any, values: Sequence[Any]) -> bool:
        whole = form.is_polynomial() and all(c.is_Integer for c in form.as_coefficients_dict().values())
        at_points = (form.subs({sympy.Symbol(name): n for name, n in point.items()}) for point in self.points)
        return bool(whole) and all(sympy.expand(a - b) == 0 for a, b in zip(at_points, values, strict=True))

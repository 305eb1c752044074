"""A graph's *region* is the set of sizes at which it holds: its symbols' ranges, less what its conditions exclude."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from agent_runtime.contracts.graph import Graph, Symbol

FUNCTIONS = {"math": math, "torch": torch, **{f.__name__: f for f in (min, max, abs, round, int, float)}}
"""All that a formula or a condition may name, besides symbols."""
MOST_TRIED = 256


def names_in(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w.'])[A-Za-z_]\w*", text)) - {"and", "or", "not", "if", "else"}


def values_at(symbols: Sequence[Symbol], given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to `given` the symbols that can be worked out from it. A batch is the problem's own unless it is given."""
    known = {**FUNCTIONS, **given}
    for symbol in symbols:
        if symbol.name not in known and not symbol.formula:
            known[symbol.name] = symbol.example
        elif symbol.name not in known and _compiled(str(symbol.formula))[1] <= known.keys():
            known[symbol.name] = eval(_compiled(str(symbol.formula))[0], known)
    return known


def holds(symbols: Sequence[Symbol], conditions: Sequence[str], given: Mapping[str, Any]) -> bool:
    """Returns whether the sizes are in the region, as far as `given` tells."""
    try:
        known = values_at(symbols, given)
        in_range = all(s.least <= known[s.name] <= (s.most or math.inf) for s in symbols if s.name in known)
        return in_range and all(eval(code, known) for code, used in map(_compiled, conditions) if used <= known.keys())
    except ArithmeticError:
        return False


@functools.cache
def _compiled(text: str) -> tuple[CodeType, frozenset[str]]:
    return compile(text, "<size>", "eval"), frozenset(names_in(text))


def is_same_program(first: Graph, second: Graph) -> bool:
    """Whether two graphs differ in nothing but their regions and their guards."""
    program = {"inputs", "nodes", "outputs", "returns", "aliases", "orders", "updates", "training"}
    formulas = [[(symbol.name, symbol.formula) for symbol in graph.symbols] for graph in (first, second)]
    return formulas[0] == formulas[1] and first.model_dump(include=program) == second.model_dump(include=program)


def joined(first: Graph, second: Graph) -> Graph:
    """Returns one graph for the regions of two that are the same program. That happens where PyTorch guards a choice
    that leaves no trace in the graph, such as that of a convolution's algorithm."""
    pairs = list(zip(first.symbols, second.symbols, strict=True))
    symbols = [
        a.model_copy(update={"least": min(a.least, b.least), "most": a.most and b.most and max(a.most, b.most)})
        for a, b in pairs
    ]

    def region(graph: Graph) -> str:
        both = list(zip(graph.symbols, symbols, strict=True))
        bounds = [f"{own.name} >= {own.least}" for own, wide in both if own.least != wide.least]
        bounds += [f"{own.name} <= {own.most}" for own, wide in both if own.most != wide.most]
        return " and ".join([*bounds, *graph.size_conditions])

    either = (f"({region(first)} or {region(second)})",) if region(first) and region(second) else ()
    return first.model_copy(update={"symbols": tuple(symbols), "size_conditions": either})


def with_checked_batches(symbols: Sequence[Symbol], conditions: Sequence[str], may_grow: bool) -> list[Symbol] | None:
    """Gives each batch a least and an `other` value in the region, for the gates to try. Returns None if the region
    seems to have no batch but the problem's own."""
    batches = [symbol for symbol in symbols if symbol.is_batch]
    own = {symbol.name: symbol.example for symbol in symbols if symbol.is_batch or symbol.hinted or symbol.pinned}
    rising = ({s.name: min(s.least + k, s.example) for s in batches} for k in range(MOST_TRIED))
    nearby = ({s.name: s.example + (k if may_grow else -k) for s in batches} for k in range(1, MOST_TRIED))
    least, other = (
        next((at for at in tried if holds(symbols, conditions, own | at)), own) for tried in (rising, nearby)
    )
    if all(least[s.name] == other[s.name] == s.example for s in batches):
        return None
    return [s.model_copy(update={"least": least[s.name], "other": other[s.name]}) if s.is_batch else s for s in symbols]


def with_one_batch(graph: Graph) -> Graph:
    """Makes one symbol of the free leading sizes that are equal in the problem. Export gives each input its own unless
    an operator relates them, which keeps their kernels apart, and the gates vary them only together."""
    first: dict[Symbol, str] = {}
    free = [symbol for symbol in graph.symbols if symbol.is_batch]
    names = {s.name: first.setdefault(s.model_copy(update={"name": ""}), s.name) for s in free}

    def renamed(value: Any, is_size: bool) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item, key in _SIZE_FIELDS) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [renamed(item, is_size) for item in value]
        is_text = is_size and isinstance(value, str)
        return re.sub(r"(?<![\w.'])\w+", lambda m: names.get(m[0], m[0]), value) if is_text else value

    if len(first) == len(free):
        return graph
    sized = {"symbols", "inputs", "nodes", "aliases", "size_conditions"}
    fields = renamed(graph.model_dump(include=sized | {"training", "returns"} if graph.training else sized), False)
    fields["symbols"] = [s for s in fields["symbols"] if names.get(s["name"], s["name"]) == s["name"]]
    return Graph.model_validate(dict(graph) | fields)


_SIZE_FIELDS = ("shape", "strides", "offset", "size", "formula", "size_conditions", "returns")

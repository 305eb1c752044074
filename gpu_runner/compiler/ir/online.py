"""Online reductions, which save a pass over a row that is too long to be persistent.

A softmax's sum and an argmax need the row's max, and a variance needs its mean. An online reduction instead accumulates
against a running estimate, in the same loop that finds the max or the mean, and corrects its result after that loop.
"""

from collections.abc import Callable
from dataclasses import replace

from gpu_runner.compiler.ir.expr import Expr, apply, const, exp, identity, make, rewrite, walk, where
from gpu_runner.compiler.ir.index import Var
from gpu_runner.compiler.ir.nest import Nest

SUMS = ("exp_sum", "spread")
CACHED_ROWS = 8
"""A CPU's L2 holds a row that is this many times the longest persistent one. Up to there, a second loop is quicker."""


def with_online_reductions(nest: Nest, is_looped: Callable[[tuple[Var, ...]], bool], args: bool = True) -> Nest:
    """Makes reductions online in the loops that `is_looped` accepts: sums, and with `args` argmax and argmin."""

    def swap(node: Expr) -> Expr:
        if node.op != "reduce" or not is_looped(node.over):
            return node
        if args and node.attr == "min" and (found := _first_extreme(node.args[0], node.over)):
            return make("reduce", node.kind, found, attr="arg", over=node.over)
        for name, match in zip(SUMS, (_exponentials, _squares), strict=True):
            if node.attr == "sum" and (found := match(node.args[0])) and _are_ready_after(found[1:], node.over):
                return make("reduce", "f32", found, attr=name, over=node.over)
        return node

    if not any(node.op == "reduce" for node in nest.nodes):
        return nest
    values = rewrite([store.value for store in nest.stores], swap=swap)
    return replace(nest, stores=tuple(replace(s, value=v) for s, v in zip(nest.stores, values, strict=True)))


def plain_term(node: Expr) -> Expr:
    """Returns what an online reduction is the sum of, or for `arg` the min of."""
    if node.attr == "arg":
        return place_if_best(*node.args)
    if node.attr == "exp_sum":
        return exp(node.args[0] - node.args[1])
    return squared_distance(*node.args)


def squared_distance(value: Expr, centre: Expr, scale: Expr) -> Expr:
    distance = value * scale - centre * scale
    return distance * distance


def place_if_best(value: Expr, best: Expr, place: Expr) -> Expr:
    """The min of these is an argmax or an argmin. NaN wins, as in PyTorch."""
    return where(apply("eq", value, best) | apply("ne", value, value), place, identity("min", place.kind))


def choices_of(value: Expr) -> list[Expr]:
    """Lists the expressions that a value is chosen from."""
    if value.op == "where":
        return list(dict.fromkeys(choice for branch in value.args[1:] for choice in choices_of(branch)))
    return [value]


def _reductions_in(*values: Expr) -> list[Expr]:
    return [e for e in walk(values, lambda e: e.op != "reduce") if e.op == "reduce"]


def _are_ready_after(values: tuple[Expr, ...], over: tuple[Var, ...]) -> bool:
    return not any(value.vars & set(over) for value in values) and all(r.over == over for r in _reductions_in(*values))


def _first_extreme(term: Expr, over: tuple[Var, ...]) -> tuple[Expr, ...] | None:
    """Matches `place_if_best`, with places that rise as the loop goes."""
    if term.op != "where" or (place := term.args[1]).op != "position" or place.indices[0].atom not in over[:1]:
        return None
    for best in _reductions_in(term.args[0]):
        is_own = best.attr in ("max", "min") and best.over == over and len(over) == 1
        if is_own and term is place_if_best(best.args[0], best, place):
            return best.args[0], best, place
    return None


def _exponentials(term: Expr) -> tuple[Expr, ...] | None:
    """Matches `exp(x - top)`, where `top` comes from the max of `x`."""
    if term.op != "exp" or term.args[0].op != "sub":
        return None
    x, top = term.args[0].args
    return (x, top) if any(r.attr in ("max", "safe_max") and r.args[0] is x for r in _reductions_in(top)) else None


def _squares(term: Expr) -> tuple[Expr, ...] | None:
    """Matches squared distances from the mean: as people write them, or scaled as `Reducer.moments` does.

    No other centre will do. With an infinity in the row an online result is NaN, and so is the sum about the mean.
    """
    if term.op != "mul" or term.args[0] is not term.args[1] or term.args[0].op != "sub":
        return None
    x, centre = term.args[0].args
    if centre.op in ("div", "mul") and centre.args[1].op in ("const", "position"):
        total = centre.args[0]
        return (x, centre, const(1, "f32")) if (total.attr, total.args) == ("sum", (x,)) else None
    if (x.op, centre.op) != ("mul", "mul") or (scale := x.args[1]) is not centre.args[1]:
        return None
    x, centre = x.args[0], centre.args[0]
    is_ours = any(r.attr == "safe_min" and r.args[0] is x for r in _reductions_in(centre))
    return (x, centre, scale) if is_ours and all(choice.op == "const" for choice in choices_of(scale)) else None

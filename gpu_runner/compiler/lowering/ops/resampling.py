"""Nearest, linear and cubic resampling, which `F.interpolate` calls, and their gradients. Coordinates are rounded as
eager's are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import Expr, apply, cast, const, exact_quotient, position, where
from gpu_runner.compiler.ir.index import ZERO, Index, Lookup, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, Shape, put, reshape, view
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.reduce import unsplit

OPS = Table()
CUBIC = -0.75
"""The free parameter of Keys' cubic kernel, as PyTorch sets it."""
Taps = list[tuple[Index, Expr]]
"""The input positions that one output position reads along an axis, with their weights."""


class Reach(NamedTuple):
    """Output `o` can read input `i` if `(o + centre) * step` lies within `length` from `i + start` on."""

    start: float
    length: int
    centre: float


@dataclass(frozen=True)
class Axis:
    size: Index
    out: Index
    factor: float | None
    aligns_corners: bool

    @property
    def keeps_size(self) -> Expr:
        if (difference := (self.out - self.size).constant) is not None:
            return const(difference == 0, "bool")
        return apply("eq", position(self.out), position(self.size))

    def may_have_ratio(self, ratio: int) -> bool:
        """Returns whether `out` is `ratio` times `size`, or can be in some call: a factor of 1.1 keeps a size of 9."""
        if (excess := (self.out - self.size * ratio).constant) is not None:
            return excess == 0
        # From a half more on, only a single element has that ratio, and every output then takes its value.
        return self.factor is None or ratio <= self.factor < ratio + 0.5

    @property
    def step(self) -> Expr:
        """The distance between neighbouring outputs, in elements of the input."""
        if self.factor and not self.aligns_corners:
            return const(1 / self.factor, "f32")
        span, steps = (position(n - int(self.aligns_corners), "f32") for n in (self.size, self.out))
        if span.op == steps.op == "const":
            return const(span.attr / max(steps.attr, 1), "f32")
        return exact_quotient(span, apply("max", steps, 1))

    def coordinate(self, i: Index) -> Expr:
        """Returns where the centre of an output falls in the input. Eager's compilers fuse this multiplication."""
        centre = 0 if self.aligns_corners else 0.5
        return apply("fma", _shifted(i, centre), self.step, -centre)

    def clamped(self, place: Expr) -> Index:
        return _clamped(place, self.size)

    def outputs_within(self, length: int) -> Index:
        """Bounds the number of outputs that fall within `length` elements of the input, with one more at each end."""
        size, out, corners = self.size.constant, self.out.constant, int(self.aligns_corners)
        if self.factor and not corners:
            return of(int(length * self.factor + 0.01) + 2)
        if not (size and out):  # Aligned corners at most double the number.
            return self.out * (length << corners) // self.size + 2
        return of(out if size == corners else min(length * (out - corners) // (size - corners) + 2, out))


def _clamped(place: Expr, extent: Index) -> Index:
    """Turns a whole number into a position, which is in range even in a masked tail and so needs no check."""
    inside = apply("min", apply("max", cast(place, "i32"), 0), position(extent - 1, "i32"))
    return of(Lookup(cast(inside, "i64"), extent))


def _shifted(i: Index, centre: float) -> Expr:
    return position(i, "f32") + centre if centre else position(i, "f32")


def _axes(call: Call, given: Shape, resampled: Shape) -> list[Axis]:
    sizes, outs = given[2:], resampled[2:]
    factors = call["scale_factors"] or [call[name] for name in call.args if name.startswith("scales")]
    require(all((n.constant or 0) < 2**31 for n in (*sizes, *outs)), "an axis this long")
    axes = [
        Axis(size, out, factor, bool(call["align_corners"]))
        for size, out, factor in zip(sizes, outs, factors or [None] * len(sizes), strict=True)
    ]
    _require_one_meaning(axes, 1)
    return axes


def _require_one_meaning(axes: Sequence[Axis], ratio: int) -> None:
    """Some of eager's kernels ignore a scale factor if the sizes are in this ratio, and others do not."""
    for axis in axes:
        is_moot = axis.factor in (None, ratio) or axis.aligns_corners
        require(is_moot or not axis.may_have_ratio(ratio), "a scale factor that eager may ignore")


def _nearest(centre: float, call: Call) -> Lazy:
    axes = _axes(call, call.x.shape, call.shape)
    _require_one_meaning(axes, 2)

    def source(axis: Axis, i: Index) -> Index:
        return i if axis.out == axis.size else axis.clamped(_shifted(i, centre) * axis.step)

    return view(call.x, call.shape, lambda at: (*at[:2], *map(source, axes, at[2:])))


def _linear_taps(call: Call, axis: Axis, i: Index) -> Taps:
    coordinate = apply("max", axis.coordinate(i), 0)
    low = cast(coordinate, "i32")
    past = coordinate - cast(low, "f32")
    # Where a CPU keeps the size, it gives the weight of 0 to the same element. An infinity shows the difference.
    high = where(axis.keeps_size, low, low + 1) if call.device == "cpu" else low + 1
    return [(axis.clamped(low), 1 - past), (axis.clamped(high), past)]


def _cubic_taps(_: Call, axis: Axis, i: Index) -> Taps:
    """The weights cancel heavily, so they are computed in eager's own order of roundings."""

    def near(distance: Expr) -> Expr:
        return (distance * (CUBIC + 2) - (CUBIC + 3)) * distance * distance + 1

    def far(distance: Expr) -> Expr:
        return apply("fma", distance * CUBIC - 5 * CUBIC, distance, 8 * CUBIC) * distance - 4 * CUBIC

    low = apply("floor", axis.coordinate(i))
    past = axis.coordinate(i) - low
    weights = far(past + 1), near(past), near(1 - past), far(1 - past + 1)
    return [(axis.clamped(cast(low, "i32") + shift), weight) for shift, weight in enumerate(weights, -1)]


def _interpolated(taps_of: Callable[[Call, Axis, Index], Taps], call: Call) -> Lazy:
    require(call.x.kind == "f32", "interpolating integers")
    axes = _axes(call, call.x.shape, call.shape)
    # A GPU copies an input that keeps all its sizes, so no weight of 0 meets an infinity.
    is_copied = reduce(Expr.__and__, (axis.keeps_size for axis in axes), const(call.device != "cpu", "bool"))

    def formula(read: Reader, at: Point) -> Expr:
        taps = [taps_of(call, axis, i) for axis, i in zip(axes, at[2:], strict=True)]

        def blended(point: Point) -> Expr:
            if len(point) == len(at):
                return read(call.x, point)
            return reduce(Expr.__add__, (blended((*point, i)) * weight for i, weight in taps[len(point) - 2]))

        own = [along[len(along) // 2 - 1][0] for along in taps]
        return where(is_copied, read(call.x, (*at[:2], *own)), blended(at[:2]))

    return Lazy(call.shape, call.dtype, formula)


def _gathered_back(gradient: Lazy, dim: int, axis: Axis, taps: Callable[[Index], Taps], reach: Reach) -> Lazy:
    """Each input adds up the gradients of the outputs that read it. Those lie in a window, so nothing is scattered."""
    width = axis.outputs_within(reach.length)

    def output(k: Index, i: Index) -> Expr:
        first = _shifted(i, reach.start) / axis.step - reach.centre
        return cast(where(first > 0, apply("min", first, position(axis.out, "f32")), 0), "i32") + position(k, "i32")

    def hits(at: Point) -> list[tuple[Expr, Expr]]:
        """Returns whether each tap of an output in the window reads this input, and its weight."""
        exists, found = output(*at) < position(axis.out, "i32"), taps(_clamped(output(*at), axis.out))
        return [(exists & apply("eq", position(i, "i32"), position(at[1], "i32")), weight) for i, weight in found]

    def stage(dtype: str, formula: Callable[[list[tuple[Expr, Expr]]], Expr]) -> Lazy:
        return Lazy((width, axis.size), dtype, lambda _, at: formula(hits(at)), is_stage=True, name="taps")

    is_read = stage("bool", lambda found: reduce(or_, (hit for hit, _ in found)))
    weights = stage("float32", lambda found: reduce(Expr.__add__, (where(hit, w, 0) for hit, w in found)))

    def term(read: Reader, at: Point) -> Expr:
        tap = at[dim : dim + 2]
        value = read(gradient, (*at[:dim], _clamped(output(*tap), axis.out), *at[dim + 2 :]))
        return where(read(is_read, tap), value * read(weights, tap), 0)

    terms = Lazy(put(gradient.shape, dim, width, axis.size), "float32", term)
    return reshape(unsplit("sum", terms, [dim]), put(gradient.shape, dim, axis.size))


def _backward_axes(call: Call) -> list[tuple[int, Axis]]:
    """Returns the axes whose size changes. The outer ones come first, since whole rows move along those."""
    axes = _axes(call, call.shape, call.x.shape)
    for axis in axes:
        is_free = not axis.factor or axis.aligns_corners
        require(is_free or axis.out.example <= axis.size.example * (axis.factor or 0), "a scale factor that is too low")
    return [(dim, axis) for dim, axis in enumerate(axes, 2) if axis.out != axis.size]


def _nearest_backward(centre: float, call: Call) -> Lazy:
    gradient, axes = call.x, _backward_axes(call)
    _require_one_meaning([axis for _, axis in axes], 2)

    def taps(axis: Axis, i: Index) -> Taps:
        return [(axis.clamped(_shifted(i, centre) * axis.step), const(1, "f32"))]

    for dim, axis in axes:
        ratio = (axis.out // axis.size).constant or 0
        # The step is exact if it is a power of two.
        if axis.out % axis.size == ZERO and ratio.bit_count() == 1 and axis.factor in (None, ratio):
            repeats = reshape(gradient, put(gradient.shape, dim, axis.size, of(ratio)))
            gradient = reshape(unsplit("sum", repeats, [dim + 1]), put(gradient.shape, dim, axis.size))
        else:
            gradient = _gathered_back(gradient, dim, axis, partial(taps, axis), Reach(0, 1, centre))
    return gradient


def _interpolated_backward(taps_of: Callable[[Call, Axis, Index], Taps], count: int, call: Call) -> Lazy:
    gradient, centre = call.x, 0 if call["align_corners"] else 0.5
    for dim, axis in _backward_axes(call):
        reach = Reach(centre - count / 2, count, centre)
        gradient = _gathered_back(gradient, dim, axis, partial(taps_of, call, axis), reach)
    return gradient


for _name, _centre in {"upsample_nearest": 0, "_upsample_nearest_exact": 0.5}.items():
    for _rank in (1, 2, 3):
        OPS[f"{_name}{_rank}d"] = partial(_nearest, _centre)
        OPS[f"{_name}{_rank}d_backward"] = partial(_nearest_backward, _centre)
for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    OPS[f"upsample_{_name}"] = partial(_interpolated, _linear_taps)
    OPS[f"upsample_{_name}_backward"] = partial(_interpolated_backward, _linear_taps, 2)
OPS["upsample_bicubic2d"] = partial(_interpolated, _cubic_taps)
OPS["upsample_bicubic2d_backward"] = partial(_interpolated_backward, _cubic_taps, 4)

"""Adds up the values that a scatter sends to one element: accurately, and with the same bits in every run.

A CPU adds in order, so it only has to keep each run of additions short. A GPU's atomics come in any order. There the
terms are added as 64-bit integers, whose sum does not depend on it.
"""

import math
from collections.abc import Callable

from gpu_runner.compiler.ir.expr import (
    HALVES,
    KINDS,
    Expr,
    apply,
    as_index,
    cast,
    const,
    guarded,
    make,
    only_where,
    position,
    rounded,
    walk,
    where,
)
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Lookup, of, product
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    Place,
    Point,
    Reader,
    Scatter,
    ShallowReader,
    Shape,
    contiguous,
    copy_of,
    new_point,
    offset,
    pointwise,
    put,
    reshape,
    unflatten,
    view,
)
from gpu_runner.compiler.lowering.reduce import UNROLLED, Reducer

FEW_KEYS = 16
"""On a GPU, a masked sum for each of so few keys avoids atomics that would all wait for each other."""
CHUNK = 256
LONGEST_RUN = 16384
"""A CPU adds up to this many terms straight into a table that is too large to have a copy for each chunk."""
WIDE_ROW = 16
Key = Callable[[Reader, Point], Index]


def filled(shape: Shape, dtype: str, value: int) -> Lazy:
    return Lazy(shape, dtype, lambda *_: const(value, KINDS[dtype]), is_view=True)


def _through_views() -> Reader:
    return ShallowReader(lambda tensor: tensor.is_view)


def is_filled(tensor: Lazy) -> bool:
    """Returns whether the tensor is one number throughout, as the start of a gradient is."""
    return not any(e.indices for e in walk([_through_views()(tensor, new_point(tensor.shape)[0])]))


class Terms:
    """A scatter in one form: `count` values along the axis `dim`, each with a key below `extent`.

    Each other axis of the values is an axis of the target too, so two values can meet only if they differ along `dim`.
    """

    def __init__(self, target: Lazy, values: Lazy, place: Place) -> None:
        point = new_point(values.shape)[0]
        self.target, self._place, self._sizes = target, place, values.shape
        self._own: dict[int, int] = {}
        """For each axis of the values that the target shares, which of the target's it is."""
        found = place(_through_views(), point)
        for axis, i in enumerate(point):
            if i != ZERO and i in found and values.shape[axis] == target.shape[found.index(i)]:
                self._own[axis] = found.index(i)
        self._along = [axis for axis, i in enumerate(point) if i != ZERO and axis not in self._own]
        self._keyed = [axis for axis in range(len(found)) if axis not in self._own.values()]
        self.dim = sum(axis < min(self._along, default=0) for axis in self._own)
        self.count = product(values.shape[axis] for axis in self._along)
        self.extent = product(target.shape[axis] for axis in self._keyed)
        self.values = view(values, self._with([values.shape[axis] for axis in self._own], self.count), self._source)
        varying = frozenset().union(*(found[axis].vars for axis in self._keyed))
        sizes = [values.shape[axis] if point[axis].vars <= varying else ONE for axis in self._own]
        self.key_shape = self._with(sizes, self.count)
        """The shape of the keys, which broadcasts to that of the values."""

    def _with(self, own: list[Index], along: Index) -> Point:
        return (*own[: self.dim], along, *own[self.dim :])

    def _source(self, at: Point) -> Point:
        along = unflatten(at[self.dim], [self._sizes[axis] for axis in self._along])
        known = dict(zip([*self._own, *self._along], [*put(at, self.dim), *along], strict=True))
        return tuple(known.get(axis, ZERO) for axis in range(len(self._sizes)))

    @property
    def _key_sizes(self) -> list[Index]:
        return [self.target.shape[axis] for axis in self._keyed]

    def shape_with(self, *sizes: Index) -> Shape:
        return put(self.values.shape, self.dim, *sizes)

    def place(self, read: Reader, at: Point) -> Point:
        return self._place(read, self._source(at))

    def key(self, read: Reader, at: Point) -> Index:
        found = self.place(read, at)
        return offset([found[axis] for axis in self._keyed], contiguous(self._key_sizes))

    def has_key(self, read: Reader, at: Point, key: Index) -> Expr:
        """Compares without a bounds check, since nothing is looked up, and the indices have a check of their own."""
        found, result = self.place(read, at), const(True, "bool")
        for axis, wanted in zip(self._keyed, unflatten(key, self._key_sizes), strict=True):
            atom, kind = found[axis].atom, KINDS["int32" if (self.extent.fixed or 2**31) < 2**31 else "int64"]
            is_checked = isinstance(atom, Lookup) and atom.value.op == "bounds_check"
            given = atom.value.args[0] if isinstance(atom, Lookup) and is_checked else position(found[axis])
            result &= apply("eq", cast(given, kind), position(wanted, kind))
        return result

    def as_target(self, by_key: Lazy) -> Lazy:
        """Views a tensor that has an element for each key along `dim` in the target's shape."""

        def source(at: Point) -> Point:
            key = offset([at[axis] for axis in self._keyed], contiguous(self._key_sizes))
            return self._with([at[axis] for axis in self._own.values()], key)

        return view(by_key, self.target.shape, source)


def as_formula(terms: Terms, adds: bool) -> Lazy | None:
    """A few values to a row, such as one label's, need no scatter: each element of the row tests whether it is theirs.
    The result then fuses with its readers."""
    count, dim, target = terms.count.constant, terms.dim, terms.target
    if count is None or count > UNROLLED or not is_filled(target):
        return None

    def formula(read: Reader, at: Point) -> Expr:
        result = read(target, [ZERO] * len(target.shape))
        for point in (put(at, dim, of(k)) for k in range(count)):
            value = read(terms.values, point)
            result = where(terms.has_key(read, point, at[dim]), result + value if adds else value, result)
        return rounded(result, target.dtype) if adds else result

    return terms.as_target(Lazy(terms.shape_with(terms.extent), target.dtype, formula))


def accumulated(terms: Terms, reducer: Reducer, device: str) -> Lazy | None:
    """Returns the target with its floating-point terms added, or None if a plain scatter does as well."""
    if terms.count == ONE:
        return None
    return _on_a_cpu(terms, reducer) if device == "cpu" else _on_a_gpu(terms, reducer)


def _on_a_cpu(terms: Terms, reducer: Reducer) -> Lazy | None:
    if not is_filled(terms.target):
        return None
    count, extent, is_half = terms.count, terms.extent, terms.target.dtype in HALVES
    # Each chunk has four terms or more for each key, so the chunks' sums take little time to add up.
    chunk = of(CHUNK * math.ceil(4 * extent.constant / CHUNK)) if extent.constant else extent * 4 + CHUNK
    if count.example >= 2 * chunk.example:
        return _plus(terms, _by_chunks(terms, chunk, reducer))
    width = terms.values.example_size // product(terms.key_shape).example
    if width >= WIDE_ROW and is_half and extent.example > count.example:
        return _by_leaders(terms, _in_order)
    if width >= WIDE_ROW and not is_half and count.example > LONGEST_RUN:
        return _by_leaders(terms, _in_order, extent // width + 4 * CHUNK)
    return _plus(terms, _in_order(terms, terms.key, extent)) if is_half else None


def _on_a_gpu(terms: Terms, reducer: Reducer) -> Lazy:
    if (terms.extent.fixed or math.inf) <= FEW_KEYS:
        return _plus(terms, _by_masks(terms, reducer))
    if terms.extent.example > 2 * terms.count.example:
        return _by_leaders(terms, _in_fixed_point, in_any_order=True)
    return _plus(terms, _in_fixed_point(terms, terms.key, terms.extent))


def _plus(terms: Terms, sums: Lazy) -> Lazy:
    target = terms.target

    def updated(old: Expr, total: Expr) -> Expr:
        return rounded(total if old is const(0, "f32") else old + total, target.dtype)

    return pointwise(updated, target, terms.as_target(sums), dtype=target.dtype)


def _scatter(start: Lazy, values: Lazy, place: Place, adds: bool = False, keeps_max: bool = False) -> Lazy:
    scatter = Scatter(start, values, place, adds, copy_of(start, start.dtype), keeps_max)
    return Lazy(start.shape, start.dtype, scatter=scatter, name="sums" if adds else "chosen")


def _by_masks(terms: Terms, reducer: Reducer) -> Lazy:
    dim = terms.dim

    def term(read: Reader, at: Point) -> Expr:
        return where(terms.has_key(read, put(at, dim), at[dim]), read(terms.values, put(at, dim)), 0)

    sums = reducer.reduce("sum", Lazy(terms.shape_with(terms.extent, terms.count), "float32", term), [dim + 1])
    return reshape(sums, terms.shape_with(terms.extent))


def _by_chunks(terms: Terms, size: Index, reducer: Reducer) -> Lazy:
    """Gives each chunk of the terms its own sums, so threads can share the chunks."""
    dim, chunks = terms.dim, (terms.count + size - 1) // size

    def source(at: Point) -> tuple[list[Index], Point]:
        """Returns the condition that the term exists, and its position."""
        along = at[dim] * size + at[dim + 1]
        return [terms.count - 1 - along], (*at[:dim], along, *at[dim + 2 :])

    def term(read: Reader, at: Point) -> Expr:
        inside, point = source(at)
        return guarded(inside, lambda: read(terms.values, point), const(0, "f32"))

    def place(read: Reader, at: Point) -> Point:
        inside, point = source(at)
        return put(at, dim + 1, as_index(only_where(inside, position(terms.key(read, point)))))

    values = Lazy(terms.shape_with(chunks, size), "float32", term, is_view=True)
    sums = _scatter(filled(terms.shape_with(chunks, terms.extent), "float32", 0), values, place, adds=True)
    return reshape(reducer.reduce("sum", sums, [dim]), terms.shape_with(terms.extent))


def _by_leaders(
    terms: Terms, add: Callable[[Terms, Key, Index], Lazy], chunk: Index | None = None, in_any_order: bool = False
) -> Lazy:
    """Adds each term to its *leader*, the last term with the same key, so the sums take no more room than the terms,
    however large the target is. With `chunk`, each chunk of that many terms has leaders of its own."""
    dim, count = terms.dim, terms.count

    def entry(read: Reader, at: Point) -> Point:
        shared = [ZERO if n == ONE else i for i, n in zip(at, terms.key_shape, strict=True)]
        return put(shared, dim, at[dim] // chunk if chunk else ZERO, terms.key(read, at))

    def as_place(leader: Expr) -> Index:
        return of(Lookup(where(leader < 0, 0, leader), count))

    numbers = Lazy(terms.key_shape, "int64", lambda _, at: position(at[dim]), is_view=True)
    table = put(terms.key_shape, dim, (count + chunk - 1) // chunk if chunk else ONE, terms.extent)
    leaders = _scatter(filled(table, "int64", -1), numbers, entry, keeps_max=in_any_order)
    sums = add(terms, lambda read, at: as_place(read(leaders, entry(read, at))), count)
    if chunk or not is_filled(terms.target):
        return _scatter(terms.target, sums, terms.place, adds=True)  # All but the leaders add 0.

    def total(read: Reader, at: Point) -> Expr:
        leader = read(leaders, put(at, dim, ZERO, at[dim]))
        return where(leader < 0, 0.0, read(sums, put(at, dim, as_place(leader))))

    return _plus(terms, Lazy(terms.shape_with(terms.extent), "float32", total))


def _keyed(terms: Terms, key: Key) -> Place:
    return lambda read, at: put(at, terms.dim, key(read, at))


def _in_order(terms: Terms, key: Key, extent: Index) -> Lazy:
    return _scatter(filled(terms.shape_with(extent), "float32", 0), terms.values, _keyed(terms, key), adds=True)


def _in_fixed_point(terms: Terms, key: Key, extent: Index) -> Lazy:
    """Finds each sum's largest term, and then adds its terms as multiples of a unit that is as small as 63 bits allow.

    Under 2**31 terms, that is below 2**-29 of the largest, where a float32's last bit is 2**-23. A sum with an infinity
    counts those instead: the positive ones in its low half, and the negative ones in its high half.
    """
    shape, place, infinity = terms.shape_with(extent), _keyed(terms, key), 0x7F800000
    sizes = pointwise(lambda v: make("bits", "i32", (v,)) & 0x7FFFFFFF, terms.values, dtype="int32")
    peaks = _scatter(filled(shape, "int32", 0), sizes, place, keeps_max=True)

    def scaled(value: Expr, peak: Expr, sign: int) -> Expr:
        """Multiplies or divides by the number of units in 1. That may overflow float32, so it takes two steps."""
        count = make("bits", "i32", (position(terms.count, "f32"),))
        # With biased exponents e and n, the terms add up to less than 2**(e - 126) * 2**(n - 126).
        half = apply("shr", 62 + 2 * 126 - apply("shr", peak, 23) - apply("shr", count, 23), 1)
        factor = make("from_bits", "f32", ((half * sign + 127) * 2**23,))
        return value * factor * factor

    def units(read: Reader, at: Point) -> Expr:
        value, peak = read(terms.values, at), read(peaks, place(read, at))
        counted = where(apply("eq", value, math.inf), 1, where(apply("eq", value, -math.inf), 2**32, 0))
        return cast(where(peak < infinity, apply("rint", scaled(value, peak, 1)), counted), "i64")

    def total(units: Expr, peak: Expr) -> Expr:
        rising, falling = apply("ne", units & 0xFFFFFFFF, 0), units > 0xFFFFFFFF
        special = where((peak > infinity) | (rising & falling), math.nan, where(rising, math.inf, -math.inf))
        return where(peak < infinity, scaled(cast(units, "f32"), peak, -1), special)

    sums = _scatter(filled(shape, "int64", 0), Lazy(terms.values.shape, "int64", units), place, adds=True)
    return pointwise(total, sums, peaks)

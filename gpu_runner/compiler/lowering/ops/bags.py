"""`embedding_bag`, which looks rows up and reduces each bag of them. The rows themselves are never stored."""

import math
from dataclasses import replace

from gpu_runner.compiler.ir.expr import Expr, apply, cast, guarded, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    MustRealizeError,
    Point,
    Reader,
    Shape,
    contiguous,
    new_point,
    pointwise,
    reshape,
    view,
)
from gpu_runner.compiler.lowering.ops import gathers, reductions, scatters
from gpu_runner.compiler.lowering.ops.call import Call, Lowering, Table, require
from gpu_runner.compiler.lowering.ops.collisions import filled
from gpu_runner.compiler.lowering.reduce import WIDE

OPS = Table()
SUM, MEAN, MAX = range(3)
MANY_ELEMENTS = 1 << 16
"""To look up fewer takes less time than a call into PyTorch does."""


class EvenBags:
    """Bags of one length, which is what a 2-D input gives. Their entries have the shape [bags, length]."""

    def __init__(self, call: Call) -> None:
        length = call["indices"].shape[0] // call.shape[0]
        self.call = call
        self.shape: Shape = (call.shape[0], length)
        self.lengths = Lazy((), "int64", lambda *_: position(length), is_view=True)

    def total(self, terms: Lazy) -> Lazy:
        return self.call.reducer.reduce("sum", terms, [1])

    def maximum(self, rows: Lazy, is_kept: Lazy | None) -> Lazy:
        """Eager starts from a bag's first row and takes whatever is greater, so it skips a NaN in any other."""
        places = Lazy((*self.shape, ONE), "int32", lambda _, at: position(at[1], "i32"), is_view=True)
        first = filled((), "int32", 0)
        if is_kept:
            rows = pointwise(lambda kept, v: where(kept, v, -math.inf), is_kept, rows)
            kept_places = pointwise(lambda k, p: where(k, p, identity("min", "i32")), is_kept, places, dtype="int32")
            first = self.call.reducer.reduce("min", kept_places, [1])

        def term(value: Expr, place: Expr, start: Expr) -> Expr:
            return where(apply("eq", value, value) | apply("eq", place, start), value, -math.inf)

        largest = self.call.reducer.reduce("max", pointwise(term, rows, places, first), [1])
        return (
            pointwise(lambda v, start: where(start < identity("min", "i32"), v, 0), largest, first)
            if is_kept
            else largest
        )


class RaggedBags:
    """Bags that start at offsets in a tensor. A loop's length cannot depend on data, so each entry finds its bag, by
    counting the starts up to itself, and is added there."""

    def __init__(self, call: Call) -> None:
        offsets, bags, (entries,) = call["offsets"], call.shape[0], call["indices"].shape
        # With `include_last_offset`, a GPU takes the number of entries for the last offset, whatever that is.
        known = offsets.shape[0] if call.device == "cpu" else bags

        def offset(read: Reader, k: Index) -> Expr:
            return guarded([known - 1 - k], lambda: cast(read(offsets, [k]), "i64"), position(entries))

        def length(read: Reader, at: Point) -> Expr:
            return offset(read, at[0] + 1) - offset(read, at[0])

        def start(read: Reader, at: Point) -> Expr:
            """Offsets that do not rise from 0 to the end become a position that the scatter refuses."""
            first, last = offset(read, ZERO), offset(read, bags)
            is_wrong = apply("ne", first, 0) | apply("ne", last, position(entries)) | (length(read, at) < 0)
            return where(is_wrong, -1, offset(read, at[0]))

        self.call = call
        self.shape: Shape = (entries,)
        self.lengths = Lazy((bags, ONE), "int64", length)
        starts = self._added((entries + 1,), Lazy((bags,), "int64", start), filled((bags,), "int32", 1))
        so_far = reductions.scan("sum", view(starts, self.shape, lambda at: at), 0, "int32")
        self.owners = pointwise(lambda count: count - 1, so_far, dtype="int32")

    def total(self, terms: Lazy) -> Lazy:
        return self._added((self.call.shape[0], terms.shape[1]), self.owners, terms)

    def _added(self, shape: Shape, places: Lazy, terms: Lazy) -> Lazy:
        dtype = WIDE[terms.kind]
        args = {"self": filled(shape, dtype, 0), "dim": 0, "index": places, "source": terms}
        return _lowered(scatters.OPS["index_add"], replace(self.call, args=args, shape=shape, dtype=dtype))


def _lowered(lowering: Lowering, call: Call) -> Lazy:
    result = lowering(call)
    assert isinstance(result, Lazy)
    return result


def _are_even(call: Call) -> bool:
    """Returns whether the graph itself counts the offsets off in equal steps."""
    offsets, bags, (entries,) = call["offsets"], call.shape[0], call["indices"].shape
    point, length = new_point(offsets.shape)[0], entries // bags

    def only_views(tensor: Lazy) -> None:
        if not tensor.is_view:
            raise MustRealizeError(tensor)

    try:
        start = Reader(only_views)(offsets, point)
    except MustRealizeError:
        return False
    return length * bags == entries and start is position(point[0] * length, start.kind)


def _is_quicker_in_pytorch(call: Call, are_even: bool) -> bool:
    """On a CPU, PyTorch sums the rows of a contiguous table in registers, and shares ragged bags between threads."""
    if call.device != "cpu" or call["indices"].example_size * call.shape[1].example < MANY_ELEMENTS:
        return False
    is_dense = call.x.buffer is not None and call.x.buffer.strides == contiguous(call.x.shape)
    return not are_even or (is_dense and call.dtype == "float32" and call["mode"] != MAX and call["padding_idx"] < 0)


@OPS.register("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: Call) -> Lazy:
    require(len(call["indices"].shape) == 1, "indices that are not flat")
    are_even = _are_even(call)
    require(not _is_quicker_in_pytorch(call, are_even), "many lookups, for which PyTorch's CPU kernel is faster")
    require(are_even or call["mode"] != MAX, "the maxima of bags that a tensor of offsets divides")
    bags = EvenBags(call) if are_even else RaggedBags(call)
    indices, column = reshape(call["indices"], bags.shape), (*bags.shape, ONE)
    lookup = replace(call, args={"weight": call.x, "indices": indices}, shape=(*bags.shape, call.shape[1]))
    rows = _lowered(gathers.OPS["embedding"], lookup)
    is_kept = None
    if call["padding_idx"] >= 0:
        is_kept = pointwise(lambda i: apply("ne", i, call["padding_idx"]), reshape(indices, column), dtype="bool")
    if isinstance(bags, EvenBags) and call["mode"] == MAX:
        return bags.maximum(rows, is_kept)
    if weights := call["per_sample_weights"]:
        rows = pointwise(Expr.__mul__, rows, reshape(weights, column))
    sums = bags.total(pointwise(lambda kept, v: where(kept, v, 0), is_kept, rows) if is_kept else rows)
    if call["mode"] == SUM:
        return sums
    counts = bags.total(pointwise(lambda k: cast(k, "i32"), is_kept, dtype="int32")) if is_kept else bags.lengths
    return pointwise(lambda s, n: s / apply("max", cast(n, "f32"), 1), sums, counts)

"""`embedding_bag`, which looks rows up and reduces each bag of them. The rows themselves are never stored."""

import math
from dataclasses import replace

from gpu_runner.compiler.ir.expr import Expr, apply, cast, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO
from gpu_runner.compiler.ir.lazy import Lazy, MustRealizeError, Reader, Shape, new_point, pointwise, reshape
from gpu_runner.compiler.lowering.ops import gathers
from gpu_runner.compiler.lowering.ops.call import Call, Table, require

OPS = Table()
SUM, MEAN, MAX = range(3)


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
        first = Lazy((), "int32", lambda *_: position(ZERO, "i32"), is_view=True)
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


@OPS.register("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: Call) -> Lazy:
    require(len(call["indices"].shape) == 1, "indices that are not flat")
    require(_are_even(call), "bags that offsets divide")
    bags = EvenBags(call)
    indices, column = reshape(call["indices"], bags.shape), (*bags.shape, ONE)
    lookup = replace(call, args={"weight": call.x, "indices": indices}, shape=(*bags.shape, call.shape[1]))
    rows = gathers.OPS["embedding"](lookup)
    assert isinstance(rows, Lazy)
    is_kept = None
    if call["padding_idx"] >= 0:
        is_kept = pointwise(lambda i: apply("ne", i, call["padding_idx"]), reshape(indices, column), dtype="bool")
    if call["mode"] == MAX:
        return bags.maximum(rows, is_kept)
    if weights := call["per_sample_weights"]:
        rows = pointwise(Expr.__mul__, rows, reshape(weights, column))
    sums = bags.total(pointwise(lambda kept, v: where(kept, v, 0), is_kept, rows) if is_kept else rows)
    if call["mode"] == SUM:
        return sums
    counts = bags.total(pointwise(lambda k: cast(k, "i32"), is_kept, dtype="int32")) if is_kept else bags.lengths
    return pointwise(lambda s, n: s / apply("max", cast(n, "f32"), 1), sums, counts)

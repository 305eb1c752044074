"""The negative log-likelihood loss and its gradient, which a graph for training keeps whole."""

from gpu_runner.compiler.ir.expr import Expr, apply, cast, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, product
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, number, pointwise, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.gathers import checked, lookup

OPS = Table()
NONE, MEAN = 0, 1
"""ATen's numbers for a loss's `reduction`."""


def _samples(call: Call) -> tuple[Lazy, Lazy, Lazy]:
    """Returns three columns: whether each sample counts, its class or 0 if it does not, and its weight."""
    *batch, classes = call["self"].shape
    require(product(call["target"].shape) == product(batch), "more targets than samples")
    require(isinstance(call["ignore_index"], int), "a dynamic ignore_index")
    target = reshape(call["target"], [product(batch), ONE])
    counts = pointwise(lambda t: apply("ne", cast(t, "i64"), call["ignore_index"]), target, dtype="bool")
    labels = pointwise(lambda t, c: where(c, cast(t, "i64"), 0), target, counts, dtype="int64")
    if not call["weight"]:
        return counts, labels, number(1)
    weights = Lazy(labels.shape, "float32", lambda read, at: read(call["weight"], [lookup(read(labels, at), classes)]))
    return counts, labels, weights


@OPS.register("nll_loss_forward")
def _loss(call: Call) -> list[Lazy]:
    (counts, labels, weights), classes = _samples(call), call.x.shape[-1]
    scores = reshape(call.x, [labels.shape[0], classes])

    def place(read: Reader, at: Point) -> Point:
        return at[0], lookup(read(labels, at), classes)

    lookups = checked(call, place, (labels, classes))
    picked = Lazy(labels.shape, "float32", lambda read, at: read(scores, place(read, at)), lookups=lookups)
    losses = pointwise(lambda c, v, w: where(c, -v * w, 0), counts, picked, weights)
    if call["reduction"] == NONE and len(call.x.shape) > 1:
        return [losses, number(0)]
    total = call.reducer.reduce("sum", losses, [0])
    weight = call.reducer.reduce("sum", pointwise(lambda c, w: where(c, w, 0), counts, weights), [0])
    return [pointwise(Expr.__truediv__, total, weight) if call["reduction"] == MEAN else total, weight]


@OPS.register("nll_loss_backward")
def _loss_backward(call: Call) -> Lazy:
    """Each row has one nonzero element, so it is a formula and no scatter, and the row's sum is that element."""
    (counts, labels, weights), grad, classes = _samples(call), call["grad_output"], call.shape[-1]
    grad = reshape(grad, [product(grad.shape), ONE])
    if call["reduction"] == MEAN:
        grad = pointwise(Expr.__truediv__, grad, call["total_weight"])
    values = pointwise(lambda c, g, w: where(c, -g * w, 0), counts, grad, weights)
    require(classes.example < 2**31, "so many classes")

    def formula(read: Reader, at: Point) -> Expr:
        sample = (at[0] if len(at) > 1 else ZERO, ZERO)
        is_label = apply("eq", position(at[-1], "i32"), cast(read(labels, sample), "i32"))
        return where(is_label, read(values, sample), 0)

    result = Lazy(call.shape, call.dtype, formula)
    call.reducer.known_sums[result, (len(call.shape) - 1,)] = reshape(values, [*call.shape[:-1], ONE])
    return result

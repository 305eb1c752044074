"""What each of Triton IR's integer operations computes. Any other operation gives data, whose value is unknown."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpu_runner.measure.traffic import values
from gpu_runner.measure.traffic.ir import Operation
from gpu_runner.measure.traffic.values import Integers, Value, scalar

_PREDICATES: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMBINERS: dict[str, np.ufunc] = {
    "arith.addi": np.add,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    **dict.fromkeys(("arith.maxsi", "arith.maxui"), np.maximum),
    **dict.fromkeys(("arith.minsi", "arith.minui"), np.minimum),
}


def _power_of_2(exponent: Value) -> Value:
    return values.elementwise(lambda x: 1 << x, exponent)


def _least(a: Value, b: Value) -> Value:
    return values.select(values.compare(np.less, a, b), a, b)


def _greatest(a: Value, b: Value) -> Value:
    return values.select(values.compare(np.greater, a, b), a, b)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "arith.addi": values.add,
    "arith.subi": values.subtract,
    "arith.muli": values.multiply,
    "arith.select": values.select,
    "arith.andi": values.bitwise_and,
    "arith.ori": lambda a, b: values.elementwise(np.bitwise_or, a, b),
    "arith.xori": lambda a, b: values.elementwise(np.bitwise_xor, a, b),
    "arith.shli": lambda a, b: values.multiply(a, _power_of_2(b)),
    "math.absi": lambda a: _greatest(a, values.negate(a)),
    **dict.fromkeys(("arith.shrsi", "arith.shrui"), lambda a, b: values.floor_divide(a, _power_of_2(b))),
    **dict.fromkeys(("arith.divsi", "arith.divui"), values.divide),
    **dict.fromkeys(("arith.remsi", "arith.remui"), values.remainder),
    **dict.fromkeys(("arith.minsi", "arith.minui"), _least),
    **dict.fromkeys(("arith.maxsi", "arith.maxui"), _greatest),
}
_CASTS = ("arith.extsi", "arith.extui", "arith.trunci", "tt.bitcast", "tt.ptr_to_int", "tt.int_to_ptr")
_MOVES = ("tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans")


def is_understood(operation: Operation) -> bool:
    """Whether `evaluate` needs the operands."""
    if operation.name == "tt.reduce":
        return _combiner(operation) is not None
    return operation.name in (*_ELEMENTWISE, *_CASTS, *_MOVES, "arith.cmpi", "tt.addptr", "tt.join")


def evaluate(operation: Operation, operands: list[Value]) -> Value:
    name = operation.name
    if name == "arith.constant" and (found := re.match(r" (?:dense<)?(-?\d+|true|false)[> ]", operation.text)):
        number = {"true": "1", "false": "0"}.get(found[1], found[1])
        return scalar(int(number), len(operation.shape()))
    if name == "tt.make_range":
        return values.tile(np.arange(*operation.attribute("start"), *operation.attribute("end")))
    if not is_understood(operation):
        is_scalar = "->" in operation.text and "tensor<" not in operation.text.rpartition("->")[2]
        return values.data((2,) if is_scalar else (2, *operation.shape()))
    if name in _CASTS:
        return operands[0]
    if name in _MOVES:
        return _moved(operation, operands[0])
    if name == "tt.reduce":
        return _reduced(operation, operands[0])
    if name == "tt.addptr":
        result = values.add(operands[0], values.multiply(operands[1], scalar(operation.element_bytes)))
    elif name == "tt.join":
        first, second = (values.rearrange(value, lambda patterns: patterns[..., None]) for value in operands)
        operands = [values.tile(np.array([1, 0]).reshape(*[1] * len(operation.shape(0)), 2)), first, second]
        result = values.select(*operands)
    elif name == "arith.cmpi":
        result = _compared(operation.text.partition(",")[0].strip(), *operands)
    else:
        result = _ELEMENTWISE[name](*operands)
    return _with_unknowns(operation, operands, result) if any(value.unknown for value in operands) else result


def _with_unknowns(operation: Operation, operands: list[Value], result: Value) -> Value:
    is_sum = operation.name in ("tt.addptr", "arith.addi", "arith.subi")
    # In a product, say, the data may stretch or bend the known part, so all of that part's variation is unknown too.
    unknown = values.union([value.unknown if is_sum else value.variation for value in operands])
    assert unknown
    is_mask = operation.name == "arith.cmpi" or re.search(r"[ x]i1>?( loc.*)?$", operation.text)
    if is_mask and operation.name not in ("arith.andi", "arith.ori"):
        return values.data(unknown)
    return replace(result, unknown=unknown)


def _compared(predicate: str, a: Value, b: Value) -> Value:
    signed = values.compare(_PREDICATES[predicate[-2:]], a, b)
    if not predicate.startswith("u"):
        return signed
    signs = [values.compare(np.less, value, scalar(0)) for value in (a, b)]
    return values.elementwise(lambda x, y, z: x ^ y ^ z, signed, *signs)


def _moved(operation: Operation, value: Value) -> Value:
    def move(patterns: Integers) -> Integers:
        count = len(patterns)
        match operation.name:
            case "tt.expand_dims":
                return np.expand_dims(patterns, operation.attribute("axis")[0] + 1)
            case "tt.trans":
                return patterns.transpose(0, *(axis + 1 for axis in operation.attribute("order")))
            case "tt.reshape" if patterns.size > count:
                return np.broadcast_to(patterns, (count, *operation.shape(0))).reshape(count, *operation.shape())
            case "tt.unsplat":
                return patterns.reshape(count)
        return patterns.reshape(count, *[1] * len(operation.shape()))

    return value if operation.name == "tt.broadcast" else values.rearrange(value, move)


def _combiner(reduction: Operation) -> np.ufunc | None:
    body = reduction.regions[0][0].operations
    return _COMBINERS.get(body[0].name) if len(body) == 2 and len(reduction.operands) == 1 else None


def _reduced(operation: Operation, value: Value) -> Value:
    (axis,), combine = operation.attribute("axis"), _combiner(operation)
    assert combine
    result = values.reduce(combine, value, axis, operation.shape(0)[axis])
    return replace(result, unknown=value.unknown and value.variation[: axis + 1] + value.variation[axis + 2 :])

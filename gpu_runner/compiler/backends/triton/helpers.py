"""Definitions that go into kernel.py if a kernel, a launch or an earlier helper names them."""

_SOURCE = '''
@triton.jit
def _exp_sum_step(base, total, x):
    """Adds a block to an online sum of exp(x - base). Neighbours in one thread share a base, and so one rescaling."""
    groups = tl.reshape(x, [base.shape[0], base.shape[1], x.shape[1] // base.shape[1]])
    higher = tl.minimum(tl.maximum(base, tl.max(groups, 2)), 3.4028234663852886e38)
    return higher, total * tl.exp(base - higher) + tl.sum(tl.exp(groups - higher[:, :, None]), 2)


@triton.jit
def _logaddexp(a, b):
    high, low = _maximum(a, b), _minimum(a, b)
    return high + libdevice.log1p(tl.exp(tl.where(low == high, 0.0, low - high)))


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _product(a, b):
    return a * b


@triton.jit
def _to_e5m2(x):
    """The hardware stops at the largest finite value. Eager overflows to infinity, which is the next one."""
    bits = x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    return tl.where(tl.abs(x) >= 61440.0, bits & 0x80 | 0x7C, bits).to(tl.float8e5, bitcast=True)


def _index_type(*spans):
    """32-bit offsets are faster, and are used when they leave room for a tile's masked tail."""
    return tl.int32 if max(spans) < 2**30 else tl.int64
'''
HELPERS = {text.partition("def ")[2].partition("(")[0]: text for text in _SOURCE.strip().split("\n\n\n")}

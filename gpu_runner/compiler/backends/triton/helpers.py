"""Definitions that go into kernel.py if a kernel, a launch or an earlier helper names them."""

HELPERS = {
    "_maximum": """@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)""",
    "_minimum": """@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)""",
    "_product": """@triton.jit
def _product(a, b):
    return a * b""",
    "_index_type": '''def _index_type(*spans):
    """32-bit offsets are faster, and are used when they leave room for a tile's masked tail."""
    return tl.int32 if max(spans) < 2**30 else tl.int64''',
}

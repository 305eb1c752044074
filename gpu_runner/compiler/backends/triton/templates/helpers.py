"""Definitions that go into kernel.py if a template kernel, its launch or an earlier helper names them."""

HELPERS = {
    "_attend": '''@triton.jit
def _attend(logits, values, old_max, old_sum, total, scale, PRECISION: tl.constexpr, dropout):
    """Adds a block of keys to a running softmax and its weighted sum. `scale` includes log2(e)."""
    new_max = tl.maximum(old_max, tl.max(logits, 1))
    weights = tl.exp2((logits - new_max[:, None]) * scale)
    shrink = tl.exp2((old_max - new_max) * scale)
    new_sum = old_sum * shrink + tl.sum(weights, 1)
    if dropout is not None:
        weights *= dropout
    total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision=PRECISION)
    return new_max, new_sum, total''',
    "_add_to_statistics": '''@triton.jit
def _add_to_statistics(logits, d_probabilities, old_max, old_sum, expected, earliest, end, start, stop, scale):
    """Adds the keys from `start` up to `stop` to a running softmax, to its weighted sum of `d_probabilities`, and to
    the range outside which every weight is exactly zero. `scale` includes log2(e)."""
    largest = tl.max(logits, 1)[:, None]
    new_max = tl.maximum(old_max, largest)
    weights = tl.exp2((logits - new_max) * scale)
    shrink = tl.exp2((old_max - new_max) * scale)
    counts = tl.exp2((largest - new_max) * scale) > 0
    earliest = tl.where(counts & ((shrink == 0) | (end == 0)), start, earliest).to(tl.int32)
    end = tl.where(counts, stop, end).to(tl.int32)
    expected = expected * shrink + tl.sum(weights * d_probabilities, 1)[:, None]
    return new_max, old_sum * shrink + tl.sum(weights, 1)[:, None], expected, earliest, end''',
    "_rows_that_see": '''@triton.jit
def _rows_that_see(earliest, end, rows, start, stop, ROWS: tl.constexpr):
    """Returns the range of the blocks of rows that see some key from `start` up to `stop`. `earliest` and `end` point
    to each row's own range of keys."""
    first, last = tl.full([256], 2**31 - 1, tl.int32), tl.zeros([256], tl.int32)
    for top in range(0, rows, 256):
        row = (top + tl.arange(0, 256)).to(tl.int32)
        sees = tl.load(earliest + row, mask=row < rows, other=0) < stop
        sees &= tl.load(end + row, mask=row < rows, other=0) > start
        first, last = tl.where(sees, tl.minimum(first, row), first), tl.where(sees, row + 1, last)
    return tl.minimum(tl.min(first), tl.max(last)) // ROWS, tl.cdiv(tl.max(last), ROWS)''',
    "_blocks_in_view": '''@triton.jit
def _blocks_in_view(low, high, earliest, end, row_ok, KEYS: tl.constexpr):
    """Narrows a range of blocks to those that some row sees. Each row sees the keys from `earliest` up to `end`."""
    sees = row_ok & (earliest < end)
    first = _clamp(tl.min(tl.where(sees, earliest // KEYS, high)), low, high)
    return first, _clamp(tl.max(tl.where(sees, tl.cdiv(end, KEYS), 0)), first, high)''',
    "_blocks_wholly_in_view": '''@triton.jit
def _blocks_wholly_in_view(low, high, earliest, end, row_ok, KEYS: tl.constexpr):
    """Narrows a range of blocks to those of which every row sees every key."""
    first = _clamp(tl.max(tl.where(row_ok, tl.cdiv(earliest, KEYS), 0)), low, high)
    return first, _clamp(tl.min(tl.where(row_ok, end // KEYS, high)), first, high)''',
    "_blocks_of_part": """@triton.jit
def _blocks_of_part(low, high, part, parts):
    each = tl.cdiv(high - low, parts)
    return tl.minimum(low + part * each, high), tl.minimum(low + (part + 1) * each, high)""",
    "_clamp": """@triton.jit
def _clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)""",
    "_any": """@triton.jit
def _any(flags):
    return tl.max(tl.max(flags.to(tl.int32), 1)) > 0""",
    "_attention_precision": '''def _attention_precision():
    """Three TF32 products are about as accurate as one in float32, and run on NVIDIA's tensor cores."""
    return "tf32x3" if _precision() == "ieee" and _gpu() != "amd" else _precision()''',
    "_precision": '''def _precision():
    """Float32 matmuls use TF32 only if PyTorch's do."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"''',
    "_tiles": '''def _tiles(tensor, start, shape, strides, *blocks):
    """Describes an operand to the GPU's copy engine (TMA). Returns None if it has none, or cannot load this one."""
    target, size = triton.runtime.driver.active.get_current_target(), tensor.element_size()
    places = [tensor.data_ptr() + start * size, *(stride * size for stride in strides[:-1])]
    if _gpu() == "amd" or target.arch < 90 or any(place % 16 for place in places):
        return None
    base = tensor.as_strided(shape, strides, tensor.storage_offset() + start)
    tiles = TensorDescriptor(base, list(shape), list(strides), [1] * len(shape))
    tiles.blocks = blocks
    return tiles''',
    "_fit_tiles": '''def _fit_tiles(arguments):
    """Gives each descriptor the block sizes of the config that is about to run."""
    for tiles in arguments.values():
        if isinstance(tiles, TensorDescriptor):
            tiles.block_shape = [*tiles.block_shape[:-2], *(arguments[block] for block in tiles.blocks)]''',
    "_suited": """def _suited(configs, *_, **__):
    return [config for config in configs if config.kwargs["GPU"] == _gpu()]""",
    "_gpu": '''def _gpu():
    """Hopper and the data-centre Blackwells have 227 kB of shared memory. NVIDIA's others take Ampere's tiles."""
    target = triton.runtime.driver.active.get_current_target()
    return "amd" if target.backend == "hip" else "hopper" if 90 <= target.arch < 120 else "ampere"''',
}
FASTER = '''_winners = {}


def _faster(own, library, *sizes):
    """Times both at the first call of each size, to a power of two. With no GPU to time them, Triton's kernel wins."""
    key = own.__code__, *(size.bit_length() for size in sizes)
    if key not in _winners:
        measure = triton.runtime.driver.active.get_benchmarker()
        own_ms, library_ms = (measure(run, quantiles=(0.5, 0.2, 0.8))[0] for run in (own, library))
        _winners[key] = own_ms <= library_ms
    return own if _winners[key] else library'''
"""The definition that chooses between a library's call and its rival."""

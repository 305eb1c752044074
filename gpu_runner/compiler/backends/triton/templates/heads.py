"""Prints a linear layer into cross-entropy as a loop over chunks of rows.

The library multiplies each chunk, and a Triton kernel turns its logits into their gradient where they lie.
"""

from gpu_runner.compiler.backends.steps import print_view
from gpu_runner.compiler.ir.heads import LinearCrossEntropy
from gpu_runner.compiler.ir.nest import Nest

DEFINITIONS = '''@triton.jit
def NAME_logits(
    source, across, bias, bias_step, at, ok, SCALE: tl.constexpr, CAP: tl.constexpr, IS_FINAL: tl.constexpr
):
    z = tl.load(source + at * across, mask=ok, other=0.0).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + at * bias_step, mask=ok, other=0.0)
    if not IS_FINAL:
        z *= SCALE
        if CAP != 0:
            z = CAP * libdevice.tanh(z)
    return z


@triton.jit(do_not_specialize=["top"])
def NAME_rows(
    source, down, across, upstream, upstream_down, upstream_across, labels, labels_step, bias, bias_step,
    class_weights, class_weights_step, on_label, on_label_step, on_all, on_all_step, picked, spread, chunk, top,
    classes, SCALE: tl.constexpr, CAP: tl.constexpr, IS_FINAL: tl.constexpr, BLOCK: tl.constexpr,
):
    """Takes one row's softmax online. If there is a gradient, a second loop writes it to the row of `chunk`."""
    own = tl.program_id(0).to(tl.int64)
    row, lanes = top + own, tl.arange(0, BLOCK).to(tl.int64)
    source += own * down
    label = tl.load(labels + row * labels_step)
    most, total = tl.full([], -3.4028234663852886e38, tl.float32), tl.zeros([], tl.float32)
    at_label, weighted, all_weights = tl.zeros([], tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, classes, BLOCK):
        at = start + lanes
        ok = at < classes
        z = NAME_logits(source, across, bias, bias_step, at, ok, SCALE, CAP, IS_FINAL)
        if picked is not None:
            at_label += tl.sum(tl.where(at == label, z, 0.0))
        shares = ok.to(tl.float32)
        if class_weights is not None:
            shares = tl.load(class_weights + at * class_weights_step, mask=ok, other=0.0)
        all_weights += tl.sum(shares)
        if spread is not None:
            weighted += tl.sum(z * shares)
        z = tl.where(ok, z, float("-inf"))
        higher = tl.maximum(most, tl.max(z))
        total = total * tl.exp(most - higher) + tl.sum(tl.exp(z - higher))
        most = higher
    if picked is not None:
        tl.store(picked + row, at_label - most - tl.log(total))
    if spread is not None:
        tl.store(spread + row, weighted - (most + tl.log(total)) * all_weights)
    if on_label is not None:
        to_label = tl.load(on_label + row * on_label_step)
        to_row = to_label
        if on_all is not None:
            to_all = tl.load(on_all + row * on_all_step)
            to_row += to_all * all_weights
        tl.debug_barrier()  # The gradient overwrites logits that another thread may have loaded too.
        for start in range(0, classes, BLOCK):
            at = start + lanes
            ok = at < classes
            z = NAME_logits(source, across, bias, bias_step, at, ok, SCALE, CAP, IS_FINAL)
            d = tl.where(at == label, to_label, 0.0) - tl.exp(z - most) * (to_row / total)
            if on_all is not None:
                shares = ok.to(tl.float32)
                if class_weights is not None:
                    shares = tl.load(class_weights + at * class_weights_step, mask=ok, other=0.0)
                d += to_all * shares
            d = tl.where(label >= 0, d, 0.0)
            if upstream is not None:
                extra = tl.load(upstream + row * upstream_down + at * upstream_across, mask=ok, other=0.0)
                if IS_FINAL:
                    d += extra
            d *= SCALE
            if CAP != 0:
                d *= (CAP - z) * (CAP + z) / CAP
            if upstream is not None:
                if not IS_FINAL:
                    d += extra
            tl.store(chunk + own * classes + at, d, mask=ok)


@triton.jit
def NAME_add(part, total, rows, columns, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Sums the rows of `part` into the float32 `total`."""
    at = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        ok = (row < rows) & (at < columns)[None, :]
        sums += tl.load(part + row * columns + at[None, :], mask=ok, other=0.0).to(tl.float32)
    found = tl.sum(sums, 0)
    if ADDS:
        found += tl.load(total + at, mask=at < columns, other=0.0)
    tl.store(total + at, found, mask=at < columns)


def NAME(
    hidden, weight, labels, scale, cap, is_final, logits=None, upstream=None, bias=None, class_weights=None,
    on_label=None, on_all=None, picked=None, spread=None, d_hidden=None, d_weight=None, d_bias=None,
):
    """A linear layer into cross-entropy. It holds about an eighth of the logits, and at most 4,096 rows of them."""
    rows, classes = hidden.shape[0], weight.shape[0]
    height = min(-(-rows // 1024) * 128, 4096, rows)
    held = torch.empty((height, classes), dtype=hidden.dtype, device=hidden.device)
    vectors = labels, bias if logits is None else None, class_weights, on_label, on_all
    given = [upstream, *((0, 0) if upstream is None else upstream.stride())]
    given += [each for vector in vectors for each in (vector, 0 if vector is None else vector.stride(0))]
    for top in range(0, rows, height):
        x = hidden[top : top + height]
        count = x.shape[0]
        chunk = held[:count]
        source = torch.mm(x, weight.t(), out=chunk) if logits is None else logits[top : top + height]
        NAME_rows[(count,)](
            source, *source.stride(), *given, picked, spread, chunk, top, classes, scale, cap, is_final, 2048,
            num_warps=8,
        )
        if d_hidden is not None:
            torch.mm(chunk, weight, out=d_hidden[top : top + height])
        if d_weight is not None and hidden.dtype == torch.float32:
            torch.addmm(d_weight, chunk.t(), x, beta=min(top, 1), out=d_weight)
        elif d_weight is not None:
            size = d_weight.numel()
            NAME_add[(-(-size // 2048),)](torch.mm(chunk.t(), x), d_weight, 1, size, top > 0, 1, 2048)
        if d_bias is not None:
            NAME_add[(-(-classes // 128),)](chunk, d_bias, count, classes, top > 0, 32, 128)'''


class TritonHead:
    def __init__(self, nest: Nest, name: str) -> None:
        assert isinstance(nest.template, LinearCrossEntropy)
        self.head, self.name = nest.template, name

    def function(self) -> str:
        return DEFINITIONS.replace("NAME", self.name)

    def launch(self) -> str:
        """Every row is computed, since the host would have to wait to learn which are not wanted."""
        head = self.head
        given = {name: print_view(view) for name, view in head.given.items() if name != "wanted"}
        given |= {name: buffer.name for name, buffer in head.results.items()}
        given |= {"scale": repr(head.scale), "cap": repr(head.cap), "is_final": repr(head.is_final)}
        return f"{self.name}({', '.join(f'{name}={text}' for name, text in given.items())})"

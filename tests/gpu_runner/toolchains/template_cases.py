"""The ways in which people write attention and gated layers. Each is the arguments of `problem`."""


def heads(*shapes, dtype="bfloat16"):
    return ", ".join(f"torch.randn({shape}).to(torch.{dtype})" for shape in shapes)


def qkv(rows=150, keys=150, width=16, dtype="bfloat16"):
    return heads(f"1, 2, {rows}, {width}", *[f"1, 2, {keys}, {width}"] * 2, dtype=dtype)


PLACES = "i, j = (torch.arange(t.shape[-2], device=q.device) for t in (q, k)); i = i[:, None]; "
WRITTEN_OUT = {
    "a capped window": (
        f"q, k, v: {PLACES}s = 50 * torch.tanh((q @ k.mT).float() * 0.005); "
        "return s.masked_fill((i - j < 0) | (i - j >= 200), -torch.inf).softmax(-1).to(v.dtype) @ v",
        heads(*["1, 1, 420, 16"] * 3),
    ),
    "plain float32": ("q, k, v: return (q @ k.mT / 24**0.5).softmax(-1) @ v", qkv(70, 90, 24, "float32")),
    "an added triangle and repeated heads": (
        "q, k, v: k, v = (t.repeat_interleave(2, 1) for t in (k, v)); "
        "s = q @ k.mT * 0.25 + q.new_full((150, 150), -torch.inf).triu(1); "
        "return s.softmax(-1, dtype=torch.float32).to(q.dtype) @ v",
        heads("1, 2, 150, 16", *["1, 1, 150, 16"] * 2),
    ),
    "einsum with the heads inside": (
        "q, k, v: p = torch.einsum('bqhd,bkhd->bhqk', q * 0.5, k * 0.5).float().softmax(-1).to(v.dtype); "
        "return torch.einsum('bhqk,bkhd->bqhd', p, v).flatten(2)",
        heads("2, 40, 3, 20", "2, 70, 3, 20", "2, 70, 3, 12"),
    ),
    "a large fill, and rows with nothing in view": (
        f"q, k, v: {PLACES}return (q @ k.mT).masked_fill(j > i - 3, -1e9).softmax(-1) @ v",
        qkv(140, 200),
    ),
    "a lower triangle of ones in float16": (
        "q, k, v: s = (q @ k.mT * 0.25).masked_fill(q.new_ones(150, 150).tril() == 0, float('-inf')); "
        "return F.dropout(s.softmax(-1), 0.1, False) @ v",
        qkv(dtype="float16"),
    ),
    "a boolean tensor": (
        "q, k, v, m: return (q @ k.mT).masked_fill(~m, -torch.inf).softmax(-1) @ v",
        qkv(150, 200) + ", torch.ones(150, 200).tril(-1).bool()",
    ),
    "an added tensor": (
        "q, k, v, m: return (q @ k.mT * 0.25 + (1 - m[:, None, None].to(q.dtype)) * -1e4).softmax(-1) @ v",
        qkv(40, 300) + ", (torch.arange(300) < 100)[None].long()",
    ),
    "ALiBi in a band": (
        f"q, k, v: {PLACES}slopes = 2 ** -torch.arange(1.0, 3, device=q.device)[:, None, None]; "
        "s = q @ k.mT - slopes * (i - j).abs(); "
        "return torch.where((i - j).abs() <= 40, s, -torch.inf).softmax(-1).to(v.dtype) @ v",
        qkv(200, 200),
    ),
    "the safe softmax": (
        f"q, k, v: {PLACES}return torch.ops.aten._safe_softmax((q @ k.mT).masked_fill(j >= i, -torch.inf), -1) @ v",
        qkv(70, 70),
    ),
    "baddbmm": (
        "q, k, v, b: return torch.baddbmm(b, q, k.mT, beta=0.5, alpha=0.25).softmax(-1) @ v",
        heads("3, 40, 16", "3, 70, 16", "3, 70, 16", "3, 1, 70"),
    ),
    "a softmax by hand, of one matrix": (
        "q, k, v: s = q @ k.T; e = (s - s.max(-1, keepdim=True).values).exp(); "
        "return (e / e.sum(-1, keepdim=True) @ v).relu()",
        heads("40, 16", "70, 16", "70, 16", dtype="float32"),
    ),
    "groups as an axis, and a max taken off first": (
        "q, k, v: s = torch.einsum('bghqd,bgkd->bghqk', q, k) / 4; s = s - s.amax(-1, keepdim=True).detach(); "
        "return torch.einsum('bghqk,bgkd->bqghd', s.softmax(-1), v).flatten(2)",
        heads("2, 2, 3, 40, 16", *["2, 2, 50, 16"] * 2),
    ),
    "documents under the smallest number": (
        f"q, k, v, d: {PLACES}m = (d[:, None, :, None] == d[:, None, None]) & (j <= i); "
        "return torch.where(m, q @ k.mT, torch.finfo(q.dtype).min).softmax(-1) @ v",
        qkv(200, 200) + ", (torch.arange(200) // 70)[None]",
    ),
    "transposed scores": ("q, k, v: return (k @ q.mT).softmax(-2).mT @ v", qkv(40, 70)),
    "a rotated query, all widened": (
        "q, k, v: q = torch.cat([-q[..., 10:], q[..., :10]], -1).float(); "
        "return ((q @ k.float().mT).softmax(-1) @ v.float()).to(v.dtype)",
        qkv(40, 70, 20),
    ),
}
DECODING = {
    "grouped heads and lengths": (
        "q, k, v, n: k, v = (t[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for t in (k, v)); "
        f"{PLACES}s = (q @ k.mT * 0.25).masked_fill(j >= n[:, None, None, None], -torch.inf); "
        "return (s.softmax(-1) @ v).transpose(1, 2).flatten(2)",
        heads("2, 6, 1, 16", *["2, 2, 800, 16"] * 2) + ", torch.tensor([700, 90])",
    ),
    "a few tokens and one shared head": (
        f"q, k, v: {PLACES}return (q @ k.mT + torch.where(j > i + 597, -torch.inf, 0).to(q.dtype)).softmax(-1) @ v",
        heads("1, 4, 3, 16", *["1, 1, 600, 16"] * 2),
    ),
}
SDPA = {
    "causal and grouped": (
        "q, k, v: return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)",
        heads("1, 4, 150, 16", *["1, 2, 150, 16"] * 2),
    ),
    "causal, in a form that PyTorch has no fused kernel for": (
        "q, k, v: return F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        heads("2, 40, 24", "2, 70, 24", "2, 70, 8", dtype="float32"),
    ),
    "a mask, with the heads inside": (
        "x, m: q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4); "
        "return F.scaled_dot_product_attention(q, k, v, m, scale=0.3).transpose(1, 2).flatten(2)",
        heads("2, 70, 96") + ", torch.ones(70, 70).tril(-1).bool()",
    ),
}
PAIRS = {
    "a gate with biases": (
        "x: return F.silu(self.a(x)) * self.b(x)",
        heads("3, 50, 72"),
        "self.a, self.b = (nn.Linear(72, 136).bfloat16() for _ in 'ab')",
    ),
    "two halves of one layer": (
        "x: a, b = self.a(x).chunk(2, -1); return F.gelu(a) * b",
        heads("3, 50, 72"),
        "self.a = nn.Linear(72, 2 * 68).bfloat16()",
    ),
    "batches that share the right": (
        "x, y, w: return (x @ w.mT).relu() - y @ w.mT",
        heads("2, 40, 24", "2, 40, 24", "2, 48, 24", dtype="float16"),
    ),
}

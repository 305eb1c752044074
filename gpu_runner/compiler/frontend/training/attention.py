"""Has the backward graph compute attention's scores again, so that the forward graph saves none.

Both graphs stay plain ATen. `passes/attention/` then finds the attention in one and its gradients in the other, and
the kernels hold only a block of scores at a time.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpu_runner.compiler.frontend.training.adapters import example_of
from gpu_runner.compiler.frontend.training.editing import recomputed, replace, saved
from gpu_runner.compiler.ir.attention import WIDEST_HEAD

aten = torch.ops.aten
ABSORBING = -(2.0**27)
"""Adding the logarithm of a row's length to a float32 below this changes nothing."""
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MATMULS = (aten.mm.default, aten.bmm.default)
_RESHAPES = (aten.view, aten.permute, aten.expand, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.clone)
_OF_POSITIONS = (aten.arange, aten.full, aten.scalar_tensor)
_OF_SOFTMAXES = (aten._softmax, aten._softmax_backward_data, aten.any)


def written_out_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Decomposes the backward pass of PyTorch's CPU flash attention, as if the attention had been written out."""
    is_native = query.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    if dropout_p or is_native or not _suits(query, query.shape[-1], key.shape[-2]):
        return NotImplemented
    (batch, heads, rows, depth), (shared, keys) = query.shape, key.shape[1:3]
    group = None if statically_known_true(heads == shared) else heads // shared

    def stacked(x: Tensor, times: int | None = None) -> Tensor:
        x = x if times is None else x[:, :, None].expand(-1, -1, times, -1, -1)
        return x.clone(memory_format=torch.contiguous_format).view(batch * heads, x.shape[-2], depth)

    def summed(x: Tensor) -> Tensor:
        return x.view(key.shape) if group is None else x.view(batch, shared, group, keys, depth).sum(2)

    def scaled(x: Tensor) -> Tensor:
        if scale is None and not isinstance(depth, int):
            return x * torch.full((), depth, dtype=torch.float32, device=x.device).rsqrt()
        return x * (depth**-0.5 if scale is None else scale)

    def flat(x: Tensor) -> Tensor:
        return x.view(batch * heads, rows, keys).to(query.dtype)

    q, k, v, d_result = stacked(query), stacked(key, group), stacked(value, group), stacked(upstream)
    logits = scaled(torch.bmm(q.float(), k.float().mT).view(batch, heads, rows, keys))
    logits = logits if attn_mask is None else logits + attn_mask
    is_past = torch.arange(keys, device=q.device) <= torch.arange(rows, device=q.device)[:, None]
    probabilities = aten._safe_softmax(logits.where(is_past, -math.inf) if is_causal else logits, -1)
    d_weights = torch.bmm(d_result.float(), v.float().mT).view(batch, heads, rows, keys)
    d_logits = aten._softmax_backward_data(d_weights, probabilities, -1, torch.float32)
    weights = probabilities.where(is_past, 0) if is_causal else probabilities
    if attn_mask is not None:
        mask = attn_mask.float().expand(*attn_mask.shape[:-1], keys)
        excess = _lost_sums(mask.where(is_past, -math.inf) if is_causal else mask)
        weights, d_logits = weights * excess, d_logits * excess
    d_scores = flat(scaled(d_logits))
    d_key, d_value = torch.bmm(d_scores.mT, q), torch.bmm(flat(weights).mT, d_result)
    gradients = torch.bmm(d_scores, k).view(query.shape), summed(d_key), summed(d_value)
    return tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in gradients)


def _lost_sums(mask: Tensor) -> Tensor:
    """PyTorch's kernel saves `max + log(sum)` for each row. If a huge negative number masks a whole row, the second
    term is rounded away, and the row's gradients come out `sum` times too large. To match eager, this gives `sum`."""
    largest = mask.amax(-1, keepdim=True)
    return (mask == largest).float().sum(-1, keepdim=True).where(largest < ABSORBING, 1)


def rewrite_attention(graph: fx.Graph) -> None:
    for call in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default):
        _without_logsumexp(call)
    for softmax in graph.find_nodes(op="call_function", target=aten._softmax.default):
        for first in _matmuls_behind(softmax):
            nodes, matmuls = _downstream(first)
            if matmuls and _is_attention(first, softmax, nodes, matmuls):
                for node in nodes:
                    recomputed(node)
                _recompute_cheap_inputs(given for node in (*nodes, *matmuls) for given in node.all_input_nodes)
                break


def _without_logsumexp(call: Any) -> None:
    """If the backward pass has been written out, the forward one is the operator that inference has."""
    for picked in [user for user in call.users if user.target is operator.getitem and not user.users]:
        call.graph.erase_node(picked)
    if [(user.target, user.args[1:]) for user in call.users] != [(operator.getitem, (0,))]:
        return
    query, key, value, *rest = call.args
    mask = call.kwargs.get("attn_mask")
    if mask and mask.target is aten.where.self and list(map(_number, mask.args[1:])) == [0, -math.inf]:
        mask = mask.args[0] if mask.args[0].meta["val"].dim() == mask.meta["val"].dim() else mask
    is_grouped = not statically_known_true(query.meta["val"].shape[1] == key.meta["val"].shape[1])
    (picked,) = call.users
    with call.graph.inserting_before(call):
        options = {name: given for name, given in call.kwargs.items() if name != "attn_mask"}
        options["enable_gqa"] = is_grouped
        args = query, key, value, mask, *rest
        new = call.graph.call_function(aten.scaled_dot_product_attention.default, args, options)
    new.meta = call.meta | {"val": picked.meta["val"]}
    # PyTorch tags the operator as random, and would wrap a checkpointed one in a call that restores the generator.
    replace(picked, saved(new) if "recompute" in new.meta else new)
    call.graph.erase_node(call)


def _number(node: fx.Node) -> Any:
    return node.args[0] if node.target is aten.scalar_tensor.default else None


def _matmuls_behind(softmax: fx.Node) -> list[fx.Node]:
    seen = dict.fromkeys(pending := _tensors(softmax.all_input_nodes))
    while pending:
        if _is_pointwise(node := pending.pop()):
            new = [given for given in _tensors(node.all_input_nodes) if given not in seen]
            seen |= dict.fromkeys(new)
            pending += new
    return [node for node in seen if node.target in (*_MATMULS, aten.addmm.default, aten.baddbmm.default)]


def _downstream(first: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """Follows the scores through both passes, to the matmuls that read them. Returns the nodes on the way, and those
    matmuls. There are none if anything else reads one of the nodes, as a bias's gradient or the caller may."""
    nodes, matmuls = [first], dict[fx.Node, None]()
    for node in nodes:
        for user in node.users:
            if user.target in _MATMULS:
                matmuls[user] = None
            elif _is_pointwise(user) or _packet(user) in _OF_SOFTMAXES:
                nodes += [] if user in nodes else [user]
            elif _packet(user) not in (aten.sym_size, aten._assert_tensor_metadata):
                return nodes, []
    return nodes, list(matmuls)


def _is_attention(first: Any, softmax: Any, nodes: list[fx.Node], matmuls: list[Any]) -> bool:
    """Returns whether the template will suit these nodes. If it would not, it is cheaper to save the softmax."""
    left, logits = first.args[-2].meta["val"], softmax.meta["val"]
    widths = [node.meta["val"].shape[-1 if node.args[0] in nodes else -2] for node in matmuls]
    is_alone = [node for node in nodes if node.target is aten._softmax.default] == [softmax] and len(matmuls) <= 4
    keys = logits.shape[softmax.args[1]] if logits.dim() else 1
    return is_alone and all(_suits(left, width, keys) for width in (left.shape[-1], *widths))


def _suits(operand: Tensor, width: Any, keys: Any) -> bool:
    return operand.dtype in _FLOATS and 1 < example_of(width) <= WIDEST_HEAD and example_of(keys) > 1


def _recompute_cheap_inputs(inputs: Iterable[fx.Node]) -> None:
    """Marks what a kernel computes as it loads: repeated heads, scaled or cast operands, and masks of positions."""
    pending, seen, constant = _tensors(inputs), set[fx.Node](), dict[fx.Node, bool]()

    def is_constant(node: fx.Node) -> bool:
        if node not in constant:
            is_formula = _is_pointwise(node) or _packet(node) in _OF_POSITIONS
            constant[node] = is_formula and all(map(is_constant, _tensors(node.all_input_nodes)))
        return constant[node]

    def has_smaller_source(node: fx.Node) -> bool:
        source = node
        while _packet(source) in (*_RESHAPES, aten._to_copy, aten.mul, aten.div, aten.where):
            sources = [given for given in _tensors(source.all_input_nodes) if not is_constant(given)]
            if len(sources) != 1:
                break
            if _bytes(source := sources[0]) <= _bytes(node):
                return True
        return False

    while pending:
        if (node := pending.pop()) not in seen and node.meta.get("partitioner_tag") != "must_be_in_forward":
            seen.add(node)
            pending += (
                _tensors(recomputed(node).all_input_nodes) if is_constant(node) or has_smaller_source(node) else []
            )


def _bytes(node: fx.Node) -> int:
    return math.prod(map(example_of, node.meta["val"].shape), start=int(node.meta["val"].itemsize))


def _is_pointwise(node: Any) -> bool:
    tags = getattr(node.target, "tags", ())
    is_formula = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (is_formula and not node.is_impure()) or _packet(node) in (*_RESHAPES, aten._to_copy, aten.full_like)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _tensors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if isinstance(node.meta.get("val"), Tensor)]

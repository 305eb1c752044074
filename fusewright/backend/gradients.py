"""Judges a graph that needs gradients, by a trial of its forward and backward passes beside the caller's own."""

import contextlib
import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from agent_runtime.contracts.graph import Graph
from fusewright.backend.agreement import Agreement, Call, Results
from fusewright.backend.training_call import refuse_create_graph
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.verify.tolerance import Comparison

SMOOTH, KINKED, NOISE, FLOOR = 2e-4, 5e-2, 8, 1e-6
"""A gradient's error is taken as a root mean square. It may be `SMOOTH` of the gradient's own, or `NOISE` times eager's
error against float64. Behind a kink it may be `KINKED`, since rounding puts a few elements on the other side. `FLOOR`
of the graph's largest gradient is allowed besides, for those that are zero but for rounding."""
_KINKS = {"relu", "leaky_relu", "hardtanh", "abs", "clamp", "maximum", "minimum", "amax", "amin", "max", "min", "topk"}
_KINKS |= {"sort", "gt", "ge", "lt", "le"}
GRADIENT = "the gradient of input"


class GradientAgreement(Agreement):
    """The trial works on detached tensors, so it calls none of the caller's hooks and touches no `.grad`."""

    def __init__(self, eager: fx.GraphModule, call: Call, graph: Graph) -> None:
        wanted = ((k, arg) for k, arg in enumerate(call.args) if isinstance(arg, Tensor) and arg.requires_grad)
        self._is_leaf = {k: arg.is_leaf for k, arg in wanted}
        self._share = KINKED if _has_kinks(graph) else SMOOTH
        super().__init__(_without_checkpoints(eager), call, graph)
        self._floor = floor_of(value for key, value in self._own.items() if key.startswith(GRADIENT))

    def run(self, forward: Callable[..., Any], args: Sequence[Any]) -> Results:
        if self._doubted and not any(name.startswith(GRADIENT) for name in self._doubted):
            with torch.no_grad():
                return super().run(forward, args)
        leaves = {k: args[k].detach().requires_grad_() for k in self._is_leaf}
        given = [leaves.get(k, arg) for k, arg in enumerate(args)]
        with _own_saved_tensors():
            for k in (k for k in self._call.updated if not self._is_leaf.get(k, True)):
                given[k] = given[k].clone()  # Autograd refuses to update a leaf.
            results = self._call.results(forward(*given), given)
        roots = [value for value in results.values() if isinstance(value, Tensor) and value.requires_grad]
        with torch._C._DisableAutocast():
            gradients = torch.autograd.grad(
                roots, list(leaves.values()), list(_upstream(roots)), allow_unused=True, materialize_grads=True
            )
        results = {key: value.detach() if isinstance(value, Tensor) else value for key, value in results.items()}
        return results | {f"{GRADIENT} {k}": gradient for k, gradient in zip(leaves, gradients, strict=True)}

    def judge(self, name: str, found: Any, own: Any, exact: Any, moved: Any) -> Comparison:
        if not name.startswith(GRADIENT):
            return super().judge(name, found, own, exact, moved)
        return judge_gradient(name, found, own, exact, moved, self._share, self._floor)


def floor_of(gradients: Iterable[Tensor]) -> float:
    return FLOOR * max((size for size in map(_rms, gradients) if size < torch.inf), default=0)


def judge_gradient(
    name: str, found: Tensor, own: Tensor, exact: Tensor, moved: Tensor, share: float, floor: float
) -> Comparison:
    """`own` is eager's, `exact` the best that is known, and `moved` that after a one-ulp change of the inputs."""
    if not (own.isfinite().all() and exact.isfinite().all()):  # A gradient scaler expects some to overflow.
        is_alike = not (found.isfinite().all() and own.dtype != torch.float16 and not own.isfinite().all())
        return Comparison(0) if is_alike else Comparison(0, f"{name} is finite, and eager's is not")
    noise = max(_rms(own - exact), _rms(moved - exact))
    error, allowed = _rms(found - exact), max(share * _rms(exact), NOISE * noise) + floor
    if error <= allowed:
        return Comparison(error / allowed if error else 0)
    return Comparison(0, f"{name} is off by {error:.3g} in the mean, where {allowed:.3g} is allowed")


def _without_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Eager's backward pass would run a checkpointed region again, and draw other masks than those it was given."""
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    if not module.graph.find_nodes(op="call_function", target=checkpoint):
        return module
    plain = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in plain.graph.find_nodes(op="call_function", target=checkpoint):
        region: Any = node.args[0]
        setattr(plain, region.target, _without_checkpoints(getattr(module, region.target)))
        node.target, node.kwargs = operator.call, {}
    plain.recompile()
    return plain


def _has_kinks(graph: Graph) -> bool:
    """A comparison of integers, such as a causal mask, is no kink."""
    values = (*(given.value for given in graph.inputs), *(r for node in graph.nodes for r in node.results if r))
    floats = [{"tensor": value.name} for value in values if "float" in value.dtype]
    suspects = (node for node in graph.nodes if op_of(node) in _KINKS or "max_pool" in node.op)
    return any(next(iter(node.args.values())) in floats for node in suspects)


def _upstream(roots: Sequence[Tensor]) -> Iterator[Tensor]:
    """They are drawn as small integers, so that a run in float64 gets the same values."""
    for k, root in enumerate(roots):
        generator = torch.Generator(root.device).manual_seed(k)
        drawn = torch.randint(-127, 128, root.shape, generator=generator, device=root.device, dtype=torch.int8)
        yield torch.empty_like(root).copy_(drawn) / 64


def _rms(tensor: Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float64)
    return float(torch.linalg.vector_norm(tensor, dtype=wide)) / math.sqrt(max(tensor.numel(), 1))


def _own_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Hides the trial from a checkpoint around the call, which counts the tensors that are saved."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def refuse_second_derivatives(outputs: Sequence[Any]) -> None:
    """AOTAutograd raises only if the second pass reaches its node, and `autograd.grad` may go round that."""
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    for node in (each.grad_fn for tensor in tensors for each in (tensor, tensor._base) if each is not None):
        if node and hasattr(getattr(node, "_forward_cls", None), "compiled_fw"):
            node.register_prehook(refuse_create_graph)
            return

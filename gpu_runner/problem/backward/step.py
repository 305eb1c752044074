"""Wraps a model so that one call runs it forward and backward, and returns its outputs and gradients by name."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gpu_runner.problem.dropout import seeded

GRADIENT, UPSTREAM = "the gradient of ", "the upstream gradient of "
"""These begin the names of a step's gradients, as in `the gradient of norm.weight`."""


class Request(TypedDict):
    """A step's last argument. It is a plain dictionary, since it travels between processes with the inputs."""

    upstream_gradients: dict[str, Tensor]
    """One for each output that is differentiated, by that output's name."""
    wanted: list[str]
    """The inputs and parameters to which the reference gives a gradient."""
    unused: list[str]
    """Those that require a gradient, and that the reference's backward pass does not reach."""
    updates_inputs: bool
    """Whether the forward pass writes to an input, which autograd does not allow for a leaf."""
    seed: NotRequired[int | None]
    """Only if the problem has dropout: the seed of torch's generator for the forward pass, or None to leave it."""


class Step(NamedTuple):
    returned: Any
    """What the forward pass returned, detached."""
    gradients: dict[str, Tensor]
    unused: dict[str, Tensor]
    """Gradients where the reference has None. They must be zeros."""


class Forward(NamedTuple):
    """A forward pass that waits for its backward pass."""

    returned: Any
    sources: dict[str, Tensor]
    """The leaves that require a gradient: float inputs, and then parameters."""


class GradientError(Exception):
    """A model has other gradients than the reference. The message is for the user as it stands."""


def is_gradient(name: str) -> bool:
    return name.startswith(GRADIENT)


def split_request(arguments: list[Any]) -> tuple[list[Any], Request | None]:
    """Separates the model's own arguments from the request, if these are a step's arguments."""
    if arguments and isinstance(last := arguments[-1], dict) and "upstream_gradients" in last:
        return arguments[:-1], last  # type: ignore[return-value]
    return arguments, None


def named_outputs(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Tensor):
        return {"output": returned}
    leaves = [leaf for leaf in tree_leaves(returned) if leaf is not None]
    return {f"output {k}" if len(leaves) > 1 else "output": leaf for k, leaf in enumerate(leaves)}


class TrainingStep(torch.nn.Module):
    """Its state has the model's own names. A call is timed, so it does little besides the two passes."""

    compute: Callable[..., Any]

    def __init__(self, model: torch.nn.Module, compute: Callable[..., Any] | None = None) -> None:
        """`compute` stands in for the model's call, as its compiled form does."""
        super().__init__()
        self.model = model
        # It is no submodule, or its parameters would count twice.
        vars(self)["compute"] = model if compute is None else compute
        self.find_parameters()

    def find_parameters(self) -> None:
        """Lists the parameters by their names in the state. A tied one goes by its first name."""
        own, first = {id(p) for p in self.model.parameters()}, dict[int, tuple[str, Tensor]]()
        for name, value in self.model.state_dict(keep_vars=True).items():
            if id(value) in own:
                first.setdefault(id(value), (name, value))
        self._named = dict(first.values())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        loaded = self.model.load_state_dict(state_dict, strict, **({"assign": True} if assign else {}))
        self.find_parameters()
        return loaded

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self.model.named_parameters(*args, **kwargs)

    def forward(self, *arguments: Any) -> Step:
        *inputs, request = arguments
        if "seed" not in request:
            return self.backward_pass(self.forward_pass(inputs, request["updates_inputs"]), request)
        with seeded(request["seed"]):
            forward = self.forward_pass(inputs, request["updates_inputs"])
        return self.backward_pass(forward, request)

    def forward_pass(self, inputs: list[Any], updates_inputs: bool = False, constant: Collection[str] = ()) -> Forward:
        """Calls the model with gradients on. It gets the inputs' own memory, under tensors that require a gradient,
        but for the inputs that are named in `constant`."""
        sources: dict[str, Tensor] = {}
        count = 0

        def tracked(tensor: Tensor) -> Tensor:
            nonlocal count
            count += 1
            if not tensor.is_floating_point() or (constant and f"input {count - 1}" in constant):
                return tensor
            sources[f"input {count - 1}"] = leaf = tensor.detach().requires_grad_()
            return _Writable.apply(leaf) if updates_inputs else leaf  # type: ignore[no-untyped-call]

        with torch.enable_grad():
            returned = self.compute(*[_mapped(tracked, argument) for argument in inputs])
        return Forward(returned, sources | {name: p for name, p in self._named.items() if p.requires_grad})

    def backward_pass(self, forward: Forward, request: Request, retain_graph: bool = False) -> Step:
        """Raises `GradientError` if a gradient is missing, or is given for a frozen parameter."""
        found = gradients_of(forward, request["upstream_gradients"], retain_graph)
        gradients = {}
        for name in request["wanted"]:
            if (gradient := found.pop(name, None)) is None:
                why = "is None" if name in forward.sources else "is missing: it is no parameter that requires grad"
                raise GradientError(f"{GRADIENT}{name} {why}, and the reference has one")
            gradients[GRADIENT + name] = _as_stored(gradient, self._named.get(name))
        if frozen := [name for name in found if name not in request["unused"]]:
            raise GradientError(f"it gives {frozen[0]} a gradient, and the reference's {frozen[0]} is frozen")
        unused = {GRADIENT + name: gradient for name, gradient in found.items()}
        return Step(_mapped(Tensor.detach, forward.returned), gradients, unused)


def gradients_of(forward: Forward, upstream: dict[str, Tensor], retain_graph: bool = False) -> dict[str, Tensor]:
    """Runs the backward pass, and returns the gradients that are not None. No `.grad` changes."""
    outputs, roots, seeds = named_outputs(forward.returned), [], []
    for name, gradient in upstream.items():
        if not isinstance(output := outputs.get(name), Tensor):
            raise GradientError(f"it returned no tensor for the reference's {name}")
        if not output.requires_grad:
            raise GradientError(
                f"its {name} is cut off from autograd's graph, so it gives no gradients. A kernel that trains is "
                "called through a torch.autograd.Function"
            )
        roots.append(output)
        seeds.append(gradient if gradient.shape == output.shape else tiled(gradient, output.shape))
    sources = list(forward.sources.values())
    found = torch.autograd.grad(roots, sources, seeds, retain_graph=retain_graph, allow_unused=True)
    return {name: gradient for name, gradient in zip(forward.sources, found, strict=True) if gradient is not None}


class _Writable(torch.autograd.Function):
    """Gives a leaf's memory as a tensor that is neither a leaf nor a view, and so may be updated in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _mapped(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Like `tree_map_only`, which takes ten times as long on a lone tensor."""
    return change(tree) if isinstance(tree, Tensor) else tree_map_only(Tensor, change, tree)


def tiled(gradient: Tensor, shape: torch.Size) -> Tensor:
    """Repeats an upstream gradient to fill an output at another batch size, or one whose shape depends on values."""
    count = shape.numel()
    values = gradient.reshape(-1) if gradient.numel() else gradient.new_ones(1)
    return values.repeat(count // len(values) + 1)[:count].view(shape)


def _as_stored(gradient: Tensor, parameter: Tensor | None) -> Tensor:
    """Copies a parameter's gradient into that parameter's layout, as `.backward()` would, so that the copy is timed."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    if parameter is None or gradient.stride() == parameter.stride():
        return gradient
    if gradient.is_contiguous() and parameter.is_contiguous():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)

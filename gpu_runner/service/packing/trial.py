"""Checks that a packed kernel's operator does what a plain call does. The gates have judged the plain call."""

import copy
from types import ModuleType
from typing import Any

import torch

from gpu_runner.problem.loading import describe, tensors_in
from gpu_runner.service.packing.describing import Call


def try_operator(packed: ModuleType, module: Any, calls: list[Call], trains: bool) -> dict[str, str]:
    """Returns the operator's `schema`, or its `fault`."""
    try:
        for call in calls:
            _compare(packed, module, call, trains)
    except Exception as error:  # noqa: BLE001  It is reported in the receipt, and the kernel is packed without one.
        return {"fault": describe(error)}
    return {"schema": str(packed.op._schema)}


def require_alike(copied: Any, original: Any, calls: list[Call]) -> None:
    """Raises unless the package's copy of a function gives what the original gave. Its globals are made afresh."""

    def effects(function: Any, call: Call) -> list[torch.Tensor]:
        torch.manual_seed(0)
        args, kwargs = copy.deepcopy(call)
        return tensors_in((function(*args, **kwargs), args, kwargs))

    for call in calls:
        torch.testing.assert_close(effects(copied, call), effects(original, call), equal_nan=True)


def _compare(packed: ModuleType, module: Any, call: Call, trains: bool) -> None:
    state, operator = copy.deepcopy(module.state_dict()), packed.TRACER.operator
    real, given = operator.op, list[tuple[Any, ...]]()

    def recorded(*args: Any) -> Any:
        given.append(args)
        return real(*args)

    def traced(*args: Any, **kwargs: Any) -> Any:
        return packed.TRACER.call(module, operator.reference, args, kwargs)

    def effects(forward: Any) -> list[torch.Tensor | None]:
        module.load_state_dict(state)
        args, kwargs = copy.deepcopy(call)
        with torch.set_grad_enabled(trains):
            outputs = tensors_in(forward(*args, **kwargs))
            weights = [weight for weight in module.parameters() if weight.requires_grad]
            losses = [output.float().square().sum() for output in outputs if output.requires_grad]
            gradients = torch.autograd.grad(losses, weights, allow_unused=True) if losses and weights else ()
        # The operator gives zeros for a weight that is not used.
        gradients = tuple(torch.zeros_like(w) if g is None else g for w, g in zip(weights, gradients, strict=False))
        return [t.detach().clone() for t in (*outputs, *gradients, *tensors_in((args, kwargs)), *module.buffers())]

    expected, operator.op = effects(module.forward), recorded
    try:
        found = effects(traced)
    finally:
        operator.op = real
    if not operator.about["seed"]:  # With a seed of its own, it draws other numbers.
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    for args in given:
        detached = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
        torch.library.opcheck(real, detached, test_utils=("test_faketensor",))

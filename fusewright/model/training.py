"""Lets a training step be repeated and compared: it recognises one, undoes what it changes, and fixes its masks."""

import contextlib
import copy
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_runner.compiler.frontend.training.dropout import KEY_RANGE, keep_mask
from gpu_runner.problem.dropout import with_masks
from gpu_runner.problem.loading import tensors_in

masks_are_fixed: ContextVar[bool] = ContextVar("masks_are_fixed", default=False)
"""While this is set, a compiled graph is to run inside `FixedKeys`."""


class TrainsError(Exception):
    """The run asks for a backward pass."""


class StopAtBackward(TorchFunctionMode):
    """A model that turns gradients on and takes some itself, as one of forces does, is not being trained."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_vain = func is torch.autograd.grad and not all(root.requires_grad for root in tensors_in(args[0]))
        if is_in_vain or func in (Tensor.backward, torch.autograd.backward):
            raise TrainsError
        return func(*args, **(kwargs or {}))


class StepState:
    """What a step may change: weights, buffers, gradients, and the optimizers that it calls, with their schedulers."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = dict.fromkeys([*(p for p in model.parameters() if p.requires_grad), *model.buffers()])
        self._warm: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, Any]] = weakref.WeakKeyDictionary()
        """Each optimizer's state after one step. Later runs start from that, so that none pays for setting it up."""
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            seen = set[Optimizer]()

            def meet(optimizer: Optimizer, *_: Any) -> None:
                if optimizer not in seen:
                    seen.add(optimizer)
                    self._borrow(optimizer, undo)

            for tensor in self._tensors:
                undo.callback(_restoring(tensor))
                tensor.grad = None
            for optimizer in list(self._warm):
                meet(optimizer)
            undo.enter_context(register_optimizer_step_pre_hook(meet))
            yield

    def _borrow(self, optimizer: Optimizer, undo: contextlib.ExitStack) -> None:
        if optimizer not in self._warm:
            found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
            self._schedulers.update(each for each in found if getattr(each, "optimizer", None) is optimizer)
        for weight in (p for group in optimizer.param_groups for p in group["params"] if p not in self._tensors):
            self._tensors[weight] = None
            weight.grad, gradient = None, weight.grad
            undo.callback(_restoring(weight))
            weight.grad = gradient
        for scheduler in (each for each in self._schedulers if each.optimizer is optimizer):
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
        for group in optimizer.param_groups:
            undo.callback(group.update, {name: copy.copy(value) for name, value in group.items() if name != "params"})
        own, start = optimizer.state, self._warm.get(optimizer, optimizer.state)
        optimizer.state = defaultdict(dict, {weight: copy.deepcopy(state) for weight, state in start.items()})
        undo.callback(setattr, optimizer, "state", own)
        undo.callback(self._warm.setdefault, optimizer, optimizer.state)


def _restoring(tensor: Tensor) -> Callable[[], None]:
    value, gradient = tensor.detach().clone(), tensor.grad

    def restore() -> None:
        tensor.grad = gradient
        if not torch.equal(tensor, value):  # A needless write would make frozen weights be prepared again.
            tensor.detach().copy_(value)

    return restore


@contextlib.contextmanager
def first_gradients(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collects each parameter's gradient as it arrives, since a step may clear it."""
    found: dict[str, Tensor] = {}

    def keeping(name: str) -> Callable[[Tensor], None]:
        def keep(weight: Tensor) -> None:
            if weight.grad is not None and name not in found:
                found[name] = weight.grad.detach().to_dense().clone()

        return keep

    with contextlib.ExitStack() as hooks:
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(keeping(f"the gradient of {name}")))
        yield found


def with_fixed_masks() -> contextlib.AbstractContextManager[None]:
    """Gives eager's dropout the masks that kernels have under `FixedKeys`."""
    return with_masks(lambda _, x, p: keep_mask(x.new_zeros(1, 2, dtype=torch.int32), 0, x.shape, p))


class FixedKeys(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_keys = func is torch.ops.aten.randint.low and args[:2] == KEY_RANGE
        return torch.zeros(args[2], **kwargs) if is_keys else func(*args, **(kwargs or {}))

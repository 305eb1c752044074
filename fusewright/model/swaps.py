"""Puts kernels in the place of layers' forward passes. Each exported folder has a copy, so it imports only torch."""

import copy
import functools
import itertools
import os
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Counts(NamedTuple):
    hits: int
    """Calls that a kernel served."""
    fallbacks: int
    """Calls that ran the layer's own code."""


class Kernel:
    """One kernel.py, as a function of a layer's arguments and then its weights."""

    def __init__(self, code: types.ModuleType, weights: tuple[str, ...]) -> None:
        self.code, self.weights = code, weights
        # What the kernel declines goes to the layer's own code, and not to the reference in kernel.py.
        vars(code)["_fall_back"] = lambda *_: None
        declining = type("Declining", (code.Model,), {"forward": lambda *_: None})
        self.kind = type("ModelNew", (code.ModelNew, declining), {})
        self.operator = self._operator()

    def holder(self) -> Any:
        """Makes a kernel instance without weights, which caches what it derives from those that it is lent."""
        with torch.device("meta"):
            return self.kind().eval()

    def run(self, holder: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        split = len(tensors) - len(self.weights)
        vars(holder).update(zip(self.weights, tensors[split:], strict=True))
        outputs: Sequence[Tensor] | None = holder.forward(*[t.contiguous() for t in tensors[:split]])
        return outputs

    def reference(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        split = len(tensors) - len(self.weights)
        weights = types.SimpleNamespace(**dict(zip(self.weights, tensors[split:], strict=True)))
        return list(self.code.Model.forward(weights, *[t.contiguous() for t in tensors[:split]]))

    def _operator(self) -> Any:
        def run(tensors: list[Tensor], slot: int = 0) -> list[Tensor]:
            own = _slots.get(slot)
            with torch.no_grad():
                outputs = self.run(own.holder if own else self.holder(), tensors)
                if own:
                    own.hits += outputs is not None
                    own.declined += outputs is None
                return _apart(self.reference(tensors) if outputs is None else outputs)

        def shapes(tensors: list[Tensor], slot: int = 0) -> list[Tensor]:
            return [output.new_empty(output.shape) for output in self.reference(tensors)]

        def remember(ctx: Any, inputs: tuple[list[Tensor], int], output: list[Tensor]) -> None:
            ctx.save_for_backward(*inputs[0])

        def backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
            """Computes the gradients by running the reference again."""
            is_nested, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[0]
            with torch.enable_grad():
                tensors = [t.view_as(t) for t in ctx.saved_tensors]
                pairs = [pair for pair in zip(self.reference(tensors), grads, strict=True) if pair[0].requires_grad]
                outputs, seeds = zip(*pairs, strict=True)
                sources = list(itertools.compress(tensors, wanted))
                found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=is_nested, allow_unused=True))
            return [next(found) if want else None for want in wanted], *[None] * (len(ctx.needs_input_grad) - 1)

        name = f"fusewright::{self.code.__name__.removeprefix('fusewright_')}_{__name__[-6:]}"
        operator = torch.library.custom_op(name, run, mutates_args=())
        operator.register_fake(shapes)
        operator.register_autograd(backward, setup_context=remember)
        return getattr(torch.ops.fusewright, name.partition("::")[2]).default


_kernel = functools.cache(Kernel)


def _apart(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Makes the outputs contiguous and unaliased, as a custom operator's must be."""
    return [t.clone(memory_format=torch.contiguous_format) if k else t.contiguous() for k, t in enumerate(outputs)]


class Slot:
    """One kernel at one layer."""

    def __init__(self, binding: Any, kernel: Kernel) -> None:
        self.binding, self.kernel, self.operator = binding, kernel, kernel.operator
        self.holder, self.number = kernel.holder(), next(_numbers)
        self.hits = self.declined = 0
        self.is_checked = self.is_wrong = False
        _slots[self.number] = self


class Swap:
    """Replaces a layer's `forward` attribute. The layer's class, parameters and hooks are untouched."""

    is_transparent = True
    """This tells the guards of a kernel for an enclosing layer that the replacement changes no result."""
    is_on_trial = False
    """Fallbacks are expected while the kernels are being chosen, whatever FUSEWRIGHT_STRICT says."""

    def __init__(self, layer: nn.Module, slots: Sequence[Slot]) -> None:
        self.layer, self.slots, self.fallbacks = layer, list(slots), 0
        self.__wrapped__ = types.MethodType(type(layer).forward, layer)
        self.__name__ = "forward"
        with torch.inference_mode(False):
            self.compiled_fallbacks = torch.zeros((), dtype=torch.int64, device="cpu")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling, needs_gradients = torch.compiler.is_compiling(), False
        if torch.compiler.is_exporting():  # An exported program must run without this folder.
            return self.__wrapped__(*args, **kwargs)
        for slot in self.slots:
            tensors = self._tensors_for(slot, args, kwargs)
            if tensors is None or torch.is_autocast_enabled(slot.binding.device):
                continue
            if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
                needs_gradients = True
            elif is_compiling:
                return slot.binding.gives(slot.operator(tensors, slot.number))
            elif (outputs := slot.kernel.run(slot.holder, tensors)) is not None:
                if not slot.is_checked:
                    return self._checked(slot, slot.binding.gives(outputs), self.__wrapped__(*args, **kwargs))
                slot.hits += 1
                return slot.binding.gives(outputs)
        if is_compiling:
            self.compiled_fallbacks.add_(1)
        else:
            self._fall_back(needs_gradients)
        return self.__wrapped__(*args, **kwargs)

    def _tensors_for(self, slot: Slot, args: Any, kwargs: Any) -> Any:
        """Returns the kernel's tensors, or None if the slot's kernel does not serve this call."""
        try:
            tensors = None if slot.is_wrong else slot.binding.takes(self.layer, args, kwargs)
            if tensors is None or slot.binding.is_unchanged(self.layer):
                return tensors
        except (AttributeError, LookupError, TypeError, ValueError):  # The layer is no longer built as it was.
            pass
        if not (torch.compiler.is_compiling() or self.is_on_trial or self.layer.training):
            said = f"{type(self.layer).__name__}'s code or settings have changed since {slot.binding.name} was made"
            warnings.warn(f"{said}, so its own code is running", RuntimeWarning, stacklevel=1)
        return None

    def _fall_back(self, needs_gradients: bool) -> None:
        cause = "needs gradients (try torch.no_grad())" if needs_gradients else "is not one that a kernel was made for"
        if os.environ.get("FUSEWRIGHT_STRICT") == "1" and not self.is_on_trial:
            name = type(self.layer).__name__
            raise RuntimeError(f"this call of {name} {cause}, and falling back is off (FUSEWRIGHT_STRICT)")
        self.fallbacks += 1
        if needs_gradients:
            warnings.warn(f"this call {cause}, so the model's own code is running", RuntimeWarning, stacklevel=1)

    def _checked(self, slot: Slot, ours: Any, theirs: Any) -> Any:
        """Compares a kernel's first result with the layer's own, in case the layer's code has changed since."""
        pairs = list(itertools.zip_longest(*map(torch.utils._pytree.tree_leaves, (ours, theirs))))
        if all(bool(b.isfinite().all()) for _, b in pairs if isinstance(b, Tensor)):
            slot.is_checked, slot.is_wrong = True, not all(is_close(a, b) for a, b in pairs)
        elif all(is_close(a, b) for a, b in pairs):  # Otherwise nothing is known yet: a NaN may spread differently.
            slot.is_checked = True
        if slot.is_checked and not slot.is_wrong:
            slot.hits += 1
            return ours
        if slot.is_wrong:
            said = f"the kernel {slot.binding.name} disagrees with {type(self.layer).__name__}.forward"
            warnings.warn(f"{said}, and is switched off there; has that code changed?", RuntimeWarning, stacklevel=1)
        self._fall_back(False)
        return theirs

    def counts(self) -> tuple[dict[str, int], int]:
        fallbacks = self.fallbacks + int(self.compiled_fallbacks) + sum(slot.declined for slot in self.slots)
        return {slot.binding.name: slot.hits for slot in self.slots}, fallbacks

    def __deepcopy__(self, memo: dict[int, Any]) -> "Swap":
        return Swap(copy.deepcopy(self.layer, memo), [Slot(slot.binding, slot.kernel) for slot in self.slots])

    def __reduce__(self) -> tuple[Any, ...]:
        warnings.warn("a pickled model has no kernels; call apply() on it after loading", RuntimeWarning, stacklevel=1)
        return getattr, (self.layer, "forward")


def is_close(ours: Any, theirs: Any) -> bool:
    """Compares loosely, to detect different mathematics. Rounding was judged when the kernel was made."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not theirs.is_floating_point():
        return float((ours != theirs).sum()) <= 0.01 * theirs.numel()  # Ties may break either way.
    finite = theirs.isfinite()
    error = torch.where(finite, ours.double() - theirs, 0).norm()
    slack = 5e-3 if theirs.is_cuda else 1e-3  # cuDNN uses TF32.
    if theirs.element_size() < 4:
        slack = 5e-2
    size = torch.where(finite, theirs.double(), 0).norm()
    return torch.equal(ours.isfinite(), finite) and bool(error <= slack * size)


class Kit:
    """The kernels of one folder."""

    def __init__(self, parts: Sequence[tuple[Any, types.ModuleType]]) -> None:
        self.kernels = {binding: _kernel(code, binding.weights) for binding, code in parts}
        self.operators = {binding.name: kernel.operator for binding, kernel in self.kernels.items()}

    def apply(self, model: nn.Module) -> nn.Module:
        """Swap the kernels in, in place. If `model` is not the one they were made for, nothing is changed."""
        places = [(binding, _layer_for(binding, site, model)) for binding in self.kernels for site in binding.sites]
        for binding, layer in places:
            slots = swap.slots if (swap := swap_of(layer)) else []
            if not any(slot.binding is binding for slot in slots):
                _set_slots(layer, [*slots, Slot(binding, self.kernels[binding])])
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Take this folder's kernels out, in place."""
        for layer in unwrapped(model).modules():
            if swap := swap_of(layer):
                _set_slots(layer, [slot for slot in swap.slots if slot.binding not in self.kernels])
        return model


def counts(model: nn.Module) -> dict[str, Counts]:
    """Return the hits and fallbacks of each layer that has a kernel, by its name, since the kernel was applied."""
    found = {name: swap.counts() for name, layer in unwrapped(model).named_modules() if (swap := swap_of(layer))}
    return {name: Counts(sum(hits.values()), fallbacks) for name, (hits, fallbacks) in found.items()}


def refresh(model: nn.Module) -> None:
    """Forget what the kernels derived from frozen weights. Only an edit through `.data` needs this."""
    for layer in unwrapped(model).modules():
        for slot in swap.slots if (swap := swap_of(layer)) else ():
            slot.holder = slot.kernel.holder()


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else compiled


def swap_of(layer: nn.Module) -> Any:
    """Returns the layer's `Swap`, or None. It goes by the class's name, since each exported folder has its own."""
    forward = vars(layer).get("forward")
    return forward if type(forward).__name__ == "Swap" and hasattr(forward, "slots") else None


def _set_slots(layer: nn.Module, slots: list[Slot]) -> None:
    if not slots:
        del vars(layer)["forward"]
    elif swap := swap_of(layer):
        swap.slots = slots
    else:
        vars(layer)["forward"] = Swap(layer, slots)


def is_patched(layer: nn.Module) -> bool:
    """Whether someone else has replaced `forward`. An unpickled model has its class's own method there."""
    forward = vars(layer).get("forward")
    is_own = getattr(forward, "__func__", None) is type(layer).forward and getattr(forward, "__self__", None) is layer
    return forward is not None and not is_own and not swap_of(layer)


def _layer_for(binding: Any, site: str, model: nn.Module) -> nn.Module:
    root, place = unwrapped(model), repr(site) if site else "the top"
    try:
        layer = root.get_submodule(site)
    except AttributeError:
        raise ValueError(f"these kernels are for another model: {type(root).__name__} has no layer {place}") from None
    if (found := type(layer).__name__) != binding.kind:
        raise ValueError(f"these kernels are for another model: it has a {binding.kind} at {place}, not a {found}")
    if is_patched(layer):
        raise ValueError(f"the forward of the {found} at {place} has been replaced, and a kernel would bypass that")
    return layer

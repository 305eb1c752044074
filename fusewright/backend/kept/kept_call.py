"""Runs a kept kernel at one place in a graph. Exported folders copy this, so it needs only torch."""

import contextlib
import functools
import hashlib
import linecache
import os
import random
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_Slot = tuple[dict[str, Any], str]
_KEY = torch._C.DispatchKey


class KeptCall:
    """A kernel.py, and the binding that says how the graph's tensors are its arguments and weights.

    Its first call is compared with the graph's own operators. Those also serve any call that the kernel does not.
    """

    def __init__(self, name: str, source: str, binding: str, file: str = "") -> None:
        self.name, self.source, self.binding_source, self.file = name, source, binding, file
        self.binding = run_source(binding)
        self.fault, self.hits, self.fallbacks, self.is_checked = "", 0, 0, False
        self.instance: Any = None
        self._slots: list[list[_Slot]] = []
        self._frozen: list[tuple[weakref.ref[Any], tuple[int, int]]] = []
        self._lock, self._has_warned = threading.RLock(), False

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For a kernel that trains, the last result is a token. What the backward pass needs lives as long as it."""
        if not self.binding.TRAINED:
            with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
                return [output.contiguous() for output in self._results(tensors)]
        with _recording():
            recorded = (leaves := self._leaves(tensors)), self._results(leaves)
        token = tensors[0].new_zeros(1, dtype=torch.int64)
        vars(token.untyped_storage())["recorded"] = recorded
        return [*(output.detach().contiguous() for output in recorded[1]), token]

    def backward(self, given: Sequence[Tensor]) -> list[Tensor]:
        """Takes the inputs and results of `forward`, and the float results' gradients. Returns the trained inputs'."""
        count = self.binding.INPUTS
        tensors, token = given[:count], given[count + self.binding.OUTPUTS]
        with _recording():
            # There is no record after `retain_graph`, or if a hook has moved what was saved.
            leaves, outputs = vars(token.untyped_storage()).pop("recorded", None) or (self._leaves(tensors), None)
            outputs = outputs or self._results(leaves)
        gradients = self._gradients(leaves, outputs, given[count + self.binding.OUTPUTS + 1 :])
        taken = {tensor.untyped_storage()._cdata for tensor in given}
        return [_own(gradient.contiguous(), taken) for gradient in gradients]

    def switch_off(self, fault: str) -> None:
        self.fault, self.instance = fault, None
        message = f"Fusewright: {self.binding.LABEL} is switched off, because {fault}"
        if os.environ.get("FUSEWRIGHT_STRICT") == "1":
            raise RuntimeError(f"{message}; and falling back is off (FUSEWRIGHT_STRICT)")
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def decline(self, shapes: Sequence[Sequence[int]]) -> None:
        """Counts a call that the kernel does not serve, and warns of the first that is at other sizes."""
        self.fallbacks += 1
        if not (self.fault or self._has_warned):
            self._has_warned = True
            given, sizes = ", ".join(str(list(shape)) for shape in shapes[:3]), self.binding.SIZES
            message = f"Fusewright: {self.binding.LABEL} is not used at the sizes {given}; it was verified for {sizes}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shapes = [tensor.shape for tensor in tensors]
        with self._lock:
            if not self.fault and self.binding.serves(shapes):
                if not self.is_checked:
                    self._check(tensors)
                if not self.fault:
                    self.hits += 1
                    return self._kernel(tensors)
            self.decline(shapes)
        return list(self.binding.reference(tensors))

    def _check(self, tensors: Sequence[Tensor]) -> None:
        wanted = self._trial(self.binding.reference, tensors)  # If this raises, the error is PyTorch's own.
        try:
            found = self._trial(self._kernel, tensors)
        except Exception as error:  # noqa: BLE001  Such as that there is no compiler.
            self.switch_off(f"it fails here: {type(error).__name__}: {error}")
            return
        if len(found) == len(wanted) and all(map(is_close, found, wanted)):
            self.is_checked = True
        else:
            self.switch_off("its first call disagreed with PyTorch")

    def _trial(self, forward: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns a call's results, and then all its gradients as one tensor."""
        if not self.binding.TRAINED:
            return list(forward(tensors))
        outputs = list(forward(leaves := self._leaves(tensors)))
        floats = (output for output in outputs if output.is_floating_point())
        upstream = [torch.arange(t.numel(), device=t.device).view(t.shape).cos().to(t.dtype) for t in floats]
        return [*outputs, torch.cat([each.flatten() for each in self._gradients(leaves, outputs, upstream)])]

    def _leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().requires_grad_(k in self.binding.VERIFIED) for k, tensor in enumerate(tensors)]

    def _gradients(self, leaves: list[Tensor], outputs: list[Tensor], upstream: Sequence[Tensor]) -> Sequence[Tensor]:
        floats = (output for output in outputs if output.is_floating_point())
        pairs = [(root, each.contiguous()) for root, each in zip(floats, upstream, strict=True) if root.requires_grad]
        roots, seeds, wanted = [p[0] for p in pairs], [p[1] for p in pairs], [leaves[k] for k in self.binding.TRAINED]
        with _recording():
            return torch.autograd.grad(roots, wanted, seeds, allow_unused=True, materialize_grads=True)

    def _kernel(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Lends the weights to the kernel for one call, so that it follows them and keeps none alive."""
        tensors = self.binding.laid_out(tensors)
        weights = [tensors[k] for k in self.binding.WEIGHTS]
        promised = [tensors[k] for k in self.binding.FROZEN]
        is_new = self.instance is None or (promised and not self._still_frozen(promised))
        if is_new:
            self._build(tensors[0].device)
        try:
            self._lend(weights)
            if is_new and promised:  # The gates load a kernel's weights, which is when it may pack them.
                with torch.inference_mode(False):
                    self.instance.load_state_dict(self.instance.state_dict(), assign=True)
                self._lend(weights)
                self._frozen = [(weakref.ref(each.untyped_storage()), _stamp(each)) for each in promised]
            results = _tensors_in(self.binding.call(self.instance, tensors))
        finally:
            self._lend([None] * len(weights))
        return [results[k] for k in self.binding.RESULTS]

    def _still_frozen(self, weights: Sequence[Tensor]) -> bool:
        pairs = zip(self._frozen, weights, strict=False)
        return all(memory() is each.untyped_storage() and stamp == _stamp(each) for (memory, stamp), each in pairs)

    def _lend(self, weights: Sequence[Tensor | None]) -> None:
        for slots, weight in zip(self._slots, weights, strict=True):
            for table, name in slots:
                table[name] = weight

    def _build(self, device: torch.device) -> None:
        gpus, state = [device.index] if device.type == "cuda" else [], random.getstate()
        try:
            with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.no_grad(), device:
                instance = self.binding.build(_run_once(self.source, self.file)).to(device)
        finally:
            random.setstate(state)
        self._slots = [_slots_of(instance, weight) for weight in self.binding.weights(instance)]
        self.instance = instance


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in _tensors_in(item)]


def _slots_of(model: nn.Module, weight: Tensor) -> list[_Slot]:
    """Returns every place in which the model holds the tensor. A tied weight has several."""
    tables: Any = (table for layer in model.modules() for table in (layer._parameters, layer._buffers, vars(layer)))
    if not (slots := [(table, name) for table in tables for name, held in table.items() if held is weight]):
        raise LookupError("it reads a tensor that is no parameter, buffer or attribute of a layer")
    return slots


def _stamp(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _own(tensor: Tensor, taken: set[int]) -> Tensor:
    """A compiled graph may overwrite a result, so none may share its memory."""
    tensor = tensor.clone() if tensor.untyped_storage()._cdata in taken else tensor
    taken.add(tensor.untyped_storage()._cdata)
    return tensor


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Turns autograd on inside an operator, hidden from any checkpoint around the call."""
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(_KEY.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(_KEY.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def run_source(source: str, file: str = "") -> types.ModuleType:
    """Runs generated code as a new module, which builds its kernels or finds them in the cache."""
    module = types.ModuleType("fusewright_graph")
    if file:  # A packed module's libraries are beside it.
        module.__file__ = file
    name = f"fusewright-graph-{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads its source.
    exec(compile(source, name, "exec", dont_inherit=True), vars(module))
    for error in getattr(module, "_build_failures", ()):  # The caller has its own fallback, and must know.
        raise error
    return module


_run_once = functools.lru_cache(64)(run_source)


def is_close(ours: Any, theirs: Any, least_slack: float = 0) -> bool:
    """Compares loosely, to detect different mathematics. Rounding was judged when the graph was compiled."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.is_complex():
        return is_close(torch.view_as_real(ours.resolve_conj()), torch.view_as_real(theirs.resolve_conj()))
    if not theirs.is_floating_point():
        return float((ours != theirs).sum()) <= 0.01 * theirs.numel()  # Ties may break either way.
    slack = 5e-3 if theirs.is_cuda else 1e-3  # cuDNN uses TF32.
    if theirs.element_size() < 4 or torch.is_autocast_enabled(theirs.device.type):
        slack = 5e-2
    ours, theirs = ours.detach().double(), theirs.detach().double()
    finite = theirs.isfinite()
    error, size = torch.where(finite, ours - theirs, 0).norm(), torch.where(finite, theirs, 0).norm()
    return torch.equal(ours.isfinite(), finite) and bool(error <= max(slack, least_slack) * size)

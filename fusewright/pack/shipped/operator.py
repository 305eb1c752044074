"""A kernel as a `torch.library` operator, with a fake implementation and a backward pass.

It uses `torch.library.Library`, since `custom_op` imports Dynamo, which takes a second and needs a writable folder.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gpu_runner.service.packing.forms import flatten, follow, leaves_of, unflatten

Values = dict[str, Any]
Way = Callable[[Any], Callable[..., Any]]
_TABLES = ("_parameters", "_buffers", "_modules")


class Operator:
    """Its arguments are the kernel's, and then the module's tensors. The module's settings are the template's."""

    def __init__(
        self, namespace: str, name: str, about: dict[str, Any], make: Callable[[], Any], kernel: Way, reference: Way
    ) -> None:
        """`make` gives the template. `kernel` and `reference` each give a module's forward of that kind."""
        self.about, self.names, self._make = about, list(about["arguments"]), make
        self.kernel, self.reference = kernel, reference
        self.count = len(about["calls"][0]["returned"])
        self.declared = [] if about["trains"] else about["updated"]
        """What the operator updates in place."""
        self.handed_back = about["updated"] if about["trains"] else []
        """PyTorch gives no backward to an operator that updates its arguments, so this one returns their new values."""
        self._own = {*about["state"], about["seed"]}
        self._calls: list[tuple[set[str], list[tuple[str, Any]], dict[str, Any]]] = []
        """Each example call, after the arguments and the flags by which it is known."""
        for call in about["calls"]:
            leaves = [leaf for form in call["given"] for leaf in leaves_of(form)]
            self._calls.append(({leaf[1] for leaf in leaves}, [(f[1], f[2]) for f in leaves if len(f) == 3], call))
        self._template: Any = None
        self._instance = functools.lru_cache(256)(lambda *_: _copy_of(self.template()))
        while hasattr(getattr(torch.ops, namespace), name):  # Another release of the package is loaded.
            namespace += "_"
        self._library = torch.library.Library(namespace, "FRAGMENT")
        results = ", ".join(["Tensor"] * (self.count + len(self.handed_back)))
        self.op = self._define(name, f"({self._schema()}) -> ({results})", self._forward, self._fake)
        if not self.declared and results:
            schema = f"(Tensor?[] _upstream, bool[] _needs, {self._schema()}) -> Tensor[]"
            self._backward_op = self._define(f"{name}_backward", schema, self._gradients, self._fake_gradients)
            torch.library.register_autograd(self.op, self._backward, setup_context=self._save, lib=self._library)

    def _schema(self) -> str:
        parts = []
        for name, kind in self.about["arguments"].items():
            if name in self.declared:
                kind = kind.replace("Tensor", f"Tensor(a{self.declared.index(name)}!)")
            default = f"={self.about['defaults'][name]}" if name in self.about["defaults"] else ""
            parts.append(f"{kind} {name}{default}")
        return ", ".join(parts)

    def _define(self, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        self._library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self._library.impl(name, real, "CompositeExplicitAutograd")
        op = getattr(getattr(torch.ops, self._library.ns), name).default
        torch.library.register_fake(op, fake, lib=self._library)
        return op

    def template(self) -> Any:
        """Returns the module without its tensors. Making it leaves the random generator and any tracer alone."""
        if self._template is None:
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.random.fork_rng([]):
                made = _copy_of(self._make())
            self._hold(made, {})
            self._template = made
        return self._template

    def refresh(self) -> None:
        """Forgets what was derived from frozen weights."""
        self._instance.cache_clear()

    def _hold(self, module: Any, values: Values) -> None:
        for name, (*path, last) in self.about["state"].items():
            layer = follow(module, path)
            table = next((t for t in (layer._parameters, layer._buffers) if last in t), vars(layer))
            table[last] = values.get(name)

    def _values(self, args: Sequence[Any]) -> Values:
        """The dispatcher leaves out the last arguments when they equal their defaults."""
        return {**self.about["defaults"], **dict(zip(self.names, args, strict=False))}

    def _call_for(self, values: Values) -> dict[str, Any]:
        given = {name for name, value in values.items() if value is not None} - self._own
        for names, flags, call in self._calls:
            if given == names and all(values[name] == flag for name, flag in flags):
                return call
        raise ValueError(f"{self.op} was not made for these flags, or for this set of arguments: {sorted(given)}")

    def _run(self, way: Way, module: Any, values: Values) -> list[Tensor]:
        """Calls the module's forward with these arguments and tensors, and returns the operator's results."""
        call = self._call_for(values)
        values = values | {name: values[name].clone() for name in self.handed_back if values[name] is not None}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        kept = [name for name, t in tensors.items() if name not in self.about["updated"] and not t.is_inference()]
        versions = [tensors[name]._version for name in kept]
        given = dict(zip(self.about["parameters"], (unflatten(f, values, {}) for f in call["given"]), strict=True))
        args = [given.pop(name) for name in self.about["positional"]]
        self._hold(module, values)
        try:
            results: Values = {}
            flatten(way(module)(*args, **given), "result", results)
        finally:
            self._hold(module, {})
        for name, version in zip(kept, versions, strict=True):
            if tensors[name]._version != version and not any(_shares(tensors[name], values[n]) for n in self.declared):
                raise RuntimeError(f"{self.op} updated {name}, which its example calls did not; call the module itself")
        outputs: list[Tensor] = []
        for result in (results[name] for name in call["returned"]):
            # An operator's results have memory of their own, in the layout that the fake implementation gives.
            is_shared = any(_shares(result, other) for other in (*tensors.values(), *outputs))
            is_dense = result.is_contiguous() or torch.empty_like(result, device="meta").stride() == result.stride()
            outputs.append(result.clone() if is_shared or result.storage_offset() or not is_dense else result)
        return [*outputs, *(torch.empty(0) if values[name] is None else values[name] for name in self.handed_back)]

    def _kernel_for(self, values: Values) -> Any:
        """A kernel keeps what it derives from frozen weights with its instance, so each set of weights has one."""
        places = [values[name].data_ptr() for name in self.about["state"]] if self.about["freezes"] else []
        return self._instance(threading.get_ident(), *places)

    @contextlib.contextmanager
    def _seeded(self, values: Values) -> Iterator[None]:
        """A seed that is an argument makes the operator pure, so that the backward pass can draw the same numbers."""
        if not self.about["seed"]:
            yield
            return
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[torch.cuda.current_device()]] if self.about["on_gpu"] else []
        states, seed = [generator.get_state() for generator in generators], int(values[self.about["seed"]])
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _forward(self, *args: Any) -> Any:
        values = self._values(args)
        with torch.no_grad(), self._seeded(values):
            outputs = self._run(self.kernel, self._kernel_for(values), values)
        if self.declared:
            torch.autograd.graph.increment_version([values[name] for name in self.declared if values[name] is not None])
        return _as_returned(outputs)

    def _fake(self, *args: Any) -> Any:
        """Runs the reference on the fake tensors. The constants of its module are real ones."""
        values = self._values(args)
        mode = next(value.fake_mode for value in values.values() if hasattr(value, "fake_mode"))
        values |= {name: torch.empty_like(values[name]) for name in self.declared if values[name] is not None}
        allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
        try:
            with torch.no_grad():
                outputs = self._run(self.reference, _copy_of(self.template()), values)
                return _as_returned([torch.empty_like(output) for output in outputs])
        finally:
            mode.allow_non_fake_inputs = allowed

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = self._values(inputs)
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        ctx.names, ctx.others = list(tensors), {name: value for name, value in values.items() if name not in tensors}
        ctx.save_for_backward(*(t.clone() if name in self.handed_back else t for name, t in tensors.items()))
        ctx.set_materialize_grads(False)
        constant = [k for k, name in enumerate(self.handed_back, self.count) if name in self.about["state"]]
        ctx.mark_non_differentiable(*(output[k] if isinstance(output, tuple) else output for k in constant))

    def _backward(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.op} has no second derivative, so create_graph=True is refused")
        values = ctx.others | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        needs = list(ctx.needs_input_grad)
        gradients = iter(self._backward_op(list(upstream), needs, *(values[name] for name in self.names)))
        return tuple(next(gradients) if need else None for need in needs)

    def _gradients(self, upstream: list[Tensor | None], needs: list[bool], *args: Any) -> list[Tensor]:
        """Runs the kernel's forward pass again for what it saves, and then its backward pass."""
        values = {name: v.detach() if isinstance(v, Tensor) else v for name, v in self._values(args).items()}
        with _autograd_restored(), self._seeded(values):
            wanted = [values[name].requires_grad_() for name, need in zip(self.names, needs, strict=False) if need]
            outputs = self._run(self.kernel, self._kernel_for(values), values)
            pairs = [(o, g) for o, g in zip(outputs, upstream, strict=True) if g is not None and o.requires_grad]
            found: Sequence[Tensor | None] = [None] * len(wanted)
            if pairs:
                found = torch.autograd.grad([o for o, _ in pairs], wanted, [g for _, g in pairs], allow_unused=True)
        gradients: list[Tensor] = []
        for tensor, gradient in zip(wanted, found, strict=True):
            own = torch.empty_like(tensor.detach())
            if gradient is None:
                gradient = own.zero_()
            elif any(_shares(gradient, other) for other in (*upstream, *values.values(), *gradients)):
                gradient = own.copy_(gradient)
            is_laid_out = gradient.stride() == own.stride() and not gradient.storage_offset()
            gradients.append(gradient if is_laid_out else own.copy_(gradient))
        return gradients

    def _fake_gradients(self, upstream: list[Tensor | None], needs: list[bool], *args: Any) -> list[Tensor]:
        return [torch.empty_like(arg) for arg, need in zip(args, needs, strict=False) if need]


def _as_returned(outputs: list[Tensor]) -> Any:
    if not outputs:
        return None
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _shares(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def _copy_of(module: Any) -> Any:
    """Copies a module's layers and their tables. The tensors and the settings are shared."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).update({name: dict(vars(module)[name]) for name in _TABLES})
    copy._modules.update({name: _copy_of(layer) for name, layer in module._modules.items() if layer is not None})
    return copy


@contextlib.contextmanager
def _autograd_restored() -> Iterator[None]:
    """The dispatcher turns autograd off inside an operator."""
    keys, allow = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with allow(keys.AutogradFunctionality, False), allow(keys.ADInplaceOrView, False), torch.enable_grad():
        yield

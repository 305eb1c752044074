"""A layer for `kernels.kernelize`, under the name of each module's kernel in this package.

`kernelize` takes only a layer's `forward`, and binds it to your own module. So the kernel reads that module's weights
and settings, its guards check them, and your module's own `forward` serves any call that they refuse.
"""

import functools
import importlib
import inspect
import operator
from typing import Any

import torch


class _Held:
    """Keeps a module's drop-in, since what a kernel derives from frozen weights lasts only as long as that. A copy or a
    pickle of the module gets None."""

    def __init__(self, drop_in: Any) -> None:
        self.drop_in = drop_in

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([None], 0)


def __getattr__(name: str) -> type[torch.nn.Module]:
    package = importlib.import_module(str(__package__))
    entry = importlib.import_module(f".{name}", __package__) if name in package.__all__ else None
    if not entry or entry.ABOUT["kind"] != "module":
        raise AttributeError(f"this package has no module's kernel called {name!r}; it has {package.__all__}")
    globals()[name] = layer = _layer(name, entry)
    return layer


def _layer(name: str, entry: Any) -> type[torch.nn.Module]:
    kernel, key = entry.kernel, f"_drop_in_for_{entry.__name__}"
    if not entry.ABOUT["is_live"] and hasattr(kernel, "_Written") and "__init__" in vars(kernel._Written):
        raise RuntimeError(f"{name} has a constructor of its own, which kernelize cannot run; use {name}.ModelNew")

    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        held = vars(self).get(key)
        if held is None or vars(held.drop_in) is not vars(self):
            held = vars(self)[key] = _Held(kernel.wrap(self) if entry.ABOUT["is_live"] else _as_kernel(kernel, self))
        return type(held.drop_in).forward(held.drop_in, *args, **kwargs)

    # `kernelize` compares the signature with the module's. The flag tells guards that the results are unchanged.
    vars(forward).update(__signature__=_signature(entry), is_transparent=True)
    members = {"forward": forward, "has_backward": entry.ABOUT["trains"], "can_torch_compile": False}
    return type(name, (torch.nn.Module,), members | {"__module__": __name__})


def _signature(entry: Any) -> inspect.Signature:
    about, parameter = entry.ABOUT, inspect.Parameter
    if not about["is_live"]:
        return inspect.signature(entry.kernel.Model.forward)
    if "parameters" not in about:
        return inspect.signature(entry.kernel.ModelNew.forward)
    positional = {"self", *about["positional"]}
    return inspect.Signature(
        [
            parameter(name, parameter.POSITIONAL_OR_KEYWORD if name in positional else parameter.KEYWORD_ONLY)
            for name in ("self", *about["parameters"])
        ]
    )


def _as_kernel(kernel: Any, module: Any) -> Any:
    """Returns a `ModelNew` that shares the module's attributes."""
    base: Any = module.__class__
    drop_in: Any = object.__new__(_drop_in_class(kernel, base))
    object.__setattr__(drop_in, "__dict__", vars(module))
    return drop_in


@functools.cache
def _drop_in_class(kernel: Any, own: type) -> type:
    """The module's class comes before the problem's, so that a fallback runs its `forward`. Its constructor is not the
    problem's, so there are no arguments to compare, and the guards on its attributes decide."""
    if issubclass(own, kernel.ModelNew):
        return own
    fallback = own if issubclass(own, kernel.Model) else type(own.__name__, (own, kernel.Model), {})
    bases = (kernel.ModelNew,) if own is kernel.Model else (kernel.ModelNew, fallback)
    return type(own.__name__, bases, {"_built_alike": True, "_other_arguments": {}})

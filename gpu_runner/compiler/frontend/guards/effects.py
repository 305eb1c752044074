"""Refuses a forward pass that has side effects, or that reads state which no guard could check."""

import os
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import attribute_path
from gpu_runner.compiler.frontend.guards.conditions import hooks_of
from gpu_runner.compiler.frontend.guards.dynamo import Trace

_ENVIRONMENT = {getattr(os.environ, name).__code__ for name in ("encodekey", "__iter__", "__len__")}


def refuse_hooks(model: nn.Module) -> None:
    """Refuses layers' hooks, but for those with which weight norm and pruning compute a weight. Export follows these,
    and the model's own hooks have been set aside."""
    for name, layer in model.named_modules():
        is_torchs = all(type(hook).__module__.startswith("torch.nn.utils") for hook in hooks_of(layer))
        if "forward" in vars(layer) or not is_torchs:
            raise NoKernelError(
                f"{attribute_path(name)} has a forward hook or a patched forward, "
                "which a kernel would not run; remove it"
            )


def refuse_environment(trace: Trace) -> None:
    """Refuses a read of `os.environ`, since Dynamo has no guard for a variable that is not set."""
    if _ENVIRONMENT & set(trace.codes):
        raise NoKernelError("forward reads os.environ, whose changes a kernel could not see; read it in __init__")


def refuse_changes(trace: Trace, call: Callable[[], Any]) -> None:
    """Refuses mutations, except of a buffer, which export follows, or of a library's state that it restores."""

    def is_followed(name: str) -> bool:
        changed = eval(name, trace.scope) if name.startswith("L['self']") else None
        return name.endswith("._buffers") or (isinstance(changed, nn.Module) and bool(hooks_of(changed)))

    changed = [name for name in trace.changed if not is_followed(name)]
    if changed and all(re.fullmatch(r"G\['\w+'\]\.[\w.]+|G\['_\w+'\]", name) for name in changed):
        before = {name: _contents(eval(name, trace.scope)) for name in changed}
        call()
        changed = [name for name in changed if not _is_restored(before[name], _contents(eval(name, trace.scope)))]
    if changed:
        shown = re.sub(r"[LG]\['(?:__import_)?(\w+)'\]|_modules\['(\w+)'\]", r"\1\2", changed[0]).replace("_dot_", ".")
        raise NoKernelError(f"forward changes {shown}, which a kernel cannot do; return the new value instead")


def _contents(value: Any) -> list[Any] | None:
    """Returns the object and what it holds, or None if that cannot be seen."""
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if isinstance(value, list):
        return [value, *value]
    return None if table is None else [value, *table, *table.values()]


def _is_restored(before: list[Any] | None, after: list[Any] | None) -> bool:
    return before is not None and after is not None and list(map(id, before)) == list(map(id, after))

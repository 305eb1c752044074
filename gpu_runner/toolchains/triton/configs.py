"""Names autotune configs, and says what is wrong when their trial runs are not undone."""

import ast
from collections.abc import Iterator
from typing import Any

_UNDOING = {"reset_to_zero", "restore_value", None}
"""Keywords that may undo a trial. None stands for `**options`."""


def config_label(tuner: Any, config: Any) -> str:
    """Returns the name by which the process that compiles a config tells the one that emulates it."""
    return f"{tuner.base_fn.__name__}: {config}"


def spoiled_by_tuning(kernel: str, deed: str, cure: str) -> str:
    return (
        f"{kernel} {deed}, and the autotuner's trial runs do so too, so on a GPU the first call with each key is "
        f"wrong. Give triton.autotune {cure}"
    )


def unreset_atomics(tree: ast.AST) -> Iterator[str]:
    """Reads from the source what the emulator sees happen, for a kernel that runs on a real GPU."""
    if any(isinstance(node, ast.keyword) and node.arg == "pre_hook" for node in ast.walk(tree)):  # A config's, maybe.
        return
    for kernel in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        tuners = [call for decorator in kernel.decorator_list for call in _calls(decorator, "autotune")]
        if tuners and _calls(kernel, "atomic_add") and _UNDOING.isdisjoint(k.arg for k in tuners[0].keywords):
            cure = "reset_to_zero for the argument that it adds to, or restore_value if that does not start at zero"
            yield spoiled_by_tuning(kernel.name, "adds with atomics", cure)


def _calls(tree: ast.AST, name: str) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name)]

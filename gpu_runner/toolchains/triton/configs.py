"""Names autotune configs."""

from typing import Any


def config_label(tuner: Any, config: Any) -> str:
    """Returns the name by which the process that compiles a config tells the one that emulates it."""
    return f"{tuner.base_fn.__name__}: {config}"

"""What `mode` and `options` of torch.compile mean to this back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agent_runtime.errors import InputError

_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"autotune": True, "cudagraphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    """The caller's promise that the weights will not change."""
    autotune: bool = False
    cudagraphs: bool = False
    triton: bool = False
    """Whether to write Triton even for tensors on the CPU, as only an emulator can run it."""

    @staticmethod
    def of(mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        """torch.compile takes `mode` or `options` but not both, so `options` can name the mode too."""
        given = dict(options or {})
        mode, freeze = given.pop("mode", mode or "default"), given.pop("freeze", False)
        if given:
            raise InputError(f"the fusewright back end takes the options 'freeze' and 'mode', not {min(given)!r}")
        if not isinstance(mode, str) or mode not in _MODES:
            raise InputError(f"the mode must be one of {', '.join(_MODES)}, not {mode!r}")
        if not isinstance(freeze, bool):
            raise InputError(f"the option 'freeze' must be True or False, not {freeze!r}")
        return Options(freeze=freeze, **_MODES[mode])

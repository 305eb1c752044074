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
    allow_model_code: bool = False
    """Whether kept kernels, which LLMs wrote, may run in the caller's process."""
    autotune: bool = False
    cudagraphs: bool = False
    triton: bool = False
    """Whether to write Triton even for tensors on the CPU, as only an emulator can run it."""

    @staticmethod
    def of(mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        """torch.compile takes `mode` or `options` but not both, so `options` can name the mode too."""
        given = dict(options or {})
        mode = given.pop("mode", mode or "default")
        switches = {name: given.pop(name, False) for name in ("freeze", "allow_model_code")}
        if given:
            known = "'allow_model_code', 'freeze' and 'mode'"
            raise InputError(f"the fusewright back end takes the options {known}, not {min(given)!r}")
        if not isinstance(mode, str) or mode not in _MODES:
            raise InputError(f"the mode must be one of {', '.join(_MODES)}, not {mode!r}")
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise InputError(f"the option {name!r} must be True or False, not {value!r}")
        return Options(**switches, **_MODES[mode])

"""Validates each reply from a kernel's process. A malformed reply is the kernel's fault, and not a gate's."""

from typing import Annotated, Any

from pydantic import AfterValidator, InstanceOf, StrictInt, StrictStr, TypeAdapter, ValidationError
from torch import Tensor

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.verdict import Resources, TimeShare


def _as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() != 2 or not len(tensor):
        raise ValueError("it has no row for each call")
    return tensor


_Rows = Annotated[InstanceOf[Tensor], AfterValidator(_as_rows)]


class _Call(Contract):
    form: StrictStr
    results: dict[StrictStr, InstanceOf[Tensor]]


class _WatchedCall(_Call):
    sharing: dict[StrictStr, list[StrictStr]]
    faults: list[StrictStr]
    renamed: tuple[StrictStr, ...] = ()
    generator: StrictInt | None = None


class _Calls(Contract):
    calls: StrictInt
    strays: list[tuple[StrictInt, StrictInt, _Call]]
    faults: list[StrictStr]


class _Scenario(Contract):
    results: dict[StrictStr, InstanceOf[Tensor]]
    faults: list[StrictStr]
    refusal: StrictStr = ""
    graphless: tuple[StrictStr, ...] = ()


class _Burst(Contract):
    calls_ms: list[float]
    harness_ms: float
    samples: list[_Rows]
    warming: list[_Rows]


class _Memory(Contract):
    peak_bytes: StrictInt | None
    saved_bytes: StrictInt | None


class _Emulation(Contract):
    launches: list[Resources]
    beyond: StrictStr | None
    blind_spots: list[StrictStr]
    causes: tuple[StrictStr, ...] = ()
    counts_processors: bool


_FORMS: dict[str, TypeAdapter[Any]] = {
    "run": TypeAdapter(_WatchedCall),
    "guarded": TypeAdapter(_WatchedCall),
    "scenario": TypeAdapter(_Scenario),
    "last_timed": TypeAdapter(_Call),
    "repeat": TypeAdapter(_Calls),
    "back_to_back": TypeAdapter(_Calls),
    "from_two_threads": TypeAdapter(_Calls),
    "use_threads": TypeAdapter(StrictInt),
    "burst": TypeAdapter(_Burst),
    "emulated": TypeAdapter(_Emulation),
    "operators": TypeAdapter(list[list[StrictStr]]),
    "side_effects": TypeAdapter(list[StrictStr]),
    "memory": TypeAdapter(_Memory),
    "breakdown": TypeAdapter(list[TimeShare]),
}


def malformation(method: str, reply: Any) -> str | None:
    """Returns what is wrong with this reply, if anything. Replies to methods that are not listed are never read."""
    try:
        if method in _FORMS:
            _FORMS[method].validate_python(reply)
    except ValidationError as error:
        return f"its process sent a malformed reply ({explain(error)[:200]})"
    return None

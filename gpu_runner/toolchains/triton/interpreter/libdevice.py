"""NumPy's versions of libdevice's functions, and of the PTX instructions that kernels commonly write out."""

import contextlib
import importlib
import inspect
import math
import re
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton.interpreter.floats import encoded
from gpu_runner.toolchains.triton.interpreter.lockstep import Array, aligned, as_tensor, tensor_of


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x.is_integer() else math.lgamma(x)


def _erfinv(x: float) -> float:
    if abs(x) < 1e-4:  # 1 + x would lose it.
        return math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    if abs(x) < 1:
        return statistics.NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2)
    return x * math.inf if abs(x) == 1 else math.nan


_ALIKE = """abs exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint fmod
hypot copysign isnan isinf signbit"""
_RENAMED = {"pow": "power", "nearbyint": "rint", "finitef": "isfinite", "isfinited": "isfinite", "sqrt_rn": "sqrt"}
_RENAMED |= {"add_rn": "add", "sub_rn": "subtract", "mul_rn": "multiply", "div_rn": "divide", "rcp_rn": "reciprocal"}
_RENAMED |= {f"fast_{name}f": name for name in ("exp", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "divide")}
_RENAMED |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _ALIKE.split()},
    **{name: getattr(np, theirs) for name, theirs in _RENAMED.items()},
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: 10**x),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    "fast_powf": np.power,
    "erf": _from_math(math.erf),
    "erfc": _from_math(math.erfc),
    "erfinv": _from_math(_erfinv),
    "lgamma": _from_math(_lgamma),
    "ldexp": lambda x, n: x * 2**n,
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
}
_LIBRARIES = ("libdevice", "cuda.libdevice", "hip.libdevice", "ascend.libdevice")
_INSTRUCTIONS = {"ex2": "exp2", "lg2": "log2", "rcp": "rcp_rn", **{n: n for n in "tanh sin cos sqrt rsqrt".split()}}  # noqa: SIM905
_RESULT_TYPES = {"bool": tl.int1, "int32": tl.int32, "int64": tl.int64}


def install(hardware: Hardware) -> None:
    for library in _LIBRARIES:
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"triton.language.extra.{library}")
            for name, member in list(vars(module).items()):
                if name in FUNCTIONS:
                    setattr(module, name, _elementwise(FUNCTIONS[name]))
                elif inspect.isfunction(member) and member.__module__ == module.__name__:
                    setattr(module, name, lambda *_, name=name, **__: hardware.give_up(f"libdevice.{name} is lacking"))


def instruction(text: str) -> Callable[..., Array]:
    """Returns the exact function that one approximate instruction stands for."""
    if not (found := re.fullmatch(r"[\s{]*(\w+)\.approx(\.ftz)?\.f32\s+\$0,\s*\$1;[\s}]*", text)):
        raise NotImplementedError("it has inline assembly")
    return FUNCTIONS[_INSTRUCTIONS[found[1]]]


def _elementwise(function: Callable[..., Array]) -> Callable[..., Any]:
    def computed(*args: Any, **_: Any) -> Any:
        tensors = list(map(as_tensor, args))
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating()), tensors[0].dtype)
        if dtype.primitive_bitwidth < 32:
            raise TypeError(f"libdevice takes 32 or 64 bits, not {dtype}")
        values = function(*aligned(*(tensor.handle.data.astype(np.float64) for tensor in tensors)))
        dtype = _RESULT_TYPES.get(values.dtype.name, dtype)
        return tensor_of(encoded(values, dtype), dtype)

    return computed

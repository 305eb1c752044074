"""Classifies operators and kernels by name, and estimates an operator's work from its shapes."""

import functools
import json
import math
import re
from typing import Any, NamedTuple, cast

from agent_runtime.analysis.digest import Kind
from agent_runtime.analysis.knowledge import sheet

_GATHERS = re.compile(r"embedding.*|index.*|gather|scatter.*|take|upsample.*|arange")


class Work(NamedTuple):
    dtype: str = ""
    flops: float | None = None
    bytes: float | None = None


@functools.cache
def _patterns(table: str, flags: int = 0) -> list[tuple[str, re.Pattern[str]]]:
    return [(kind, re.compile("|".join(parts), flags)) for kind, parts in sheet("operators")[table].items()]


@functools.cache
def _dtypes() -> dict[str, tuple[str, int]]:
    known = sheet("operators")["dtypes"]
    return {name: (dtype, about["size"]) for dtype, about in known.items() for name in about["names"]}


def dtype_of(spelt: object) -> tuple[str, int]:
    """Returns the dtype's name and size, or an empty name and 0 if it is not a tensor's type."""
    return _dtypes().get(str(spelt).lower().removeprefix("c10::"), ("", 0))


def _bare(operator: str) -> str:
    return operator.removeprefix("aten::").removeprefix("_foreach_").strip("_")


@functools.lru_cache(4096)
def operator_kind(name: str) -> Kind:
    bare = _bare(name)
    return cast(Kind, next((kind for kind, pattern in _patterns("operators") if pattern.fullmatch(bare)), "other"))


@functools.lru_cache(4096)
def kernel_kind(name: str, launched_by: Kind = "other") -> Kind:
    """Classifies a kernel by its name and template arguments. Its function arguments say nothing about it."""
    text = name.replace("(anonymous namespace)", "").partition("(")[0][:600]

    def by(table: str) -> str | None:
        return next((kind for kind, pattern in _patterns(table, re.IGNORECASE) if pattern.search(text)), None)

    named = by("kernels")
    if named == "gemm" and launched_by in ("convolution", "attention"):
        return launched_by
    inherited = None if launched_by in ("other", "overhead") else launched_by
    return cast(Kind, named or inherited or by("kernels_by_hint") or "other")


def runtime_role(name: str) -> str:
    return next((role for role, pattern in _patterns("runtime") if pattern.search(name)), "other")


def short_name(name: str) -> str:
    """Strips a C++ kernel's namespaces, templates and arguments. A generic kernel keeps its functor's name."""
    if "<" not in name and not re.search(r"\w\(", name):
        return name
    plain = re.sub(r"\(anonymous namespace\)::|<unnamed>::|^std::enable_if<.*?>::type |^void ", "", name)
    head = re.split(r"[<(]", plain, maxsplit=1)[0].rpartition("::")[2].strip() or name
    inner = re.findall(
        r"\w+Functor\w*|\w+_kernel_(?:cuda|impl)\b|\w+KernelImpl|cutlass_\w+|\w+Ops\b", plain[len(head) :]
    )
    telling = [part for part in inner if not re.match(r"[AB]?(Unary|Binary)Functor|gpu_kernel", part) and part != head]
    return f"{head}<{telling[0]}>" if telling else head


def shapes_text(dims: Any) -> str:
    def shown(shape: Any) -> str:
        return f"[{shapes_text(shape)}]" if isinstance(shape[0], list) else "x".join(map(str, shape))

    return ", ".join(shown(shape) for shape in dims if shape and isinstance(shape, list))


def work_of(operator: str, dims: Any, types: Any, values: Any) -> Work:
    """Estimates work from a trace's `Input Dims`, `Input type` and `Concrete Inputs`, counting each operand once."""
    try:
        typed = [dtype_of(spelt) for spelt in types]
        dtype, size = next((pair for pair, shape in zip(typed, dims, strict=False) if pair[1] and shape), ("", 0))
        if not size:
            return Work()
        sizes = [math.prod(shape) * own if own else 0 for shape, (_, own) in zip(dims, typed, strict=False)]
        flops, moved = _work(_bare(operator), operator_kind(operator), dims, sizes, size, values)
        return Work(dtype, *(n if n is None or 0 <= n < 1e30 else None for n in (flops, moved)))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # An overload with other arguments.
        return Work()


def _work(
    name: str, kind: Kind, dims: list[Any], sizes: list[int], size: int, values: Any
) -> tuple[float | None, float | None]:
    if kind == "gemm":
        return _matmul(name, dims, size)
    if name == "convolution" and values:
        result = _convolved(dims[0], dims[1], *map(json.loads, (text.lower() for text in values[3:9])))
        spread = math.prod(dims[0]) if values[6] == "True" else result
        return 2 * spread * math.prod(dims[1][1:]), sum(sizes) + result * size
    if name == "convolution_backward" and values:
        passes = values[-1].split(",")[:2]
        spread = math.prod(dims[1] if values[7] == "True" else dims[0])
        return 2 * spread * math.prod(dims[2][1:]) * sum("True" in on for on in passes), sum(sizes) + sum(sizes[1:3])
    if kind == "attention" and name.startswith("scaled_dot_product") and "backward" not in name:
        query, key, value = dims[:3]
        is_causal = bool(values) and values[4 if "flash" in name else 6] == "True"
        flops = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]) / (2 if is_causal else 1)
        return flops, sum(sizes[:3]) + sizes[0]
    if _GATHERS.fullmatch(name) or kind not in ("elementwise", "normalization", "reduction", "copy"):
        return None, None
    if name in ("copy", "fill", "zero"):
        return None, sum(sizes[:2])
    # Inductor's kernels take their outputs as arguments.
    is_read_only = kind == "reduction" or "fused_" in name
    return None, sum(sizes) + (0 if is_read_only else max(sizes))


def _matmul(name: str, dims: list[Any], size: int) -> tuple[float | None, float | None]:
    if not re.fullmatch(r"(add|badd|b|int_|scaled_)?mm|addmm_activation|(add)?mv|v?dot", name):
        return None, None
    left, right = dims[1:3] if name.startswith(("add", "badd")) else dims[:2]
    columns = right[-1] if len(right) > 1 else 1
    result = math.prod(left[:-1]) * columns
    return 2 * math.prod(left) * columns, (math.prod(left) + math.prod(right) + result) * size


def _convolved(image: list[int], weight: list[int], *settings: Any) -> int:
    """Returns the number of elements in a convolution's result."""
    stride, padding, dilation, is_transposed, extra, groups = settings
    count = image[0] * (weight[1] * groups if is_transposed else weight[0])
    for k, (length, taps) in enumerate(zip(image[2:], weight[2:], strict=True)):
        step, pad, apart, more = (values[k % len(values)] for values in (stride, padding, dilation, extra))
        reach = apart * (taps - 1) + 1
        count *= (
            (length - 1) * step - 2 * pad + reach + more if is_transposed else (length + 2 * pad - reach) // step + 1
        )
    return int(count)

"""Splits a .cu file into its host side, which is plain C++, and its device side, which needs little of torch.

Both keep the file's line numbers. A split that goes wrong makes a side fail to compile, and nvcc then gets the file.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gpu_runner.toolchains.cuda.extension.declarations import (
    DIRECTIVE,
    Declaration,
    UnclearError,
    blank,
    closing,
    declarations,
    is_type,
    outermost,
    without_comments,
)
from gpu_runner.toolchains.cuda.extension.symbols import Signature

_Edit = tuple[int, int, str]
_SPACES = ("__global__", "__device__", "__host__")
_TORCH_SPACES = {"C10_HOST_DEVICE": {"__host__", "__device__"}, "C10_DEVICE": {"__device__"}}
_HOST_HEADERS = (
    r"torch/|pybind11/|Python\.h|ATen/(ATen|Dispatch|Functions|NativeFunctions|Parallel|Tensor\w*|core/Tensor)\.h"
    r"|ATen/ops/|ATen/cuda/(CUDAContext|Exceptions)|c10/cuda/CUDA(Guard|Stream|Exception|Functions)"
)
_DEVICE_HEADERS = (
    r"mma\.h|cooperative_groups|cuda_pipeline|cuda/(pipeline|barrier)|cub/|(ATen|c10)/.*(\.cuh|MathCompat)"
)
_HOST_NAMES = re.compile(
    r"\b(Tensor|TensorOptions|py|pybind11|cublas\w+|cudnn\w+|namespace\s+(torch|at)|(at|c10)::cuda)\b"
)
_DEVICE_NAMES = re.compile(r"\b(nvcuda|wmma|cooperative_groups|cub)\b")
_LIBRARY_SCOPE = re.compile(r"(std|at|c10|torch|pybind11|fusewright)::")
_IMPLIED = {
    r"": ("cassert", "climits", "cstdint", "cstdio", "cuda.h"),
    r"\bstd\b": ("algorithm", "array", "limits", "type_traits", "utility"),
    r"\b(FLT|DBL)_": ("cfloat",),
    r"half": ("cuda_fp16.h",),
    r"bfloat16": ("cuda_bf16.h",),
    r"\b(at|c10|torch)::|\bC10_|CUDA_KERNEL_ASSERT": ("c10/util/Half.h", "c10/util/BFloat16.h"),
    r"Accessor|PtrTraits": ("ATen/core/TensorAccessor.h",),
    r"c10::complex": ("c10/util/complex.h",),
    r"Float8_": ("c10/core/ScalarType.h",),
}
"""The headers that torch's own would have brought, by the names that need them."""


class Sides:
    def __init__(self, source: str) -> None:
        self._source, self._with_macros = source, without_comments(source)
        self._code = DIRECTIVE.sub(lambda found: blank(found[0]), self._with_macros)
        self._aliases = {space: {space} for space in _SPACES} | _TORCH_SPACES
        for name, text in re.findall(r"#\s*define\s+(\w+)((?:\\\n|.)*)", self._with_macros):
            if spaces := self._spaces(text):
                if "{" in text:  # The macro defines a function.
                    raise UnclearError
                self._aliases[name] = self._aliases.get(name, set()) | spaces
        self._declarations = list(declarations(self._code, 0, len(source)))
        self._kernels = Counter(self._signature(d)[0] for d in self._declarations if self._is_kernel(d))

    def host(self) -> str:
        """Returns the host side. A kernel's body there stages its arguments, and `<<<...>>>` then launches it."""
        edits = list(self._launches())
        for each in self._declarations:
            if self._is_kernel(each):
                staged = ", ".join(_parameter_names(self._signature(each)[1]))
                edits.append(self._replaced(each.body, each.end, f"{{ ::fusewright::stage({staged}); }}"))
            elif self._is_device_only(each):
                edits.append(self._replaced(each.start, each.end))
            else:
                edits += self._device_methods(each)
        text = without_includes(_edited(self._source, edits), _DEVICE_HEADERS)
        halves = [name for word, name in (("half", "cuda_fp16.h"), ("bfloat16", "cuda_bf16.h")) if word in text]
        return _including(["host_side.h", *halves]) + re.sub(r"\b__CUDACC__\b", "FUSEWRIGHT_HOST_SIDE", text)

    def device(self, functions: Iterable[str]) -> str:
        """Returns the device side, with the kernels that are among the demangled `functions` of the host side."""
        edits = [self._replaced(d.start, d.end) for d in self._declarations if self._is_host_only(d)]
        text = without_includes(_edited(self._source, edits), _HOST_HEADERS)
        uses = []
        for kernel in (Signature.of(each) for each in functions if any(name in each for name in self._kernels)):
            if (count := self._kernels[kernel.bare_name]) and not _LIBRARY_SCOPE.match(kernel.name):
                overload = f"(void (*)({kernel.parameters}))" if count > 1 and kernel.parameters is not None else ""
                uses.append(f"use((void*){overload}&{kernel.name});")
        text += f"\nvoid fusewright_instantiate(void (*use)(void*)) {{ {' '.join(uses)} }}\n"
        used = without_comments(text)
        implied = [name for pattern, names in _IMPLIED.items() if re.search(pattern, used) for name in names]
        namespaces = "namespace c10 {} namespace at { using namespace c10; } namespace torch { using namespace at; }\n"
        return _including(implied) + namespaces + text

    def _head(self, each: Declaration) -> str:
        return self._code[each.start : each.body]

    def _spaces(self, text: str) -> set[str]:
        return {space for word in re.findall(r"\w+", text) for space in self._aliases.get(word, ())}

    def _is_kernel(self, each: Declaration) -> bool:
        return each.is_function and "__global__" in self._spaces(self._head(each))

    def _is_device_only(self, each: Declaration) -> bool:
        head = self._head(each)
        is_device = self._spaces(head) == {"__device__"} and "constexpr" not in head
        if each.is_function:
            return is_device
        is_prototype = is_device and re.search(r"\)\s*;", head) and "=" not in outermost(head)
        return bool(is_prototype or _DEVICE_NAMES.search(head))

    def _is_host_only(self, each: Declaration) -> bool:
        whole = self._code[each.start : each.end]
        if self._spaces(self._head(each) if each.is_function else whole) - {"__host__"}:
            return False
        return "constexpr" not in self._head(each) if each.is_function else bool(_HOST_NAMES.search(whole))

    def _device_methods(self, each: Declaration) -> Iterator[_Edit]:
        if each.body < each.end and is_type(self._head(each)):
            for member in declarations(self._code, each.body + 1, closing(self._code, each.body)):
                if member.is_function and self._is_device_only(member):
                    yield self._replaced(member.body, member.end, "{ __builtin_trap(); }")
                else:
                    yield from self._device_methods(member)

    def _signature(self, kernel: Declaration) -> tuple[str, str]:
        """Returns a kernel's name, and the text of its parameters."""
        head = self._head(kernel)
        if not (found := re.search(r"(\w+)\s*(?:<\s*>\s*)?\((\s*)\)\s*$", outermost(head))):
            raise UnclearError
        return found[1], head[found.start(2) : found.end(2)]

    def _launches(self) -> Iterator[_Edit]:
        """Turns `kernel<<<config>>>(arguments)` into `kernel(arguments), launch(config)`, in macros too."""
        code = self._with_macros
        for opening in re.finditer(r"<<\s*<", code):
            rest = outermost(code[opening.end() : opening.end() + 2000], "([{")
            if not (found := re.search(r">>\s*>(\s|\\\n)*\(", rest)):
                raise UnclearError
            config, call = opening.end() + found.start(), opening.end() + found.end() - 1
            end = closing(code, call) + 1
            gap, arguments = found[0][:-1].replace(">", ""), self._source[call:end]
            yield (
                opening.start(),
                end,
                f"{gap}{arguments}, ::fusewright::launch({self._source[opening.end() : config]})",
            )

    def _replaced(self, start: int, end: int, text: str = "") -> _Edit:
        """Replaces code, but keeps the directives in it, since later lines may depend on them."""
        kept, at = [text], start
        for found in DIRECTIVE.finditer(self._with_macros, start, end):
            is_pragma = re.match(r"\s*#\s*pragma\s+(unroll|nounroll|omp)", found[0])
            directive = self._source[found.start() : found.end()]
            kept += [blank(self._code[at : found.start()]), blank(directive) if is_pragma else _closed(directive)]
            at = found.end()
        return start, end, "".join([*kept, blank(self._code[at:end])])


def can_precede(bindings: str, source: str) -> bool:
    """Returns whether C++ that only declares and binds functions gives a .cu file nothing that it lacks by itself."""
    allowed = r"torch/extension\.h|vector"
    own, code = without_comments(without_includes(bindings, allowed)), without_comments(source)
    if "#" in own:
        return False
    outside = outermost(code, "{")
    for each in declarations(own, 0, len(own)):
        head = outermost(own[each.start : each.body])
        if (
            not (found := re.fullmatch(r"[\w\s:<>&*]*?(\w+)\s*\(\s*\)\s*(;?)", head))
            or "=" in own[each.start : each.body]
        ):
            return False
        if not found[2] and found[1] != "PYBIND11_MODULE":
            return False
        first = re.search(rf"\b{found[1]}\b", code)
        if first and (each.is_function or outside[first.start()] == " "):  # It is used before the file declares it.
            return False
    return True


def without_includes(source: str, headers: str) -> str:
    return re.sub(rf'(?m)^[ \t]*#\s*include\s*[<"](?:{headers})[^>"\n]*[>"]', "", source)


def _including(headers: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def _closed(directive: str) -> str:
    """Drops a directive's comments, since the other end of one may lie in the code that is replaced."""
    return re.sub(r"^[^#]*\*/|/\*((?!\*/)[\s\S])*$", lambda found: blank(found[0]), directive)


def _edited(source: str, edits: list[_Edit]) -> str:
    """Applies the edits, except any that lies inside another."""
    parts, at = [], 0
    for start, end, text in sorted(edits):
        if start >= at:
            parts += [source[at:start], text]
            at = end
    return "".join([*parts, source[at:]])


def _parameter_names(parameters: str) -> Iterator[str]:
    for parameter in outermost(parameters).split(","):
        if parameter.strip() not in ("", "void"):
            if not (found := re.search(r"(\w+)\s*(\[\s*\]\s*)*$", parameter.partition("=")[0])):
                raise UnclearError
            yield found[1] + ("..." if "..." in parameter else "")

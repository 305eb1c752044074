"""Decides whether a failed build is the kernel's fault, or would have worked on a machine with a GPU's libraries."""

import re
from pathlib import Path

import torch

from gpu_runner.toolchains.cuda.extension.porting import LIBRARY_NAME, TORCH_CUDA_HEADERS

_ERROR = re.compile(r"(?m)^(\S+?)[:(](\d+)(?:\)|:\d+)?: (?:fatal |catastrophic )?error[^:]*: (.*)")
_MISSING_HEADER = re.compile(r'([\w./+-]+): No such file|cannot open source file "(.*)"')
_NOT_THE_KERNELS = re.compile(
    r"cannot find -l\S+|Killed signal|died due to signal|out of memory|unsupported GNU version"
)


class CompilerError(Exception):
    """A compiler failed, and this is its output."""


class CannotBuildError(Exception):
    """The extension cannot be built here, and may be right."""


def judged(log: str, source: str, filename: str) -> Exception:
    """Returns the error to raise for a compiler's output."""
    if found := _NOT_THE_KERNELS.search(log):
        return CannotBuildError(f"{filename} cannot be built here ({found[0]})")
    if not (errors := _ERROR.findall(log)):
        said = [line.strip() for line in log.splitlines() if re.search("error|fatal|multiple def", line)]
        return RuntimeError(f"{filename} does not compile: {'; '.join(said[:3]) or log.strip()}")
    lines, quoted = source.split("\n"), []
    for file, number, message in errors[:3]:
        is_own = Path(file).stem == "kernel" and 0 < int(number) <= len(lines)
        quoted.append(f"{message} in `{lines[int(number) - 1].strip()[:120]}`" if is_own else message)
    if _needs_more(errors[0][0], errors[0][2], source) or LIBRARY_NAME.search(quoted[0]):
        return CannotBuildError(f"{filename} needs headers or libraries that the emulator lacks: {quoted[0]}")
    return RuntimeError(f"{filename} does not compile: {'; '.join(quoted)}")


def _needs_more(file: str, message: str, source: str) -> bool:
    """Returns whether the error comes from what a CUDA build of torch, or another library, would have supplied."""
    if missing := _MISSING_HEADER.search(message):
        header = missing[1] or missing[2]
        return Path(file).stem != "kernel" or not header.startswith(("torch/", "ATen/", "c10/", "THC/"))
    if re.search(r"/(ATen|c10)/cuda/", file) or "fusewright" in message:
        return True
    if not any(header in source for header in TORCH_CUDA_HEADERS):
        return False
    # The name may be one that torch's real headers have, and torch_cuda.h has not.
    include = Path(torch.__file__).with_name("include")
    real = "".join(path.read_text() for part in ("ATen", "c10") for path in (include / part / "cuda").glob("*.h"))
    names = re.findall(r"""(?:member |identifier )"(\w+)"|^\W(\w+)\W (?:is not a member|was not decl)""", message)
    return (
        any(re.search(rf"(?<![\w.>]){a or b}\s*[({{]", real) for a, b in names)
        or "cuda::" in message.partition("::")[2]
    )

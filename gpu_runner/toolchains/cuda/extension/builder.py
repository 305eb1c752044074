"""Builds an extension's files into a library for the CPU, and into PTX and a cubin for each .cu file."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.utils.cpp_extension

from gpu_runner.toolchains.cuda.compilers import _find_nvcc
from gpu_runner.toolchains.cuda.extension import headers, porting, symbols
from gpu_runner.toolchains.cuda.extension.declarations import UnclearError
from gpu_runner.toolchains.cuda.extension.failures import CannotBuildError, CompilerError, judged
from gpu_runner.toolchains.cuda.extension.sides import Sides, can_precede, without_includes

_USES_TORCH = re.compile(r'#\s*include\s*[<"](torch|ATen|c10)/|#\s*include\s*"')
_ALL_OF_TORCH = r"torch/(extension|torch|all)\.h"
_LACKS_TORCH = re.compile(r"error: .*((member of|namespace) \Wtorch|torch::\S+ has not been declared|incomplete type)")
_REPLACED_FLAGS = re.compile(
    r"(?<!\S)(--?(gencode|generate-code|arch|gpu-architecture|code|gpu-code|std|ccbin|rdc|Werror)[= ]\S+"
    r"|-G|-dlto)(?!\S)"
)
"""The target decides the architecture, torch the standard, and the rest would change which files nvcc leaves."""
_NVIDIA_FUNCTION = re.compile(r"(__)?(cuda|cu|cublas|cudnn|curand|cufft|cusparse|cusolver|nvrtc|nvtx)[A-Z]\w*")
_TYPED_DATA_PTR = re.compile(r"_ZNK2at10TensorBase\d+(const_|mutable_)?data_ptrI\w+")


@dataclass(frozen=True)
class Request:
    """The arguments of `torch.utils.cpp_extension.load` that affect what is built."""

    name: str
    files: tuple[Path, ...]
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ldflags: tuple[str, ...]
    include_paths: tuple[str, ...]


@dataclass(frozen=True)
class Unit:
    """A compiled .cu file."""

    source: str
    ptx: str
    cubin: bytes


class Builder:
    """Each step's result stays in `cache`, which only the processes that check one kernel share."""

    def __init__(self, request: Request, target: str, cache: Path) -> None:
        self._request, self._cache = request, cache
        if not (nvcc := _find_nvcc()):
            raise CannotBuildError("an extension needs nvcc, and only NVRTC is installed")
        self._nvcc = nvcc
        self._architecture = target.removeprefix("sm_")
        if re.search(rf"_{self._architecture}a\b", " ".join(request.cuda_cflags)):
            self._architecture += "a"

    def build(self) -> tuple[Path, list[Unit]]:
        self._replacements = self._step(("replacements",), porting.write_replacements)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            folders = self._together() or list(pool.map(self._compiled, self._request.files))
        library = self._step((folders, self._request.ldflags), lambda folder: self._link(folders, folder))
        units = [
            Unit((folder / "source").read_text(), ptx.read_text(), next(folder.glob("*.cubin")).read_bytes())
            for folder in folders
            for ptx in folder.glob("kernel.ptx")
        ]
        return library / f"{self._request.name}.so", units

    def _step(self, inputs: tuple[object, ...], make: Callable[[Path], None]) -> Path:
        """Returns the folder that `make` fills, which appears only once it is complete."""
        folder = self._cache / f"step-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
        if not folder.exists():
            partial = Path(tempfile.mkdtemp(dir=self._cache))
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return folder

    def _together(self) -> list[Path]:
        """Compiles `load_inline`'s two files as one, which halves the time, if that cannot hide an error in either."""
        if [file.name for file in self._request.files] != ["main.cpp", "cuda.cu"]:
            return []
        main, file = self._request.files
        bindings = main.read_text(encoding="utf-8")
        try:
            has_macros = any(re.match("-[DUI]|-include", flag) for flag in _split(self._request.cflags))
            if has_macros or not can_precede(bindings, file.read_text(encoding="utf-8")):
                return []
            folder = self._compiled(file, bindings)
        except UnclearError:
            return []
        return [folder] if (folder / "has_bindings").exists() else [self._compiled(main), folder]

    def _compiled(self, file: Path, bindings: str = "") -> Path:
        text, request = file.read_text(encoding="utf-8"), self._request
        implicit, source = porting.split_off_implicit(text)

        def make(folder: Path) -> None:
            (folder / "source").write_text(source)
            prelude = "#include <as_if_on_gpu.h>\n" if _USES_TORCH.search(bindings + text) else ""
            prelude += "".join(porting.library_declarations(source))
            body, flags = f"{implicit}#line 1\n{porting.ported(source)}", self._common_flags(file)
            try:
                if file.suffix not in (".cu", ".cuh"):
                    self._compile_host(prelude, body, [*flags, *_split(request.cflags)], folder)
                elif not self._compile_sides(prelude, bindings, body, flags, folder):
                    first = "#include <torch/extension.h>\n" if re.search(_ALL_OF_TORCH, body) else ""
                    self._compile_whole(first + prelude + body, flags, folder)
            except CompilerError as error:
                raise judged(str(error), source, file.name) from None

        inputs = (text, bindings, file.name, request.name, request.cflags, request.cuda_cflags, request.include_paths)
        return self._step((*inputs, self._architecture), make)

    def _common_flags(self, file: Path) -> list[str]:
        folders = (self._replacements, headers.INCLUDE, file.parent, *map(Path, self._request.include_paths))
        return [f"-DTORCH_EXTENSION_NAME={self._request.name}", *(f"-I{each.absolute()}" for each in folders)]

    def _compile_host(self, prelude: str, body: str, flags: list[str], folder: Path) -> None:
        """Compiles C++. All of torch/extension.h is read only if the precompiled part of it is not enough."""
        command = [*headers.host_compiler(), *self._cuda_includes]
        command += [flag for flag in flags if not re.match("-O|-g|-std=|-flto|-W|-ffast-math|-fopenmp", flag)]
        if "as_if_on_gpu.h" in prelude:
            command += ["-include", str(headers.header_in(self._cache))]
        command += ["-c", "kernel.cpp", "-o", "kernel.o"]
        (folder / "kernel.cpp").write_text(prelude + without_includes(body, _ALL_OF_TORCH))
        try:
            _run(command, folder)
        except CompilerError as error:
            is_last_word = "host_side.h" not in body and "not declared in this scope" not in str(error)
            if not (re.search(_ALL_OF_TORCH, body) and (is_last_word or _LACKS_TORCH.search(str(error)))):
                raise
            (folder / "kernel.cpp").write_text(f"#include <torch/extension.h>\n{prelude}{body}")
            _run(command, folder)

    def _compile_sides(self, prelude: str, bindings: str, body: str, flags: list[str], folder: Path) -> bool:
        """Returns whether the file's two sides could be compiled apart. Raises `UnclearError` if `bindings`, or the
        flags that come with them, had a part in the failure."""
        own = self._nvcc_flags
        macros = [a + b * (len(a) == 2) for a, b in zip(own, [*own[1:], ""], strict=True) if re.match("-[DUI]", a)]
        host_flags = [*flags, *macros, *_split(self._request.cflags if bindings else ())]
        try:
            sides = Sides(body)
            host = f'#line 1 "main.cpp"\n{bindings}\n#line 1 "kernel.cpp"\n{sides.host()}'
            self._compile_host(prelude, host, host_flags, folder)
        except UnclearError:
            return False
        except CompilerError as error:
            if bindings and ("main.cpp" in str(error) or "kernel.cpp" not in str(error)):
                raise UnclearError from None
            return False
        functions = [each.name for each in symbols.defined_in(folder / "kernel.o") if each.kind in "TtW"]
        (folder / "kernel.cu").write_text(sides.device(functions))
        try:
            _run([self._nvcc, *flags, *own, "--cubin", "--keep", "kernel.cu"], folder)
        except CompilerError:
            return False
        if bindings:
            (folder / "has_bindings").touch()
        return True

    def _compile_whole(self, text: str, flags: list[str], folder: Path) -> None:
        for stale in folder.glob("kernel.*"):
            stale.unlink()
        (folder / "kernel.cu").write_text(text)
        # nvcc's -O is for the host alone, and comes last on the host compiler's command line.
        flags = [*flags, *self._nvcc_flags, "-O0", "-Xcompiler", "-fPIC,-O0,-fno-inline"]
        _run([self._nvcc, *flags, "-c", "--keep", "kernel.cu", "-o", "kernel.o"], folder)

    def _link(self, folders: list[Path], folder: Path) -> None:
        """Links the runtime in. Each of NVIDIA's functions that runtime.cpp lacks is forwarded to runtime.py."""
        objects, runtime = [each / "kernel.o" for each in folders], (headers.INCLUDE / "runtime.cpp").read_text()
        needed = symbols.undefined_in(objects)
        wrapped = list(filter(_TYPED_DATA_PTR.fullmatch, needed))
        written = re.findall(r"(?m)^\S+ (?:char\* )?(\w+)\(", runtime)
        forwarded = [n for n in needed if _NVIDIA_FUNCTION.fullmatch(n) and n.removesuffix("_v2") not in written]
        lines = [runtime, *(f"FORWARD({name})" for name in forwarded), *(f"WRAP({name})" for name in wrapped)]
        (folder / "runtime.cpp").write_text("\n".join(lines))
        libraries = Path(torch.__file__).with_name("lib")
        command = [*headers.host_compiler(), *self._cuda_includes, "-shared", "runtime.cpp", *map(str, objects)]
        command += ["-o", f"{self._request.name}.so", "-Wl,-Bsymbolic", *(f"-Wl,--wrap={name}" for name in wrapped)]
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        command += [flag for flag in _split(self._request.ldflags) if not re.match(r"-l(cu|nv|\w*_cuda)", flag)]
        try:
            _run(command, folder)
        except CompilerError as error:
            raise judged(str(error), "", "the extension") from None

    @cached_property
    def _nvcc_flags(self) -> list[str]:
        own = shlex.split(_REPLACED_FLAGS.sub("", " ".join(self._request.cuda_cflags)))
        architecture = f"-gencode=arch=compute_{self._architecture},code=sm_{self._architecture}"
        return [*torch.utils.cpp_extension.COMMON_NVCC_FLAGS, *headers.torch_flags(), architecture, "-lineinfo", *own]

    @cached_property
    def _cuda_includes(self) -> list[str]:
        """The folders that nvcc would search, which differ between NVIDIA's, conda's and pip's layouts."""
        said = subprocess.run([self._nvcc, "--dryrun", "-c", "a.cu"], capture_output=True, text=True).stderr
        return shlex.split(" ".join(re.findall(r"(?m)^#\$ (?:SYSTEM_)?INCLUDES=(.*)", said)))


def _split(flags: Sequence[str]) -> list[str]:
    """Splits flags as the shell that ninja starts would."""
    return shlex.split(" ".join(flags))


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompilerError(done.stderr + done.stdout)

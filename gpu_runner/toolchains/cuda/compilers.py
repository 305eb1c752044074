"""nvcc and NVRTC. Each gives PTX and a cubin, or None if it is not installed. The code is copied into kernel.py."""

import ctypes
import glob
import os
import re
import shutil
import subprocess
import sys
import tempfile

_NVRTC_PRELUDE = b"""#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define INT_MAX 2147483647
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long uint64_t;
"""
"""NVRTC has no C library, so this stands for the headers that kernels usually include."""


def _cuda_files(pattern: str) -> list[str]:
    """Finds files in a CUDA toolkit, or in NVIDIA's wheels, which torch's CUDA builds bring."""
    homes = [os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"]
    homes = [*map(glob.escape, homes), *(f"{glob.escape(entry)}/nvidia/*" for entry in sys.path if entry)]
    return [path for home in homes for path in sorted(glob.glob(f"{home}/{pattern}"))]


def _find_nvcc() -> str | None:
    return shutil.which("nvcc") or next(iter(_cuda_files("bin/nvcc")), None)


def _find_nvrtc() -> str | None:
    return next(reversed(_cuda_files("lib*/libnvrtc.so.*")), None)


def _cuda_errors(log: str, source: str) -> RuntimeError:
    lines = ["", *source.split("\n"), ""]
    found = re.findall(r"kernel\.cu\((\d+)\): (?:catastrophic )?error[^:]*: (.*)", log)
    quoted = [f"{message} in `{lines[min(int(line), len(lines) - 1)].strip()}`" for line, message in found[:3]]
    rest = [line.strip() for line in log.splitlines() if "error" in line.lower()][:3] or [log.strip()]
    return RuntimeError("the CUDA does not compile: " + "; ".join(quoted or rest))


def _with_nvcc(source: str, options: list[str]) -> tuple[bytes, bytes] | None:
    if not (nvcc := _find_nvcc()):
        return None
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/kernel.cu", "w", encoding="utf-8") as file:
            file.write(source)
        command = [nvcc, *options, "--cubin", "--keep", "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise _cuda_errors(done.stderr + done.stdout, source)
        with open(f"{folder}/kernel.ptx", "rb") as ptx, open(f"{folder}/kernel.cubin", "rb") as cubin:
            return ptx.read(), cubin.read()


def _with_nvrtc(source: str, options: list[str]) -> tuple[bytes, bytes] | None:
    if not (path := _find_nvrtc()):
        return None
    for builtins in glob.glob(f"{glob.escape(os.path.dirname(path))}/libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)  # NVRTC opens it by name alone, which finds it only once it is loaded.
    nvrtc, program = ctypes.CDLL(path), ctypes.c_void_p()

    def strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * len(items))(*items)

    def result(kind: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    names = b"math.h cmath float.h cfloat limits.h climits stdint.h cstdint cuda.h cuda_runtime.h".split()
    headers = [_NVRTC_PRELUDE, *[b"#include <math.h>\n"] * (len(names) - 1)]
    includes = [f"-I{folder}" for folder in _cuda_files("include") + _cuda_files("include/cccl")]
    flags = [flag.encode() for flag in (*options, "--pre-include=math.h", *includes)]
    given = (source.encode(), b"kernel.cu", len(names), strings(headers), strings(names))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), *given)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), strings(flags)):
            raise _cuda_errors(result("ProgramLog").rstrip(b"\0").decode(errors="replace"), source)
        return result("PTX").rstrip(b"\0"), result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

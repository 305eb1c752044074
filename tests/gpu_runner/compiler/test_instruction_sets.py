"""One C++ source for AVX2, AVX-512 and NEON, under GCC and Clang."""

import array
import ctypes
import inspect
import io
import re
import subprocess
from dataclasses import replace

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from tests.support.compiling import FLAGS
from tests.support.generating import generate, problem
from tests.support.sweeps import swept

pytestmark = pytest.mark.toolchains
SOURCE = problem(
    "x, h, keep, image: return (F.gelu(x).tanh() * h).log_softmax(1), (x * keep).cumsum(1), x[:, ::2].amax(1), "
    "h.sigmoid(), self.l(x), self.l(x[:3]), (x @ x.T).softmax(1) @ x, self.c(image).relu(), self.t(image), "
    "F.max_pool2d(image, 3, 2, 1), keep.to(torch.int8) * 77 * 7, x.tanh().cumprod(1)",
    "torch.randn(19, 77), torch.randn(19, 77).bfloat16(), torch.rand(19, 77) > 0.5, torch.randn(2, 5, 14, 37)",
    "self.l, self.c, self.t = nn.Linear(77, 29), nn.Conv2d(5, 9, 3, padding=1), nn.ConvTranspose2d(5, 3, 4, 2)",
)
CHANNELS_LAST = problem(
    "x: return self.layers(x)",
    "torch.randn(2, 3, 29, 37)",
    "self.layers = nn.Sequential(nn.Conv2d(3, 44, 3, 2), nn.ReLU(), nn.Conv2d(44, 80, 3, padding=1), "
    "nn.Conv2d(80, 80, 5, padding=2, groups=80), nn.Conv2d(80, 30, 1, groups=5))",
)
FROM_STDIN = [*FLAGS, "-x", "c++", "-"]


@pytest.fixture(scope="module", params=[SOURCE, *swept(CHANNELS_LAST)], ids=["mixed", "channels-last"])
def generated(request):
    return generate(request.param, schedule=Schedule(products=True, winograd=True, holds=True, prefetch=True))


@pytest.fixture
def module(generated):
    """kernel.py without its build for this machine, which the tests of other machines do not need."""
    stub = "from unittest import mock; _lib = mock.Mock()"
    source = generated.source.replace("_lib = _build(_SIMD + _KERNELS)", stub)
    return replace(generated, source=source).module()


def cpp_of(module):
    return module._SIMD + module._KERNELS


@pytest.mark.needs("x86_64-linux-gnu-g++")
@pytest.mark.parametrize(("march", "register"), [("haswell", "ymm"), ("skylake-avx512", "zmm")])
def test_x86_code_uses_the_widest_registers_and_calls_no_libm(module, march, register):
    command = ["x86_64-linux-gnu-g++", f"-march={march}", "-S", "-o", "-", *FROM_STDIN]
    assembly = subprocess.run(command, input=cpp_of(module), capture_output=True, text=True, check=True).stdout
    assert re.search(rf"vfmadd\w+ps\s.*%{register}", assembly)
    assert not re.search(r"call\s+(exp|log|tanh|erf)f?\b", assembly)


@pytest.mark.needs("clang++")
def test_clang_builds_a_correct_kernel(generated, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    generated.check(["normal", "random parameters"])


@pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")
@torch.no_grad()
def test_neon_code_is_correct_under_emulation(generated, module, tmp_path):
    """Each native call runs in an Arm process, which reads its tensors from stdin and writes them back to stdout."""
    drivers = ", ".join(re.findall(r"int (run\d+)\(", module._KERNELS))
    harness = f"""#include <cstdio>
        #include <cstdlib>
        int main(int count, char** words) {{
            int (*const drivers[])(const int64_t*) = {{{drivers}}};
            int64_t given[1000];
            for (int k = 2; k < count; ++k) {{  // A tensor is given as minus its size.
                const int64_t number = given[k - 2] = atoll(words[k]);
                if (number < 0) fread((void*)(given[k - 2] = (int64_t)malloc(-number)), -number, 1, stdin);
            }}
            drivers[atoi(words[1])](given);
            for (int k = 2; k < count; ++k)
                if (atoll(words[k]) < 0) fwrite((void*)given[k - 2], -atoll(words[k]), 1, stdout);
        }}"""
    command = ["aarch64-linux-gnu-g++", "-static", "-o", tmp_path / "arm", *FROM_STDIN]
    subprocess.run(command, input=f"{cpp_of(module)}\n{harness}".encode(), check=True)
    launched = []

    class OnArm:
        def __getattr__(self, name):
            def launch(packed):
                tensors = [t for t in inspect.currentframe().f_back.f_locals.values() if torch.is_tensor(t)]
                sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
                numbers = array.array("q", packed)
                places = [(number, sizes[number]) for number in numbers if number in sizes]
                given = b"".join(ctypes.string_at(*place) for place in places)
                words = [str(-sizes[number] if number in sizes else number) for number in numbers]
                command = ["qemu-aarch64", tmp_path / "arm", name.removeprefix("run"), *words]
                returned = io.BytesIO(subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout)
                for address, size in places:
                    ctypes.memmove(address, returned.read(size), size)
                launched.append(name)

            return launch

    module._lib = OnArm()
    generated.check(["normal", "random parameters"], module.ModelNew(), other_batches=False)
    assert len(set(launched)) == drivers.count("run")

"""Runs the emulator's two halves inside the test's own process, and leaves that process as it was."""

import contextlib
import functools
import os
import sys
from unittest import mock

import torch

from gpu_runner.targets import TARGETS
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.emulation.devices import pretend
from gpu_runner.toolchains.triton import emulator

_INTERPRETING = {}
"""A second copy of Triton's modules, since the interpreter changes the language and the compiler then fails."""


def _swap_triton(modules):
    names = [name for name in sys.modules if name.partition(".")[0] == "triton" and not name.startswith("triton._C")]
    before = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return before


@contextlib.contextmanager
def _on(hardware, interpret):
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret))),
        mock.patch.dict(vars(torch.cuda)),
        mock.patch.object(torch.Tensor, "get_device"),
    ):
        pretend(hardware)
        yield hardware


@functools.cache
def _hardware():
    return Hardware(TARGETS["sm_90"])


@contextlib.contextmanager
def emulating():
    """Kernels that are defined and launched inside run in the emulator, as on an H100. Import Triton inside, too."""
    usual, hardware = _swap_triton(_INTERPRETING), _hardware()
    vars(hardware).update(vars(Hardware(hardware.target)))
    try:
        with _on(hardware, interpret=True):
            if not _INTERPRETING:
                emulator.emulate_launches(hardware)
            yield hardware
    finally:
        _INTERPRETING.update(_swap_triton(usual))


@contextlib.contextmanager
def compiling(target="sm_90"):
    """Launches inside are compiled in every config and not run. Gives the hardware, and the list of kernels."""
    kernels = []

    def read(kernel):
        if not any(kernel is other for other in kernels):
            kernels.append(kernel)
        return emulator.resources_of(kernel)

    with _on(Hardware(TARGETS[target]), interpret=False) as hardware, contextlib.ExitStack() as restored:
        from triton.runtime import Autotuner, JITFunction, cache, driver

        restored.enter_context(mock.patch.dict(vars(driver)))
        patched = {Autotuner: "run _bench do_bench", JITFunction: "run", cache: "triton_key"}
        for owner, names in patched.items():
            restored.enter_context(mock.patch.multiple(owner, **{name: vars(owner)[name] for name in names.split()}))
        emulator.compile_launches(hardware, read)
        yield hardware, kernels


@contextlib.contextmanager
def interpreted(generated):
    """The model, run by the emulator with all its checks. Successive calls use the autotune configs in turn."""
    with emulating():
        yield generated.module().ModelNew(*generated.reference.loaded.init_args())


@torch.no_grad()
def compiled_for_sm_90(generated, index_type=None):
    """Every kernel that one call launches, in every config, compiled and not run."""
    with compiling() as (_, kernels):
        module = generated.module()
        if index_type:
            module._index_type = lambda *_: index_type
        module.ModelNew(*generated.reference.loaded.init_args())(*generated.reference.inputs)
    return kernels

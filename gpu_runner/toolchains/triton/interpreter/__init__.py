"""Runs Triton on the CPU. Triton's own interpreter supplies the language and its types, and this package the rest:
a GPU's arithmetic, checked memory, and the speed of running many programs at once. It rests on private API."""

from triton.runtime import interpreter

from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton.interpreter import language, libdevice, syntax
from gpu_runner.toolchains.triton.interpreter.autotuning import Tuning
from gpu_runner.toolchains.triton.interpreter.builder import Builder
from gpu_runner.toolchains.triton.interpreter.launch import Launcher


def install(hardware: Hardware) -> None:
    builder = Builder(hardware)
    language.install(builder)
    libdevice.install(hardware)
    launcher = Launcher(builder)
    Tuning(launcher).install()
    functions = interpreter.InterpretedFunction
    functions.rewrite = lambda own: syntax.rewritten(own.fn)
    functions.__call__ = lambda own, *args, **kwargs: syntax.rewritten(own.fn)(*args, **kwargs)
    interpreter.GridExecutor.__call__ = lambda own, *args, **kwargs: launcher.launch(own, args, kwargs)

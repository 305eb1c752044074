"""Two ways to exercise generated Triton where there is no GPU."""

import contextlib
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type


def _elementwise(function):
    def apply(*tensors):
        data = function(*(t.handle.data.astype(np.float64) for t in tensors)).astype(np.float32)
        return tl.tensor(interpreter.TensorHandle(data, tl.float32), tl.block_type(tl.float32, list(data.shape)))

    return apply


@contextlib.contextmanager
def _language_restored():
    """The interpreter patches the language for each helper that it runs, and the compiler then fails."""
    saved = [(owner, dict(vars(owner))) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype)]
    try:
        yield
    finally:
        for owner, members in saved:
            for name, value in list(vars(owner).items()):
                if name in members and members[name] is not value:
                    setattr(owner, name, members[name])
                elif name not in members and isinstance(owner, type):
                    delattr(owner, name)


@contextlib.contextmanager
def interpreted(generated):
    """The model, run by Triton's interpreter: right for float32, and with NumPy in place of libdevice."""
    # Triton's own helpers, such as tl.sum, were set up for the compiler when it was imported.
    helpers = mock.patch.object(
        JITFunction, "__call__", lambda f, *a, **k: interpreter.InterpretedFunction(f.fn)(*a, **k)
    )
    with triton.knobs.runtime.scope(), _language_restored(), helpers, np.errstate(all="ignore"):
        triton.knobs.runtime.interpret = True
        module = generated.module()
        names = {"expm1": np.expm1, "log1p": np.log1p, "tanh": np.tanh, "sin": np.sin, "cos": np.cos}
        names |= {"pow": np.power, "trunc": np.trunc, "rint": np.rint, "fmod": np.fmod}
        names |= {"exp2": np.exp2, "log2": np.log2, "log10": np.log10}
        module.libdevice = types.SimpleNamespace(**{name: _elementwise(f) for name, f in names.items()})
        yield module.ModelNew(*generated.reference.loaded.init_args())


class _Compiling:
    def __init__(self, kernel, results):
        self.kernel, self.results = kernel, results

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *args, **options):
        *given, index_type = args
        types = {name: mangle_type(arg) for name, arg in zip(self.kernel.arg_names, given, strict=False)}
        aligned = {(k,): [["tt.divisibility", 16]] for k, arg in enumerate(given) if torch.is_tensor(arg)}
        source = ASTSource(self.kernel, types | {"INDEX": "constexpr"}, {"INDEX": index_type}, aligned)
        self.results.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))


@torch.no_grad()
def compiled_for_sm_90(generated, index_type=None):
    """Every kernel that one call launches, compiled and not run."""
    module, results = generated.module(), []
    for name, value in list(vars(module).items()):
        if name.startswith("_nest") and isinstance(value, JITFunction):
            setattr(module, name, _Compiling(value, results))
    if index_type:
        module._index_type = lambda *_: index_type
    module.ModelNew(*generated.reference.loaded.init_args())(*generated.reference.inputs)
    return results

"""Weight freezing: finds the steps that depend only on the weights, so that a kernel runs them once."""

import re
from dataclasses import replace

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.ir.expr import BYTES, const
from gpu_runner.compiler.ir.index import ZERO, product
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.passes.fuse import Program

COMPARED_BYTES = 16384
"""A tensor this small is compared whole on every call. A buffer must be, since BatchNorm updates one unannounced."""

HELPERS = f'''_frozen, _hooks = weakref.WeakKeyDictionary(), []


def _sample(weight):
    """A small one whole, or bytes from all over a large one. They show most updates that are not counted."""
    data, size = ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_char)), weight.nbytes
    return data[0 : size : 1 if size <= {COMPARED_BYTES} else size // 256 | 1] if size else b""


def _stepped(optimizer, *_):
    """A fused optimizer does not count its updates."""
    stepped = {{id(p) for group in optimizer.param_groups for p in group["params"]}} if _frozen else ()
    for model, (_, _, weights) in list(_frozen.items()):
        if any(id(w) in stepped for w, _ in weights):
            _frozen.pop(model, None)


def _freeze(model, make, *weights):
    """What `make` gives, made again whenever a weight has been replaced or updated."""
    if any(w.is_inference() for w in weights):  # These do not count their updates.
        return make()
    marks = [(id(w), w.data_ptr(), w._version, _sample(w)) for w in weights]
    stamp, last = (make.__code__, marks), _frozen.get(model)
    if not last or last[0] != stamp:
        if not _hooks:
            from torch.optim.optimizer import register_optimizer_step_post_hook

            _stepped._torchdynamo_disable = True  # To trace it, a compiled step would import this file by name.
            _hooks.append(register_optimizer_step_post_hook(_stepped))
        # Holding the weights keeps others from taking their addresses.
        last = _frozen[model] = stamp, make(), [(w, w.untyped_storage()) for w in weights]
    return last[1]'''


def can_freeze(graph: Graph) -> bool:
    """Freezing is for the CPU, and for a model with no attribute that the kernel's `refresh` would hide."""
    return graph.device == "cpu" and not any(
        re.search(r"self\.refresh|\['refresh'\]", text)
        for text in (*graph.assumptions, *(given.access for given in graph.inputs))
    )


def thawing(methods: str) -> str:
    """Makes a guard forget what is frozen whenever it falls back, since the reference may be about to train."""
    return re.sub(r"( +)_fall_back\(", r"\1_frozen.pop(self, None)\n\g<0>", methods)


def refresh_method(freezes: bool, may_inherit: bool) -> str:
    """Prints `refresh`, for the end of a class's body. It calls the model's own method of that name, if any."""
    lines = ["def refresh(self, *args, **kwargs):" if may_inherit else "def refresh(self):"]
    if freezes:
        lines += ['"""Forget what was derived from the weights."""', "_frozen.pop(self, None)"]
    else:
        lines.append('"""This kernel holds nothing to forget."""')
    if may_inherit:
        lines.append('return getattr(super(), "refresh", lambda: None)(*args, **kwargs)')
    return "\n\n    " + "\n        ".join(lines)


def with_frozen_weights(program: Program) -> Program:
    changing = program.results | {target for target, _ in program.updates}
    fixed = {
        buffer
        for given, buffer in zip(program.graph.inputs, program.inputs, strict=True)
        if not given.is_argument and buffer not in changing and buffer.span.constant
        if buffer.span == product(buffer.shape)  # It may be channels-last, but `_sample` needs it to have no gaps.
        if buffer.dtype in BYTES
        and (given.is_parameter or (given.is_buffer and buffer.example_bytes <= COMPARED_BYTES))
    }
    # What PyTorch makes of these may be a view, and so hand the caller what is frozen.
    changing |= {b for step in program.steps if not (isinstance(step, Nest) or step.why.library) for b in step.reads}
    names = Names(b.name for b in (*program.inputs, *(b for step in program.steps for b in step.writes)))
    frozen, steps = [], []
    for step in program.steps:
        is_pure = not (step.symbols or step.can_fail) if isinstance(step, Nest) else step.why.library
        is_private = all(buffer.span.constant and buffer not in changing for buffer in step.writes)
        if is_pure and is_private and step.reads and fixed.issuperset(step.reads):
            frozen.append(step)
            fixed.update(step.writes)
            continue
        if isinstance(step, Nest) and step.template:
            template, preparations = step.template.frozen(fixed, names)
            frozen += [Nest((), (), (Store(made, ZERO, const(0, "f32")),), template=how) for how, made in preparations]
            step = replace(step, template=template)
        steps.append(step)
    variants = tuple(map(with_frozen_weights, program.variants))
    return replace(program, steps=[*frozen, *steps], frozen=len(frozen), variants=variants)

"""Prints the `torch.autograd.Function` of a kernel.py that trains, and the lines of `forward` that apply it.

A call that needs less, such as one under `no_grad`, runs the same kernels and skips those whose results it would drop.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpu_runner.compiler.backends.base import Run
from gpu_runner.compiler.backends.guards import print_shape
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.backends.steps import Block, Launches, owned_inputs, returned, updating
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.lazy import contiguous
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.passes.fuse import ExternCall, Program

HELPERS = '''def _laid_out(tensor, dtype, strides=None):
    """Returns the tensor as the kernels read it. Autograd's may be strided, expanded, sparse or a lazy zero."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype is dtype and not (tensor._is_zerotensor() or tensor.is_neg()):
        if tensor.is_contiguous() if strides is None else tensor.stride() == strides:
            return tensor
    if strides is None:
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=tensor.device).copy_(tensor)


_ONLY_ONCE = (
    "this kernel's backward pass cannot be differentiated, so create_graph=True is refused; "
    "use the reference model for a second derivative"
)'''


class _Path(NamedTuple):
    """The steps that some of a program's outputs need."""

    outputs: list[int]
    block: Block
    length: int

    @classmethod
    def to(cls, outputs: Collection[int], program: Program) -> "_Path":
        views = (*(program.outputs[k] for k in outputs), *(new for _, new in program.updates))
        kept = {view.buffer.name for view in views}
        needed, steps = set(kept), list[Nest | ExternCall]()
        for step in reversed(program.steps):
            has_effect = step.can_fail if isinstance(step, Nest) else step.may_raise
            if has_effect or any(buffer.name in needed for buffer in step.writes):
                steps.append(step)
                needed.update(buffer.name for buffer in step.reads)
                rivals = () if isinstance(step, Nest) else step.rival
                needed.update(buffer.name for nest in rivals for buffer in nest.reads)
        return cls(list(outputs), Block(steps[::-1], kept, owned=owned_inputs(program)), len(steps))


class AutogradFunction:
    """The Function for one variant of a program."""

    def __init__(self, forward: Program, backward: Program, name: str) -> None:
        assert forward.graph.training
        self._forward, self._backward, self._name, self._training = forward, backward, name, forward.graph.training
        self._buffers = {i.value.name: b for i, b in zip(forward.graph.inputs, forward.inputs, strict=True)}
        self._sizes = [symbol.name for symbol in forward.graph.symbols]
        self._whole = _Path.to(range(len(forward.outputs)), forward)
        bare = _Path.to(self._training.results, forward)
        self._bare = bare if bare.length < self._whole.length else None
        """The forward pass without the steps that only serve the backward pass."""
        self._parameters = self._passed()
        wanted = self._training.gradients
        self._weights = {given.value.name for given in forward.graph.inputs if not given.is_argument}
        self._all = _Path.to(list(wanted.values()), backward)
        self._fewer: list[tuple[list[str], _Path]] = []
        """Backward passes for when the arguments need no gradients, and for when the weights need none."""
        for skipped in ([name for name in wanted if (name in self._weights) is side] for side in (False, True)):
            path = _Path.to([k for name, k in wanted.items() if name not in skipped], backward)
            if path.outputs and path.length < self._all.length:
                self._fewer.append((skipped, path))

    def _passed(self) -> list[str]:
        """Returns the names of the inputs that the Function takes. `forward` only guards the others."""
        program, training = self._forward, self._training
        used = {b.name for nest in program.nests for b in (*nest.reads, *nest.writes)}
        used |= {b.name for step in program.steps for b in step.reads} | {v.buffer.name for v in program.outputs}
        used |= {buffer.name for old, new in program.updates for buffer in (old, new.buffer)}
        named = {*training.gradients, *training.saved.values()}
        named |= {given.value.name for given in program.graph.inputs if given.is_argument}
        return [name for name, buffer in self._buffers.items() if name in named or buffer.name in used]

    @property
    def runs(self) -> list[Run]:
        paths = [self._whole, *(path for _, path in self._fewer), self._all, *filter(None, [self._bare])]
        return [run for path in paths for run in path.block.runs]

    @property
    def _arguments(self) -> str:
        return ", ".join([*(self._buffers[name].name for name in self._parameters), *self._sizes])

    def definition(self, launches: Launches) -> str:
        lines = [
            *("@staticmethod", f"def forward(_ctx, {self._arguments}):", *indented(self._forward_body(launches)), ""),
            *("@staticmethod", f"def backward(_ctx, {', '.join(self._upstream_names())}):"),
            *indented(self._backward_body(launches)),
        ]
        if self._bare:
            body = [*self._bare.block.lines(self._forward, launches, "return None"), *updating(self._forward)]
            body.append(f"return {', '.join(self._results())}")
            lines += ["", "@staticmethod", f"def without_gradients({self._arguments}):", *indented(body)]
        text = "\n".join([f"class {self._name}(torch.autograd.Function):", *indented(lines)])
        return "\n".join(line.rstrip() for line in text.split("\n"))

    def lines(self, _: Launches, unfused: str) -> list[str]:
        """Prints the body of `ModelNew.forward`, after its guards."""
        results, graph, apply = self._training.results, self._forward.graph, f"{self._name}.apply"
        names = [f"_result[{results.index(k)}]" if k in results else "" for k in range(len(graph.outputs))]
        if len(results) == 1:
            names[results[0]] = "_result"
        lines = [f"_result = {apply}({self._arguments})"]
        if self._bare:
            choice = f"_run = {apply} if torch.is_grad_enabled() else {self._name}.without_gradients"
            lines = [choice, f"_result = _run({self._arguments})"]
        if any(nest.can_fail for nest in self._forward.nests):
            lines += ["if _result is None:", f"    return {unfused}  # To raise PyTorch's own index error."]
        lines += [f"{self._buffers[name].name}.copy_({names[k]})" for name, k in self._training.assignments.items()]
        return [*lines, f"return {graph.returns.format(*names)}"]

    def _results(self) -> list[str]:
        """Autograd would forbid the caller to update in place a view that was made inside a Function."""
        outputs = list(returned(self._forward))
        return [outputs[k] if outputs[k].isidentifier() else f"{outputs[k]}.detach()" for k in self._training.results]

    def _forward_body(self, launches: Launches) -> Iterator[str]:
        program, training = self._forward, self._training
        yield from self._whole.block.lines(program, launches, "return None")
        yield from updating(program)
        outputs = list(returned(program))
        for k, text in zip(training.results, self._results(), strict=True):
            outputs[k] = text if text.isidentifier() else f"_output{k}"
            yield from [] if text.isidentifier() else [f"{outputs[k]} = {text}"]
        saved = [outputs[at] if isinstance(at, int) else self._buffers[at].name for at in training.saved.values()]
        yield from [f"_ctx.save_for_backward({', '.join(saved)})"] if saved else []
        yield from [f"_ctx.sizes = {', '.join(self._sizes)}"] if self._sizes else []
        if constant := [outputs[k] for k in training.results if k not in training.upstream.values()]:
            yield f"_ctx.mark_non_differentiable({', '.join(constant)})"
        if training.flags:
            yield "_ctx.set_materialize_grads(False)"
        yield f"return {', '.join(outputs[k] for k in training.results)}"

    @property
    def _given(self) -> dict[str, Buffer]:
        return {i.value.name: b for i, b in zip(self._backward.graph.inputs, self._backward.inputs, strict=True)}

    def _upstream_names(self) -> list[str]:
        names = {k: self._given[name].name for name, k in self._training.upstream.items()}
        return [names.get(k, f"_none{k}") for k in self._training.results]

    def _backward_body(self, launches: Launches) -> Iterator[str]:
        program, training, given = self._backward, self._training, self._given
        yield from ("if torch.is_grad_enabled():", "    raise RuntimeError(_ONLY_ONCE)")
        yield from [f"{', '.join(self._sizes)} = _ctx.sizes"] if self._sizes else []
        if training.saved:
            yield f"[{', '.join(given[name].name for name in training.saved)}] = _ctx.saved_tensors"
            yield "_ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, so that each is freed after use."
        for each, buffer in zip(program.graph.inputs, program.inputs, strict=True):
            name = each.value.name
            strides = "" if buffer.strides == contiguous(buffer.shape) else f", {print_shape(buffer.strides)}"
            if flag := training.flags.get(training.upstream.get(name, -1)):
                options = f'dtype=torch.{buffer.dtype}, device="{each.value.device or program.graph.device}"'
                yield from (f"{flag} = 1 if {buffer.name} is None else 2", f"if {buffer.name} is None:")
                yield f"    {buffer.name} = torch.zeros({print_shape(buffer.shape)}, {options})"
            # A hook on saved tensors may hand one back in another layout.
            laid_out = f"_laid_out({buffer.name}, torch.{buffer.dtype}{strides})"
            yield f"{buffer.name} = {laid_out if name in training.saved or name in training.upstream else each.access}"
        lines = []
        for skipped, path in self._fewer:
            needs = " or ".join(f"_ctx.needs_input_grad[{self._parameters.index(name)}]" for name in skipped)
            lines += [f"if not ({needs}):", *indented(self._gradients(path, launches))]
        lines += self._gradients(self._all, launches)
        if any(isinstance(step, ExternCall) for step in program.steps):  # `backward()` may be called under autocast.
            lines = ["with torch._C._DisableAutocast():", *indented(lines)]
        yield from lines

    def _gradients(self, path: _Path, launches: Launches) -> list[str]:
        program, training = self._backward, self._training
        outputs, handed_out = list(returned(program)), set[str]()

        def gradient(name: str) -> str:
            if (k := training.gradients.get(name)) is None or k not in path.outputs:
                return "None"
            # Equal gradients are computed once. Autograd would make two views of them the `.grad` of two tensors.
            text, memory = outputs[k], program.outputs[k].buffer.name
            if memory in handed_out and (name in self._weights or text != memory):
                text += ".clone()"
            handed_out.add(memory)
            if name not in training.sources:
                return text
            # As in eager, a tensor that reaches only unused outputs gets no gradient, and so no weight decay.
            is_used = " or ".join(f"{training.flags[source]} == 2" for source in training.sources[name])
            return f"{text} if {is_used} else None"

        gradients = [*map(gradient, self._parameters), *["None"] * len(self._sizes)]
        steps = path.block.lines(program, launches, 'raise IndexError("index out of range")')
        return [*steps, f"return {', '.join(gradients)}"]

"""One compiled graph, in the form that AOTAutograd calls and keeps in its cache on disk."""

import ast
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any, Literal, cast

import torch
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.schedule import Schedule
from fusewright.backend.kept_places import exportable, link
from fusewright.backend.training_call import Wiring
from gpu_runner.compiler import CompiledGraph, compile_graph, load_source

Role = Literal["inference", "forward", "backward"]
_loaded: ContextVar[list["Executable"]] = ContextVar("loaded")
_derived: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
"""What every graph has derived from frozen weights. A prefill and a decode graph then share one packed copy."""


@dataclass(eq=False)
class Executable(OutputCode):
    source: str
    """A module whose `call(args)` runs the graph."""
    graph_json: str
    dsl: str
    schedule: Schedule
    positions: tuple[int, ...] | None
    """Where each of its arguments is among those of Dynamo's graph, unless AOTAutograd has unwrapped or merged any."""
    updated: tuple[int, ...]
    """The positions of its own arguments that it writes to."""
    static: tuple[int, ...] = ()
    """Likewise, of those whose addresses are not expected to change."""
    role: Role = "inference"
    wiring: Wiring | None = None
    """A backward graph may have this."""
    cudagraphs: bool = False
    tuned: dict[str, Schedule] = field(default_factory=dict)
    """The schedules that measured fastest, by kernel."""
    plain: "Executable | None" = None
    """If it calls kept kernels, the compiler's own version, which serves the calls that none of them does."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __call__(self, inputs: Sequence[Any]) -> Any:
        results = self.run(inputs)
        if self.role == "forward":  # A view would require grad as soon as its base does, even if it was detached.
            return [t.detach() if isinstance(t, torch.Tensor) and t._is_view() else t for t in results]
        return results

    def post_compile(self, example_inputs: Sequence[Any], *_: Any) -> None:
        """Builds and loads the kernels, whether they are new or come from the cache."""
        self._boxed_call = True  # AOTAutograd's wrappers copy the instance's attributes, and not the class's.
        self.module = load_function(self.source)
        self.run: Callable[[Sequence[Any]], Any] = self.module.call
        if gpus := {arg.device for arg in example_inputs if isinstance(arg, torch.Tensor) and arg.is_cuda}:
            self.run = self._on_gpu(gpus.pop().index, len(example_inputs))
        _loaded.get([]).append(self)

    def prepare_for_serialization(self) -> None:
        """AOTAutograd calls this on a copy."""
        for name in ("module", "run", "graph", "compiled"):
            vars(self).pop(name, None)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Triton has a cache of its own."""

    @cached_property
    def graph(self) -> Graph:
        return Graph.model_validate_json(self.graph_json)

    @cached_property
    def compiled(self) -> CompiledGraph:
        """The program, which only reports and diagnoses need, and so the cache does not hold."""
        return replace(compile_graph(self.graph, self.dsl, self.schedule), tuned=self.tuned)

    def forget(self) -> None:
        """Drops what was derived from frozen weights."""
        if frozen := getattr(self.module, "frozen", None):
            frozen.forget()

    def _on_gpu(self, index: int, arguments: int) -> Callable[[Sequence[Any]], Any]:
        call = self.module.call

        def run(args: Sequence[Any]) -> Any:
            with torch.cuda.device(index):
                results = call(args)
            if isinstance(args, list):
                args.clear()  # CUDA graph trees count the references to their inputs.
            return results

        if not self.cudagraphs:
            return run
        from torch._inductor.compile_fx import cudagraphify
        from torch._inductor.cudagraph_utils import PlaceholderInfo

        outputs: list[str | None] = [None for _ in cast(ast.List, ast.parse(self.graph.returns, mode="eval").body).elts]
        return cudagraphify(
            run,
            self.static,
            device_index=index,
            stack_traces=outputs,
            is_backward=False,
            is_inference=True,
            # PyTorch looks an updated input up here, to say why it runs that call without a CUDA graph.
            placeholders=[PlaceholderInfo(f"args[{k}]", None, [], None) for k in range(arguments)],
            mutated_input_idxs=self.updated,
        )


def load_function(source: str) -> ModuleType:
    with unset_fake_temporarily():
        module = load_source(exportable(source))
    link(module)
    if hasattr(module, "_Frozen"):
        module._Frozen.shared = _derived
    return module


@contextlib.contextmanager
def collecting() -> Iterator[list[Executable]]:
    """Lists the executables that are loaded inside. AOTAutograd returns only its own wrappers around them."""
    token = _loaded.set(loaded := list[Executable]())
    try:
        yield loaded
    finally:
        _loaded.reset(token)

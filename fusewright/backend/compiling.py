"""Takes a graph from Dynamo through AOTAutograd and the compiler, or finds the result in AOTAutograd's cache."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    PlainAOTOutput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

import gpu_runner.compiler
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.schedule import SDPA
from agent_runtime.errors import NoKernelError
from agent_runtime.version import VERSION
from fusewright.backend.agreement import sharing
from fusewright.backend.executable import Executable, Role, collecting
from fusewright.backend.kept.adopting import adopt, mention_training_kernels
from fusewright.backend.kept.choosing import Uses, stored
from fusewright.backend.kept.training import with_training_kernels
from fusewright.backend.options import Options
from fusewright.backend.splitting import name_of, updates_in
from fusewright.backend.tuning import tuned_schedules
from fusewright.backend.wiring import wiring_of
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.aten import ObstacleError, Origin, encode_aten, order_of
from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.frontend.training.dropout import rewrite_dropout
from gpu_runner.compiler.frontend.training.floats import with_floats_as_tensors
from gpu_runner.compiler.frontend.training.partitioning import differentiating, partition
from gpu_runner.compiler.tuning.kernels import graph_schedule
from gpu_runner.problem.loading import describe, tensors_in
from gpu_runner.settings import is_strict
from orchestrator.storage.kernel_store import Kept


class Compiled(NamedTuple):
    run: Callable[..., Any]
    """It takes the place of Dynamo's graph."""
    forward: Executable
    backward: Executable | None = None


def compile_dynamo_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options, uses: Uses) -> Compiled:
    """Raises `NoKernelError` if the graph cannot be compiled. `uses` learns what became of any kept kernels."""
    values = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    device = _device_of(values)
    placeholders = module.graph.find_nodes(op="placeholder")
    origins = [_origin(node, given) for node, given in zip(placeholders, inputs, strict=True)]
    kernels, trainers = list[Kept](), list[Kept]()
    with _without_kept_on_failure(uses, options):
        kernels = stored(uses, options)
        if options.allow_model_code and _needs_gradients(module):
            trainers = [kept for kept in kernels if kept.receipt.backward]
        if trainers:
            module = with_training_kernels(module, device, origins, trainers, options, uses)
    compiled = _lowered(module, inputs, replace(options, allow_model_code=False), device, origins, not uses.calls)
    for half in filter(None, (compiled.forward, compiled.backward)) if kernels else ():
        with _without_kept_on_failure(uses, options):
            adopt(half, inputs, kernels, options, uses)
            if half is compiled.forward and not trainers:
                mention_training_kernels(half, kernels, options, uses)
    return compiled


@contextlib.contextmanager
def _without_kept_on_failure(uses: Uses, options: Options) -> Iterator[None]:
    """Whatever is wrong with the store or with a kernel in it, the compiler's own version of the graph still serves."""
    before = dict(uses.calls)
    try:
        yield
    except RestartAnalysis:
        raise
    except Exception as error:
        uses.calls, note = before, f"the kept kernels are not used for this graph: {describe(error, alone=False)}"
        if not options.allow_model_code:
            uses.notes[note] = None
        elif is_strict():
            raise
        else:
            uses.warn(note)


def _lowered(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, device: str, origins: list[Origin], caches: bool
) -> Compiled:
    """A graph that names the places of kept kernels holds only in this process, so it must not be cached."""
    compiler = _Compiler(module, options, device, origins)
    # Source lines are in the key only for the sake of reports.
    lines = [node.meta.get("stack_trace") for node in module.graph.nodes]
    machine = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), torch.cpu._is_avx512_bf16_supported()
    # AOTAutograd's own key does not say which inputs share memory, and it merges those if one is updated.
    shared = sharing([given for given in inputs if type(given) in (Tensor, torch.nn.Parameter)])
    facts = _own_digest(), options, machine, origins, lines, shared
    tag = f"{torch.compiler.config.cache_key_tag} fusewright {hashlib.sha256(repr(facts).encode()).hexdigest()}"
    with (
        aot_config.patch({"bundled_autograd_cache": True} | ({} if caches else {"enable_autograd_cache": False})),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        inductor_config.patch(fallback_random=True),  # Or tracing would drop a random operator that is not used.
        # A checkpoint may run the same code with and without gradients, and must get the same masks.
        decomposing(training=_needs_gradients(module) or _has_attention_dropout(module)) as table,
        differentiating(),
        collecting() as loaded,
    ):
        lowering = aot_autograd(
            inference_compiler=SerializableAOTDispatchCompiler(Executable, compiler.inference),
            fw_compiler=SerializableAOTDispatchCompiler(Executable, compiler.forward),
            bw_compiler=SerializableAOTDispatchCompiler(Executable, compiler.backward),
            partition_fn=partition,
            decompositions=table,
            keep_inference_input_mutations=True,
        )
        run = lowering(module, inputs)
    halves = {executable.role == "backward": executable for executable in loaded}
    # Dynamo keeps itself out of what a back end returns, so AOTAutograd's wrapper to that end only costs time.
    return Compiled(run.__wrapped__, halves[False], halves.get(True))  # type: ignore[attr-defined]


class _Compiler:
    def __init__(self, dynamo: fx.GraphModule, options: Options, device: str, origins: list[Origin]) -> None:
        self.options, self.device, self.origins = options, device, origins
        self.dsl = "triton" if options.triton or device != "cpu" else "cpp"
        self.updates = updates_in(dynamo)
        self.eager_outputs = [node.meta.get("example_value") for node in _outputs(dynamo)]
        self._primals: dict[str, Origin] = {}
        """The forward graph's inputs, by the names that the backward graph has for them too."""

    def inference(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Executable:
        rewrite_dropout(module.graph)
        return self.forward(module, inputs, "inference")

    def forward(self, module: fx.GraphModule, inputs: Sequence[Any], role: Role = "forward") -> Executable:
        metadata = TracingContext.get().fw_metadata
        assert metadata
        if any(info.mutates_metadata for info in metadata.input_info):
            raise NoKernelError("it changes the shape or the storage of an input")
        sources = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
        if any(isinstance(source, SyntheticBaseAOTInput | ViewBaseAOTInput) for source in sources):
            # AOTAutograd passes their common base in their place, and nothing guards its shape.
            raise ObstacleError("it updates an input that overlaps another", {*self.updates} or {None})
        positions = [source.idx if isinstance(source, PlainAOTInput) else None for source in sources]
        origins = [Origin("x") if k is None else self.origins[k] for k in positions]
        if role == "forward":
            with_floats_as_tensors(module.graph, _follows_sizes)
            metadata.bw_donated_idxs = []  # Or AOTAutograd refuses `retain_graph`.
            # An unsafe view has its own version counter, so autograd would miss an update of an output that is saved.
            metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0
            # The promise of `freeze` cannot cover a weight that is being trained.
            pairs = zip(origins, metadata.input_info, strict=True)
            origins = [Origin(origin.name) if info.requires_grad else origin for origin, info in pairs]
            self._forward = module, metadata
            self._primals = dict(zip(_names(module), origins, strict=True))
        graph = encode_aten(module, self.device, origins, self._orders(module))
        return self._executable(
            module,
            inputs,
            graph.model_copy(update={"is_forward_half": role == "forward"}),
            role=role,
            positions=None if None in positions else tuple(k for k in positions if k is not None),
            updated=tuple(k for k, info in enumerate(metadata.input_info) if info.mutates_data),
            static=tuple(metadata.static_input_indices),
        )

    def backward(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Executable:
        with_floats_as_tensors(module.graph, _follows_sizes)
        origins = [self._primals.get(name, Origin(name.rstrip("0123456789_"))) for name in _names(module)]
        graph = encode_aten(module, self.device, origins, {}).model_copy(update={"owns_inputs": True})
        names = [given.value.name for given in graph.inputs if given.value.name in graph.updates]
        updated = tuple(int(name.rpartition(":")[2]) for name in names)
        wiring = wiring_of(self._forward[0], module, self._forward[1])
        return self._executable(module, inputs, graph, role="backward", positions=None, updated=updated, wiring=wiring)

    def _executable(self, module: fx.GraphModule, inputs: Sequence[Any], graph: Graph, **facts: Any) -> Executable:
        schedule = graph_schedule(self.dsl, torch.get_num_threads(), self.options.freeze, self.options.autotune)
        if self.dsl == "cpp":
            schedule = schedule.model_copy(update={"native_bfloat16": torch.cpu._is_avx512_bf16_supported()})
        with unset_fake_temporarily():
            compiled = compile_graph(graph, self.dsl, schedule)
            if self.options.autotune and self.dsl == "cpp":
                compiled = replace(compiled, tuned=tuned_schedules(compiled))
        wants_cudagraphs = self.options.cudagraphs and self.device == "cuda" and facts["role"] == "inference"
        executable = Executable(
            source=compiled.function(),
            graph_json=graph.model_dump_json(),
            dsl=self.dsl,
            schedule=schedule,
            cudagraphs=wants_cudagraphs and _can_be_captured(module),
            tuned=dict(compiled.tuned),
            **facts,
        )
        executable.post_compile(inputs)
        return executable

    def _orders(self, module: fx.GraphModule) -> dict[int, tuple[int, ...]]:
        """Returns the layouts of eager's outputs, by their positions among the ATen graph's."""
        sources = enumerate(module.graph.output_node().meta.get("desc") or ())
        outputs = {k: self.eager_outputs[source.idx] for k, source in sources if isinstance(source, PlainAOTOutput)}
        orders = {k: order_of(output) for k, output in outputs.items() if isinstance(output, Tensor)}
        return {k: order for k, order in orders.items() if order is not None}


def _needs_gradients(module: fx.GraphModule) -> bool:
    return any(value.grad_fn is not None and value.requires_grad for value in _computed(module))


def _has_attention_dropout(module: fx.GraphModule) -> bool:
    """Attention hides its dropout unless it is decomposed, as it is for training."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if "attention" in name_of(node)):
        is_training = node.kwargs.get("training", True)
        if name_of(node) == SDPA and _dropout_of(node, 4):
            return True
        if node.target is F.multi_head_attention_forward and _dropout_of(node, 10) and is_training:
            return True
    return False


def _dropout_of(node: fx.Node, position: int) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get("dropout_p")


def _follows_sizes(number: torch.SymFloat) -> bool:
    symbols = number.node.expr.free_symbols
    return bool(symbols) and all(symbol.is_integer for symbol in symbols)


def _names(module: fx.GraphModule) -> list[str]:
    return [node.name for node in module.graph.find_nodes(op="placeholder")]


def _outputs(module: fx.GraphModule) -> Sequence[Any]:
    results: Sequence[Any] = module.graph.output_node().args[0]  # type: ignore[assignment]
    return [result if isinstance(result, fx.Node) else module.graph.output_node() for result in results]


def _computed(module: fx.GraphModule) -> list[Tensor]:
    return tensors_in([node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"])


def _device_of(values: Sequence[Tensor]) -> str:
    others = sorted({str(value.device) for value in values if value.device.type != "cpu"})
    if len(others) > 1 or (others and not others[0].startswith("cuda")):
        raise NoKernelError(f"it runs on {' and '.join(others)}, and the back end serves a CPU or one GPU")
    return "cuda" if others else "cpu"


def _origin(placeholder: fx.Node, given: Any) -> Origin:
    """Names an input after the end of its path, such as `q_proj_weight`."""
    path = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    words = [word for word in re.findall(r"[A-Za-z]\w*", path) if word not in ("L", "G", "self", "modules")]
    name = "_".join([word for word in words if word not in ("parameters", "buffers")][-2:]) or "x"
    if isinstance(given, torch.nn.Parameter):
        return Origin(name, "parameter")
    # A buffer may be state. If it was made under inference_mode, nothing would tell a frozen graph of its updates.
    is_buffer = "._buffers[" in path and isinstance(given, Tensor) and not given.is_inference()
    return Origin(name, "buffer" if is_buffer else "argument")


def _can_be_captured(module: fx.GraphModule) -> bool:
    from torch._dynamo.backends.cudagraphs import get_device_node_mapping
    from torch._inductor.cudagraph_utils import check_multiple_devices_or_any_cpu_nodes
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    on_one_gpu = not check_multiple_devices_or_any_cpu_nodes(get_device_node_mapping(module))
    results = fx.node.map_arg(module.graph.output_node().args[0], lambda node: node.meta.get("val"))
    has_floats = any(isinstance(result, float | torch.SymFloat) for result in tree_leaves(results))
    return on_one_gpu and not has_floats and not get_first_incompatible_cudagraph_node(module)


@functools.cache
def _own_digest() -> str:
    """Sums up the compiler's source, so that an edited or upgraded one finds nothing stale in the cache."""
    digest = hashlib.sha256(VERSION.encode())
    for folder in (Path(gpu_runner.compiler.__file__).parent, Path(__file__).parent):
        for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cpp")):
            digest.update(path.read_bytes())
    return digest.hexdigest()

"""Gets Inductor's kernels for an H100 with no GPU, and counts them. This rests on PyTorch's private API.

Inductor compiles fake tensors that claim to be on a GPU. The code that it writes then runs on meta tensors, with each
launch compiled and counted. Whatever Inductor decides by timing is left undecided: it pads no matmul, and adds no
config. It also folds no constants, for which it needs real tensors.
"""

import contextlib
import hashlib
import importlib.metadata
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from agent_runtime.contracts.problem import Problem
from benchmarks.emulated import ours
from gpu_runner.measure import traffic
from gpu_runner.measure.traffic.counts import Traffic
from gpu_runner.measure.traffic.recording import ATTENTION, Recorder, attention_result
from gpu_runner.problem.loading import load_problem, run_module
from gpu_runner.targets import TARGETS

H100 = TARGETS[ours.TARGET]
_STORED = TypeAdapter(Traffic)


def cached(problem: Problem, folder: Path, counting: Callable[[Problem], Traffic]) -> Traffic:
    """Returns the count from `folder`, or makes it. It is kept until the problem, a version or the method changes."""
    method = [path.read_text() for path in (Path(__file__), *sorted(Path(traffic.__file__).parent.glob("*.py")))]
    versions = [importlib.metadata.version(package) for package in ("torch", "triton")]
    path = folder / f"{hashlib.sha256(repr([problem.source, versions, method]).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return _STORED.validate_json(path.read_bytes())
    counted = counting(problem)
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_STORED.dump_json(counted))
    return counted


def pretend(cache: Path) -> None:
    """Makes Inductor believe in an H100, for the rest of this process's life."""
    ours.pretend(cache)
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import compile_fx, config  # noqa: F401  Its modules must be loaded to be patched.
    from torch._inductor.fx_passes import fuse_attention, joint_graph
    from torch._inductor.runtime import triton_helpers

    properties = types.SimpleNamespace(
        name=H100.product,
        major=9,
        minor=0,
        gcnArchName="",
        warp_size=H100.warp,
        multi_processor_count=H100.processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=H100.resident_threads,
        max_threads_per_block=1024,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=H100.shared_bytes,
        L2_cache_size=H100.l2_bytes,
        total_memory=80 << 30,
    )
    answers = {"get_device_properties": properties, "current_device": 0, "is_bf16_supported": True}
    for name, answer in (answers | {"get_compute_capability": 90}).items():
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))
    vars(torch.cuda).update(_lazy_init=lambda: None, _DeviceGuard=contextlib.nullcontext)
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda _: 0)
    vars(triton_helpers).update(set_driver_to_gpu=lambda: None)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and "has_triton" in vars(module):
            vars(module).update(has_triton=lambda: True)
    off = "shape_padding joint_graph_constant_folding fx_graph_cache autotune_local_cache use_static_cuda_launcher"
    for name, setting in (dict.fromkeys(off.split(), False) | {"compile_threads": 1}).items():
        setattr(config, name, setting)
    if not torch.version.cuda:  # This build cannot trace the rewrite patterns on a GPU, and they match on any device.
        trace_patterns = joint_graph.lazy_init
        vars(joint_graph).update(lazy_init=lambda *devices: trace_patterns(*(torch.device("cpu") for _ in devices)))
    # AOTAutograd calls this method, which asks the device for a guard before it dispatches.
    torch.Tensor.copy_ = lambda *args, **kwargs: torch.ops.aten.copy_(*args, **kwargs)  # type: ignore[method-assign]
    # To Inductor, an operator that it does not know is one call, as a GPU's flash attention is.
    schema = "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask) -> Tensor"
    torch.library.define(f"scorecard::{ATTENTION}", schema)
    torch.library.register_fake(f"scorecard::{ATTENTION}", lambda query, _, value, __: attention_result(query, value))
    vars(fuse_attention).update(_scaled_dot_product_attention=_attend)  # Inductor finds some that is written out.


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Any:
    return getattr(torch.ops.scorecard, ATTENTION)(query, key, value, attn_mask)


@torch.no_grad()
def count(problem: Problem) -> Traffic:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    recorder = Recorder()

    def run(tuner: Any, *args: Any, **_: Any) -> None:
        compiled = [(config, tuner._precompile_config(config).kernel) for config in tuner.configs]
        fitting = [(config, kernel) for config, kernel in compiled if kernel.metadata.shared <= H100.shared_bytes]
        for _config, kernel in fitting:
            recorder.may_launch(kernel)
        config, kernel = fitting[0]
        args, grid = tuner._interpret_args_grid(args, config)
        names = [parameter.name for parameter in tuner.fn.params if not parameter.is_constexpr]
        recorder.launched(kernel, grid, dict(zip(names, args, strict=True)), config.kwargs)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(CachingAutotuner, run=run, precompile=lambda *_, **__: None),
    ):
        loaded = load_problem(problem, "meta", folder)
        code, given = _generated(loaded.model(), loaded.inputs(0))
        module = run_module(code, "inductor.py", folder)
        vars(module).update(
            empty_strided_cuda=lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"),
            copy_if_misaligned=lambda tensor: tensor,
        )
        with recorder.watching():
            returned = module.call(list(given))
    return recorder.traffic(given, returned)


class _WholeAttention(TorchFunctionMode):
    """Traces attention as one call. Without a GPU, PyTorch would take it apart into matmuls and a softmax."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = getattr(func, "__name__", "").partition(".")[0] == ATTENTION
        return (_attend if is_attention else func)(*args, **(kwargs or {}))


class _Generated(BaseException):
    """Carries the code out of Inductor before that loads it. An `Exception` would be wrapped."""


def _generated(model: torch.nn.Module, inputs: list[Any]) -> tuple[str, list[Tensor]]:
    """Returns the code that Inductor writes for inference, and the tensors that its `call` takes."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    leaves, structure = tree_flatten([dict(model.named_parameters()) | dict(model.named_buffers()), tuple(inputs)])
    given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def forward(*tensors: Tensor) -> list[Any]:
        rest = iter(tensors)
        state, args = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
        with _WholeAttention():
            return tree_leaves(torch.func.functional_call(model, state, args))

    def stop(graph: Any, *_: Any, **__: Any) -> NoReturn:
        raise _Generated(graph.codegen()[0].value)

    # A build without CUDA cannot even index a fake tensor on a GPU. So the graph is traced first, and then moved.
    graph = make_fx(forward)(*given)
    for node in graph.graph.nodes:
        node.meta.pop("val", None)
        if node.kwargs.get("device") == torch.device("meta"):
            node.update_kwarg("device", torch.device("cuda:0"))
    graph.recompile()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda:0") for t in given]
    context = torch._guards.TracingContext(mode)
    with mock.patch.object(GraphLowering, "compile_to_module", stop), torch._guards.tracing(context):
        try:
            compile_fx(graph, fakes)
        except _Generated as generated:
            return generated.args[0], given
    raise RuntimeError("Inductor wrote no code")

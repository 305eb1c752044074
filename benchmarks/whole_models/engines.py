"""The ways to run a model. Each takes a workload and a folder, and returns the call to time."""

import contextlib
import fcntl
import io
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.whole_models.cases import Workload

Call = Callable[[], Any]
EAGER, INDUCTOR, ORT, OPENVINO = "eager", "Inductor", "ONNX Runtime", "OpenVINO"
FROZEN, DEFAULT, DYNAMO = "ours, frozen", "ours, default", "Dynamo alone"


def _compiled(work: Workload, **settings: Any) -> Call:
    """Only `forward` is compiled, so that `generate` uses it too."""
    work.model.forward = torch.compile(work.model.forward, **settings)
    return work.run


def _inductor(work: Workload, _: Path) -> Call:
    config: Any = import_module("torch._inductor.config")
    config.freezing = True  # Dynamo reads it too, so it cannot be one of torch.compile's options.
    return _compiled(work)


def _onnx_file(work: Workload, folder: Path) -> str:
    """Exports the model at the inputs' own shapes, once for both engines and for later runs."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock, contextlib.redirect_stdout(io.StringIO()):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            torch.onnx.export(work.model, work.inputs, folder / "model.onnx")
            (folder / "done").touch()
    return str(folder / "model.onnx")


def _onnx_runtime(work: Workload, folder: Path) -> Call:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(_onnx_file(work, folder), options, providers=["CPUExecutionProvider"])
    feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), work.inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def _openvino(work: Workload, folder: Path) -> Call:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
    compiled = import_module("openvino").Core().compile_model(_onnx_file(work, folder), "CPU", settings)
    request, arrays = compiled.create_infer_request(), [tensor.numpy() for tensor in work.inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


ENGINES: dict[str, Callable[[Workload, Path], Call]] = {
    EAGER: lambda work, _: work.run,
    INDUCTOR: _inductor,
    ORT: _onnx_runtime,
    OPENVINO: _openvino,
    FROZEN: lambda work, _: _compiled(work, backend="fusewright", options={"freeze": True}),
    DEFAULT: lambda work, _: _compiled(work, backend="fusewright"),
    DYNAMO: lambda work, _: _compiled(work, backend="eager"),
}

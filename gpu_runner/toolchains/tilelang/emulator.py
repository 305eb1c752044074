"""Emulates TileLang with no GPU. A kernel is compiled for the target, or run tile by tile by TileLang's `c` target."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.cuda.backend import tilelang_callback_cuda_compile

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.emulation import cubin
from gpu_runner.toolchains.emulation.base import Hardware

_ON_CHIP = re.compile(r'"(shared\.dyn|shared|local\.fragment)"')


def compile_launches(hardware: Hardware) -> None:
    # It uses Hopper's own instructions, which only the `a` architecture has.
    # From Hopper on, the tensor cores' instructions are only in the architecture's own variant.
    variant = "a" if (hardware.target.capability or (0, 0)) >= (9, 0) else ""
    target = tvm.target.Target({"kind": "cuda", "arch": hardware.target.name + variant})

    def build(func: Any, out_idx: Any, pass_configs: Any, **_: Any) -> Callable[..., Any]:
        configs = tilelang.transform.pass_config.normalize_pass_configs(pass_configs)
        with target, tvm.transform.PassContext(opt_level=3, config=configs):
            lowered = tilelang.lower(func, target=target)
        image = bytes(tilelang_callback_cuda_compile(lowered.kernel_source, target, configs))

        def call(*arguments: Any) -> Any:
            sizes, returned = _unwritten_results(lowered.params, out_idx, arguments)
            for kernel in lowered.device_mod.functions.values():
                hardware.launch(_resources(kernel.attrs, image, sizes))
            return returned

        return call

    _intercept(hardware, build)


def emulate_launches(hardware: Hardware) -> None:
    hardware.blind_spots["TileLang runs one block and one thread at a time on a CPU, so no race was looked for"] = None

    def build(func: Any, out_idx: Any, compile_with: Callable[..., Any], **_: Any) -> Callable[..., Any]:
        options = {"target": "c", "execution_backend": "cython", "pass_configs": {"tirx.disable_vectorize": True}}
        try:
            kernel = compile_with(func=_one_thread(func), out_idx=out_idx, **options)
        except Exception as error:  # noqa: BLE001  It has compiled for the GPU, so whatever this is, is the CPU's lack.
            hardware.give_up(f"TileLang cannot run it on a CPU: {str(error).strip().partition('. ')[0][:200]}")

        def call(*arguments: Any) -> Any:
            hardware.launch(Resources(kernel=f"{func.attrs['global_symbol']}_kernel"))
            return kernel(*arguments)

        return call

    _intercept(hardware, build)


def _intercept(hardware: Hardware, build: Callable[..., Callable[..., Any]]) -> None:
    """Replaces `cached`, in which both `tilelang.jit` and `tilelang.compile` end."""
    jit = vars(importlib.import_module("tilelang.jit"))
    cached = jit["cached"]
    jit["cached"] = lambda **given: build(**given, compile_with=cached)
    tilelang.autotuner.AutoTuner.run = lambda *_, **__: hardware.give_up("TileLang's autotuner needs a GPU")


def _one_thread(func: Any) -> Any:
    """Turns shared memory and fragments into local arrays, and parallel and pipelined loops into plain ones."""
    func, tir = tvm.ir.load_json(_ON_CHIP.sub('"local"', tvm.ir.save_json(func))), tvm.tirx

    def serial(loop: Any) -> Any:
        if loop.kind == tir.ForKind.THREAD_BINDING:
            return None
        return tir.For(loop.loop_var, loop.min, loop.extent, tir.ForKind.SERIAL, loop.body, step=loop.step)

    return func.with_body(tir.stmt_functor.ir_transform(func.body, None, serial, ["tirx.For"]))


def _unwritten_results(parameters: list[Any], out_idx: Any, arguments: tuple[Any, ...]) -> tuple[dict[str, int], Any]:
    """Returns the dynamic sizes, and zeros in the shape of the call's results."""
    outputs = [k % len(parameters) for k in ([out_idx] if isinstance(out_idx, int) else out_idx or ())]
    inputs = [parameter for k, parameter in enumerate(parameters) if k not in outputs]
    if len(inputs) != len(arguments):
        raise TypeError(f"the kernel takes {len(inputs)} arguments, and was given {len(arguments)}")
    sizes = {}
    for position, (parameter, given) in enumerate(zip(inputs, arguments, strict=True)):
        for size, actual in zip(parameter.shape, getattr(given, "shape", ()), strict=False):
            if isinstance(size, tvm.tirx.Var):
                sizes[size.name] = actual
            elif _value(size, {}) not in (None, actual):
                raise ValueError(f"argument {position} has shape {list(given.shape)}, not {parameter.shape}")
    results = [
        torch.zeros([_value(size, sizes) or 1 for size in parameters[k].shape], dtype=parameters[k].torch_dtype())
        for k in outputs
    ]
    return sizes, results[0] if len(results) == 1 else results


def _value(size: Any, sizes: dict[str, int]) -> int | None:
    if isinstance(size, int):
        return size
    known: dict[Any, Any] = {}

    def visit(node: Any) -> None:
        if isinstance(node, tvm.tirx.Var) and node.name in sizes:
            known[node] = tvm.tirx.IntImm(node.dtype, sizes[node.name])

    tvm.tirx.stmt_functor.post_order_visit(size, visit)
    result = tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(size, known))
    return int(result) if isinstance(result, tvm.tirx.IntImm) else None


def _resources(attributes: Any, image: bytes, sizes: dict[str, int]) -> Resources:
    extents = {str(name): _value(size, sizes) or 1 for name, size in attributes["thread_extent"].items()}
    usage = cubin.usage(image, name := str(attributes["global_symbol"]))
    return Resources(
        kernel=name,
        grid=tuple(extents.get(f"blockIdx.{axis}", 1) for axis in "xyz"),
        threads=extents.get("threadIdx.x", 1) * extents.get("threadIdx.y", 1) * extents.get("threadIdx.z", 1),
        registers=usage.registers,
        spilled_bytes=usage.spilled_bytes,
        shared_bytes=usage.static_shared_bytes + (_value(attributes.get("dyn_shared_memory_buf", 0), sizes) or 0),
    )

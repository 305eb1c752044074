"""The parts of the accelerator path that need no accelerator: baselines, the profiler's digest, CANN's command line."""

import functools
import os
import types
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.measure.baselines import Baselines, warm_up
from gpu_runner.measure.bursts import _sample_of, sample_places
from gpu_runner.measure.roofline import _Operations, attention_formulas
from gpu_runner.service.inspector import _architecture
from gpu_runner.toolchains.ascendc.build import build_ascendc
from gpu_runner.verify import nsight
from tests.support.generating import problem

HEAD = '"ID","Process ID","Process Name","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"'
PRINTED = f"""==PROF== Connected to process 7 (/usr/bin/python3)
{HEAD}
"0","7","python3","f(float *, int)","Command line profiler metrics","gpu__time_duration.sum","ns","12,345"
"0","7","python3","f(float *, int)","Command line profiler metrics","launch__registers_per_thread","register","32"
"0","7","python3","f(float *, int)","Command line profiler metrics","lts__t_sector_hit_rate.pct","%","n/a"
==PROF== Disconnected from process 7
"1","7","python3","g","Command line profiler metrics","gpu__time_duration.sum","ns","800"
"""


def test_the_digest_has_a_line_for_each_launch_or_the_reason_for_none():
    assert nsight.digest(PRINTED) == "f(float *, int): 12,345 ns, 32 registers\ng: 800 ns"
    assert "ERR_NVGPUCTRPERM" in nsight.digest("==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM - no permission")


def program(folder, name, script, monkeypatch):
    (folder / name).write_text(f"#!/bin/bash\n{script}")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_the_profiled_process_runs_the_kernel_confined(runner, tmp_path, monkeypatch):
    """The stand-in for ncu runs the process that it is given, which gets as far as starting CUDA's profiler."""
    script = f'while [[ $2 != -P ]]; do shift; done; "$@"; ls "${{@: -1}}"/called >/dev/null && cat <<"E"\n{PRINTED}E'
    program(tmp_path, "ncu", script, monkeypatch)
    kernel = f"""import os, pytest, torch
with pytest.raises(PermissionError): open({str(tmp_path / "ncu")!r})
class ModelNew(torch.nn.Module):
    def forward(self, x): open("called", "w").close()"""
    prepared = runner.prepare(Problem(source=problem("x: return -x", "torch.ones(2)"), dsl="cpp"))
    assert nsight.digest_of(runner.sandbox, VerifyJob(prepared=prepared, source=kernel)) == ""
    prepared = prepared.model_copy(update={"machine": prepared.machine.model_copy(update={"target": "sm_90"})})
    assert nsight.digest_of(runner.sandbox, VerifyJob(prepared=prepared, source=kernel)).endswith("g: 800 ns")


def test_an_ascendc_launcher_gets_the_stream_and_its_arguments(tmp_path, monkeypatch):
    """The stand-in for bisheng compiles plain C++."""
    program(
        tmp_path, "bisheng", "[[ $* == *dav-2201* ]] && c++ -shared -fPIC -x c++ kernel.asc -o kernel.so", monkeypatch
    )
    npu = types.SimpleNamespace(current_stream=lambda: types.SimpleNamespace(npu_stream=1 << 40))
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    source = 'extern "C" void f(void* s, double* out, long n, float x) { out[0] = (long)s + n + (double)x; }'
    build_ascendc(source).f(out := torch.zeros(1, dtype=torch.float64), 1 << 33, 0.5)
    assert out.item() == (1 << 40) + (1 << 33) + 0.5
    with pytest.raises(RuntimeError, match="does not compile"):
        build_ascendc("nonsense")


def test_an_npus_model_is_no_part_of_its_target():
    assert _architecture("npu", types.SimpleNamespace(name="Ascend910B4-1")) == "ascend910b"


@pytest.mark.stack
@torch.no_grad()
def test_a_gpus_compiled_baseline_launches_its_own_kernels_only_once_timing_begins(tmp_path):
    """On the CPU's tensors, and across a break in the graph."""

    def forward(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        return y.cos() + 1

    def left_to_eager(call):
        with torch.profiler.profile() as profiler:
            torch.testing.assert_close(call(), expected)
        return {event.name for event in profiler.events()} & {"aten::sin", "aten::cos"}

    warm_up()
    baselines, x = Baselines("cuda", str(tmp_path)), torch.randn(4, 8)
    compiled = baselines.models["compiled"] = torch.compile(forward, dynamic=False, backend=baselines._held_back)
    baselines.bursts, expected = mock.Mock(run=lambda model, seeds: model(x)), compiled(x)
    assert left_to_eager(lambda: compiled(x)) == {"aten::sin", "aten::cos"}
    assert left_to_eager(lambda: baselines.burst("compiled", [0])) == set()


@pytest.mark.parametrize("tf32", [False, True])
def test_baselines_keep_pytorchs_tf32_defaults(tmp_path, request, tf32):
    for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
        request.addfinalizer(functools.partial(setattr, backend, "allow_tf32", backend.allow_tf32))
        backend.allow_tf32 = False
    source = problem("x: return self.conv(x)", "torch.ones(1, 2, 5)", "self.conv = nn.Conv1d(2, 2, 3)")
    (baselines := Baselines("cpu", str(tmp_path))).load(Problem(source=source, tf32=tf32).model_dump_json())
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (tf32, True)
    for dtype in (torch.float32, torch.bfloat16):
        baselines.models["eager"].to(dtype)
        baselines.bursts = mock.Mock(**{"feed.inputs": [torch.ones(1, 2, 5, dtype=dtype)]})
        assert baselines.leans_on_cudnn() == (dtype == torch.float32)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.bool, torch.bfloat16])
def test_a_timed_result_of_any_dtype_is_sampled(dtype):
    result = (torch.arange(1500) % 13).view(30, 50).to(dtype).T
    sample = _sample_of(result, 7)
    assert sample.dtype == dtype
    assert sample.float().equal(result.float().flatten()[sample_places(1500, 7, result.device)])


@pytest.mark.parametrize(("is_causal", "scores"), [(False, 64), (True, 36)])
def test_grouped_attention_has_a_roofline(is_causal, scores):
    q, k = (torch.empty(2, heads, 8, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    with FlopCounterMode(display=False, custom_mapping=attention_formulas()) as counter:
        torch.ops.aten._scaled_dot_product_flash_attention(q, k, k, 0.0, is_causal)
        torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, 0.0, is_causal)
    assert counter.get_total_flops() == 2 * (2 * 4 * scores * 4 * 16)


@pytest.mark.parametrize("kind", [torch.nn.Conv1d, torch.nn.ConvTranspose1d])
def test_a_grouped_convolutions_two_gradients_each_count_as_much_as_it_does(kind):
    with _Operations() as forward:
        result = kind(8, 16, 3, stride=2, groups=8)(torch.ones(2, 8, 11, requires_grad=True))
    with _Operations() as backward:
        result.sum().backward()
    assert backward.flops == 2 * forward.flops > 0

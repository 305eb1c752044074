"""Packs real kernels, and uses the wheels as their users would."""

import copy
import importlib
import json
import subprocess
import sys
import zipfile

import pytest
import torch

from benchmarks.packed.bare import make_environment, run_bare
from fusewright.pack import libraries
from tests.support.generating import problem
from tests.support.packing import kernel_folder
from tests.support.timings import script_timing, timing

pytestmark = pytest.mark.needs("c++")
NORM = problem("x, scale: return self.norm(F.silu(x)) * scale", "torch.randn(8, 64), 0.5", "self.norm = nn.RMSNorm(64)")
CACHE = problem(
    "x, cache: cache.mul_(0.9).add_(x); return (x * cache).sum(-1), cache", "torch.randn(8, 64), torch.randn(8, 64)"
)
NOISY = problem(
    "x: return self.drop(self.norm(x).relu())",
    "torch.randn(16, 32)",
    "self.norm, self.drop = nn.BatchNorm1d(32), nn.Dropout(0.25)",
)
DOUBLE = problem("x: return x * 2 + 1", "torch.randn(8, 64)")
INTRINSICS = '''
_lib = build_cpp(r"""
#include <immintrin.h>
extern "C" void run(const float* x, float* y, long n) {
    for (long i = 0; i < n; i += 8)
        _mm256_storeu_ps(y + i, _mm256_fmadd_ps(_mm256_loadu_ps(x + i), _mm256_set1_ps(2), _mm256_set1_ps(1)));
}
""")
import ctypes
_lib.run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long

class ModelNew(Model):
    def forward(self, x):
        y = torch.empty_like(x)
        _lib.run(x.data_ptr(), y.data_ptr(), x.numel())
        return y
'''
OWN_CODE = {
    "shapes/__init__.py": "",
    "shapes/areas.py": "def area(boxes):\n    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])\n",
    "shapes/ratios.py": (
        "from .areas import area\n\n\ndef ratio(a, b, mask=None, *, eps=1e-3):\n"
        "    out = area(a)[:, None] / (area(b).abs() + eps)\n    return out if mask is None else out * mask\n"
    ),
}


@pytest.fixture
def packed(cli, tmp_path, monkeypatch):
    """Packs folders for this machine, and returns the imported package and its receipt."""

    torch.manual_seed(0)

    def pack(name, *folders, isas=None):
        options = [word for isa in (libraries.runnable()[:1] if isas is None else isas) for word in ("--isa", isa)]
        done = cli("pack", *folders, "--name", name, "--json", *options)
        assert done.code == 0, done.out
        zipfile.ZipFile(done.json["path"]).extractall(tmp_path / "site")
        monkeypatch.syspath_prepend(tmp_path / "site")
        return importlib.import_module(name), done.json

    return pack


def compiled(module, seen):
    def backend(graph, inputs):
        seen.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(module, fullgraph=True, backend=backend)


def test_a_packed_kernel_trains_as_a_module_and_as_an_operator(packed, runner, tmp_path):
    package, receipt = packed("trains", kernel_folder(runner, tmp_path / "norm", NORM, backward=True))
    (library,) = receipt["kernels"][0]["libraries"]
    assert library["verified"] and {"values", "autograd"} <= {gate["gate"] for gate in library["gates"]}
    assert "subprocess.run" not in (tmp_path / "site/trains/norm/kernel.py").read_text()
    fast, reference, x, seen = package.norm.ModelNew(), package.norm.Model(), torch.randn(5, 64).requires_grad_(), []
    fast.norm.weight = reference.norm.weight = weight = torch.nn.Parameter(torch.randn(64))

    def step(call):
        return (y := call(x, 0.5)), torch.autograd.grad(y.square().sum(), [x, weight])

    for call in (fast, lambda *args: torch.ops.trains.norm(*args, weight), graph := compiled(fast, seen)):
        torch.testing.assert_close(step(call), step(reference), rtol=1e-4, atol=1e-4)
    assert seen == [["trains.norm.default"]]
    fast.norm.eps = reference.norm.eps = 0.5
    with pytest.warns(RuntimeWarning, match="norm.eps"):
        torch.testing.assert_close(graph(x, 0.5), reference(x, 0.5))


@pytest.mark.sweep
def test_operators_that_update_or_draw_pass_opcheck_and_export(packed, runner, tmp_path):
    folders = (
        kernel_folder(runner, tmp_path / "cache", CACHE),
        kernel_folder(runner, tmp_path / "noisy", NOISY, backward=True),
    )
    package, receipt = packed("updates", *folders)
    assert "Tensor(a0!) cache" in receipt["kernels"][0]["operator"]
    x, cache = torch.randn(5, 64), torch.randn(5, 64)
    torch.library.opcheck(package.cache.op, (x, cache))
    program, other = torch.export.export(package.cache.ModelNew(), (x, cache.clone())), cache.clone()
    assert "updates.cache" in str(program.graph)
    torch.testing.assert_close((program.module()(x, cache), cache), (package.cache.Model()(x, other), other))
    fast, reference, x = package.noisy.ModelNew(), package.noisy.Model(), torch.randn(16, 32).requires_grad_()
    torch.library.opcheck(
        package.noisy.op, (x, *copy.deepcopy(fast).state_dict(keep_vars=True).values(), torch.tensor(1))
    )
    (y := compiled(fast, seen := [])(x)).sum().backward()
    (reference.norm(again := x.detach().requires_grad_()).relu() * (y != 0) / 0.75).sum().backward()
    assert "updates.noisy.default" in seen[0]
    torch.testing.assert_close((x.grad, fast.state_dict()), (again.grad, reference.state_dict()), rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.needs("aarch64-linux-gnu-g++")
@pytest.mark.skipif("avx2" not in libraries.runnable(), reason="the kernel has AVX2 intrinsics")
def test_an_llms_kernel_runs_with_only_torch_and_falls_back_without_a_library(packed, runner, tmp_path):
    _, receipt = packed("written", kernel_folder(runner, tmp_path / "double", DOUBLE, INTRINSICS), isas=())
    (kernel,) = receipt["kernels"]
    assert {each["isa"]: each["verified"] for each in kernel["libraries"]} == {
        "avx2": True,
        "avx512": "avx512" in libraries.runnable(),
    }
    assert "does not compile for neon" in kernel["not_built"]["neon"] and "aarch64" not in receipt["path"]
    python = make_environment(sys.executable, tmp_path / "bare", [receipt["path"]])
    script = """import json, torch, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from written import double
    model, x = double.ModelNew(), torch.ones(3, 64)
    sums = [float(call(x).sum()) for call in (model, model, double.op, double.op)]
print(json.dumps([sums, [str(each.message) for each in caught]]))
"""
    assert run_bare(python, script) == [[576] * 4, []]
    sums, (warning,) = run_bare(python, script, ATEN_CPU_CAPABILITY="default", FUSEWRIGHT_STRICT="0")
    assert sums == [576] * 4 and "no library for this CPU" in warning


@pytest.mark.sweep
def test_a_wrong_library_is_not_packed(cli, runner, tmp_path, monkeypatch):
    folder, build = kernel_folder(runner, tmp_path / "double", DOUBLE), libraries.build

    def miscompiled(runner, found, *args):
        wrong = [libraries.Library(tuple(unit.replace("2.0f", "3.0f") for unit in each.units)) for each in found]
        built = build(runner, wrong, *args)
        built.files = {path.replace(wrong[0].key, found[0].key): data for path, data in built.files.items()}
        return built

    monkeypatch.setattr("fusewright.pack.kernels.build", miscompiled)
    done = cli("pack", folder, "--isa", libraries.runnable()[0])
    assert done.code == 1 and "the values gate rejected it" in done.err and not (tmp_path / "dist").exists()


@pytest.mark.sweep
@pytest.mark.needs("triton")
def test_a_triton_kernel_is_packed_as_source(cli, runner, tmp_path):
    folder = kernel_folder(runner, tmp_path / "double", DOUBLE, dsl="triton")
    receipt = cli("pack", folder, "--json").json
    assert receipt["path"].endswith("-any.whl") and "TRITON_CACHE_DIR" in receipt["kernels"][0]["notes"][0]
    assert (
        zipfile.ZipFile(receipt["path"]).read("double_kernels/double/kernel.py") == (folder / "kernel.py").read_bytes()
    )


@pytest.mark.sweep
def test_a_problems_own_modules_are_carried(cli, runner, tmp_path, monkeypatch):
    (tmp_path / "own_scaling.py").write_text("def scaled(x):\n    return x * 2 + 1\n")
    text = "from own_scaling import scaled\n" + problem("x: return scaled(x)", "torch.randn(8, 64)")
    (tmp_path / "double.py").write_text(text)
    script_timing(runner, monkeypatch, lambda _: timing(2))
    assert cli("optimize", "double.py", "--airgap", "--out", "made").code == 0
    (tmp_path / "own_scaling.py").unlink()
    wheel = cli("pack", "made", "--isa", libraries.runnable()[0], "--json").json["path"]
    script = "import torch, double_kernels\nprint(float(double_kernels.double.ModelNew()(torch.ones(2, 64)).sum()))"
    assert run_bare(make_environment(sys.executable, tmp_path / "bare", [wheel]), script) == 384


@pytest.mark.sweep
def test_a_function_is_packed_with_its_own_modules(cli, runner, tmp_path, monkeypatch):
    import fusewright

    for path, text in OWN_CODE.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    script_timing(runner, monkeypatch, lambda _: timing(2))
    a, b, mask = torch.rand(24, 4), torch.rand(40, 4), torch.rand(24, 40)
    ratio = importlib.import_module("shapes.ratios").ratio
    fusewright.optimize(ratio, [fusewright.Call(a, b), fusewright.Call(a, b, mask=mask)], out="made")
    path, receipt = fusewright.pack("made", name="boxes", isas=libraries.runnable()[:1])
    assert (
        receipt.kernels[0].operator == "boxes::ratio(Tensor a, Tensor b, float eps=0.001, Tensor? mask=None) -> Tensor"
    )
    script = """import json, torch
from boxes import ratio
a, b, mask = torch.rand(24, 4), torch.rand(40, 4), torch.rand(24, 40)
for fast in (ratio, torch.ops.boxes.ratio):
    torch.testing.assert_close((fast(a, b), fast(a, b, mask=mask)), (y := ratio.__wrapped__(a, b), y * mask))
seen = []
torch.compile(lambda: ratio(a, b, mask=mask), fullgraph=True, backend=lambda g, _: seen.append(g.code) or g)()
print(json.dumps(seen))
"""
    python = make_environment(sys.executable, tmp_path / "bare", [path])
    (code,) = json.loads(subprocess.check_output([python, "-I", "-c", script]))
    assert "torch.ops.boxes.ratio" in code

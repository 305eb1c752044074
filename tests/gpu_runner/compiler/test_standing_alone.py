"""kernel.py away from Fusewright: what its warning says, a machine that cannot build it, `wrap`, and pickles."""

import copy
import importlib.util
import io
import pickle
import subprocess
import sys
import tempfile
import warnings

import pytest
import torch
from torch import nn

from agent_runtime.contracts.call import Call
from agent_runtime.contracts.jobs import AssembleJob, Prepared
from agent_runtime.contracts.problem import Problem
from gpu_runner.compiler import compile_graph, load_source
from gpu_runner.compiler.backends.building import intolerant, tolerant
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.runtime.kernel_file.report import _GuardReport
from gpu_runner.live import problem_from, restore
from gpu_runner.problem.source import embeddable
from gpu_runner.service.assembly import assemble
from gpu_runner.service.given import own_code
from gpu_runner.toolchains.instruction_sets import forced_flags, processor_for
from tests.support.generating import generate

SOURCE = """import torch
from torch import nn

GAIN = 2.0

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.linspace(1, 2, 8)), 0.5

    def forward(self, x):
        return x * self.weight + self.shift

class Model(nn.Module):
    def __init__(self, name="a"):
        super().__init__()
        self.scale = Scale()

    def forward(self, x, y, k):
        return self.scale(x) * GAIN + y * k

def get_inputs():
    return [torch.randn(5, 8), torch.randn(5, 8), 3]

def get_init_inputs():
    return ["a"]
"""
CPP = '''build_cpp(r"""
extern "C" float two() { return 2; }
""")'''
AT_IMPORT = f"""import ctypes
_lib = {CPP}
_lib.two.restype = ctypes.c_float
FOUR = _lib.two() * 2

class ModelNew(Model):
    def __init__(self, name="a"):
        super().__init__(name)
        self.two = _lib.two

    def forward(self, x, y, k):
        return self.scale(x) * self.two() + y * k
"""
LATE = f"""import ctypes
def two():
    function = {CPP}.two
    function.restype = ctypes.c_float
    return function()
"""
IN_A_CALL = (
    LATE + "class ModelNew(Model):\n    def forward(self, x, y, k):\n        return self.scale(x) * two() + y * k"
)
IN_THE_CONSTRUCTOR = IN_A_CALL.replace("* two()", "* self.two")
IN_THE_CONSTRUCTOR += "\n    def __init__(self):\n        super().__init__()\n        self.two = two()"
X, Y = torch.linspace(-1, 1, 80).view(2, 5, 8)
EXPECTED = (X * torch.linspace(1, 2, 8) + 0.5) * 2 + Y * 3


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def generated():
    return generate(SOURCE)


def written(generated, code, dsl="cpp"):
    prepared = Prepared.model_construct(problem=Problem(source=SOURCE, dsl=dsl))
    return assemble(AssembleJob.model_construct(prepared=prepared, graph=generated.program.graph, code=code)).source


def text_of(generated, author):
    return generated.source if author is None else written(generated, author)


def said_by(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [call(), call()]
    [warning] = caught
    assert "\n" not in str(warning.message)
    return str(warning.message), results[1]


@pytest.mark.parametrize("author", [None, AT_IMPORT], ids=["generator", "LLM"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("y = y.double()", "y has dtype torch.float64, expected torch.float32"),
        ("x = x[None]", "x has shape [1, 5, 8], expected [batch, 8]"),
        ("y = y[:1]", "y has shape [1, 8], expected [batch, 8], where batch = x.shape[0] = 5"),
        ("x, y = x[:0], y[:0]", "x.shape[0] is 0, expected "),
        ("y = y.T.contiguous().T", "y has strides (1, 5), expected a contiguous tensor"),
        ("y = 1.5", "y is 1.5, expected a tensor"),
        ("x, y, _ = x.to('meta'), y.to('meta'), model.to('meta')", "is on meta, expected cpu"),
        ("k = 4", "k is 4, expected 3"),
        ("k = 3.0", "k is 3.0, of type float, expected int"),
        ("model.half()", "self.scale.weight has dtype torch.float16, expected torch.float32"),
        ("model.scale.shift = 1.5", "self.scale.shift is 1.5, expected 0.5"),
        ("model.scale = torch.nn.ReLU()", "self.scale is a ReLU, expected a Scale"),
        ("model.scale.register_forward_hook(lambda *_: None)", "self.scale has the forward hooks ['<lambda>']"),
        ("file.GAIN = 3.0", "GAIN is 3.0, expected 2.0"),
        ("model = file.ModelNew('b')", "the constructor's argument name is 'b', expected 'a'"),
        ("mode = torch.autocast('cpu')", "autocast to torch.bfloat16 is on"),
        ("mode = torch.enable_grad()", "needs gradients, for self.scale.weight"),
    ],
)
def test_a_warning_names_what_differs(generated, lenient, author, change, cause):
    file = load_source(text_of(generated, author))
    names = {"torch": torch, "file": file, "model": file.ModelNew(), "x": X, "y": Y, "k": 3, "mode": torch.no_grad()}
    exec(change, names)
    with names["mode"]:
        said, _ = said_by(lambda: names["model"](names["x"], names["y"], names["k"]))
    assert cause in said and len(said) < 200


def test_the_nearest_variant_is_the_one_with_the_closest_range():
    guards = [["n = len(x)", f"covered = {low} <= n <= {high}"] for low, high in ((1, 4), (5, 64), (900, 999))]
    nearest = min((_GuardReport(lines, {"x": range(70)}) for lines in guards), key=lambda each: each.distance)
    assert nearest.differences[0][1] == "len(x) is 70, expected 5 to 64"


def no_folder(*args, **kwargs):
    raise FileNotFoundError("No usable temporary directory found")


@pytest.mark.parametrize("author", [None, AT_IMPORT, IN_A_CALL, IN_THE_CONSTRUCTOR], ids=range(4))
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "install g++"), ("false", "false could not compile"), ("unasked", "temporary directory")],
)
def test_a_kernel_that_cannot_be_built_runs_the_reference(generated, monkeypatch, author, compiler, cause):
    source = text_of(generated, author)
    assert "a C++17 compiler" in " ".join(source.split('"""')[1].split())
    monkeypatch.setenv("CXX", compiler)
    if compiler == "unasked":
        monkeypatch.setattr(tempfile, "TemporaryDirectory", no_folder)
    with pytest.raises((RuntimeError, OSError), match=cause.replace("+", r"\+")):
        load_source(source).ModelNew()(X, Y, 3)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    file = load_source(source)
    said, result = said_by(lambda: file.ModelNew()(X, Y, 3))
    assert "cannot be built here" in said and cause in said
    torch.testing.assert_close(result, EXPECTED)


def test_an_error_of_the_codes_own_is_not_taken_for_a_failed_build(generated, lenient):
    model = load_source(written(generated, IN_A_CALL.replace("* two()", "* {}['key']"))).ModelNew()
    with pytest.raises(KeyError):
        model(X, Y, 3)


def test_without_triton_the_reference_runs(generated, lenient, monkeypatch):
    own = compile_graph(generated.program.graph, "triton", reference=embeddable(SOURCE)).source
    sources = own, written(generated, own_code(own, "triton"), "triton")
    for name in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, name, None)
    for source in sources:
        model = load_source(source).ModelNew()
        said, result = said_by(lambda model=model: model(X, Y, 3))
        assert "triton" in said and "needs Triton" in source
        torch.testing.assert_close(result, EXPECTED)


@pytest.mark.needs("triton")
def test_a_gpus_kernel_runs_the_reference_on_a_cpu(generated, lenient):
    source = compile_graph(generated.program.graph.on("cuda"), "triton", reference=embeddable(SOURCE)).source
    model = load_source(source).ModelNew()
    said, result = said_by(lambda: model(X, Y, 3))
    assert "is on cpu, expected cuda" in said
    torch.testing.assert_close(result, EXPECTED)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="the code is for x86")
def test_code_that_forces_an_instruction_set_is_never_loaded_without_it(generated, lenient, monkeypatch):
    code = AT_IMPORT.replace('extern "C"', 'extern "C" __attribute__((target("avx2,fma")))')
    source = written(generated, code)
    assert "a processor with avx2, fma" in source and own_code(source, "cpp").strip() == code.strip()
    assert forced_flags('#pragma GCC target("arch=haswell")') == ["avx2", "bmi2", "f16c", "fma"]
    assert processor_for("_mm256_add_ps(a, b)") == "a processor with AVX2"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(subprocess, "run", None)
    file = load_source(source)
    said, result = said_by(lambda: file.ModelNew()(X, Y, 3))
    assert "avx2, fma, which this processor lacks" in said
    assert all("lacks" in str(error) for error in file._build_failures)
    torch.testing.assert_close(result, EXPECTED)


def test_wrapping_statements_changes_no_string_and_can_be_undone():
    code = 'import json\na, b = str("""x\n y""").split("\\n")  # é\nif a:\n    c = max(\n1, 2)\nd = len(a); e = 1\n'
    names = {}
    exec(tolerant(code, "pass"), names)
    assert [names[name] for name in "abcde"] == ["x", " y", 2, 1, 1]
    assert tolerant(code).count("try:") == 2 and intolerant(tolerant(code)) == code


def imported(path, source):
    """Imports a file as importlib's manual does, under a name that no other process could find."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("kernel", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def live():
    model = nn.Sequential(nn.LayerNorm(8), nn.ELU())
    with torch.no_grad():
        return model, compile_graph(capture(model, [X], "cpu"), "cpp").source


def test_the_headers_line_gives_a_drop_in_that_falls_back_to_the_original(live, tmp_path, monkeypatch):
    model, source = live
    kernel = imported(tmp_path / "kernel.py", source)
    names = {"kernel": kernel, "module": model}
    exec(next(line.strip() for line in kernel.__doc__.split("\n") if "wrap(" in line), names)
    fast = kernel.wrap(names["fast"])
    torch.testing.assert_close(fast(X), model(X))
    assert isinstance(fast, nn.Sequential) and fast[0].weight is model[0].weight
    with pytest.raises(TypeError, match=r"use wrap\(module\)"):
        kernel.ModelNew()
    loaded = pickle.loads(pickle.dumps(nn.Sequential(fast)))[0]
    assert type(loaded) is type(fast) and loaded(X).equal(fast(X))
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    assert said_by(lambda: fast(X[None]))[1].equal(model(X[None]))
    other = kernel.wrap(nn.Tanh())
    assert said_by(lambda: other(X))[1].equal(X.tanh())


@pytest.mark.sweep
def test_copies_and_pickles_keep_their_kernels_in_a_process_with_only_torch(generated, live, tmp_path):
    models = [imported(tmp_path / "kernel.py", text_of(generated, a)).ModelNew() for a in (None, None, AT_IMPORT)]
    outer = nn.Sequential(nn.Identity(), imported(tmp_path / "kernel.py", live[1]).wrap(live[0]))
    cases = [*((model, (X, Y, 3), EXPECTED) for model in models), (outer, (X,), live[0](X))]
    (tmp_path / "kernel.py").unlink()
    check = """
import pytest, torch
for model, inputs, expected in cases:
    torch.testing.assert_close(model.requires_grad_(False)(*inputs), expected)
    with pytest.raises(RuntimeError, match="falling back is off"):
        model(inputs[0][None], *inputs[1:])
"""
    for copies in (copy.deepcopy(cases), pickle.loads(pickle.dumps(cases))):
        assert [type(each[0]) for each in copies] == [type(each[0]) for each in cases]
        exec(check, {"cases": copies})
    torch.save(cases, saved := io.BytesIO())
    script = """import io, pickle, sys, torch
sys.modules.update(dict.fromkeys(["fusewright", "gpu_runner", "agent_runtime"]))
cases = pickle.loads(pickle.dumps(torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)))
"""
    subprocess.run([sys.executable, "-c", script + check], input=saved.getvalue(), cwd=tmp_path, check=True)


def test_an_importable_kernel_is_pickled_by_its_name(generated, tmp_path, monkeypatch):
    (tmp_path / "own_kernel.py").write_text(written(generated, AT_IMPORT))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        data = pickle.dumps(importlib.import_module("own_kernel").ModelNew())
        del sys.modules["own_kernel"]
        assert len(data) < 5000
        torch.testing.assert_close(pickle.loads(data)(X, Y, 3), EXPECTED)
    finally:
        sys.modules.pop("own_kernel", None)


def test_an_earlier_pickle_of_a_drop_in_still_loads(live):
    model, source = live

    class Earlier:
        def __reduce__(self):
            return restore, (source, nn.Sequential), model.__getstate__()

    loaded = pickle.loads(pickle.dumps(Earlier()))
    torch.testing.assert_close(loaded(X), model(X))
    with pytest.raises(RuntimeError, match="falling back is off"):
        loaded(X[None])


def masked(x, mask=None):
    return x.exp() if mask is None else x.exp() * mask


def test_a_functions_kernel_stands_alone_names_the_nearest_example_and_is_pickled(tmp_path, monkeypatch):
    graph = problem_from(masked, [Call(X), Call(X, mask=Y)], tmp_path).live.graph
    kernel = imported(tmp_path / "kernel.py", compile_graph(graph, "cpp").source)
    assert "fast = kernel.wrap(function)" in kernel.__doc__
    fast, expected = kernel.wrap(masked), masked(X, Y)
    monkeypatch.setitem(globals(), "masked", fast)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(each(X, mask=Y), expected)
        with pytest.raises(RuntimeError, match=r"^mask has dtype torch\.bool, expected torch\.float32"):
            each(X, mask=Y > 0)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning, match=r"^x has dtype torch\.float64") as caught:
        assert fast(X.double()).equal(X.double().exp())
    assert caught[0].filename == __file__
    edited = kernel.wrap(lambda x, mask=3: x.exp() * mask)
    said, result = said_by(lambda: edited(X))
    assert said.startswith("the code takes (x, mask=3), expected (x, mask=None)") and result.equal(X.exp() * 3)

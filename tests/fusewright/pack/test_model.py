"""A whole model's export as a package: what it needs at run time, how it is verified, and what is refused."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import fusewright
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import InputError, NoKernelError
from fusewright.model.export.description import Sketch
from fusewright.pack.libraries import runnable
from fusewright.pack.model.exports import is_export, read_export
from fusewright.pack.model.packing import model_contents
from tests.support.backend import randn
from tests.support.kept import blocks, keep
from tests.support.paths import ROOT, STORED
from tests.support.whole_models import optimized, quick, script_times, tiny, tokens, with_agents

# It fails on any attempt to write a file, make a folder, start a program or open a socket.
PRODUCTION = f"""
import os, sys
def forbid(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("subprocess.Popen", "socket.connect") or event == "os.mkdir" and not os.path.isdir(args[0]):
        print("forbidden:", event, args, flush=True)
        os._exit(1)
sys.addaudithook(forbid)
sys.modules.update(dict.fromkeys(["fusewright", "gpu_runner", "agent_runtime", "orchestrator", "pydantic"]))
import torch, packed
from torch import nn
from torch.nn import functional as F
def define(file, start, end):
    text = open({str(ROOT)!r} + "/tests/" + file).read()
    exec(text[text.index(start) : text.index(end)], globals())
def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
define("support/whole_models.py", "class Gate", "def load")
"""


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        script_times(patches)
        optimized(tiny(), tokens(), out := tmp_path_factory.mktemp("export"))
    return out


@pytest.fixture
def copied(export, tmp_path):
    return shutil.copytree(export, tmp_path / "export")


def in_production(site, script, **variables):
    environment = {"PATH": "", "PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", **variables}
    environment |= {name: value for name, value in os.environ.items() if name.startswith(("OMP_", "LD_"))}
    command = [sys.executable, "-P", "-c", PRODUCTION + script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done


def installed(runner, folder, site):
    contents = model_contents(runner, folder, "packed", runnable()[:1], lambda _: None)
    for name, data in contents.files.items():
        (path := site / "packed" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return {kernel.name: kernel.libraries[0] for kernel in contents.kernels if kernel.libraries}


def rewrite(folder, name, text):
    """Changes a file as if the export had been written so."""
    receipt = json.loads((folder / "receipt.json").read_text())
    if text is None:
        del receipt["files"][name]
    else:
        assert text != (folder / name).read_text()
        (folder / name).write_text(text)
        receipt["files"][name] = sha256(text)
    (folder / "receipt.json").write_text(json.dumps(receipt))


@pytest.mark.stack
def test_the_wheel_runs_with_only_torch_and_writes_nothing(export, tmp_path):
    wheel, receipt = fusewright.pack(export, tmp_path, name="packed", isas=runnable()[:1])
    ((library,),) = [kernel.libraries for kernel in receipt.kernels]
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert library.verified and all((site / "packed" / name).exists() for name in library.files)
    release = ".".join(torch.__version__.split(".")[:2])
    assert f"Requires-Dist: torch=={release}.*" in next(site.glob("*/METADATA")).read_text()
    script = """
model = packed.apply(tiny())
with torch.no_grad():
    for _ in range(2):
        same(model(tokens()), tiny()(tokens()))
    with torch.profiler.profile() as profile:
        same(model(tokens()), tiny()(tokens()))
assert "packed::graph_1_forward" in [event.name for event in profile.events()]
assert packed.counts(model) == {"": (3, 0)} and "TORCHINDUCTOR_CACHE_DIR" not in os.environ
assert "/packed/lib/" in open("/proc/self/maps").read()
"""
    in_production(site, script, FUSEWRIGHT_STRICT="1")


@pytest.mark.sweep
def test_a_library_that_this_cpu_cannot_run_is_listed_as_not_verified(export, runner, monkeypatch, tmp_path):
    monkeypatch.setattr("fusewright.pack.model.packing.runnable", list)
    library = installed(runner, export, tmp_path)["graph_1"]
    assert not library.verified and "cannot run" in library.why_not
    script = "with torch.no_grad():\n  same((model := packed.apply(tiny()))(tokens()), tiny()(tokens()))\n"
    done = in_production(tmp_path, script + "assert packed.counts(model) == {'': (0, 1)}", FUSEWRIGHT_ISA="none")
    assert "no library for this CPU" in done.stderr


@pytest.mark.sweep
def test_a_library_with_wrong_results_is_not_packed(copied, runner, tmp_path):
    rewrite(copied, "graph_1.py", (copied / "graph_1.py").read_text().replace("0.5f", "0.501f"))
    with pytest.raises(NoKernelError, match=r"graph_1 is wrong with its .* libraries"):
        installed(runner, copied, tmp_path)


@pytest.mark.sweep
def test_a_training_step_is_verified_and_its_operator_has_the_gradients_of_the_model(runner, tmp_path, monkeypatch):
    from tests.fusewright.model.test_training import INPUTS, Classifier, step_of

    script_times(monkeypatch)
    optimized(model := Classifier(0.2), INPUTS, tmp_path / "out", run=step_of(model)[0])
    library = installed(runner, tmp_path / "out", tmp_path)["graph_1"]
    assert library.verified and "gradients" in library.gates[0].detail and len(library.files) == 2
    script = """
define("fusewright/model/test_training.py", "class Classifier", "def step_of")
x, labels, found = torch.linspace(-2, 2, 192).view(16, 12).sin(), torch.arange(16) % 5, []
def step(model, call):
    torch.manual_seed(1)
    found.append((torch.autograd.grad(loss_of(call, x, labels), [*model.parameters()]), model.state_dict()))
step(model := packed.apply(Classifier(0.2)), model)
program, given = packed._kit.graphs[0].program, []
operator, program.operator = program.operator, lambda args: given.extend(args) or operator(args)
with torch.profiler.profile() as profile:
    step(model := packed.apply(Classifier(0.2)), model)
assert {"packed::graph_1_forward", "packed::graph_1_backward"} <= {event.name for event in profile.events()}
names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
state = (model := Classifier(0.2)).state_dict(keep_vars=True)
step(model, lambda x: torch.ops.packed.graph_1([state.get(names.get(id(each)), x) for each in given]))
same(found[1], found[0]), same(found[2], found[0])
"""
    in_production(tmp_path, script, FUSEWRIGHT_STRICT="1")


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project = nn.Linear(16, 16)

    def forward(self, x, cache, places):
        cache.index_copy_(0, places, keys := self.project(x))
        return (keys @ cache.T).softmax(-1), keys[:, :4], keys[:, 4:].T


@pytest.mark.sweep
def test_an_operator_with_dynamic_sizes_updates_in_place_is_traced_and_refuses_other_tensors(
    runner, tmp_path, monkeypatch
):
    script_times(monkeypatch)
    inputs = randn(3, 16), randn(9, 16), torch.arange(2, 5)
    optimized(Cached().eval(), inputs, tmp_path / "out", other_sizes=True, freeze=True)
    libraries = installed(runner, tmp_path / "out", tmp_path)
    assert len(libraries) > 1 and all(library.verified for library in libraries.values())
    script = """
define("fusewright/pack/test_model.py", "\\nclass Cached", "\\n@pytest.mark.sweep\\ndef test_an_operator_with")
torch.set_grad_enabled(False)
model, x, cache, places = packed.apply(Cached().eval()), torch.randn(5, 16), torch.randn(12, 16), torch.arange(5)
wanted = Cached()(x, after := cache.clone(), places)
model(x, cache.clone(), places)
program, given = packed._kit.graphs[1].program, []
operator, program.operator = program.operator, lambda args: given.extend(args) or operator(args)
with torch.profiler.profile():
    same(model(x, own := cache.clone(), places), wanted), same(own, after)
sizes, op = [each for each in given if isinstance(each, int)], torch.ops.packed.graph_2
tensors = [each for each in given if isinstance(each, torch.Tensor)]
own.copy_(cache)
same(op([x.T.contiguous().T if each is x else each for each in tensors], sizes), list(wanted)), same(own, after)
own.copy_(cache)
from torch.fx.experimental.proxy_tensor import make_fx
traced = make_fx(lambda given: op(given, sizes), tracing_mode="fake")(tensors)
same(traced(tensors), list(wanted)), same(own, after)
for bad in ([x[:4] if each is x else each for each in tensors], [each.double() for each in tensors], tensors[1:]):
    try:
        op(bad, sizes)
    except ValueError:
        continue
    raise AssertionError("it took the wrong tensors")
"""
    in_production(tmp_path, script, FUSEWRIGHT_STRICT="1")


@pytest.mark.sweep
def test_the_agents_kernels_are_built_ahead_and_verified_in_their_graph(runner, tmp_path, monkeypatch):
    script_times(monkeypatch)
    with torch.no_grad():
        with_agents(tiny(), tokens(), tmp_path / "out", quick(), max_kernels=1)
    ((name, library),) = [
        (n, own) for n, own in installed(runner, tmp_path / "out", tmp_path).items() if n != "graph_1"
    ]
    assert library.verified
    script = f"""
model = packed.apply(tiny())
with torch.no_grad():
    for _ in range(2):
        same(model(tokens()), tiny()(tokens()))
assert packed.counts(model) == {{"": (2, 0)}} and "/packed/{name}/lib/" in open("/proc/self/maps").read()
"""
    in_production(tmp_path, script, FUSEWRIGHT_STRICT="1")


ROUTER_IN_CPP = '''import ctypes

lib = build_cpp(r"""
extern "C" void share(const float* scores, float* out, long rows) {
    for (long i = 0; i < rows; i++) {
        out[2 * i] = 1 / (1 + __builtin_expf(scores[2 * i + 1] - scores[2 * i]));
        out[2 * i + 1] = 1 - out[2 * i];
    }
}""")


class ModelNew(Model):
    def forward(self, x, k):
        scores, chosen = (x @ self.gate.weight.T).topk(k)
        out = torch.empty_like(scores)
        lib.share(ctypes.c_void_p(scores.data_ptr()), ctypes.c_void_p(out.data_ptr()), ctypes.c_long(len(x)))
        return out, chosen
'''


@pytest.mark.sweep
def test_a_kept_kernel_is_built_ahead_and_a_wrong_build_of_it_is_not_packed(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path / "home"))
    script_times(monkeypatch)
    name = f"kept_{keep(code=ROUTER_IN_CPP).name}"
    optimized(blocks(), randn(2, 5, 16), out := tmp_path / "out", allow_model_code=True)
    assert installed(runner, out, tmp_path)[name].verified
    script = f"""
define("support/kept.py", "class Block", "@functools")
model, x = packed.apply(blocks()), torch.randn(2, 5, 16)
with torch.no_grad():
    for _ in range(2):
        same(model(x), blocks()(x))
assert packed.counts(model) == {{"": (2, 0)}} and "/packed/{name}/lib/" in open("/proc/self/maps").read()
"""
    in_production(tmp_path, script, FUSEWRIGHT_STRICT="1")
    rewrite(out, f"{name}/kernel.py", (out / name / "kernel.py").read_text().replace("= 1 - out", "= 2 - out"))
    with pytest.raises(NoKernelError, match=f"{name} was switched off"):
        installed(runner, out, tmp_path)


def test_an_export_is_read_as_git_on_windows_saves_it_and_refused_once_edited(copied):
    graph, clean = copied / "graph_1.py", read_export(copied)
    graph.write_bytes(b"\xef\xbb\xbf" + graph.read_bytes().replace(b"\n", b"\r\n"))
    assert read_export(copied) == clean
    graph.write_text(clean.files["graph_1.py"] + "# A note.\n")
    with pytest.raises(InputError, match=r"graph_1\.py has been edited"):
        read_export(copied)
    graph.unlink()
    with pytest.raises(InputError, match=r"cannot read .*graph_1\.py"):
        read_export(copied)


def test_an_export_by_an_earlier_release_is_refused_with_the_step_to_take(copied, tmp_path):
    rewrite(copied, "graph_1.json", None)
    for folder in (copied, STORED / "whole-model"):
        assert is_export(folder)
        with pytest.raises(InputError, match="export the model again with `fusewright optimize-model`"):
            fusewright.pack(folder, tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


def test_an_export_is_packed_alone(export, tmp_path):
    with pytest.raises(InputError, match="a package of its own"):
        fusewright.pack([export, STORED / "v1"], tmp_path)


@pytest.mark.parametrize(
    ("real", "holds"),
    [
        (torch.tensor([3, -100, 7, 5] * 8), lambda t: {*t.tolist()} <= {-100, 3, 4, 5, 6, 7} and (t < 0).any()),
        (torch.arange(4, 20), lambda t: t.tolist() == list(range(4, 20))),
        (torch.linspace(0.01, 3, 500), lambda t: t.min() > 0 and t.std() > 0.5),
        (torch.zeros(4, 1).expand(4, 3), lambda t: t.stride() == (1, 0) and t.all()),
    ],
)
def test_drawn_arguments_are_as_valid_as_the_real_ones(real, holds):
    drawn = Sketch.model_validate_json(Sketch.of(real).model_dump_json()).drawn(torch.Generator().manual_seed(0))
    assert (drawn.dtype, drawn.shape) == (real.dtype, real.shape) and holds(drawn)

"""A problem's own modules: which are found, and how they are imported."""

import sys

import pytest
import torch
from pydantic import ValidationError

from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.errors import InputError
from fusewright.own_code import read_own_code
from gpu_runner.problem import sizing
from gpu_runner.problem.frameworks import framework_of
from gpu_runner.problem.imports.finding import without_helpers
from gpu_runner.problem.imports.importing import offer_files
from gpu_runner.problem.imports.showing import used_code
from gpu_runner.problem.loading import describe, load_problem
from gpu_runner.service.wrapping import wrapped
from orchestrator.storage.recall import key_of

PROBLEM = """import torch
{imports}


class Model(torch.nn.Module):
    def forward(self, x):
        return f(x)


def get_inputs():
    return [torch.randn(8, 32)]
"""
OPS = """import torch
from torch import nn

WIDTH = 4


def scale(x, by=2.0, *, mask=None):
    return x * by if mask is None else x * by * mask


class Norm(nn.Module):
    def __init__(self, width, bias=False, *, eps=0.5):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x, *, shift=0):
        return x * self.weight + self.eps + shift


norm = Norm(4, eps=2.0)


def by_name():
    return {"x": torch.ones(2, 4), "by": 5}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return tmp_path

    monkeypatch.chdir(tmp_path)
    yield write
    offer_files(Problem(source=""), "cpu", str(tmp_path))


def problem_of(given, *options):
    found, _ = read_own_code(given, *options)
    return Problem(source=found.source, files=found.files, searched=found.searched, filename=given.name)


def loaded(folder, files, imports="from own import f"):
    return load_problem(Problem(source=PROBLEM.format(imports=imports), files=files), "cpu", str(folder))


def test_only_the_files_that_are_imported_travel(project):
    source = """from typing import TYPE_CHECKING
import importlib, helper
from lib.ops import f
from lib.starred import *
if TYPE_CHECKING:
    import only_typed
def g():
    import spaced.inner
    importlib.import_module("by_text")
if __name__ == "__main__":
    import only_run
"""
    wanted = {
        "helper.py": "\ufeffx = 1\r\n",
        "by_text.py": "raise SystemExit('never run')",
        "spaced/inner.py": "",
        "lib/__init__.py": "",
        "lib/ops.py": "from . import sibling\nfrom .deep.more import y",
        "lib/sibling.py": "import lib.ops",
        "lib/deep/more.py": "from ..up import y",
        "lib/up.py": "not Python at all",
        "lib/starred/__init__.py": "__all__ = ['listed']",
        "lib/starred/listed.py": "",
    }
    others = ["keys.py", ".env", "lib/unused.py", "lib/data.json", "only_typed.py", "only_run.py", "spaced/other.py"]
    folder = project(wanted | dict.fromkeys(others, "secret") | {"problem.py": source})
    assert read_own_code(folder / "problem.py")[0].files == wanted | {"helper.py": "x = 1\n"}


@pytest.mark.parametrize(
    ("place", "imports"),
    [
        ("bench/problem.py", "from own.ops import f"),
        ("src/own/problem.py", "from .ops import f"),
        ("src/own/cases/problem.py", "from ..ops import (\n    f,\n)"),
    ],
)
def test_a_package_is_found_in_a_src_layout_and_from_inside(project, monkeypatch, place, imports):
    package = {"src/own/__init__.py": "", "src/own/ops.py": "def f(x):\n    return x + 3"}
    folder = project(package | {"pyproject.toml": "", place: PROBLEM.format(imports=imports)})
    monkeypatch.chdir(folder.parent)
    problem = problem_of(folder / place)
    assert list(problem.files) == ["own/__init__.py", "own/ops.py"]
    assert problem.source.count("\n") == (folder / place).read_text().count("\n")
    assert load_problem(problem, "cpu", str(folder)).model()(torch.zeros(1)).item() == 3


def test_a_users_file_hides_no_library(project):
    folder = project({"torch.py": "", "random.py": "", "problem.py": "import torch, random, pytest"})
    found, _ = read_own_code(folder / "problem.py")
    assert not found.files
    assert [warning.split("`")[1] for warning in found.warnings] == ["import random", "import torch"]
    with pytest.raises(InputError, match="would hide the library `pytest`"):
        loaded(folder, {"pytest.py": ""})


@pytest.mark.parametrize("path", ["../up.py", "/tmp/a.py", "a//b.py", "a.pth", "torch/nn.py", "os.py", "a\\b.py"])
def test_a_message_can_name_only_a_modules_path(path):
    with pytest.raises(ValidationError, match=r"not a module's path|would hide"):
        Optimize(source="x", files={path: ""})


def test_too_much_code_is_refused(project):
    folder = project({"a.py": "#" * 1_200_000, "b.py": "#" * 1_200_000, "problem.py": "import a, b"})
    with pytest.raises(InputError, match="over the limit of 500 files and 2 MB"):
        read_own_code(folder / "problem.py")


def test_packages_of_one_name_do_not_mix(project):
    for number in (1, 2):
        model = loaded(project({}), {"own.py": f"def f(x):\n    return x + {number}"}).model()
        assert model(torch.zeros(1)).item() == number
    with pytest.raises(ModuleNotFoundError):
        loaded(project({}), {})


def test_a_kernels_files_do_not_reach_the_reference(project):
    problem = Problem(source=PROBLEM.format(imports="from own import f"), kernel_files={"own.py": "f = abs"})
    with pytest.raises(ModuleNotFoundError):
        load_problem(problem, "cpu", str(project({})))


def test_a_modules_tensors_are_real_and_the_same_in_every_load(project):
    own = "import functools, torch\nT = torch.randn(32, device='cuda')\n"
    own += "ones = functools.cache(lambda n: torch.ones(n))\n"
    own += "kept = {}\n"
    own += "def f(x):\n    return T * ones(32) * kept.setdefault(1, torch.ones(1))"
    problem = Problem(source=PROBLEM.format(imports="from own import f\nU = torch.rand(1)"), files={"own.py": own})
    folder, results = str(project({})), []
    for _ in range(2):
        assert sizing.measure(problem, folder).complete
        for each in (load_problem(problem, "cpu", folder) for _ in range(2)):
            results.append([*each.model()(None).tolist(), each.module.U.item()])
        del sys.modules["own"]
    assert results == [results[0]] * 4


def test_a_module_runs_once_since_it_may_register_things(project):
    own = "import torch\ntorch.library.define('own_once::a', '(Tensor x) -> Tensor')\nf = lambda x: x + 1"
    problem = Problem(source=PROBLEM.format(imports="from own import f"), files={"own.py": own})
    module = load_problem(problem, "cpu", str(project({}))).module
    assert sizing.measure(problem, str(project({}))).complete
    assert sys.modules["own"].f is module.f


def test_errors_name_the_users_file_and_where_we_looked(project):
    folder = project({"own.py": "\nimport absent_one", "problem.py": PROBLEM.format(imports="from own import f")})
    with pytest.raises(ModuleNotFoundError) as raised:
        load_problem(problem_of(folder / "problem.py"), "cpu", str(folder))
    assert describe(raised.value).startswith("own.py, line 2: ModuleNotFoundError: No module named 'absent_one'")
    assert f"is not in {folder}" in describe(raised.value)


def test_a_numpy_model_may_come_from_a_module(project):
    own = "import numpy\nclass Inner:\n    def __init__(self):\n        self.w = numpy.ones(3, 'float32')\n"
    own += "class Net:\n    def __init__(self):\n        self.inner = Inner()\n    def __call__(self, x): ..."
    source = "from own import Net as Model\ndef get_inputs(): ..."
    problem = Problem(source=source, files={"own.py": own}, framework=framework_of(source, "p.py", [own]))
    assert problem.framework == "numpy"
    assert len(load_problem(problem, "cpu", str(project({}))).model().state_dict()) == 1


def test_the_hash_and_a_message_carry_the_files():
    first, second = (Problem(source="import a", files={"a.py": text}) for text in ("x = 1", "x = 2"))
    assert first.digest != second.digest
    assert Problem(source="import a").digest == sha256("import a")
    assert Optimize.model_validate_json(Optimize.of(first).model_dump_json()).problem() == first


def test_an_llm_is_shown_the_definitions_that_are_used():
    ops = "from .b import g as h\nEPS = 1\nTOKEN = 'secret'\ndef f(x):\n    return h(x) + EPS\ndef unused(): ..."
    files = {"own/ops.py": ops, "own/b.py": "def g(x):\n    return -x"}
    shown = used_code(Problem(source=PROBLEM.format(imports="from own.ops import f"), files=files))
    assert all(part in shown for part in ("# From own/ops.py", "EPS = 1", "def f(x)", "return -x"))
    assert "secret" not in shown and "unused" not in shown


def test_a_suites_helpers_are_not_problems(project):
    files = {"a.py": PROBLEM.format(imports="from own import f"), "broken.py": "x ="}
    folder = project(files | {"own.py": "", "lib/__init__.py": "", "lib/other.py": ""})
    assert [file.name for file in without_helpers(sorted(folder.rglob("*.py")))] == list(files)


@pytest.mark.parametrize(
    ("name", "inputs", "init", "value"),
    [
        ("own.ops:scale", "torch.ones(2, WIDTH), mask=torch.tensor(3.0)", None, 6),
        ("own/ops.py:scale", "own.ops:by_name", None, 5),
        ("own.ops:Norm", "torch.ones(2, 4), shift=1", "4, eps=3.0", 5),
        ("own.ops:Norm", "x=torch.ones(2, 4)", "width=4", 1.5),
        ("own.ops:norm", "torch.ones(2, 4)", None, 3),
        ("torch:add", "torch.ones(2, 4), 1, alpha=6", None, 7),
    ],
)
def test_a_name_becomes_a_problem(project, name, inputs, init, value):
    folder = project({"own/__init__.py": "", "own/ops.py": OPS})
    start = problem_of(type(folder)(name), inputs, init)
    whole = load_problem(start.model_copy(update={"source": wrapped(start, "cpu", folder)[0]}), "cpu", folder)
    assert whole.model()(*whole.inputs(0)).tolist() == [[value] * 4] * 2
    assert list(whole.model().state_dict()) == (["weight"] if "orm" in name else [])


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("own.ops:scale", None, r"needs example inputs.*--inputs.*get_inputs\(\)"),
        ("own.opts:scale", "1", "no module `own.opts` in .*own"),
        ("own.ops:scael", "1", "defines no `scael`; it has .*scale"),
        ("own.ops:scale", "torch.ones(2", "--inputs takes"),
        ("own.ops:scale", "1, other=2", "do not fit own.ops:scale: .*'other'"),
        ("own.ops:Norm", "1", "cannot be constructed.*--init"),
        ("own.ops:WIDTH", "1", "name a function, a module class or a module"),
    ],
)
def test_a_bad_name_or_input_is_explained(project, name, inputs, message):
    folder = project({"own/__init__.py": "", "own/ops.py": OPS})
    with pytest.raises(InputError, match=message):
        wrapped(problem_of(type(folder)(name), inputs), "cpu", folder)


def test_a_named_function_becomes_a_kernel_that_follows_its_package(cli, project):
    folder = project({"own/__init__.py": "", "own/ops.py": OPS})
    named = ("own.ops:scale", "--inputs", "torch.randn(n, 64), mask=torch.rand(n, 64)", "--set", "n=32")
    done = cli("optimize", *named, "--airgap", "--json")
    assert done.code == 0, done
    assert done.json["imports"] == {"own/__init__.py": sha256(""), "own/ops.py": sha256(OPS)}
    assert any("your own own" in note for note in done.json["notes"])
    assert all(gate["passed"] for gate in done.json["attempts"][0]["gates"])
    assert "from own.ops import scale" in (folder / "out/scale/kernel.py").read_text()


def test_a_stack_gets_the_files(api, cli, project):
    kernel = PROBLEM.format(imports="from own import f").replace("Model", "ModelNew").replace("f(x)", "f(x) + 1")
    project({"own.py": "def f(x):\n    return x * 2", "new.py": kernel})
    api.staff()
    named = ("--problem", "own:f", "--inputs", "torch.randn(8, 32)")
    done = cli("send", "verifier", *named, "--kernel", "new.py", "--no-timing", "--allow-op", "*", "--json")
    assert done.code == 1, done
    gates = done.json["payload"]["verdict"]["gates"]
    assert [(gate["gate"], gate["passed"]) for gate in gates] == [("build", True), ("values", False)]


def test_a_kernels_helper_is_checked_against_the_problems_package(cli, project):
    kernel = "import torch\nfrom mine import g\nclass ModelNew(torch.nn.Module):\n    forward = staticmethod(g)"
    files = {"own.py": "def f(x):\n    return x * 2", "k/mine.py": "def g(x):\n    return x * 3", "k/new.py": kernel}
    project(files | {"problem.py": PROBLEM.format(imports="from own import f")})
    done = cli("verify", "problem.py", "k/new.py", "--no-timing", "--allow-op", "*", "--json")
    assert [(gate["gate"], gate["passed"]) for gate in done.json["gates"]] == [("build", True), ("values", False)]


def test_an_edit_changes_memorys_key_and_the_prompts_code(runner):
    def inspected(own):
        return runner.inspect(Problem(source=PROBLEM.format(imports="from own import f"), files={"own.py": own}))

    own = "def f(x):\n    return x * 2\n"
    first = inspected(own)
    assert own.strip() in first.imported_code
    assert key_of(first) == key_of(inspected(f"{own}# A comment.\n"))
    assert key_of(first) != key_of(inspected(f"{own}UNUSED = 1\n"))


def test_a_link_brings_in_only_a_python_file_of_the_project(project, tmp_path_factory, monkeypatch):
    root = project({"p.py": PROBLEM.format(imports="from linked import f"), "lib/ops.py": OPS, "notes.txt": "f = 1"})
    (outside := tmp_path_factory.mktemp("outside") / "ops.py").write_text(OPS)

    def files_with(target):
        (root / "linked.py").unlink(missing_ok=True)
        (root / "linked.py").symlink_to(target)
        return read_own_code(root / "p.py")[0].files

    assert files_with(root / "lib/ops.py") == {"linked.py": OPS}
    for target, cause in ((root / "notes.txt", "not a .py file"), (outside, "outside the project")):
        with pytest.raises(InputError, match=cause):
            files_with(target)
    monkeypatch.syspath_prepend(outside.parent)
    assert files_with(outside) == {"linked.py": OPS}

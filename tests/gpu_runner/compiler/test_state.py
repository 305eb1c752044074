"""However a model holds its state, a kernel follows a change, runs the reference, or is never made."""

import copy
import pickle
import sys
import types
import warnings

import pytest
import torch
from torch.ao import quantization
from torch.ao.nn import qat

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.frontend.outline import outline
from gpu_runner.compiler.runtime import checks
from gpu_runner.live import drop_in
from tests.support.generating import generate, problem

ELSEWHERE = "import torch\nGAIN, TABLE = 2.0, torch.ones(8)\ndef gained(x): return x * GAIN"
SOURCE = """
import collections, enum, functools, threading, types
import numpy, torch, elsewhere
import torch.nn.functional as F
from elsewhere import gained
from torch import nn

SHIFT, NORM, STEPS = torch.ones(8), nn.LayerNorm(8), [lambda x: x * 2, lambda x: x * 3]
LOCAL = threading.local()
LOCAL.gain = 2

class Mode(enum.Enum):
    LOW, HIGH = 1, 2

class Helper:
    base = 2.0
    def scaled(self, x, by=3.0, *, plus=1.0): return x * self.base * by + plus
    def __call__(self, x): return x + 1
    @staticmethod
    def twice(x): return x * 2

FIRST, OTHER = Helper(), Helper()

def enclosed(gain=2):
    def change(new):
        nonlocal gain
        gain = new
    return (lambda x: x * gain), change

def looked_up(table):
    try:
        return table["gain"]
    except KeyError:
        return 2

@torch.no_grad()
def decorated(x): return x * LOCAL.gain

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.tied, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.GELU()
        self.tied.weight = self.project.weight
        self.tables, self.config = [torch.ones(8)], types.SimpleNamespace(mean=torch.ones(8))
        self.temperature, self.long, self.array = torch.tensor(2.0), torch.ones(9000), numpy.ones(8, "float32")
        self.step, self.helper, (self.closure, self.change) = STEPS[0], Helper(), enclosed()
        self.queue, self.empty, self.deep = collections.deque([2]), {}, [[[[[{"gain": [2]}]]]]]
        self.mode, self.gain_1, self.whole, self.chosen = Mode.LOW, 2, 2, FIRST
        self.post_hooks = []
        self.partial = functools.partial(torch.mul, other=torch.ones(8))

    def forward(self, x):
        numbers = (
            len(self.long), self.queue[0], looked_up(self.empty), self.deep[0][0][0][0][0]["gain"][0], self.mode.value,
            getattr(self, "gain_" + str(1)), float(self.temperature), 2 if torch.is_grad_enabled() else 3,
            2 if self.chosen is FIRST else 3, 2 + len(self.post_hooks),
        )
        tensors = self.tables[0], self.config.mean, SHIFT, elsewhere.TABLE, torch.from_numpy(self.array)
        calls = (
            self.project, self.tied, self.act, NORM, self.step, self.helper, self.helper.scaled, Helper.twice,
            self.closure, self.partial, gained, decorated,
        )
        return [*(x * n for n in (*numbers, *tensors)), *(f(x) for f in calls), (x > 0) * self.whole, (x > 0) / 2]

def get_inputs():
    return [torch.randn(4, 8)]
"""
FOLLOWED = [
    "model.tables[0] = torch.full((8,), 3.0)",
    "model.config.mean = torch.full((8,), 3.0)",
    "SHIFT.fill_(3)",
    "SHIFT = SHIFT * 3",
    "elsewhere.TABLE = elsewhere.TABLE * 3",
    "NORM.bias = nn.Parameter(torch.ones(8))",
    "model.partial.keywords['other'] = torch.zeros(8)",
    "model.project.weight.data[-1, -1] += 1",
]
NOTICED = [
    "model.temperature = torch.tensor(5.0)",
    "model.temperature.fill_(5)",
    "model.long = torch.ones(3)",
    "model.array[2] = 4",
    "model.step = STEPS[1]",
    "model.change(5)",
    "model.queue.appendleft(5)",
    "model.empty['gain'] = 5",
    "model.deep[0][0][0][0][0]['gain'][0] = 5",
    "model.mode = Mode.HIGH",
    "model.gain_1 = 5",
    "model.whole = 2.0",
    "model.helper.base = 5.0",
    "model.tied.weight = nn.Parameter(torch.ones(8, 8))",
    "model.project = adapter(model.project)",
    "model.project = quantised(model.project)",
    "Helper.base = 5.0",
    "Helper.scaled.__defaults__ = (5.0,)",
    "Helper.scaled.__kwdefaults__['plus'] = 5.0",
    "Helper.__call__ = lambda self, x: x + 5",
    "Helper.twice = staticmethod(lambda x: x * 5)",
    "looked_up.__code__ = (lambda table: 5).__code__",
    "Model.forward = lambda self, x: [x]",
    "model.chosen = OTHER",
    "model.post_hooks.append(print)",
    "patch.setattr(nn.GELU, '__call__', lambda self, x: x)",
    "LOCAL.gain = 5",
    "elsewhere.GAIN = 5.0",
    "patch.setattr(nn.Linear, 'forward', lambda self, x: x)",
    "patch.setattr(F, 'gelu', functools.wraps(F.gelu)(lambda x, approximate: x))",
    "torch.set_default_dtype(torch.float64)",
    "model.requires_grad_(False), NORM.requires_grad_(False), torch.set_grad_enabled(True)",
]


def adapter(base):
    class Linear(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + x

    layer = Linear(8, 8)
    layer.weight, layer.bias = base.weight, base.bias
    return layer


def quantised(base):
    base.qconfig = quantization.QConfig(activation=torch.nn.Identity, weight=quantization.default_weight_fake_quant)
    return qat.Linear.from_float(base)


def loaded(source, name):
    module = types.ModuleType(name)
    exec(source, vars(module))
    return module


def mixin_for(model):
    return compile_graph(capture(model, [torch.randn(4, 8)], "cpu"), "cpp").source


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    monkeypatch.setitem(sys.modules, "elsewhere", loaded(ELSEWHERE, "elsewhere"))
    with torch.no_grad():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def sources():
    return {}


@pytest.fixture(params=["standalone", "live"])
def built(request, sources):
    """The globals of a fresh copy of the code, the model that is edited, and the model that has the kernel."""
    if request.param == "standalone":
        file = sources.setdefault("standalone", sources.get("standalone") or generate(SOURCE)).module()
        return vars(file), (model := file.ModelNew()), model
    script = loaded(SOURCE, "a_script")  # It cannot be imported by its name.
    model = script.Model()
    return vars(script), model, drop_in(sources.setdefault("live", sources.get("live") or mixin_for(model)), model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("change", FOLLOWED + NOTICED)
def test_a_change_gives_eagers_new_answer(built, change, monkeypatch):
    (names, model, fast), x = built, torch.randn(4, 8)
    torch.testing.assert_close(before := fast(x), names["Model"].forward(model, x))
    if change in NOTICED:
        monkeypatch.delenv("FUSEWRIGHT_STRICT")
    names.update(model=model, patch=monkeypatch, adapter=adapter, quantised=quantised)
    exec(change, names)
    with warnings.catch_warnings(action="ignore"):
        after = fast(x)
    torch.testing.assert_close(after, names["Model"].forward(model, x))
    with pytest.raises((AssertionError, ValueError)):
        torch.testing.assert_close(after, before)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("float(os.getenv('NOT_SET', 1))", "reads os.environ"),
        ("next(COUNTER)", "changes COUNTER|Dynamo cannot trace"),
        ("LOG.append(1) or 2", "changes LOG"),
        ("VARIABLE.get()", "Dynamo cannot trace"),
        ("random.random()", "Dynamo cannot trace|could not check"),
        ("2 if self.flag else 3", "Dynamo cannot trace"),
        ("torch.from_numpy(LARGE).sum()", "register it as a buffer"),
    ],
)
def test_state_that_no_guard_can_see_is_refused(value, cause):
    source = problem(f"x: return x * ({value})", "torch.randn(3, 9)", "self.flag = torch.tensor(True)")
    source += "import contextvars, itertools, numpy, os, random\nCOUNTER, LOG = itertools.count(), []\n"
    with pytest.raises(NoKernelError, match=cause):
        generate(source + "VARIABLE, LARGE = contextvars.ContextVar('v', default=2), numpy.ones(5000)\n")


def test_a_copy_of_a_drop_in_keeps_its_kernel_and_its_own_guards(monkeypatch):
    model, x = (
        torch.nn.Sequential(
            torch.nn.LayerNorm(8), torch.nn.LeakyReLU(0.1), torch.nn.MaxPool1d(2), torch.nn.AdaptiveMaxPool1d(2)
        ),
        torch.randn(4, 8),
    )
    fast = drop_in(mixin_for(model), model)
    for copied in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(copied(x), model(x))
        copied[1].negative_slope = 0.5
        with pytest.raises(RuntimeError, match="FUSEWRIGHT_STRICT"):
            copied(x)


def test_what_dynamo_cannot_trace_has_all_its_settings_guarded():
    body = "x: self.calls += 1; return self.act(x) * GAIN * self.config['gain'] if x.sum() > 0 else x"
    file = loaded(problem(body, "", "self.calls, self.config, self.act = 0, {'gain': 2}, nn.ELU()") + "GAIN = 3", "a")
    conditions = outline(file.Model(), [torch.ones(3)], "cpu", [], vars(file)).assumptions

    def holds(change):
        model, names = file.Model(), dict(vars(file))
        exec(change, names, {"model": model, "names": names})
        return all(
            eval(condition, vars(checks) | {"self": model, "globals": lambda: names}) for condition in conditions
        )

    changes = "model.config['gain'] = 5", "model.act.alpha = 2.0", "model.act = nn.ReLU()", "names['GAIN'] = 5"
    assert holds("model.calls = 7") and not any(map(holds, changes))

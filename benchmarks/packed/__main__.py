"""Times packed kernels where there is only torch: no Fusewright, no compiler on PATH, no network, nothing writable.

    python -m benchmarks.packed [--python OTHER_PYTHON]... [--kernel FOLDER] [--export FOLDER]

Each row gives the time in the kernel's receipt, and then the packed kernel's and eager's in the new environment.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import fusewright
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.whole_model import ModelReceipt
from benchmarks.packed.bare import make_environment, run_bare
from fusewright.pack.api import pack
from fusewright.pack.libraries import runnable

EXAMPLE = Path(fusewright.__file__).parents[1] / "examples" / "bias_swiglu.py"
ENCODER = Path(__file__).with_name("encoder.py")
TIMING = """import json, statistics, time, torch

def report(import_s, **calls):
    times = {name: [] for name in calls}
    with torch.no_grad():
        for _ in range(15):
            for name, call in calls.items():
                call()
                burst, end = [], time.perf_counter() + 0.05
                while (start := time.perf_counter()) < end or not burst:
                    call()
                    burst.append(time.perf_counter() - start)
                times[name].append(statistics.median(burst))
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    print(json.dumps({"torch": torch.__version__, "import_s": import_s, **medians}))

"""
"""Starts each case's script. `report` takes turns among the calls, of which it needs `packed` and `eager`."""
_OPERATOR = """start = time.perf_counter()
from packed_operator import example
import_s = time.perf_counter() - start
given = getattr(example.kernel, "get_init_inputs", list)()
fast, eager, inputs = example.ModelNew(*given), example.Model(*given), example.kernel.get_inputs()
fast.load_state_dict(eager.state_dict())
if example.ABOUT["eval"]:
    fast, eager = fast.eval(), eager.eval()
with torch.no_grad():
    torch.testing.assert_close(fast(*inputs), eager(*inputs), rtol=1e-4, atol=1e-4)
state = fast.state_dict()
weights = [state[".".join(path)] for path in example.ABOUT["state"].values()]
report(
    import_s, packed=lambda: fast(*inputs), eager=lambda: eager(*inputs), operator=lambda: example.op(*inputs, *weights)
)
"""
_MODEL = """start = time.perf_counter()
import packed_model
import_s = time.perf_counter() - start
fast, eager, inputs = packed_model.apply(get_model()), get_model(), get_inputs()
with torch.no_grad():
    for _ in range(2):  # The first call returns PyTorch's own result.
        torch.testing.assert_close(fast(*inputs), eager(*inputs), rtol=1e-4, atol=1e-4)
report(import_s, packed=lambda: fast(*inputs), eager=lambda: eager(*inputs))
"""


@dataclass(frozen=True)
class Case:
    name: str
    wheel: Path
    script: str
    measured_ms: float
    """The time in its receipt."""
    measured_speedup: float
    on_any_torch: bool = True


def operator_case(scratch: Path, folder: Path | None) -> Case:
    if not folder:
        command = ["-m", "fusewright", "optimize", str(EXAMPLE), "--airgap", "--out", str(folder := scratch / "kernel")]
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
    receipt = Receipt.model_validate_json((folder / "receipt.json").read_bytes())
    assert receipt.timing, "the kernel has not been timed"
    wheel = pack({"example": folder}, scratch / "dist", name="packed_operator").path
    speedup = receipt.timing.baselines["eager"].speedup.median
    return Case(receipt.problem, wheel, TIMING + _OPERATOR, receipt.timing.kernel_ms.median, speedup)


def model_case(scratch: Path, folder: Path | None) -> Case:
    """Only this CPU's libraries are built, which halves the time."""
    if not folder:
        options = ["--freeze", "--example-sizes", "--out", str(folder := scratch / "export")]
        command = [sys.executable, "-m", "fusewright", "optimize-model", str(ENCODER), *options]
        subprocess.run(command, check=True, capture_output=True)
    receipt = ModelReceipt.model_validate_json((folder / "receipt.json").read_bytes())
    timing = receipt.timing.optimized
    assert timing, receipt.summary
    wheel = pack(folder, scratch / "dist", name="packed_model", isas=runnable()[:1]).path
    name = ENCODER.name + ("" if receipt.outcome == "faster" else f" (its receipt is {receipt.outcome})")
    script = TIMING + ENCODER.read_text(encoding="utf-8") + _MODEL
    return Case(name, wheel, script, timing.time_ms.median, timing.speedup.median, on_any_torch=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", default=[], help="another Python that has torch; repeatable")
    parser.add_argument("--kernel", type=Path, help="what `optimize` wrote (default: optimize the example)")
    parser.add_argument("--export", type=Path, help="an export of encoder.py (default: make one)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fusewright-packed-") as name:
        scratch = Path(name)
        cases = [operator_case(scratch, args.kernel), model_case(scratch, args.export)]
        print("| Packed | torch | Receipt | Packed | Through `torch.ops` | Eager | Speed-up (receipt's) | Import |")
        print("|---|---|---|---|---|---|---|---|")
        for number, python in enumerate([sys.executable, *args.python]):
            own = [case for case in cases if case.on_any_torch or not number]
            bare = make_environment(python, scratch / f"environment{number}", [case.wheel for case in own])
            for case in own:
                found = run_bare(bare, case.script)
                times = [case.measured_ms, found["packed"], found.get("operator"), found["eager"]]
                cells = [case.name, found["torch"], *(f"{ms:.3g} ms" if ms else "" for ms in times)]
                cells.append(f"{found['eager'] / found['packed']:.2f}x ({case.measured_speedup:.2f}x)")
                print(f"| {' | '.join(cells)} | {1000 * found['import_s']:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()

"""Takes real models through `optimize_model`, and then checks each exported folder on a model loaded afresh."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import fusewright
from agent_runtime.contracts.problem import FREEZE_HELP
from agent_runtime.units import show_time
from fusewright.model import folder
from fusewright.model.copies import shallow_copy
from fusewright.model.model_file import load_model_file
from fusewright.model.outputs import Reference
from fusewright.model.workload import Workload

MODELS = sorted((Path(__file__).parent.parent / "examples/models").glob("*.py"))
HEADINGS = ("model", "eager", "attainable", "with kernels", "torch.compile", "kernels kept", "allowance used", "took")


def allow_torchvision() -> None:
    """Its wheel is built for CUDA. Beside a CPU torch, importing it fails for want of two operators that no model here
    uses; and timm and transformers both import it."""
    if torch.version.cuda is None and (found := importlib.util.find_spec("torchvision")) and found.origin:
        try:
            torch.ops.load_library(str(next(Path(found.origin).parent.glob("_C*.so"))))
        except OSError:
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")


def check_compiled(model: Any, inputs: Any, kit: Any) -> str:
    """One forward pass: the swaps must add no graph break, be hit from the graph, and leave the outputs right."""

    def graphs_of(twin: Any) -> int:
        def backend(graph: Any, example: Any) -> Any:
            seen.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, example)

        seen: list[Any] = []
        torch.compiler.reset()
        compiled: Any = torch.compile(twin, backend=backend)
        reference.check(compiled)
        return len(seen)

    reference = Reference(model, Workload.of(model, inputs, None))
    before, after = graphs_of(shallow_copy(model)), graphs_of(swapped := kit.apply(shallow_copy(model)))
    hits = sum(counts.hits for counts in kit.counts(swapped).values())
    if after > before or not hits:
        raise SystemExit(f"under torch.compile: {before} graphs became {after}, with {hits} hits")
    return f"under torch.compile, {after} graph(s) and {hits} hits"


def row(file: Path, out: Path, freeze: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FUSEWRIGHT_HOME"] = scratch  # No kernel is recalled from an earlier run.
        model, inputs, run = load_model_file(file, file.name, scratch, eval=False)
        started, spent_s = time.monotonic(), list[float]()

        def progress(line: str) -> None:
            print(f"{file.stem}: {line}", file=sys.stderr, flush=True)
            if line.startswith("compiling the whole"):
                spent_s.append(time.monotonic() - started)

        _, receipt = fusewright.optimize_model(
            model, inputs, run=run, out=out, fleet=False, against_compile=True, freeze=freeze, progress=progress
        )
        kit, (fresh, *_) = folder.load(out), load_model_file(file, file.name, scratch, eval=False)
        reference = Reference(model, Workload.of(model, inputs, run))
        outputs = [reference.check(kit.apply(fresh)) for _ in range(2)][-1]
        if receipt.outcome == "faster":
            progress(check_compiled(model, inputs, kit))
    if receipt.timing.contention:
        raise SystemExit(f"{file.stem} has no figures, since {receipt.timing.contention}")
    timing, kept = receipt.timing, sum(swap.decision == "kept" for swap in receipt.swaps)
    return [
        *(file.stem, show_time(timing.original_ms.median), f"{receipt.plan.attainable_speedup:.2f}x"),
        *(str(own.speedup) if own else "none" for own in (timing.optimized, timing.compiled)),
        *(f"{kept} of {len(receipt.swaps)}", f"{outputs.allowance_used:.0%}", f"{spent_s[0] / 60:.1f} min"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=MODELS)
    parser.add_argument("--out", type=Path, default=Path("out/models"))
    parser.add_argument("--freeze", action="store_true", help=FREEZE_HELP)
    args = parser.parse_args()
    if len(args.files) == 1:
        allow_torchvision()
        print(f"| {' | '.join(row(args.files[0], args.out / args.files[0].stem, args.freeze))} |")
        return
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|", flush=True)
    flags = [f"--out={args.out}", *(["--freeze"] if args.freeze else [])]
    for file in args.files:  # Each in a process of its own, so that none inherits another's heap.
        subprocess.run([sys.executable, "-m", "benchmarks.whole_models", str(file), *flags], check=True)


if __name__ == "__main__":
    main()

"""Replays a model's first attempt at six problems, so that its kernels are judged and timed again here."""

import os
import tempfile
from pathlib import Path

from agent_runtime.contracts.receipt import Receipt
from agent_runtime.units import show_time
from benchmarks.cold import run_cold

HERE = Path(__file__).parent
RECORDINGS = HERE / "recordings"
PROBLEMS = [
    HERE / "problems" / f"{name}.py"
    for name in (
        "search/row_topk",
        "search/row_sort",
        "search/causal_softmax",
        "fused/distill_loss",
        "contraction/conv_mean",
        "contraction/attention",
    )
]


def row(problem: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        words = [
            "optimize",
            str(problem),
            "--dsl=cpp",
            f"--replay={RECORDINGS}",
            "--attempts=1",
            f"--out={out}",
            "--json",
        ]
        receipt = Receipt.model_validate_json(run_cold(words)[0])
    assert receipt.search
    (attempt,) = receipt.search.attempts
    written = receipt.timing if receipt.search.winner else attempt.timing
    generated = receipt.search.rival or next((tried.timing for tried in receipt.attempts), None)
    times = [
        show_time(timing.kernel_ms.median) if timing and not timing.contention else "none"
        for timing in (generated, written)
    ]
    speedup = written.claim(written.best_baseline) if written else attempt.diagnosis
    return [problem.stem, *times, speedup, receipt.author or "neither"]


if __name__ == "__main__":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # What the model was asked to write for.
    print("| problem | generator's kernel | model's kernel | its speed-up | kept |\n|---|---|---|---|---|")
    for problem in PROBLEMS:
        print(f"| {' | '.join(row(problem))} |", flush=True)

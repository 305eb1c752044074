"""Searches twelve problems on which the generator is weakest, and prints what the LLM's kernels gain.

By default it replays the recorded searches, so their drafts are built, judged and timed again here. Any further words
go to `fusewright optimize` instead, such as `--provider anthropic --max-tool-calls 0`.
"""

import argparse
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from agent_runtime.contracts.problem import normalised, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.units import show_bytes, show_time
from benchmarks.cold import run_cold

HERE = Path(__file__).parent
RECORDINGS = HERE / "recordings"
ATTEMPTS = 3


@dataclass(frozen=True)
class Search:
    name: str
    pattern: str
    """Finds its file, among our problems or in KernelBench."""
    flags: str = "--dsl=cpp"

    def file(self, kernelbench: Path | None) -> Path | None:
        folders = filter(None, (HERE / "problems", kernelbench))
        return next((file for folder in folders for file in folder.glob(self.pattern)), None)


SEARCHES = (
    Search("selu", "level1/27_*.py", "--dsl=cpp --fit=32MB"),
    Search("elu", "level1/31_*.py", "--dsl=cpp --fit=32MB"),
    Search("conv3d", "level1/59_*.py", "--dsl=cpp --fit=32MB"),
    Search("gru", "level3/39_*.py", "--dsl=cpp --set=seq_len=16 --set=num_layers=2"),
    Search("median_filter", "search/median_filter.py"),
    Search("nearest_neighbours", "search/nearest_neighbours.py"),
    Search("ridge_solves", "search/ridge_solves.py"),
    Search("routed_experts", "search/routed_experts.py"),
    Search("pairwise_l1", "search/pairwise_l1.py", "--dsl=cpp --backward"),
    Search("spectral_filter", "search/spectral_filter.py", "--dsl=cpp --backward"),
    Search("expert_router_sm_90", "gpu/expert_router.py", "--target=sm_90"),
    Search("median_filter_sm_90", "search/median_filter.py", "--target=sm_90"),
)


def recorded_attempts(folder: Path, file: Path) -> int:
    """A replay must stop where the recording does, even if today's timings would lead the search on."""
    prefix = sha256(normalised(file.read_text(encoding="utf-8")))[:6]
    return len({tuple(path.name.split(".")[2:4]) for path in folder.glob(f"{prefix}.write.*.json")})


def search(one: Search, file: Path, out: Path, words: list[str], on_stack: bool) -> None:
    flags = [*one.flags.split(), f"--out={out / one.name}", "--json", f"--attempts={ATTEMPTS}"]
    if on_stack:
        command = [sys.executable, "-m", "fusewright", "send", "planner", f"--problem={file}", *flags, *words]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        return
    folder = RECORDINGS / one.name
    replay = [f"--replay={folder}", f"--attempts={recorded_attempts(folder, file)}"]
    run_cold(["optimize", str(file), *flags, *(words or replay)])


def gain(receipt: Receipt) -> float:
    """Returns the speed-up over the faster of the generator's kernel and the baselines, or 1 if nothing won."""
    if receipt.author != "model" or not (timing := receipt.timing) or not receipt.search:
        return 1
    over_baselines = timing.credit(timing.best_baseline)
    if not (rival := receipt.search.rival):
        return over_baselines
    return min(over_baselines, rival.kernel_ms.median / timing.kernel_ms.median / timing.wobble)


def row(name: str, receipt: Receipt) -> list[str]:
    found = receipt.search
    assert found
    best = min((a for a in found.attempts if a.is_correct), key=lambda a: a.score, default=None)
    if receipt.machine.emulates:
        cards = (found.rival_scorecard, best and best.scorecard)
        figures = ["", *(f"charged {show_bytes(card.charge)}" if card else "none" for card in cards), ""]
    else:
        written = receipt.timing if found.winner else best and best.timing
        generated = found.rival or next((tried.timing for tried in reversed(receipt.attempts)), None)
        any_timing = written or generated
        times_ms = [
            any_timing and min(baseline.time_ms.median for baseline in any_timing.baselines.values()),
            *(timing and timing.kernel_ms.median for timing in (generated, written)),
        ]
        figures = [*(show_time(time_ms) if time_ms else "none" for time_ms in times_ms), f"{gain(receipt):.2f}x"]
    calls = sum(attempt.tool_calls for attempt in found.attempts)
    delivered = {"model": "LLM's", "generator": "compiler's", None: "neither"}[receipt.author]
    return [name, *figures, delivered, str(len(found.attempts)), str(calls), f"{receipt.cost.tokens:,}"]


def report(receipts: dict[str, Receipt]) -> None:
    heads = ["problem", "baseline", "compiler's", "LLM's", "gain", "delivered", "attempts", "runner calls", "tokens"]
    for cells in (heads, ["---"] * len(heads), *(row(*pair) for pair in receipts.items())):
        print(f"| {' | '.join(cells)} |")
    print(f"\n{sum(r.author == 'model' for r in receipts.values())} of {len(receipts)} deliver the LLM's kernel.")
    if timed := [receipt for receipt in receipts.values() if not receipt.machine.emulates]:
        gains, tokens = list(map(gain, timed)), [receipt.cost.tokens for receipt in timed]
        print(
            f"On the CPU, the geometric mean is {statistics.geometric_mean(gains):.2f}x and the median "
            f"{statistics.median(gains):.2f}x. The median search took {statistics.median(tokens):,.0f} tokens, and "
            f"the mean {statistics.mean(tokens):,.0f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=[one.name for one in SEARCHES])
    parser.add_argument("--kernelbench", type=Path, help="its folder with level1; without it, those four are left out")
    parser.add_argument("--stack", action="store_true", help="send them to a running stack, side by side")
    parser.add_argument("--out", type=Path, default=Path("out/searches"), help="a result that is there is kept")
    args, words = parser.parse_known_args()
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # What the recorded LLM was asked to write for.
    chosen = [one for one in SEARCHES if one.name in (args.only or [one.name])]
    files = {one: file for one in chosen if (file := one.file(args.kernelbench))}
    receipts = {one: args.out / one.name / "receipt.json" for one in files}
    with ThreadPoolExecutor(len(SEARCHES) if args.stack else 1) as pool:
        to_do = [one for one in files if not receipts[one].exists()]
        list(pool.map(lambda one: search(one, files[one], args.out, words, args.stack), to_do))
    report({one.name: Receipt.model_validate_json(file.read_bytes()) for one, file in receipts.items()})


if __name__ == "__main__":
    main()

"""Runs `fusewright bench` on a suite with empty caches, and writes the results as a Markdown table."""

import argparse
import ast
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agent_runtime.contracts.problem import BACKWARD_HELP, FREEZE_HELP
from benchmarks.cold import Cost, run_cold
from fusewright.cli.tables import hardware
from fusewright.suite.totals import SCORE_HEADINGS, Suite
from gpu_runner.problem.source import apply_edits, read_source

FUSED = Path(__file__).parent / "problems" / "fused"


def with_scaled_batch(source: str, factor: float) -> str:
    """Multiply the first input's leading size wherever it leads a shape. A batch of one is the point of its problem."""
    inputs = next(n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef) and n.name == "get_inputs")
    shapes = [
        n.args if isinstance(n, ast.Call) else n.elts for n in ast.walk(inputs) if isinstance(n, ast.Call | ast.Tuple)
    ]
    leading = [shape[0] for shape in shapes if shape and isinstance(shape[0], ast.Constant)]
    batch = min(leading, key=lambda node: (node.lineno, node.col_offset)).value
    assert isinstance(batch, int)
    return apply_edits(
        source, [(node, str(max(round(batch * factor), 1))) for node in leading if node.value == batch != 1]
    )


def bench(folder: Path, dsl: str, out: Path, *flags: str) -> tuple[Suite, Cost]:
    printed, cost = run_cold(["bench", str(folder), "--dsl", dsl, "--out", str(out), "--airgap", "--json", *flags])
    return Suite.model_validate_json(printed), cost


def bench_apart(folder: Path, dsl: str, out: Path, *flags: str) -> Suite:
    """Each problem pays for starting up and for empty caches, as a first `optimize` does."""

    def one(file: Path) -> Suite:
        with tempfile.TemporaryDirectory() as alone:
            shutil.copy(file, alone)
            suite, cost = bench(Path(alone), dsl, out, *flags)
        entries = tuple(entry.model_copy(update={"duration_s": cost.wall_s}) for entry in suite.problems)
        return suite.model_copy(update={"problems": entries})

    suites = [one(file) for file in sorted(folder.glob("*.py"))]
    entries, left_out = [e for s in suites for e in s.problems], [name for s in suites for name in s.left_out]
    return Suite.of(entries, next((s.machine for s in suites if s.machine), None), left_out=left_out)


def table(headings: Sequence[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]


def markdown(suite: Suite) -> str:
    shapes = [entry.input_shapes[0] if entry.input_shapes else "" for entry in suite.problems]
    headings, cells = suite.table()
    rows = [[row[0], shape, *row[1:]] for row, shape in zip(cells, shapes, strict=True)]
    lines = table([headings[0], "first input", *headings[1:]], rows) if rows else []
    if suite.scores:
        lines += ["", *table(SCORE_HEADINGS, suite.score_rows())]
    if machine := suite.machine:
        lines = [f"{hardware(machine)}; {', '.join(map(' '.join, machine.toolchain.items()))}.", "", *lines]
    return "\n".join([*lines, "", suite.totals(), ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=Path, default=FUSED)
    parser.add_argument("--dsl", default="cpp")
    parser.add_argument("--batch-factor", type=float, default=1, help="a GPU needs larger tensors than the suite's")
    parser.add_argument(
        "--out", type=Path, default=Path("out/suite"), help="gets results.md, results.json and the kernels"
    )
    parser.add_argument("--apart", action="store_true", help="start afresh for each problem")
    parser.add_argument("--max-autotune", action="store_true", help="time that as a further column")
    parser.add_argument("--freeze", action="store_true", help=FREEZE_HELP)
    parser.add_argument("--backward", action="store_true", help=BACKWARD_HELP)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scaled:
        for file in args.problems.glob("*.py"):
            source = read_source(file)
            Path(scaled, file.name).write_text(
                with_scaled_batch(source, args.batch_factor) if args.batch_factor != 1 else source
            )
        given = (Path(scaled), args.dsl, args.out)
        options = {"--max-autotune": args.max_autotune, "--freeze": args.freeze, "--backward": args.backward}
        flags = [flag for flag, is_given in options.items() if is_given]
        suite = bench_apart(*given, *flags) if args.apart else bench(*given, *flags)[0]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(suite.model_dump_json(indent=2))
    (args.out / "results.md").write_text(markdown(suite))
    print(markdown(suite))
    return 1 if suite.failed else 0


if __name__ == "__main__":
    sys.exit(main())

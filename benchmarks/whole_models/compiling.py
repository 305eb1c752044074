"""Times the first call of a small Llama at several depths, with empty caches and then with full ones."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.suite import table
from benchmarks.whole_models.engines import DYNAMO, FROZEN, INDUCTOR
from benchmarks.whole_models.workers import started

HEADINGS = ("layers", "Dynamo alone", "Inductor, cold", "ours, cold", "ours, warm")


def compile_times(depths: Sequence[int], folder: Path) -> Iterator[str]:
    yield from table(HEADINGS, [])
    for layers in depths:
        with tempfile.TemporaryDirectory() as caches:
            places = {"FUSEWRIGHT_CACHE": f"{caches}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor"}
            times = []
            for engine in (DYNAMO, INDUCTOR, FROZEN, FROZEN):
                with started(str(layers), engine, folder, **places) as worker:
                    times.append(f"{worker.ask('prepare'):.1f} s")
        yield table(HEADINGS, [[str(layers), *times]])[-1]

"""The analysis agents from Python. Each is a function from a run's files to a typed answer."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol, TypedDict, Unpack, runtime_checkable

from pydantic import ValidationError

from agent_runtime.analysis.agents import analysts as team
from agent_runtime.analysis.agents.explaining import Told
from agent_runtime.analysis.contracts import MOST_FILES, Comparison, Inquiry, Report, Route
from agent_runtime.analysis.digest import Digest
from agent_runtime.analysis.readers import read_all
from agent_runtime.analysis.readers.merging import merged
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.contracts.base import explain
from agent_runtime.contracts.envelope import Envelope, new_id
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.contracts.whole_model import ModelReceipt
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import InputError
from orchestrator.os_errors import reported_as


@runtime_checkable
class Profiler(Protocol):
    def export_chrome_trace(self, path: str) -> Any: ...


File = str | os.PathLike[str] | bytes | Digest | Receipt | ModelReceipt | Verdict | Review | Profiler
"""A path to a file or a folder, a file's contents, one of our results, or a `torch.profiler.profile` that has ended."""
Files = File | Iterable[File]


class Asked(TypedDict, total=False):
    question: str
    route: Route | None
    advanced: bool
    explain: bool
    device: str | None
    peak_gb_s: float | None
    peak_tflops: float | None
    link_gb_s: float | None


def read_profile(*files: Files) -> Digest:
    """Reads one run's files into a digest that is small enough to keep or send, and can stand for them anywhere."""
    if not (digests := digests_of(files)):
        raise InputError("no file was given")
    return merged(digests)


def digests_of(files: Iterable[Files], heartbeat: Callable[[], None] = lambda: None) -> list[Digest]:
    given = list(_flat(files))
    with tempfile.TemporaryDirectory() as scratch:
        sources = [
            source for file in given if not isinstance(file, Digest) for source in _sources(file, scratch, heartbeat)
        ]
        return [*(file for file in given if isinstance(file, Digest)), *read_all(sources)]


def _flat(files: Iterable[Files]) -> Iterator[File]:
    for file in files:
        if isinstance(file, str | os.PathLike | bytes | Digest | Receipt | ModelReceipt | Verdict | Review | Profiler):
            yield file
        elif isinstance(file, Iterable) and not isinstance(file, dict) and not hasattr(file, "shape"):
            yield from _flat(file)
        else:
            raise InputError(f"give a path, bytes, a receipt, a verdict or a profiler, not {type(file).__name__}")


def _sources(file: File, scratch: str, heartbeat: Callable[[], None]) -> list[Source]:
    if isinstance(file, bytes):
        return [Source("the bytes", file, heartbeat)]
    if isinstance(file, Digest | Receipt | ModelReceipt | Verdict | Review):
        return [Source(type(file).__name__.lower(), file.model_dump_json().encode(), heartbeat)]
    if isinstance(file, Profiler):
        path = Path(scratch, f"{new_id()}.json")
        try:
            file.export_chrome_trace(str(path))
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise InputError(
                f"the profiler gave no trace ({error}); it must have ended, and exports only once"
            ) from None
        return [Source("the profiler", path, heartbeat)]
    name = os.fsencode(file).decode(errors="replace")
    if not name or "\0" in name or "\n" in name:
        raise InputError(f"{name[:40]!r} is not a path; give a file's contents as bytes")
    if os.path.isdir(path := Path(os.path.expanduser(file))):
        return [Source(str(Path(name, found.relative_to(path))), found, heartbeat, True) for found in _within(path)]
    if os.path.exists(path) and not path.is_file():  # A pipe can be read only once.
        return [Source(name, _spooled(path, scratch), heartbeat)]
    return [Source(name, path, heartbeat)]


def _within(folder: Path) -> list[Path]:
    """Returns the files at any depth, since rocprofv3 makes a folder for each host and pass."""
    found: list[Path] = []
    for top, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        found += [path for name in sorted(names) if name[0] != "." and (path := Path(top, name)).is_file()]
        if len(found) > MOST_FILES:
            raise InputError(f"{folder} holds over {MOST_FILES} files; name those of one run")
    if not found:
        raise InputError(f"{folder} is a folder with no files")
    return found


def _spooled(pipe: Path, scratch: str) -> Path:
    kept = Path(scratch, new_id())
    with reported_as(f"cannot read {pipe}"), pipe.open("rb") as source, kept.open("wb") as copy:
        while chunk := source.read(1 << 20):
            if not copy.tell() and not chunk.strip(b"\0"):
                raise InputError(f"{pipe} gives only zeros")
            copy.write(chunk)
    return kept


def answer(analyst: team.Analyst[Told], inquiry: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> Told:
    """Runs an analyst in this process. No LLM is used unless the inquiry asks for an explanation."""
    try:
        checked = Inquiry.model_validate(inquiry)
    except ValidationError as error:
        raise InputError(f"{analyst.name}: {explain(error)}") from None
    found = ready_llms() if checked.explain else ""
    message = Envelope(
        trace_id=new_id(), sender="user", recipient=analyst.name, payload_type=team.ANALYZE, payload=dict(checked)
    )
    reply = analyst.agent.answer(message, {}, lambda _: None, None if isinstance(found, str) else found, heartbeat)
    reply.raise_if_error()
    return reply.read(analyst.gives)


class _Callable(Generic[Told]):
    def __init__(self, analyst: team.Analyst[Told]) -> None:
        self._analyst = analyst

    def __call__(self, *files: Files, baseline: Files | None = None, **options: Unpack[Asked]) -> Told:
        runs = {"files": digests_of(files), "baseline": [] if baseline is None else [read_profile(baseline)]}
        return answer(self._analyst, {**options, **runs})


analyst = _Callable(team.ROOT)
analysis = _Callable(team.ANALYSIS)
recommendation = _Callable(team.RECOMMENDATION)
correctness = _Callable(team.CORRECTNESS)
compute = _Callable(team.COMPUTE)
memory = _Callable(team.MEMORY)
latency = _Callable(team.LATENCY)
diff = _Callable(team.DIFF)


def analyze(*files: Files, baseline: Files | None = None, **options: Unpack[Asked]) -> Report:
    """Reports where a run's time goes and what to change, or what changed since a `baseline`. Raises `InputError`."""
    return analyst(*files, baseline=baseline, **options)


def compare(before: Files, after: Files, **options: Unpack[Asked]) -> Comparison:
    """Classes each kernel of two runs as improved, regressed or neutral."""
    return diff(after, baseline=before, **options)

"""Reads profilers' files into digests. A format is recognised by the file's contents, not its name."""

import codecs
import itertools
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from agent_runtime.analysis.digest import Digest
from agent_runtime.analysis.readers.formats import chrome, code, nsight, receipts, rocpd, rocprof, smi
from agent_runtime.analysis.readers.opening import Line, Source, UnknownFormatError
from agent_runtime.contracts.base import explain
from agent_runtime.errors import InputError, UndecidedError

KNOWN = (
    "a torch.profiler trace, Nsight Compute CSV, rocprofv3's CSV or database, a log of nvidia-smi or amd-smi, "
    "kernel source, or a receipt"
)
PEEK = 1 << 20
_UTF_16 = "it is not UTF-8; save it as UTF-8, in PowerShell with `Out-File -Encoding utf8`"
_BINARY = {
    codecs.BOM_UTF16_LE: _UTF_16,
    codecs.BOM_UTF16_BE: _UTF_16,
    b"NVR\0": "it is Nsight Compute's own report; export it with `ncu --import FILE --csv --page raw`",
    b"NVIDIA Tegra Prof": "it is a report of Nsight Systems, which is not read; record a torch.profiler trace",
    b"PK\x03\x04": "it is a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd; unpack it first",
    b"\xfd7zXZ": "it is packed with xz; unpack it first",
    b"BZh9": "it is packed with bzip2; unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
}
_MISTAKES = {
    r'"(Launch Attribute","Value|Address","Source)"': "it is Nsight Compute's session or source page; use --page raw",
    r"\s*Section: (GPU Speed|Command line profiler|Launch Stat)": "it is Nsight Compute's text; run it with --csv",
    r'"?Index"?,"?KernelName': "it is from the first rocprof; record it with rocprofv3",
    r"[^a-z]*\bName +Self CPU %": "it is the profiler's printed table; save a trace with `export_chrome_trace`",
    r'[^"]*, [\d.]+ (W|MHz)(,|$)': "it looks like nvidia-smi's CSV with no header; leave out `noheader`",
}


def read_all(sources: Sequence[Source]) -> list[Digest]:
    """Returns a digest for each file, except that the CSV files of one rocprofv3 run share one."""
    digests, runs, skipped = list[Digest](), list[rocprof.Run](), list[str]()
    try:
        for source in sources:
            try:
                digests += filter(None, [_read(source, runs)])
            except UnknownFormatError:
                if not source.is_optional:
                    raise
                skipped.append(source.name)
            except ValidationError as error:
                raise source.fault(f"it holds an impossible value: {explain(error)}") from None
            except RecursionError:
                raise source.fault("it is nested too deeply") from None
        digests += [_of_run(run) for run in runs]
    except sqlite3.OperationalError as error:
        raise UndecidedError(f"events could not be sorted in the temporary folder ({error}); set TMPDIR") from None
    finally:
        for run in runs:
            run.close()
    if skipped and not digests:
        raise InputError(f"none of the files there ({', '.join(skipped[:3])}) is {KNOWN}")
    if skipped:
        others = " and others" if len(skipped) > 5 else ""
        note = f"Not read, being of no known format: {', '.join(skipped[:5])}{others}."
        digests[0] = digests[0].model_copy(update={"notes": (*digests[0].notes, note)})
    return digests


def _of_run(run: rocprof.Run) -> Digest:
    if not (digest := run.digest()).kernels:
        held = ", ".join(f"{origin.name} ({origin.format})" for origin in digest.origins)
        raise InputError(f"there is no kernel in {held}; add the run's kernel_trace.csv, or give its whole folder")
    return digest


def _read(source: Source, runs: list[rocprof.Run]) -> Digest | None:
    head = source.head(PEEK)
    if head.startswith(rocpd.MAGIC):
        if not (digest := rocpd.read(source)).kernels:
            raise source.fault("the database holds no kernel; record it with --kernel-trace")
        return digest
    if cause := next((cause for magic, cause in _BINARY.items() if head.startswith(magic)), None):
        raise source.unknown(cause)
    if not (text := head.decode("utf-8-sig", "replace").lstrip()):
        raise source.unknown("the file is empty")
    if "\0" in text[:4096]:
        raise source.unknown(f"it is binary, and not {KNOWN}")
    if re.match(r'\{\s*("|\}|$)|\[\s*(\{|\]|$)', text):
        return _json(source, text)
    if smi.holds_json(text) and not code.language_of(text):
        return smi.read_json(source, source.whole())
    with source.text() as file:
        return _text(source, source.lines(file), runs)


def _json(source: Source, head: str) -> Digest:
    is_a_list = head.startswith("[")
    if re.search(r'"ph"\s*:' if is_a_list else r'(?<!\\)"(traceEvents|schemaVersion)"\s*:', head):
        return chrome.read(source, is_a_list)
    if '"rocprofiler-sdk-tool"' in head[:200]:
        raise source.unknown("it is rocprofv3's JSON; record it with `--output-format csv` or `rocpd`")
    if len(source.head(source.most_whole + 1)) > source.most_whole and '"gpu"' not in head:
        return chrome.read(source, is_a_list)
    text = source.whole()
    if re.search(r'"gpu"\s*:\s*\d', head) and '"kernel_sha256"' not in head and '"fusewright' not in head:
        return smi.read_json(source, text)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) - 5 or error.msg.startswith("Unterminated")
        raise source.fault(f"the JSON is {'cut off' if is_cut else 'damaged'}: {error.msg}", error.lineno) from None
    except ValueError as error:
        raise source.fault(f"the JSON is damaged: {error}") from None
    if isinstance(document, dict) and "traceEvents" in document:
        return chrome.read(source, False)
    if not (digest := receipts.read(source, document)):
        raise source.unknown("it is JSON, but has no `traceEvents`, and is neither amd-smi's nor a receipt")
    return digest


def _text(source: Source, lines: Iterator[Line], runs: list[rocprof.Run]) -> Digest | None:
    """Reads a text file. A tool's table may come after any amount of the program's own output."""
    passed, size, cause = list[str](), 0, None
    for first in lines:
        line, rest = first[1], itertools.chain([first], lines)
        if nsight.recognises(line):
            return nsight.read(source, rest)
        if kind := rocprof.table_of(line):
            if not runs or (kind == "kernel trace" and runs[-1].has(kind)):
                runs.append(rocprof.Run(source.heartbeat))
            runs[-1].read(source, rest, kind)
            return None
        if layout := smi.layout_of(line[:20_000]):
            return smi.read(source, rest, *layout)
        if not cause and (refusal := nsight.refusal(line)):
            cause = f"Nsight Compute profiled nothing: {refusal}"
        if size <= code.MOST_CHARACTERS:
            passed.append(line)
            size += len(line)
            cause = cause or next((told for sign, told in _MISTAKES.items() if re.match(sign, line[:500])), None)
    text = "".join(passed)
    if "==PROF==" not in text and (digest := code.read(source, text)):
        return digest
    if "==PROF==" in text:
        cause = cause or "it has Nsight Compute's banner and no CSV header: it is cut off, or --csv was not given"
    if len(passed) == 1 and re.fullmatch(r"\S{1,300}[./]\w+\s*", text) and isinstance(source.content, bytes):
        cause = "it holds only a path; send the file's own text, since agents open no files"
    raise source.unknown(cause or f"it is not {KNOWN}. It starts with {text.strip()[:60]!r}")

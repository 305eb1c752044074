"""Builds the libraries of a model's graphs and kernels, verifies them as packed, and lists the package's files."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent_runtime.contracts.packing import PackedKernel, PackedLibrary
from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.contracts.verdict import GateResult
from agent_runtime.errors import NoKernelError, UndecidedError
from agent_runtime.units import counted
from fusewright.pack.contents import Contents
from fusewright.pack.libraries import Built, Library, build, collect, runnable
from fusewright.pack.model.exports import Export, read_export
from fusewright.pack.model.signatures import signatures_of
from fusewright.pack.model.verifying import Finding, verify
from fusewright.pack.rewriting import WIDEST_FIRST, has_builder, packed_source

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

Progress = Callable[[str], None]
_SHIPPED = {"__init__.py": "packed_entry.py", "operators.py": "operators.py"}
_EXPORT = Path(__file__).parents[2] / "model" / "export"


@dataclass
class _Part:
    """A graph with its backward graph, or a kernel that graphs call."""

    name: str
    modules: list[str]
    is_graph: bool
    libraries: list[Library] = field(default_factory=list)
    built: Built = field(default_factory=Built)

    def files(self, isa: str) -> dict[str, bytes]:
        folder = "lib" if self.is_graph else f"{self.name}/lib"
        names = [f"{isa}/{library.key}.so" for library in self.libraries]
        return {f"{folder}/{name}": self.built.files[name] for name in names if name in self.built.files}


def model_contents(runner: "Runner", folder: Path, package: str, isas: Sequence[str], progress: Progress) -> Contents:
    """Raises `NoKernelError` if a library gives wrong results."""
    export = read_export(folder)
    parts, files = _built_parts(runner, export, isas, progress), dict[str, bytes | str](export.files)
    descriptions = {part.name: export.files[f"{part.name}.json"] for part in parts if part.is_graph}
    signatures = {name: signatures_of(name, text) for name, text in descriptions.items()}
    for name in descriptions:
        del files[f"{name}.json"]
    files["operators.json"] = json.dumps({"namespace": package, "graphs": signatures}) + "\n"
    files |= {name: (_EXPORT / own).read_text(encoding="utf-8") for name, own in _SHIPPED.items()}
    for part in parts:
        files |= {name: packed_source(export.files[name], "lib", _order(part, export)) for name in part.modules}
        files |= {name: data for isa in isas for name, data in part.files(isa).items()}
    findings = {}
    for isa in (isa for isa in runnable() if any(part.files(isa) for part in parts)):
        progress(f"verifying {counted(len(descriptions), 'graph')} with the {isa} libraries")
        findings[isa] = verify(runner, files, descriptions, isa)
        if wrong := next((finding for finding in findings[isa] if finding.passed is False), None):
            raise NoKernelError(
                f"{wrong.graph} is wrong with its {isa} libraries, so nothing was packed: {wrong.detail}"
            )
    kernels = [_entry(part, export, findings, signatures.get(part.name, {}), package) for part in parts]
    return Contents(files, kernels, _same_torch(export))


def _built_parts(runner: "Runner", export: Export, isas: Sequence[str], progress: Progress) -> list[_Part]:
    graphs = [
        _Part(
            entry["name"],
            [f"{entry['name']}{half}.py" for half in ("", "_backward")[: 1 + ("backward" in entry)]],
            True,
        )
        for entry in export.graphs
    ]
    kernels = [_Part(name.partition("/")[0], [name], False) for name in export.files if name.endswith("/kernel.py")]
    for part in (*graphs, *kernels):
        text = export.files.get(f"{part.name}/problem.py")
        problem = Problem(source=text) if text else None
        part.libraries = [own for name in part.modules for own in collect(runner, export.files[name], name, problem)]
    # Graphs share most of their objects. A kernel is built apart, since an LLM's may suit only one instruction set.
    for group in (graphs, *([kernel] for kernel in kernels)):
        label = "the graphs" if group is graphs else group[0].name
        libraries = list(dict.fromkeys(library for part in group for library in part.libraries))
        built = build(runner, libraries, isas, lambda line, label=label: progress(f"{label}: {line}"))  # type: ignore[misc]
        if libraries and not built.files:
            raise UndecidedError(f"no library could be built for {label}: {'; '.join(built.missing.values())}")
        for part in group:
            part.built = built
    return [*graphs, *kernels]


def _order(part: _Part, export: Export) -> tuple[str, ...]:
    """Returns the instruction sets as the loader prefers them. An LLM's library comes first only if it is verified."""
    author = json.loads(export.files.get(f"{part.name}/receipt.json", "{}")).get("author")
    is_generated, here = part.is_graph or author == "generator", runnable()
    if is_generated or "avx512" in here or "avx2" not in here or not {"avx2", "avx512"} <= part.built.compilers.keys():
        return WIDEST_FIRST
    return "avx2", "avx512", "neon"


def _entry(
    part: _Part, export: Export, findings: dict[str, list[Finding]], signatures: dict[str, Any], package: str
) -> PackedKernel:
    sources, notes = [export.files[name] for name in part.modules], []
    is_triton = any(re.search(r"(?m)^(import|from) triton\b", source) for source in sources)
    if not part.libraries and any(map(has_builder, sources)):
        notes.append("it builds no library when it is imported, so none was packed, and PyTorch may compute its part")
    if _order(part, export) != WIDEST_FIRST:
        notes.append("an LLM's C++ may assume the vectors' width, so an AVX-512 CPU runs its avx2 library")
    if is_triton:
        notes.append("Triton compiles its kernels when they are first called, which needs a writable cache")
    return PackedKernel(
        name=part.name,
        kind="model",
        use=f"{package}.apply(model)" if part.name == export.graphs[0]["name"] else "",
        operator=f"{package}::{signatures['schema']}" if signatures.get("schema") else None,
        kernel_sha256=sha256(sources[0]),
        dsl="triton" if is_triton else "cpp",
        libraries=tuple(_library(part, isa, findings.get(isa)) for isa in part.built.compilers if part.libraries),
        not_built=part.built.missing if part.libraries else {},
        requires=("triton",) if is_triton else (),
        notes=tuple(notes),
    )


def _library(part: _Part, isa: str, findings: Sequence[Finding] | None) -> PackedLibrary:
    files = {name: hashlib.sha256(data).hexdigest() for name, data in part.files(isa).items()}
    own = [f for f in findings or () if (f.graph == part.name if part.is_graph else files.keys() & {*f.called})]
    passed = [finding for finding in own if finding.passed]
    if findings is None:
        why_not = f"this CPU cannot run {isa}"
    elif own and not passed:
        why_not = own[0].detail
    elif not files.keys() <= {name for finding in passed for name in finding.called}:
        why_not = "the check of the graphs did not call it"
    else:
        why_not = ""
    gates = tuple(GateResult(gate="values", passed=True, detail=f"{f.graph}: {f.detail}") for f in passed)
    compiler = part.built.compilers[isa]
    return PackedLibrary(isa=isa, files=files, compiler=compiler, verified=not why_not, why_not=why_not, gates=gates)


def _same_torch(export: Export) -> list[str]:
    """Another release of Dynamo may trace the model to other graphs, and every call would then fall back."""
    release = re.match(r"\d+\.\d+", export.receipt.plan.machine.toolchain.get("torch", ""))
    return [f"torch=={release[0]}.*"] if release else []

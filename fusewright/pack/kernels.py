"""Packs kernels: builds their libraries, puts each through the gates as packed, and tries the package out."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.packing import PackedKernel, PackedLibrary
from agent_runtime.contracts.problem import Inspection
from agent_runtime.errors import InputError, NoKernelError, UndecidedError
from fusewright.pack import entries
from fusewright.pack.contents import Contents
from fusewright.pack.imports import requirements
from fusewright.pack.libraries import IMPORT_LIMIT_S, Built, build, collect, runnable
from fusewright.pack.reading import Kernel
from fusewright.pack.rewriting import WIDEST_FIRST, packed_source

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

TRITON_NEEDS = (
    "it is packed as source, unchanged, and was not verified again. Triton compiles it on first use, which needs a "
    "GPU, Triton, a C compiler and a writable TRITON_CACHE_DIR"
)


@dataclass
class _Part:
    """One kernel, on its way into the package."""

    kernel: Kernel
    inspection: Inspection
    about: dict[str, Any] = field(default_factory=dict)
    built: Built = field(default_factory=Built)
    libraries: list[PackedLibrary] = field(default_factory=list)
    order: Sequence[str] = WIDEST_FIRST
    schema: str | None = None
    requires: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def carried(self) -> dict[str, str]:
        return self.kernel.files if self.about["origin"] or not self.about["is_live"] else {}


@dataclass(frozen=True)
class Packing:
    runner: "Runner"
    staging: Path
    """A folder that the sandbox's children may read."""
    package: str
    version: str
    isas: Sequence[str]
    progress: Callable[[str], None]

    def contents(self, kernels: Sequence[Kernel]) -> Contents:
        parts = [self._part(kernel) for kernel in kernels]
        for part in parts:
            self._try_out(part)
        packed = [
            PackedKernel(
                name=part.kernel.name,
                kind=part.about["kind"],
                operator=part.schema,
                kernel_sha256=part.kernel.receipt.kernel_sha256,
                dsl=part.kernel.receipt.dsl,
                use=self._use(part),
                libraries=tuple(part.libraries),
                not_built=part.built.missing,
                requires=part.requires,
                notes=tuple(part.notes),
            )
            for part in parts
        ]
        return Contents(self._files(parts), packed, sorted({name for part in parts for name in part.requires}))

    def _part(self, kernel: Kernel) -> _Part:
        self.progress(f"packing {kernel.name}")
        needs = requirements({str(kernel.folder / "kernel.py"): kernel.source}, {} if kernel.example else kernel.files)
        part, receipt = _Part(kernel, self.runner.inspect(kernel.problem), requires=needs), kernel.receipt
        if receipt.dsl == "cpp":
            self._build(part)
        else:
            part.notes.append(TRITON_NEEDS)
        part.about = {
            "kind": "function" if kernel.is_function else "module",
            "is_live": bool(kernel.example),
            "origin": kernel.example and kernel.example.origin,
            "eval": receipt.eval,
            "trains": receipt.backward,
            "freezes": receipt.freeze,
            "on_gpu": receipt.machine.aim.device != "cpu",
            "reads_mode": any("training" in text for text in part.inspection.graph.assumptions),
        }
        if (example := kernel.example) and example.origin:
            try:
                texts = {f"the module of {kernel.name}": example.script or f"import {example.origin[0]}"}
                part.requires += requirements(texts, example.files)
            except InputError as error:
                _leave_out_reference(part, str(error))
        elif kernel.is_function:
            _leave_out_reference(part, "it is not a function at the top level of a file")
        text, why_not = self._ask(part, "describe")
        part.about |= json.loads(text or "{}")
        part.notes += [] if text else [f"it has no operator, since {why_not}"]
        return part

    def _build(self, part: _Part) -> None:
        kernel, problem = part.kernel, part.inspection.prepared.problem
        is_generated = kernel.receipt.author in (None, "generator")
        libraries = collect(self.runner, kernel.source, str(kernel.folder / "kernel.py"), problem)
        if not libraries:
            raise InputError(f"{kernel.name} does not build its C++ with `build_cpp`, so that cannot be built ahead")
        built = part.built = build(self.runner, libraries, self.isas, self.progress)
        _write(self.staging / "libraries" / kernel.name, built.files)
        part.libraries = [library for isa in built.compilers if (library := self._verified(part, isa))]
        built.files = {p: data for p, data in built.files.items() if p.partition("/")[0] not in built.missing}
        if not part.libraries:
            causes = "; ".join(f"{isa}: {why}" for isa, why in built.missing.items())
            raise UndecidedError(f"no library could be built for {kernel.name} ({causes})")
        passed = [library.isa for library in part.libraries if library.verified]
        if not is_generated and passed == ["avx2"] and any(library.isa == "avx512" for library in part.libraries):
            part.order = ("avx2", "avx512", "neon")
            part.notes.append(
                "its C++ is not the generator's, and may assume the vectors' width, so an AVX-512 CPU runs the "
                "verified avx2 library unless FUSEWRIGHT_ISA=avx512"
            )

    def _verified(self, part: _Part, isa: str) -> PackedLibrary | None:
        """Judges the packed text and the library's bytes. Only the folder in which the loader looks is another."""
        kernel, receipt = part.kernel, part.kernel.receipt
        own = {path: data for path, data in part.built.files.items() if path.startswith(f"{isa}/")}
        files = {f"{kernel.name}/lib/{path}": hashlib.sha256(data).hexdigest() for path, data in own.items()}
        library = PackedLibrary(isa=isa, files=files, compiler=part.built.compilers[isa], verified=False)
        if isa not in runnable():
            return library.model_copy(update={"why_not": "this machine cannot run it"})
        self.progress(f"verifying the {isa} library")
        job = VerifyJob(
            prepared=part.inspection.prepared,
            source=packed_source(kernel.source, str(self.staging / "libraries" / kernel.name), [isa]),
            timing=False,
            other_batches=() if receipt.author == "user" else part.inspection.graph.other_batches(),
            allow_ops=tuple(left.op for left in receipt.left_to_pytorch if not left.library),
            strict=receipt.author != "user",
        )
        verdict = self.runner.verify(job)
        if verdict.accepted:
            return library.model_copy(update={"verified": True, "gates": verdict.gates})
        if not (failure := verdict.failure):
            raise UndecidedError(f"the {isa} library of {kernel.name} could not be judged: {verdict.undecided}")
        fault = f"the {failure.gate} gate rejected it: {failure.detail}"
        if receipt.machine.target in runnable() and isa != receipt.machine.target:
            part.built.missing[isa] = fault
            return None
        raise NoKernelError(f"nothing was written, since the {isa} library of {kernel.name} is wrong; {fault}")

    def _try_out(self, part: _Part) -> None:
        """Imports the package in the sandbox. A kernel whose operator differs from a plain call goes without one."""
        machine = part.inspection.prepared.machine
        if machine.emulates or (part.libraries and not any(library.verified for library in part.libraries)):
            if "calls" in part.about:
                part.schema = f"{self.package}::{part.kernel.name}"
                part.notes.append("its operator was not tried, since this machine cannot run the kernel")
            return
        self.progress(f"trying the operator of {part.kernel.name}")
        _write(self.staging / "site" / self.package, self._files([part]))
        try:
            found = self._ask(part, "try_out", str(self.staging / "site"), self.package, part.kernel.name)
        except NoKernelError as error:
            if not part.about["origin"]:
                raise
            _leave_out_reference(part, f"a copy of it does not behave as it did ({error.__cause__})")
            return self._try_out(part)
        if found["started"] and part.libraries:
            raise InputError(f"{part.kernel.name} starts a program ({found['started']}), so it needs more than torch")
        part.schema = found.get("schema")
        if "fault" in found:
            del part.about["calls"]
            part.notes.append(f"it has no operator, since that failed its trial: {found['fault']}")

    def _ask(self, part: _Part, method: str, *args: str) -> Any:
        from gpu_runner.sandbox.processes import ChildError
        from gpu_runner.verify.context import readable_for

        prepared = part.inspection.prepared
        device, readable = prepared.machine.device, readable_for(prepared.problem)
        with self.runner.sandbox.child("packer", device, 3 * IMPORT_LIMIT_S, readable) as child:
            child.decides = False
            try:
                return child.call(method, *args, prepared.problem.model_dump_json())
            except ChildError as error:
                raise NoKernelError(
                    f"nothing was written, since {part.kernel.name} fails as packed: {error}"
                ) from error

    def _use(self, part: _Part) -> str:
        about = part.about
        return entries.use_of(self.package, part.kernel.name, about["kind"], about["is_live"], bool(about["origin"]))

    def _files(self, parts: Sequence[_Part]) -> dict[str, bytes | str]:
        files: dict[str, bytes | str] = {}
        for part in parts:
            kernel, about = part.kernel, part.about
            entry = entries.kernel_entry(self.package, kernel.name, self._use(part), about["is_live"], about["origin"])
            own: dict[str, bytes | str] = {
                "__init__.py": entry,
                "kernel.py": packed_source(kernel.source, "lib", part.order),
                "operator.json": json.dumps(about) + "\n",
                "receipt.json": kernel.receipt_text,
                "original_kernel.py.txt": kernel.source,
                **(
                    {"_script.py": kernel.example.script}
                    if about["origin"] and kernel.example and kernel.example.script
                    else {}
                ),
                **{f"lib/{path}": data for path, data in part.built.files.items()},
            }
            files |= {f"{kernel.name}/{path}": data for path, data in own.items()}
            for path, text in part.carried.items():
                if files.setdefault(f"{entries.CARRIED}/{path}", text) != text:
                    raise InputError(f"these kernels were made from two versions of {path}; pack them apart")
        uses = {part.kernel.name: self._use(part) for part in parts}
        functions = [part.kernel.name for part in parts if part.about["origin"]]
        return files | entries.shared_files(self.version, uses, functions, any(part.carried for part in parts))


def _leave_out_reference(part: _Part, why: str) -> None:
    part.about["origin"], part.requires = None, ()
    part.notes.append(f"the package does not hold the function itself, so pass that to wrap(): {why}")


def _write(folder: Path, files: Mapping[str, bytes | str]) -> None:
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data.encode() if isinstance(data, str) else data)

"""Writes a package in the layout that Hugging Face's `kernels` loads: `NAME/build/VARIANT/`, with a metadata.json."""

import base64
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from agent_runtime.contracts.packing import PackReceipt
from agent_runtime.errors import InputError
from fusewright.pack.contents import Contents
from fusewright.pack.wheel import check_folder, check_name

# The libraries link to nothing of torch's, and the package picks one for the CPU itself. Under the name `torch-cpu`,
# `kernels` would refuse them wherever torch is a CUDA build.
_VARIANTS = {"cpu": "torch-universal", "cuda": "torch-cuda"}
_LAYERS = Path(__file__).with_name("shipped") / "layers.py"


def check_layout(out: Path, name: str, force: bool) -> list[Path]:
    """Refuses at the start what would fail at the end. Returns the earlier builds that `force` will replace."""
    if len(package := check_name(name)) < 2:
        raise InputError(f"{name!r} is too short a name for `kernels`, which takes two characters or more")
    check_folder(build := out / package / "build")
    earlier = [build / variant for variant in _VARIANTS.values() if os.path.lexists(build / variant)]
    for variant in earlier:
        if changed := _first_change(variant):
            raise InputError(f"{changed} is not as `fusewright pack` wrote it, and would be lost; choose another --out")
    if earlier and not force:
        raise InputError(f"{earlier[0]} exists; give --force to replace it")
    return earlier


def layout_notes(contents: Contents) -> tuple[str, ...]:
    if not contents.requires:
        return ()
    return (f"`kernels` installs no dependencies, so install these yourself: {', '.join(contents.requires)}",)


def write_layout(contents: Contents, receipt: PackReceipt, out: Path, force: bool) -> Path:
    """Returns the repository's folder. Whatever else that holds, such as a README or a git history, is left alone."""
    earlier, package = check_layout(out, receipt.name, force), check_name(receipt.name)
    files = {path: data.encode() if isinstance(data, str) else data for path, data in contents.files.items()}
    if any(kernel.kind == "module" for kernel in contents.kernels):
        files["layers.py"] = _LAYERS.read_bytes()
        files["__init__.py"] += b"\nfrom . import layers\n"
    backend = "cuda" if all(kernel.dsl == "triton" for kernel in contents.kernels) else "cpu"
    digests = {path: _digest(data) for path, data in sorted(files.items())}
    metadata = {
        "name": package.replace("_", "-"),
        # `kernels` imports a build under its id, and takes two with the same id for one.
        "id": f"_{package}_{backend}_{hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}",
        "version": Version(receipt.package_version).major,
        "license": "unknown",
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    files["metadata.json"] = (json.dumps(metadata, indent=2) + "\n").encode()
    try:
        _replace(out / package / "build" / _VARIANTS[backend], files, earlier)
    except OSError as error:
        raise InputError(f"cannot write to {out / package}: {error.strerror}") from None
    return out / package


def _replace(variant: Path, files: Mapping[str, bytes], earlier: list[Path]) -> None:
    """The earlier builds stay until the new one is whole."""
    variant.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".", dir=variant.parent))
    try:
        for path, data in files.items():
            (staging / "new" / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / "new" / path).write_bytes(data)
        for old in earlier:
            old.rename(staging / old.name)
        (staging / "new").rename(variant)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _first_change(variant: Path) -> Path | None:
    """Returns a file that was added or edited since the build was written, or the build itself if it is not ours."""
    try:
        listed = json.loads((variant / "metadata.json").read_bytes())["digest"]["files"]
        if "pack.json" not in listed:
            return variant
        for path in sorted(path for path in variant.rglob("*") if path.is_file() and path.suffix != ".pyc"):
            name = path.relative_to(variant).as_posix()
            if name != "metadata.json" and listed.get(name) != _digest(path.read_bytes()):
                return path
    except (OSError, ValueError, LookupError, TypeError):
        return variant
    return None


def _digest(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()

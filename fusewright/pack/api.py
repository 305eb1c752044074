"""`fusewright.pack`."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from agent_runtime.contracts.packing import PackReceipt
from agent_runtime.errors import InputError
from agent_runtime.version import VERSION
from fusewright.local import start_runner
from fusewright.pack.hub import check_layout, layout_notes, write_layout
from fusewright.pack.kernels import Packing
from fusewright.pack.libraries import ISAS
from fusewright.pack.model.exports import default_name, is_export, read_export
from fusewright.pack.model.packing import model_contents
from fusewright.pack.reading import Kernel, read_kernel
from fusewright.pack.wheel import check_name, check_output, check_version, write_wheel

Folder = str | os.PathLike[str]
PACK_RECEIPT = "pack.json"
LAYOUTS = ("wheel", "kernels")


class Packed(NamedTuple):
    path: Path
    receipt: PackReceipt


def pack(
    folders: Folder | Sequence[Folder] | Mapping[str, Folder],
    out: Folder = "dist",
    *,
    name: str | None = None,
    version: str = "0.1.0",
    isas: Sequence[str] | None = None,
    layout: str = "wheel",
    force: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> Packed:
    """Write a wheel that needs only torch into the folder `out`, and return its path and its receipt.

    `folders` are those that `optimize` wrote. A mapping gives each kernel its name in the package. `isas` are among
    avx2, avx512 and neon; by default, all that have a compiler here, and one that is asked for by name must be built.
    Each library that this machine can run goes through the gates. `force` replaces a wheel of this name and version.

    A whole model's export is packed alone. `layout="kernels"` writes a folder for Hugging Face's `kernels` instead.

    Raises `InputError`, `NoKernelError` or `UndecidedError`.
    """
    asked = list(dict.fromkeys([isas] if isinstance(isas, str) else isas or ()))
    if unknown := [isa for isa in asked if isa not in ISAS]:
        raise InputError(f"{unknown[0]!r} is not an instruction set; choose from {', '.join(ISAS)}")
    if layout not in LAYOUTS:
        raise InputError(f"{layout!r} is not a layout; choose from {', '.join(LAYOUTS)}")
    export = _export(named := _named(folders))
    kernels = [] if export else _kernels(named)
    if name is None:
        name = (named[0][0] or default_name(export)) if export else f"{kernels[0].name}_kernels"
    package, version, out = check_name(name), check_version(version), Path(out)
    if layout == "wheel":
        check_output(out, name, version, force)
    else:
        check_layout(out, name, force)
    with start_runner(progress) as runner, runner.sandbox.readable_folder() as staging:
        if export:
            contents = model_contents(runner, export, package, asked or ISAS, progress)
        else:
            contents = Packing(runner, Path(staging), package, version, asked or ISAS, progress).contents(kernels)
    for kernel in contents.kernels:
        if missing := [isa for isa in asked if isa in kernel.not_built]:
            raise InputError(f"{kernel.name} can have no {missing[0]} library: {kernel.not_built[missing[0]]}")
    receipt = PackReceipt(
        fusewright=VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        name=name,
        package_version=version,
        kernels=tuple(contents.kernels),
        notes=layout_notes(contents) if layout == "kernels" else (),
    )
    contents.files[PACK_RECEIPT] = receipt.model_dump_json(indent=2) + "\n"
    if layout == "kernels":
        return Packed(write_layout(contents, receipt, out, force), receipt)
    files = {f"{package}/{path}": data for path, data in contents.files.items()}
    summary = f"Kernels made by Fusewright: {', '.join(kernel.name for kernel in contents.kernels)}"
    return Packed(write_wheel(files, name, version, out, contents.requires, summary, force), receipt)


def _named(folders: Folder | Sequence[Folder] | Mapping[str, Folder]) -> list[tuple[str | None, Path]]:
    """Pairs each folder with its kernel's name, if one is given as a key or as NAME=FOLDER."""
    if isinstance(folders, Mapping):
        return [(str(name), Path(folder)) for name, folder in folders.items()]
    pairs: list[tuple[str | None, Path]] = []
    for folder in folders if isinstance(folders, list | tuple) else [folders]:
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"pack takes the folders that optimize(..., out=...) wrote, not a {type(folder).__name__}")
        name, equals, rest = os.fspath(folder).partition("=")
        is_named = equals and os.sep not in name and not os.path.exists(folder)
        pairs.append((name, Path(os.path.expanduser(rest))) if is_named else (None, Path(folder)))
    return pairs


def _export(folders: Sequence[tuple[str | None, Path]]) -> Path | None:
    """Returns the folder if it is a whole model's export, after refusing one that cannot be packed."""
    export = next((folder for _, folder in folders if is_export(folder)), None)
    if export and len(folders) > 1:
        raise InputError(f"{export} is a whole model's export, which makes a package of its own; pack it alone")
    if export:
        read_export(export)
    return export


def _kernels(folders: Sequence[tuple[str | None, Path]]) -> list[Kernel]:
    if not folders:
        raise InputError("there is no folder to pack")
    kernels: dict[str, Kernel] = {}
    for name, folder in folders:
        kernel = read_kernel(folder, name)
        if (other := kernels.setdefault(kernel.name, kernel)) is not kernel:
            raise InputError(f"{other.folder} and {folder} would both be `{kernel.name}`; name one, as NAME={folder}")
    if taken := [name for name in kernels if f"{name}_backward" in kernels]:
        raise InputError(f"`{taken[0]}_backward` names an operator of `{taken[0]}`; rename that kernel, as NAME=FOLDER")
    return list(kernels.values())

"""Writes a wheel from a mapping of files."""

import base64
import csv
import hashlib
import io
import keyword
import os
import re
import secrets
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from agent_runtime.errors import InputError
from agent_runtime.version import VERSION

_TAKEN = {"torch", "triton", "numpy", "fusewright", "aten", "prim", "prims", "inductor", "quantized", "higher_order"}
"""Packages that a kernel needs, and PyTorch's own namespaces of operators."""
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
OLDEST_GLIBC = 28
"""Torch's own wheels are manylinux_2_28."""
_GLIBC_WITH = {24: 28, 28: 31, 29: 34, 30: 35, 33: 39}
"""For the newest GLIBCXX_3.4.N that a manylinux policy allows, that policy's glibc 2.M."""


def check_name(name: str) -> str:
    """Returns the name under which the package is imported."""
    package = re.sub(r"[-_]+", "_", name).lower()
    if not re.fullmatch(r"[A-Za-z]([\w-]{0,62}[A-Za-z0-9])?", name, re.ASCII):
        rule = "use up to 64 letters, digits, - and _, starting with a letter and ending in a letter or a digit"
        raise InputError(f"{name!r} cannot name a package: {rule}")
    if keyword.iskeyword(package) or package in sys.stdlib_module_names or package in _TAKEN:
        raise InputError(f"{name!r} cannot name a package, since Python or PyTorch uses that name; choose another")
    return package


def check_version(version: str) -> str:
    try:
        return str(Version(version))
    except (InvalidVersion, TypeError):
        raise InputError(f"{version!r} is not a version that pip accepts, such as 1.2.0") from None


def check_folder(out: Path) -> None:
    nearest = next(folder for folder in (out, *out.absolute().parents) if os.path.exists(folder))
    if not nearest.is_dir():
        raise InputError(f"cannot write to {out}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is read-only")


def check_output(out: Path, name: str, version: str, force: bool = False) -> list[Path]:
    """Refuses at the start what would fail at the end. Returns the wheels that `force` will replace."""
    check_folder(out)
    earlier = sorted(out.glob(f"{check_name(name)}-{check_version(version)}-*.whl"))
    if earlier and not force:
        raise InputError(f"{earlier[0]} exists; give another --version, or --force to replace it")
    return earlier


def platform_tags(files: Mapping[str, bytes | str]) -> list[str]:
    """Returns a manylinux tag for each architecture that has a library, from the symbol versions that those need."""
    needs: dict[str, int] = {}
    for name, data in files.items():
        if name.endswith(".so") and isinstance(data, bytes):
            machine = _ELF_MACHINES[int.from_bytes(data[18:20], "little")]
            minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", data)]
            for needed in map(int, re.findall(rb"\0GLIBCXX_3\.4\.(\d+)", data)):
                minors.append(next((glibc for newest, glibc in _GLIBC_WITH.items() if needed <= newest), 41))
            needs[machine] = max([needs.get(machine, OLDEST_GLIBC), *minors])
    return sorted(f"manylinux_2_{minor}_{machine}" for machine, minor in needs.items()) or ["any"]


def write_wheel(
    files: Mapping[str, bytes | str],
    name: str,
    version: str,
    out: Path,
    requires: Sequence[str] = (),
    summary: str = "",
    force: bool = False,
) -> Path:
    """Writes `files`, which are keyed by their paths in the wheel. The wheel appears whole or not at all."""
    earlier, tags = check_output(out, name, version, force), platform_tags(files)
    stem = f"{check_name(name)}-{check_version(version)}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {check_version(version)}"]
    metadata += [f"Summary: {' '.join(summary.split()) or 'Kernels made by Fusewright'}", "Requires-Python: >=3.11"]
    metadata += [f"Requires-Dist: {needed}" for needed in dict.fromkeys(["torch>=2.11", *requires])]
    about = ["Wheel-Version: 1.0", f"Generator: fusewright {VERSION}"]
    about += [f"Root-Is-Purelib: {str(tags == ['any']).lower()}", *(f"Tag: py3-none-{tag}" for tag in tags)]
    texts = dict(sorted(files.items()))
    texts |= {
        f"{stem}.dist-info/METADATA": "\n".join([*metadata, ""]),
        f"{stem}.dist-info/WHEEL": "\n".join([*about, ""]),
    }
    contents = {path: data.encode() if isinstance(data, str) else data for path, data in texts.items()}
    contents[f"{stem}.dist-info/RECORD"] = _record(contents, f"{stem}.dist-info/RECORD")
    wheel, staged = out / f"{stem}-py3-none-{'.'.join(tags)}.whl", out / f".{stem}.{secrets.token_hex(4)}"
    try:
        out.mkdir(parents=True, exist_ok=True)
        try:
            _write_archive(staged, contents)
            staged.replace(wheel)
        finally:
            staged.unlink(missing_ok=True)
        for other in earlier:
            if other != wheel:
                other.unlink()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    return wheel


def _record(contents: Mapping[str, bytes], own_path: str) -> bytes:
    rows = csv.writer(text := io.StringIO(), lineterminator="\n")
    for path, data in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([path, f"sha256={digest}", len(data)])
    rows.writerow([own_path, "", ""])
    return text.getvalue().encode()


def _write_archive(path: Path, contents: Mapping[str, bytes]) -> None:
    with path.open("xb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in contents.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o100755 if name.endswith(".so") else 0o100644) << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
        file.flush()
        os.fsync(file.fileno())

"""Gathers the wheels to carry to a GPU machine that has torch, Triton and pytest, and no network.

This file runs before any dependency is installed, so it imports only the standard library and pytest's `packaging`.
"""

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "out" / "wheels"
LIGER, LIGER_RELEASE = "liger-kernel", "0.8.7"
_THE_MACHINES_OWN = ("torch", "setuptools", "ninja")
"""torch brings setuptools, and ninja is a program, which unpacking does not install."""
_GLIBC_MINORS = (28, 27, 26, 24, 17)
"""pip takes only the platforms that it is given by name."""


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["runner"]]
    return [line for line in wanted if re.split(r"[^\w.-]", line)[0] not in _THE_MACHINES_OWN]


def gather(folder: Path, python: str, machine: str) -> None:
    """Replaces the folder's wheels, since two releases of one package would be unpacked over each other."""
    platforms = [*(f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS), f"manylinux2014_{machine}"]
    with tempfile.TemporaryDirectory() as fetched:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--dest", fetched]
        pip += ["--only-binary", ":all:", "--python-version", python, *(f"--platform={name}" for name in platforms)]
        subprocess.run([*pip, "--constraint", str(ROOT / "constraints.txt"), *requirements()], check=True)
        subprocess.run([*pip, "--no-deps", f"{LIGER}=={LIGER_RELEASE}"], check=True)  # It needs only torch and Triton.
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in folder.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(fetched).iterdir():
            shutil.move(wheel, folder)


def unpack(folder: Path, site: Path) -> None:
    """Unpacks the wheels, which needs no pip. The machine keeps its own NumPy, which is known to suit its torch."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        return
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    supported = set(sys_tags())
    for wheel in wheels:
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if name == "numpy" and importlib.util.find_spec(name):
            continue
        if not tags & supported:
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise ValueError(f"{wheel.name} does not suit this machine; gather the wheels with GPU_PYTHON={version}")
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except zipfile.BadZipFile:
            raise ValueError(f"{wheel} is damaged; gather the wheels again") from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=WHEELS)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    args = parser.parse_args()
    try:
        gather(args.out, args.python, args.machine)
    except subprocess.CalledProcessError as error:
        return error.returncode
    sizes = [wheel.stat().st_size for wheel in args.out.glob("*.whl")]
    print(f"{args.out} holds {len(sizes)} wheels for Python {args.python}, {sum(sizes) / 1e6:.0f} MB in all.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

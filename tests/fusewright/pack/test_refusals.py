"""What `pack` refuses before it starts a runner, and the wheel's own format."""

import base64
import csv
import hashlib
import re
import zipfile

import pytest

import fusewright
from agent_runtime.contracts.problem import Machine
from fusewright.pack.example import _part_for
from fusewright.pack.imports import requirements
from fusewright.pack.reading import read_kernel
from fusewright.pack.wheel import platform_tags, write_wheel
from tests.support.packing import write_folder

MACHINE = Machine(device="cpu", name="test", target="avx2", threads=1, toolchain={})
SOURCE = "# The reference, which also serves every call that the kernel does not.\nModel = 1\n\n\ndef _fits(): ...\n"


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"outcome": "unchanged"}, {}, "no kernel beat PyTorch"),
        ({"outcome": "failed"}, {}, "every attempt failed"),
        ({"outcome": "unverified"}, {}, "never checked"),
        ({"dsl": "cuda"}, {}, "only C++ and Triton"),
        ({"framework": "numpy"}, {}, "a kernel for NumPy"),
        ({"imports": {"absent/ops.py": "0"}}, {}, "imports absent/ops.py"),
        ({}, {"name": "../up"}, "cannot name a package"),
        ({}, {"name": "torch"}, "uses that name"),
        ({}, {"name": "json"}, "uses that name"),
        ({}, {"version": "latest"}, "not a version"),
        ({}, {"isas": ["sse"]}, "not an instruction set"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, fields, options, message):
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path))
    folder = write_folder(tmp_path / "made", SOURCE, MACHINE, **fields)
    with pytest.raises(fusewright.InputError, match=re.escape(message)):
        fusewright.pack(folder, tmp_path / "dist", **options)
    assert not (tmp_path / "dist").exists()


def test_an_edit_is_refused_and_other_line_ends_are_not(tmp_path):
    folder = write_folder(tmp_path, SOURCE, MACHINE, "19_ReLU.py")
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert (read_kernel(folder).name, read_kernel(folder).problem.source) == ("relu", "Model = 1\n")
    (folder / "kernel.py").write_text(SOURCE + "# faster\n")
    with pytest.raises(fusewright.InputError, match="has been edited"):
        read_kernel(folder)


def test_two_kernels_cannot_share_a_name(tmp_path):
    folders = [write_folder(tmp_path / name, SOURCE, MACHINE) for name in "ab"]
    with pytest.raises(fusewright.InputError, match="would both be `scaled`"):
        fusewright.pack(folders, tmp_path)
    with pytest.raises(fusewright.InputError, match="'for' cannot name a kernel"):
        fusewright.pack([folders[0], f"for={folders[1]}"], tmp_path)


def test_a_wheel_is_replaced_only_by_force_and_records_every_file(tmp_path):
    wheel = write_wheel({"my_ops/__init__.py": "a = 1"}, "My-Ops", "1.0", tmp_path)
    with pytest.raises(fusewright.InputError, match="exists; give another --version"):
        fusewright.pack(write_folder(tmp_path / "made", SOURCE, MACHINE), tmp_path, name="my_ops", version="1.0")
    assert write_wheel({"my_ops/__init__.py": "a = 2"}, "My-Ops", "1.0", tmp_path, force=True) == wheel
    with zipfile.ZipFile(wheel) as archive:
        *rows, own = csv.reader(archive.read("my_ops-1.0.dist-info/RECORD").decode().splitlines())
        assert [row[0] for row in (*rows, own)] == archive.namelist()
        for path, digest, size in rows:
            expected = base64.urlsafe_b64encode(hashlib.sha256(archive.read(path)).digest()).decode().rstrip("=")
            assert (digest, int(size)) == (f"sha256={expected}", len(archive.read(path)))
        assert archive.read("my_ops/__init__.py") == b"a = 2"


def test_the_platform_tag_follows_the_newest_symbol_version():
    def library(machine, symbols):
        return bytes(18) + machine.to_bytes(2, "little") + symbols

    files = {"a.so": library(62, b"\0GLIBC_2.2.5\0GLIBCXX_3.4.29\0"), "b.so": library(183, b"\0GLIBC_2.17\0")}
    assert platform_tags(files) == ["manylinux_2_28_aarch64", "manylinux_2_34_x86_64"]


def test_an_import_is_carried_named_or_refused():
    carried = {"own/ops.py": "import yaml\nfrom . import more"}
    assert requirements({"kernel.py": "import os, torch, numpy, own.ops"}, carried) == ("PyYAML", "numpy")
    with pytest.raises(fusewright.InputError, match="imports `nowhere`"):
        requirements({"kernel.py": "import nowhere"}, {})


def test_a_function_is_cut_out_of_a_script_without_the_rest():
    script = "import math, sys, fusewright\nK = math.e\nx = sys.exit()\ndef f(x): return x * K\nprint(f(x))"
    exec(_part_for(script, "f"), names := {})
    assert names["f"](1) == names["K"] and "fusewright" not in names

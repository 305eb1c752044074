"""Damaged caches are rebuilt, a fault of the harness is exit 3, and a kernel's own garbage is a rejection."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from gpu_runner.compiler.runtime.build import _build
from gpu_runner.verify import context as base
from gpu_runner.verify.gates.values import Values
from tests.support.generating import problem
from tests.support.timings import fewest_repeats

PROBLEM = problem("x: return x * 2", "torch.rand(4, 33)")
DAMAGE = {
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "a hole": lambda content: content[:4096] + bytes(4096) + content[8192:],
    "one bit": lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
}


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


@pytest.fixture
def verify(cli, tmp_path):
    def call(body="return x * 2"):
        (tmp_path / "p.py").write_text(PROBLEM)
        (tmp_path / "k.py").write_text(PROBLEM.replace("class Model", "class ModelNew").replace("return x * 2", body))
        return cli("verify", "p.py", "k.py", "--dsl", "cpp", "--allow-op", "*", "--no-timing")

    return call


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_built_again_and_a_whole_one_is_not(tmp_path, monkeypatch, damage):
    source = 'extern "C" int answer() { return 42; }'
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "first"))
    _build(source)
    # In a copy, since this process has the first one mapped.
    (library,) = shutil.copytree(tmp_path / "first", tmp_path / "second").glob("*/kernel.so")
    library.write_bytes(damaged := DAMAGE[damage](library.read_bytes()))
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "second"))
    assert _build(source).answer() == 42
    assert library.read_bytes() != damaged
    inode = library.stat().st_ino
    assert (_build(source).answer(), library.stat().st_ino) == (42, inode)


def test_a_damaged_probe_is_built_again(tmp_path):
    """The compiler is a script, since the real probe takes seconds."""
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nfor last; do :; done\nhead -c 20000 /dev/urandom > "$last"\n')
    compiler.chmod(0o755)
    library = Path(base.build_probe(str(compiler), str(tmp_path)))
    for damage in (lambda content: content, *DAMAGE.values()):
        whole = library.read_bytes()
        library.write_bytes(left := damage(whole))
        rebuilt = Path(base.build_probe(str(compiler), str(tmp_path))).read_bytes()
        assert (len(rebuilt), rebuilt == left) == (len(whole), left == whole)


def test_a_probe_that_kills_the_process_is_not_the_kernels_fault(runner, verify, monkeypatch):
    whole = Path(base.probe_of(runner.sandbox))
    (half := whole.with_name(f"half-{os.getpid()}.so")).write_bytes(DAMAGE["cut short"](whole.read_bytes())[:8192])
    monkeypatch.setattr(base, "probe_of", lambda sandbox: str(half))
    try:
        done = verify()
    finally:
        half.unlink()
    assert (done.code, "no fault of the kernel's" in done.err) == (3, True), done


@pytest.mark.parametrize("role", ["reference", "baselines"])
def test_losing_a_process_on_the_references_side_decides_nothing(verify, monkeypatch, role):
    def killing(gate, context):
        child = context.reference if role == "reference" else context.child(role)
        os.kill(child.pid, signal.SIGKILL)
        return base.ask_reference(child, "load", context.problem.model_dump_json())

    monkeypatch.setattr(Values, "run", killing)
    done = verify()
    assert (done.code, "SIGKILL" in done.err) == (3, True), done


def test_a_failure_on_a_full_disk_is_no_rejection_and_a_claim_of_one_is(verify, monkeypatch):
    complains = "raise OSError(28, 'No space left on device')"
    assert verify(complains).code == 1
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=4096))
    done = verify(complains)
    assert (done.code, "no room" in done.err) == (3, True), done


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        ("run", "None"),
        ("run", "{'form': 'a tensor on cpu', 'results': {}, 'sharing': {}, 'faults': []}"),
        ("run", "{'form': 'a tensor on cpu', 'results': {'output': 3}, 'sharing': {}, 'faults': []}"),
        ("repeat", "{'calls': 1, 'strays': [(9, 1, {'form': '', 'results': {}})], 'faults': []}"),
        ("emulated", "{'launches': [7]}"),
        ("operators", "[7]"),
    ],
)
def test_a_malformed_reply_from_the_kernels_process_is_a_rejection(verify, method, reply):
    found = "import gc; role = next(o for o in gc.get_objects() if type(o).__name__ == 'Candidate')"
    done = verify(f"{found}; role.{method} = lambda *_: {reply}; return x * 2")
    assert done.code == 1, done

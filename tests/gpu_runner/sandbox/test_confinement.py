"""What a kernel or a problem can reach, tried on files, servers and processes that these tests make."""

import dataclasses
import functools
import os
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import fusewright
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError, UndecidedError
from gpu_runner.sandbox.confinement import Confinement, container, landlock, seccomp
from gpu_runner.sandbox.environment import child_environment
from gpu_runner.service.runner import Runner
from gpu_runner.settings import Settings
from tests.support.generating import problem
from tests.support.timings import fewest_repeats
from tests.support.unconfined import on_a_system_without

PROBLEM = problem("x: return x.clone()", "torch.rand(4, 33)")
HERE = Confinement.available()
confined = pytest.mark.skipif(bool(HERE.gaps) and not os.environ.get("CI"), reason="needs Landlock and seccomp")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


@functools.cache
def prepared_by(runner, timeout_s):
    return runner.prepare(Problem(source=PROBLEM, dsl="cpp", timeout_s=timeout_s))


def verdict_of(runner, code, timeout_s=30):
    prepared = prepared_by(runner, timeout_s)
    source = f"import os, signal, socket, subprocess\n{code}\n{PROBLEM}\nModelNew = Model"
    return runner.verify(VerifyJob(prepared=prepared, source=source, timing=False))


@pytest.fixture
def outside(tmp_path):
    """A file, three servers and a process, none of them the child's."""
    (tmp_path / "secret").write_text("kept")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as local,
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as other,
    ):
        udp.bind(("127.0.0.1", 0))
        local.bind(f"{tmp_path}/s")
        local.listen()
        yield {"folder": str(tmp_path), "tcp": tcp.getsockname(), "udp": udp.getsockname(), "pid": other.pid}
        other.kill()


REACHES = {
    "reading a file": "open({folder!r} + '/secret')",
    "listing a folder": "os.listdir({folder!r})",
    "writing a file": "open({folder!r} + '/new', 'w')",
    "truncating a file": "os.truncate({folder!r} + '/secret', 4)",
    "linking to a file": "os.link({folder!r} + '/secret', {folder!r} + '/' + str(os.getpid()))",
    "TCP": "socket.create_connection({tcp})",
    "UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp})",
    "a local socket": "socket.socket(socket.AF_UNIX).connect({folder!r} + '/s')",
    "a signal": "os.kill({pid}, signal.SIGCONT)",
    "another process's environment": "open('/proc/{pid}/environ').read()",
    "another process's command line": "open('/proc/{pid}/cmdline').read()",
    "another process's limits": "import resource; resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
}


@confined
@pytest.mark.parametrize("reach", REACHES)
def test_a_kernel_is_refused_what_works_outside(runner, outside, reach):
    code = REACHES[reach].format(**outside)
    subprocess.run([sys.executable, "-c", f"import os, signal, socket; {code}"], check=True)
    assert "PermissionError" in verdict_of(runner, code).failure.detail


@confined
@pytest.mark.parametrize("abi", [1, landlock.SCOPE_ABI - 1])
def test_seccomp_stands_in_for_an_older_landlock(runner, outside, monkeypatch, abi):
    monkeypatch.setattr(
        runner.sandbox, "confinement", dataclasses.replace(HERE, landlock_abi=min(abi, HERE.landlock_abi))
    )
    for reach in ("a signal", "truncating a file", "TCP"):
        assert "PermissionError" in verdict_of(runner, REACHES[reach].format(**outside)).failure.detail
    assert verdict_of(runner, "os.kill(os.getpid(), 0); subprocess.run(['c++', '--version'], check=True)").accepted


@confined
def test_a_kernel_changes_no_mode_and_slows_no_other_process(runner, outside):
    secret, other = Path(outside["folder"], "secret"), psutil.Process(outside["pid"])
    before = secret.stat().st_mode, other.nice(), other.cpu_affinity()
    code = "os.chmod({folder!r} + '/secret', 0); os.setpriority(0, {pid}, 19); os.sched_setaffinity({pid}, [0])"
    verdict = verdict_of(runner, code.format(**outside))
    assert verdict.accepted and "Landlock" in verdict.isolation and "not confined" not in verdict.isolation
    assert (secret.stat().st_mode, other.nice(), other.cpu_affinity()) == before


@confined
def test_a_problem_is_confined_too(runner, outside):
    with pytest.raises(InputError, match=r"PermissionError.*FUSEWRIGHT_READABLE"):
        runner.prepare(Problem(source=REACHES["reading a file"].format(**outside) + "\n" + PROBLEM))


@confined
def test_no_process_outlives_a_time_out(runner):
    mark = f"1000.{os.getpid()}"
    escapes = f"subprocess.run(['sh', '-c', 'sleep {mark} &'], start_new_session=True, check=True)\nwhile True: pass"
    assert "no answer within 3 s" in verdict_of(runner, escapes, timeout_s=1).failure.detail
    left = [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    assert psutil.wait_procs(left, timeout=5)[1] == []


def test_a_child_gets_no_secret_and_only_the_files_that_it_is_given(monkeypatch, outside):
    monkeypatch.setenv("DATABASE_URL", "hunter2")
    monkeypatch.setenv("TORCH_HUB_TOKEN", "hunter2")
    monkeypatch.setenv("BATCH", "7")
    monkeypatch.setenv("FUSEWRIGHT_PASS_ENV", "BATCH")
    monkeypatch.setenv("FUSEWRIGHT_READABLE", outside["folder"])
    assert "hunter2" not in child_environment().values()
    code = "assert b'hunter2' not in open('/proc/self/environ', 'rb').read() and os.environ['BATCH'] == '7'\n"
    with Runner() as fresh:
        verdict = verdict_of(fresh, code + REACHES["reading a file"].format(**outside))
    assert verdict.accepted, verdict.failure


def test_a_verdict_says_when_confinement_was_turned_off(runner, outside, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CONFINE", "0")
    monkeypatch.setattr(runner.sandbox, "confinement", Confinement.required_by(Settings.from_environment()))
    verdict = verdict_of(runner, REACHES["reading a file"].format(**outside))
    assert verdict.accepted and "Landlock" not in verdict.isolation
    assert verdict.isolation.endswith("not confined: files, network and other processes (FUSEWRIGHT_CONFINE=0)")
    assert sum("no confinement of files" in note for note in verdict.notes) == 1


@confined
@pytest.mark.parametrize(
    "lacking, words, variables",
    [
        ("Landlock", ["verify", "p.py", "p.py"], {"FUSEWRIGHT_CONFINE": "off"}),
        ("seccomp", ["optimize", "p.py", "--airgap"], {}),
        # The stack's mark is not enough, where the process is not held as the stack would hold it.
        ("Landlock or seccomp", ["bench", "suite", "--airgap"], {"FUSEWRIGHT_DISPOSABLE": "1"}),
    ],
)
def test_a_system_that_cannot_confine_runs_nothing(tmp_path, lacking, words, variables):
    (tmp_path / "suite").mkdir()
    for name in ("p.py", "suite/p.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{PROBLEM}\nModelNew = Model")
    command = on_a_system_without(lacking, sys.executable, "-m", "fusewright", *words)
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    told = " ".join(done.stderr.split())
    assert done.returncode == 3 and f"has no {lacking} to" in told and "FUSEWRIGHT_CONFINE=0" in told, told
    assert not (tmp_path / "ran").exists()


def test_only_trusted_code_and_the_stacks_own_containers_do_without(monkeypatch):
    def isolation(is_locked_down, **settings):
        monkeypatch.setattr(container, "is_locked_down", lambda: is_locked_down)
        return str(Confinement.required_by(Settings("c++", 1 << 30, "", **settings)))

    monkeypatch.setattr(landlock, "abi", lambda: 0)
    monkeypatch.setattr(seccomp, "works", lambda: False)
    with pytest.raises(UndecidedError) as refused:
        isolation(True)
    assert len(str(refused.value)) <= 300, "`status` shows no more of why a replica ended"
    assert "container without privileges; not confined: the container's files" in isolation(True, disposable=True)
    assert "limits; not confined: files (no Landlock), the network" in isolation(False, trusted=True)


def test_a_language_models_kernel_for_a_live_model_is_not_trusted(monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 0)
    with pytest.raises(UndecidedError, match="no Landlock"):
        fusewright.optimize_model(torch.nn.ReLU(), torch.ones(4), fleet=False, budget=SearchBudget(attempts=1))


@pytest.mark.needs("c++", "aarch64-linux-gnu-g++")
def test_system_call_numbers_are_those_of_the_kernels_headers():
    compilers = {"aarch64": "aarch64-linux-gnu-g++", platform.machine(): "c++"}
    for machine, compiler in compilers.items():
        header = subprocess.check_output(
            [compiler, "-E", "-P", "-include", "sys/syscall.h", "-x", "c++", "-"],
            input="\n".join(f"{name} __NR_{name}" for name in seccomp.NUMBERS),
            text=True,
        )
        defined = {name: int(number) for name, number in re.findall(r"(\w+) (\d+)", header)}
        ours = {name: numbers[list(seccomp.MACHINES).index(machine)] for name, numbers in seccomp.NUMBERS.items()}
        # From 452 on, a call has one number everywhere, and is newer than some headers.
        assert {k: n for k, n in ours.items() if n and n < 452} == {k: n for k, n in defined.items() if n < 452}


def test_the_child_log_gets_what_children_print_and_their_tracebacks(runner, monkeypatch, tmp_path):
    (log := tmp_path / "children.log").touch()
    monkeypatch.setattr(runner.sandbox, "settings", dataclasses.replace(runner.sandbox.settings, child_log=str(log)))
    with pytest.raises(InputError, match="ZeroDivisionError"):
        runner.prepare(Problem(source=problem("x: print('here', flush=True); 1 / 0", "torch.ones(2)"), dsl="cpp"))
    assert re.search(r"(?s)here\nIn Inspector\.\w+: Traceback.*in forward", log.read_text())

"""The device lease. A child that is started for a GPU needs none until it touches one, so these run anywhere."""

import contextlib
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from agent_runtime.contracts.problem import Problem
from fusewright.model.workload import Workload
from gpu_runner.sandbox.lease import device_lease, without_lease
from gpu_runner.verify.gates.values import _alone_if_it_tunes
from tests.support.generating import problem

PATIENCE_S = 60


class WaitedError(Exception):
    pass


def refuse():
    raise WaitedError


def patiently():
    """Returns a `waiting` that fails the test instead of hanging it."""
    deadline = time.monotonic() + PATIENCE_S
    return lambda: time.sleep(0) if time.monotonic() < deadline else refuse()


def can_take(device, shared):
    """From another thread, which holds nothing."""

    def attempt():
        with contextlib.suppress(WaitedError), device_lease(device, refuse, shared):
            return True
        return False

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


@contextlib.contextmanager
def a_timing_waiting_for(device, events):
    is_waiting, patience = threading.Event(), patiently()

    def timing():
        with device_lease(device, lambda: (is_waiting.set(), patience())):
            events.append("timed")

    with ThreadPoolExecutor(1) as pool:
        timed = pool.submit(timing)
        assert is_waiting.wait(PATIENCE_S)
        yield
        timed.result()


@pytest.fixture
def gpu(runner, monkeypatch):
    """The lease of a GPU that nobody else has, and that the runner takes for its own."""
    monkeypatch.setitem(runner.sandbox.units, "cuda", unit := secrets.token_hex(4))
    return f"cuda{unit}"


def test_a_timing_has_its_gpu_to_itself_and_leaves_the_others(gpu):
    with device_lease(gpu, refuse), device_lease(gpu, refuse, shared=True):
        assert [can_take(gpu, True), can_take(gpu, False), can_take(f"{gpu}B", False)] == [False, False, True]
    with device_lease(gpu, refuse, shared=True):
        with device_lease(gpu, refuse):
            assert not can_take(gpu, True)
        assert [can_take(gpu, True), can_take(gpu, False)] == [True, False]
        with without_lease(gpu, refuse):
            assert can_take(gpu, False)
        assert not can_take(gpu, False)
    assert can_take(gpu, False)


def test_jobs_that_all_share_and_then_time_neither_deadlock_nor_overlap(gpu):
    together, active = threading.Barrier(4), []

    def work(kind):
        active.append(kind)
        time.sleep(0.002)
        seen = list(active)
        active.remove(kind)
        assert seen == ["timing"] or "timing" not in seen

    def job(_):
        waiting = patiently()
        with device_lease(gpu, waiting, shared=True) as hold:
            together.wait(PATIENCE_S)
            for _ in range(4):
                with device_lease(gpu, waiting):
                    work("timing")
                work("checking")
                hold.give_way(waiting, lambda: None)
                work("checking")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))


def test_a_wait_that_is_cancelled_leaves_nothing_held(gpu):
    def cancelled():
        with pytest.raises(WaitedError), device_lease(gpu, refuse, shared=True), device_lease(gpu, refuse):
            pytest.fail("the device is shared")

    with ThreadPoolExecutor(1) as pool:
        with device_lease(gpu, refuse, shared=True):
            pool.submit(cancelled).result()
        assert can_take(gpu, False)


def test_a_gpus_child_shares_the_lease_between_calls_too_and_gives_way_at_the_next(runner, gpu):
    events = []
    with runner.sandbox.child("inspector", "cuda", PATIENCE_S) as child:
        child.call("devices")
        with a_timing_waiting_for(gpu, events):
            assert not can_take(gpu, True), "a newcomer passed the waiting timing"
            events.append("compared")
            child.call("devices")
            events.append("called")
        assert not can_take(gpu, False)
    assert events == ["compared", "timed", "called"] and can_take(gpu, False)


def test_a_call_in_the_background_keeps_every_timing_off_until_it_ends(runner, gpu, monkeypatch):
    events = []
    with contextlib.ExitStack() as stack:
        builder, other = (stack.enter_context(runner.sandbox.child("inspector", "cuda", PATIENCE_S)) for _ in range(2))
        builder.call("devices")
        builder.pause()
        builder.start("devices")
        with pytest.raises(WaitedError), device_lease(gpu, refuse):
            pytest.fail("its own job timed beside it")
        with a_timing_waiting_for(gpu, events):
            other.call("devices")
            assert not events
            builder.resume()
            waiting = patiently()
            while not events:  # Its reply need not have been read.
                other.call("devices")
                waiting()
        assert "cpu" in builder.finish()


def test_the_inspector_runs_the_problem_under_the_lease(runner, gpu, monkeypatch):
    machine = runner.machine("cpp").model_copy(update={"device": "cuda"})
    monkeypatch.setattr(runner.toolchains, "machine", lambda *_, **__: machine)
    monkeypatch.setattr(runner, "_prepare", lambda *_: can_take(gpu, False))
    assert runner.prepare(Problem(source=problem("x: return -x", "torch.ones(2)"), dsl="cpp")) is False


@pytest.mark.parametrize(("source", "is_alone"), [("@triton.autotune(configs)", True), ("@triton.jit", False)])
def test_a_kernel_autotunes_with_the_gpu_to_itself(runner, gpu, source, is_alone):
    context = mock.Mock(sandbox=runner.sandbox, device="cuda", job=mock.Mock(timing=True, source=source))
    with _alone_if_it_tunes(context):
        assert can_take(gpu, True) != is_alone


def test_a_whole_model_shares_its_gpu_but_not_while_runners_make_its_kernels(gpu, monkeypatch):
    monkeypatch.setattr("fusewright.model.workload.unit_of", lambda device: gpu.removeprefix("cuda"))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize := mock.Mock())
    workload = Workload((), {}, None, torch.device("cuda", 1))
    with workload.sharing(refuse):
        assert [can_take(gpu, True), can_take(gpu, False)] == [True, False]
        with workload.without_lease(refuse):
            assert can_take(gpu, False)
    synchronize.assert_called_once_with(workload.device)

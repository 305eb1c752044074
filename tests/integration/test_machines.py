"""A stack and two real runners, each in a network namespace of its own, joined over TLS."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import redis

import fusewright
from agent_runtime.builtin import AGENTS
from agent_runtime.bus.connection import Connection
from tests.integration.test_up import parts_of, up
from tests.support.cluster.machines import HUB, network
from tests.support.generating import problem
from tests.support.servers import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.needs("ip", "redis-server")]
FUSEWRIGHT = [sys.executable, "-m", "fusewright"]
SMALL = problem("x: return (x * 2).relu() + 1", "torch.randn(4, 9)")
SLOW = problem("x: return x * 2", "__import__('time').sleep(1) or torch.randn(4, 9)")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, to make network namespaces")
    data, away = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("away")
    (away / "fleet.yaml").write_text(json.dumps({"teams": {"a": {"deployments": [{"type": t} for t in AGENTS]}}}))
    with contextlib.ExitStack() as running:

        def start(name, command, **variables):
            log, environment = running.enter_context((away / f"{name}.log").open("w")), os.environ | variables
            process = running.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            running.callback(process.kill)
            return process

        net = running.enter_context(network())
        stack = running.enter_context(up(data, "--runners", HUB, "--fleet", away / "fleet.yaml"))
        url, certificate = (data / "secrets/remote.url").read_text(), shutil.copy(data / "secrets/tls.crt", away)
        runners = {
            name: start(
                name,
                [*net.machine(name, data), *FUSEWRIGHT, "runner", "--redis-url", url, "--ca-file", certificate],
                FUSEWRIGHT_HOME=str(away / name),
                FUSEWRIGHT_CACHE=str(away / name / "cache"),
                CUDA_VISIBLE_DEVICES=name,
            )
            for name in ("east", "west")
        }
        made = SimpleNamespace(data=data, away=away, net=net, stack=stack, start=start, runners=runners, url=url)
        made.client, made.redis = fusewright.Client(stack.link), Connection(secret(made, "backup")).redis
        eventually(lambda: len(remote(made)) == 2 and made.client.status().healthy, 120)
        yield made


def secret(site, role):
    return (site.data / f"secrets/{role}.url").read_text()


def remote(site):
    return [agent.id for agent in site.client.status().agents if agent.remote]


def log(site, name):
    return (site.away / f"{name}.log").read_text()


def in_hand(site, address, payload_type):
    """Each such message's id, with its holder."""
    try:
        return [
            (json.loads(fields["envelope"])["id"], held["consumer"])
            for lane in site.redis.scan_iter(f"fw:box:{address}*#*#*")
            if site.redis.xinfo_groups(lane)
            for held in site.redis.xpending_range(lane, "workers", "-", "+", 9)
            for _, fields in site.redis.xrange(lane, held["message_id"], held["message_id"])
            if json.loads(fields["envelope"])["payload_type"] == payload_type
        ]
    except redis.ResponseError:  # A lane goes with its last message, which may be while it is being read.
        return []


def result(client, sent):
    return eventually(lambda: getattr(client.get_result(sent.id, wait_s=1), "payload", None), 200)


def test_cutting_a_runner_off_moves_its_job_and_its_late_result_is_discarded(site):
    kernel = SLOW.replace("class Model", "class ModelNew")
    sent = site.client.verify(problem=SLOW, kernel=kernel, allow_ops=["mul"], timing=False)
    ((job, holder),) = eventually(lambda: in_hand(site, "runner.", "verify"))
    cut, other = sorted(site.runners, key=lambda name: name not in holder)
    site.net.link(cut, "down")
    assert result(site.client, sent)["finding"] == "correct"
    eventually(lambda: f"verify {job}: done" in log(site, other))
    stored = site.redis.get(f"fw:result:{job}")
    assert len(remote(site)) == 1
    site.net.link(cut, "up")
    eventually(
        lambda: f"{job}: too late, so its result is discarded" in log(site, cut) or f"{job} is left" in log(site, cut)
    )
    assert site.redis.get(f"fw:result:{job}") == stored and f"verify {job}: done" not in log(site, cut)
    eventually(lambda: len(remote(site)) == 2)


@pytest.mark.parametrize(
    ("change", "has_certificate", "code", "cause"),
    [
        (("", ""), False, 3, "give the stack's certificate with --ca-file"),
        (("remote:", "remote:x"), True, 2, "refuses the user or the password"),
        (("rediss:", "redis:"), False, 3, "must start with rediss://"),
        ((":6380", ":6381"), True, 3, "cannot reach Redis"),
    ],
)
def test_a_runner_that_cannot_join_says_why(site, cli, change, has_certificate, code, cause):
    done = cli(
        "runner", "--redis-url", site.url.replace(*change), *["--ca-file", site.away / "tls.crt"] * has_certificate
    )
    assert (done.code, cause in done.err, site.url.split(":")[2][:48] in done.err) == (code, True, False), done


def test_killing_the_leading_orchestrator_loses_no_run_and_a_backup_brings_each_back(site, cli, tmp_path):
    runs = [site.client.optimize(source=SMALL.replace("2", factor), dsl="cpp", airgap=True) for factor in "23"]
    eventually(lambda: len(in_hand(site, "orchestrator", "optimize")) == 2)
    leader, doomed = site.client.status().leader, parts_of(site.data, "-m orchestrator.")
    python, token = [sys.executable, "-m"], (site.data / "secrets/token").read_text()
    supervisor = psutil.Process(site.stack.pid)
    with contextlib.ExitStack() as undo:
        supervisor.suspend()  # It would start them again.
        undo.callback(supervisor.resume)
        site.start(
            "orchestrator",
            [*python, "orchestrator.serve", "--port=8471"],
            FUSEWRIGHT_REDIS_URL=secret(site, "orchestrator"),
            FUSEWRIGHT_TOKEN=token,
        )
        standby = site.start(
            "reconciler",
            [*python, "orchestrator.fleet.serve", "process", f"--data={site.data}", f"--fleet={site.away}/fleet.yaml"],
            FUSEWRIGHT_HOME=str(site.data / "home"),
            FUSEWRIGHT_REDIS_URL=secret(site, "reconciler"),
            FUSEWRIGHT_AGENT_REDIS_URL=secret(site, "agent"),
            FUSEWRIGHT_RUNNER_REDIS_URL=secret(site, "runner"),
        )
        undo.callback(standby.kill)
        eventually(lambda: "stands by" in log(site, "reconciler"))
        assert len(doomed) == 2 and in_hand(site, "orchestrator", "optimize")
        for process in (*doomed, *parts_of(site.data, "a-verifier-1")):
            process.kill()
        eventually(lambda: "leads" in log(site, "reconciler").replace("another reconciler leads", ""))
        second = fusewright.Client("127.0.0.1:8471", token)
        results = [result(second, run) for run in runs]
        assert {each["outcome"] for each in results} <= {"kernel", "unchanged"}  # Which, is up to the timing.
        assert second.status().leader not in (None, leader)

    def stored(client):
        listed = client.list_runs()
        return listed, [(client.view_run(run.id), client.download(run.id, "kernel.py")) for run in runs]

    before = stored(second)
    assert cli("backup", "after.gz", "--data", site.data).code == 0
    with up(tmp_path / "new", "--fleet", site.away / "fleet.yaml") as fresh:
        client = fusewright.Client(fresh.link)
        assert client.list_runs().total == 0
        assert "Restored 2 runs" in cli("restore", "after.gz", "--data", tmp_path / "new").out
        assert stored(client) == before


def test_a_runner_leaves_on_a_signal(site):
    site.runners["east"].send_signal(signal.SIGTERM)
    assert site.runners["east"].wait(60) == 0
    assert [key[-4:] for key in site.redis.scan_iter("fw:beat:remote.*")] == ["west"]

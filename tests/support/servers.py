"""Real Redis servers, and the parts of the stack on threads."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from functools import partial
from types import SimpleNamespace

import docker
import uvicorn

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.bus.producer import Producer
from agent_runtime.service.serve import agent_worker
from fusewright import Client
from orchestrator import redis_setup
from orchestrator.api.http.app import application
from orchestrator.fleet.local_stack import free_port, redis_command
from orchestrator.serve import run_worker


def eventually(check, timeout_s=60):
    """The limit is only there to end a hang."""
    deadline = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return found


def _engine_has_redis():
    with contextlib.suppress(docker.errors.DockerException, OSError):
        return bool(docker.from_env().images.get("redis:7"))
    return False


@contextlib.contextmanager
def redis_with_acls(folder):
    """Yields each role's URL, and an `admin` one for the tests' own use."""
    port = free_port()
    urls = redis_setup.prepare(folder, "127.0.0.1", port, "no") | {"admin": f"redis://admin:admin@127.0.0.1:{port}"}
    with (folder / "redis.conf").open("a") as settings:
        settings.write("user admin on >admin ~* &* +@all\n")
    with contextlib.ExitStack() as running:
        if _engine_has_redis():
            from testcontainers.core.container import DockerContainer

            container = DockerContainer("redis:7", command="redis-server /redis.conf")
            container.with_volume_mapping(str(folder / "redis.conf"), "/redis.conf")
            container.ports[f"{port}/tcp"] = ("127.0.0.1", port)  # `with_bind_ports` cannot name an address.
            running.enter_context(container)
        else:
            server = running.enter_context(subprocess.Popen(redis_command(folder, folder), stdout=subprocess.DEVNULL))
            running.callback(server.kill)
        eventually(Connection(urls["admin"]).answers)
        yield urls


class Bus:
    """One test's view of the server, with each part under its own role."""

    def __init__(self, urls):
        self.urls, self.running, self.accepted, self.early = urls, [], set(), []
        self.admin = self.connect("admin").redis
        self.admin.flushall()
        self.client = self.connect("client").redis
        self.replies = self.client.pubsub()
        self.replies.psubscribe("agent.*.out")
        eventually(self.replies.get_message)

    def connect(self, role):
        return Connection(self.urls[role])

    def start(self, worker):
        return self._thread(worker, worker.drain)

    def start_bridge(self):
        from orchestrator.api.bridge import Bridge

        bridge = Bridge(self.connect("orchestrator"))
        bridge.poll_s = 0.05  # It is how long the bridge takes to stop.
        self._thread(bridge, lambda: setattr(bridge, "stopping", True))
        eventually(lambda: bridge.listening)

    def _thread(self, part, stop):
        thread = threading.Thread(target=part.run, daemon=True)
        thread.start()
        self.running.append((thread, stop))
        return thread

    def publish(self, agent, message):
        """Returns the first reply."""
        self.client.publish(f"agent.{agent}.in", json.dumps(message) if isinstance(message, dict) else message)
        while (reply := self._hear())["parent_id"] in self.accepted and reply["payload_type"] != "accepted":
            if isinstance(message, dict) and message.get("id") == reply["parent_id"]:
                break
            self.early.append(reply)
        self.accepted.add(reply["parent_id"])
        return reply

    def next_reply(self):
        return self.early.pop(0) if self.early else self._hear()

    def _hear(self):
        heard = eventually(lambda: self.replies.get_message(timeout=0.1), 120)
        reply = json.loads(heard["data"])
        assert heard["channel"] == f"agent.{reply['sender']}.out"
        return reply

    def result(self, accepted):
        assert accepted["payload_type"] == "accepted", accepted
        return json.loads(eventually(lambda: self.client.get(f"fw:result:{accepted['payload']['id']}"), 200))

    def ask(self, agent, payload_type, payload):
        return self.result(self.publish(agent, {"payload_type": payload_type, "payload": payload}))

    def close(self):
        for _, stop in self.running:
            stop()
        deadline = time.monotonic() + 30
        for thread, _ in self.running:
            while thread.is_alive() and time.monotonic() < deadline:
                self._end_blocking_reads()
                thread.join(0.05)
        self.replies.close()

    def _end_blocking_reads(self):
        """An idle worker would otherwise notice that it is drained only at its next heartbeat, a second away."""
        with contextlib.suppress(BusError):
            for client in self.admin.client_list():
                if "b" in client["flags"]:
                    self.admin.client_unblock(client["id"])


def staff(bus, runner, models=None, **replacements):
    """A whole team, the runner and the orchestrator's parts, on threads."""
    from gpu_runner.service.serve import Service

    bus.start_bridge()
    bus.start(run_worker(bus.connect("orchestrator")))
    bus.start(Service(bus.connect("runner"), "a-runner-1", runner).worker)
    for kind, agent in (AGENTS | replacements).items():
        bus.start(agent_worker(bus.connect("agent"), f"a-{kind}-1", agent, True, 8, models))


@contextlib.contextmanager
def served(bus, runner):
    import httpx2  # Late, like every import that the GPU tests must be collected without.

    producer, token = Producer(bus.connect("orchestrator")), "a-token"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = application(producer, token, lambda: True, ["fusewright.test"])
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=0))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        with httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=90
        ) as http:
            link = f"{url}/#token={token}"
            yield SimpleNamespace(
                url=url,
                link=link,
                token=token,
                producer=producer,
                http=http,
                app=app,
                client=Client(link),
                staff=partial(staff, bus, runner),
            )
        server.should_exit = server.force_exit = True
        thread.join(30)

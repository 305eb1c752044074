"""Network namespaces that stand for machines: a hub, and others that can reach only the hub."""

import contextlib
import ctypes
import os
import subprocess

HUB = "10.77.0.1"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


class Network:
    def __init__(self, cleanup):
        self.cleanup, self.count = cleanup, 1
        self.hub = self._namespace("hub")
        ip("-n", self.hub, "link", "add", "switch", "type", "bridge")
        ip("-n", self.hub, "address", "add", f"{HUB}/24", "dev", "switch")
        self.link("switch", "up")

    def _namespace(self, name):
        ip("netns", "add", made := f"fusewright-{os.getpid()}-{name}")
        self.cleanup.callback(ip, "netns", "delete", made)
        ip("-n", made, "link", "set", "lo", "up")
        return made

    def machine(self, name, hidden):
        """The words that run a command there. It finds the folder `hidden` empty."""
        made, self.count = self._namespace(name), self.count + 1
        ip("-n", self.hub, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", made)
        ip("-n", self.hub, "link", "set", name, "master", "switch", "up")
        ip("-n", made, "address", "add", f"10.77.0.{self.count}/24", "dev", "eth0")
        ip("-n", made, "link", "set", "eth0", "up")
        return ["ip", "netns", "exec", made, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]

    def link(self, name, state):
        ip("-n", self.hub, "link", "set", name, state)


@contextlib.contextmanager
def network():
    """This thread, and what it starts, is on the hub meanwhile."""
    with contextlib.ExitStack() as cleanup:
        made = Network(cleanup)
        cleanup.callback(_enter, cleanup.enter_context(open("/proc/thread-self/ns/net")))
        with open(f"/run/netns/{made.hub}") as hub:
            _enter(hub)
        yield made

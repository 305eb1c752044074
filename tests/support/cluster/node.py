"""A real node for cluster.py: containerd, a kubelet, kube-proxy and DNS. It runs only inside .ci/with-node.

Nothing enforces a NetworkPolicy here.
"""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from tests.support.cluster.control_plane import control_plane
from tests.support.cluster.node_images import PAUSE, borrowed, make_images
from tests.support.servers import eventually

PROGRAMS = ("kubelet", "kube-proxy", "containerd", "runc", "dnsmasq", "iptables", "ip", "/usr/lib/cni/bridge")
IS_SET_APART = os.environ.get("WITH_NODE") == "ready"
ADDRESS, SOCKET = "10.244.0.1", "/run/containerd/containerd.sock"
_CONTAINERD = """version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/spec.json"
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "10.96.0.0/24", "gw": ADDRESS}]},
}


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Node:
    def __init__(self, cluster, folder, resolver):
        self.cluster, self.folder, self._resolver = cluster, folder, resolver

    def publish(self, namespace):
        """Gives its Services their names in DNS."""
        lines = [
            f"{service['spec']['clusterIP']} {name}.{namespace.name}.svc.cluster.local\n"
            for name, service in namespace.all("services").items()
        ]
        (self.folder / "hosts").write_text("".join(lines))
        self._resolver.send_signal(signal.SIGHUP)

    def add_volume(self, name):
        """A blank one, for any claim."""
        (path := self.folder / name).mkdir()
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]}
        spec = {
            "capacity": {"storage": "8Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        made = self.cluster.admin.post("/api/v1/persistentvolumes", json={"metadata": {"name": name}, "spec": spec})
        made.raise_for_status()

    def execute(self, pod, *command):
        """Runs it in the pod's container, with that container's user, variables and limits."""
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        words = ["runc", "--root", "/run/containerd/runc/k8s.io", "exec", container, *command]
        return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def logs(self):
        files = sorted(Path(self.folder, "pods").glob("*/*/*.log"))
        return "\n".join(f"== {file}\n{file.read_text(errors='replace')[-2000:]}" for file in files)


def _configure_containerd(folder):
    spec = json.loads(_run("ctr", "oci", "spec"))
    del spec["process"]["rlimits"]
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["mounts"] += [{"destination": p, "source": p, "type": "bind", "options": ["bind", "ro"]} for p in borrowed()]
    (folder / "spec.json").write_text(json.dumps(spec))
    (folder / "cni").mkdir()
    (folder / "cni/pods.conf").write_text(json.dumps(_NETWORK))
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder, pause=PAUSE))


def _configure_kubelet(folder):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{SOCKET}",
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "podLogsDir": str(folder / "pods"),
        "volumePluginDir": str(folder / "plugins"),
        "failSwapOn": False,
        "failCgroupV1": False,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "syncFrequency": "10s",
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))


@contextlib.contextmanager
def cluster_with_a_node(folder):
    """Its containers end with the PID namespace."""
    assert IS_SET_APART, "a kubelet would change this machine's network and sysctls"
    _run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "type", "bridge")
    _run("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
    _run("ip", "link", "set", "pods", "up")
    _run("ip", "route", "add", "10.96.0.0/24", "dev", "pods")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    _configure_containerd(folder)
    _configure_kubelet(folder)
    with control_plane(folder, ADDRESS) as cluster, contextlib.ExitStack() as running:

        def start(*command):
            log = running.enter_context((folder / f"{command[0]}.log").open("w"))
            process = running.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            running.callback(process.kill)
            return process

        start("containerd", "--config=containerd.toml")
        eventually(lambda: os.path.exists(SOCKET))
        for archive in make_images(folder):
            _run("ctr", f"--address={SOCKET}", "--namespace=k8s.io", "images", "import", archive)
        joining = (f"--kubeconfig={folder}/admin.kubeconfig", "--hostname-override=node")
        start("kubelet", *joining, "--config=kubelet.json", f"--root-dir={folder}/kubelet", f"--node-ip={ADDRESS}")
        start("kube-proxy", *joining, "--conntrack-max-per-core=0", "--oom-score-adj=0", "--masquerade-all")
        (folder / "hosts").touch()
        resolver = start(
            *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"),
            f"--addn-hosts={folder}/hosts",
        )
        yield Node(cluster, folder, resolver)

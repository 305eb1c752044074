"""A real Kubernetes control plane on loopback. Without node.py, pods are admitted and stay Pending."""

import base64
import contextlib
import json
import os
import re
import ssl
import subprocess
import sys

import httpx2
from lightkube.utils.quantity import parse_quantity

from orchestrator.certificate import self_signed
from orchestrator.fleet.local_stack import free_port
from tests.support.paths import ROOT
from tests.support.servers import eventually

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "helm")
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
_GROUPS = {
    "deployments": "apis/apps/v1",
    "statefulsets": "apis/apps/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
}


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.server = folder, f"https://127.0.0.1:{port}"
        self.admin = self.client("admin-token")

    def client(self, token):
        trust = ssl.create_default_context(cafile=self.folder / "tls.crt")
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.Client(base_url=self.server, verify=trust, headers=headers, trust_env=False, timeout=30)

    def kubeconfig(self, name, token, namespace="default"):
        cluster = {"server": self.server, "certificate-authority": str(self.folder / "tls.crt")}
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": namespace}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config"} | config)
        )
        return path

    def namespace(self, name):
        self.admin.post(
            "/api/v1/namespaces", json={"metadata": {"name": name, "labels": RESTRICTED}}
        ).raise_for_status()
        return Namespace(self, name)


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def path(self, kind):
        return f"/{_GROUPS.get(kind, 'api/v1')}/namespaces/{self.name}/{kind}"

    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self.cluster.admin.get(self.path(kind)).json()["items"]}

    def helm(self, *words, values=None):
        environment = os.environ | {"KUBECONFIG": str(self.cluster.folder / "admin.kubeconfig")}
        given = ["--values", "-"] * (values is not None)
        command = ["helm", "--namespace", self.name, *map(str, words), *given]
        return subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)

    def install(self, **values):
        done = self.helm("upgrade", "--install", "fusewright", ROOT / "deploy/chart", values=values)
        assert done.returncode == 0 and "PodSecurity" not in done.stderr, done.stderr
        return done.stdout

    def token(self, account):
        made = self.cluster.admin.post(f"{self.path('serviceaccounts')}/{account}/token", json={"spec": {}})
        return made.json()["status"]["token"]


class Container:
    """A pod's container as a local process, with the files that a kubelet would mount. It checks the wiring only."""

    def __init__(self, namespace, pod, root, replacements, key="containers"):
        self.namespace, self.pod, self.spec, self.root = namespace, pod, pod[key][0], root
        self.replacements = replacements
        self.mounts = {mount["mountPath"]: root / mount["name"] for mount in self.spec["volumeMounts"]}
        self.mount()

    def mount(self):
        for folder in self.mounts.values():
            folder.mkdir(parents=True, exist_ok=True)
            volume = next((volume for volume in self.pod["volumes"] if volume["name"] == folder.name), {})
            for source in volume.get("projected", {}).get("sources", [volume]):
                for name, text in self._files(source).items():
                    (folder / ".new").write_text(self._replaced(text) if "secret" in source else text)
                    (folder / ".new").replace(folder / name)

    def _files(self, source):
        if secret := source.get("secret"):
            data = self.namespace.all("secrets")[secret.get("name") or secret["secretName"]]["data"]
            items = secret.get("items") or [{"key": key, "path": key} for key in data]
            return {item["path"]: base64.b64decode(data[item["key"]]).decode() for item in items}
        found = source.get("configMap")
        return self.namespace.all("configmaps")[found["name"]].get("data", {}) if found else {}

    def _replaced(self, text):
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        return text

    def here(self, word):
        paths = rf"(?<![^\s=])({'|'.join(self.mounts)})(?=/|$)"
        return sys.executable if word == "python" else re.sub(paths, lambda found: str(self.mounts[found[1]]), word)

    def _value(self, variable):
        if "value" in variable:
            return self.here(variable["value"])
        field = variable["valueFrom"]["resourceFieldRef"]
        (container,) = (each for each in self.pod["containers"] if each["name"] == field["containerName"])
        kind, resource = field["resource"].split(".")
        return str(int(parse_quantity(container["resources"][kind][resource])))

    def start(self, *more, **variables):
        own = {entry["name"]: self._value(entry) for entry in self.spec.get("env", ())}
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | own | variables
        return subprocess.Popen([*map(self.here, self.spec["command"]), *more], env=environment, cwd=self.root)

    def passes(self, probe):
        return (
            subprocess.run([self._replaced(self.here(word)) for word in self.spec[probe]["exec"]["command"]]).returncode
            == 0
        )


@contextlib.contextmanager
def control_plane(folder, address=None):
    """With an `address`, pods can reach it there, and it has the controllers that a node needs."""
    for name, text in zip(("tls.crt", "tls.key"), self_signed(["127.0.0.1", "10.96.0.1"]), strict=True):
        (folder / name).write_text(text)
    (folder / "tokens.csv").write_text("admin-token,admin,admin,system:masters\n")
    cluster, store, peer = Cluster(folder, port := free_port()), *(f"http://127.0.0.1:{free_port()}" for _ in "ab")
    follower = [f"--kubeconfig={cluster.kubeconfig('admin', 'admin-token')}", "--leader-elect=false", "--secure-port=0"]
    with contextlib.ExitStack() as running:

        def start(*command):
            log = running.enter_context((folder / f"{command[0]}.log").open("w"))
            running.callback(running.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)

        def is_ready():
            with contextlib.suppress(httpx2.HTTPError):
                return cluster.admin.get("/readyz").status_code == 200

        start(
            *("etcd", "--unsafe-no-fsync", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ),
        )
        alone = ("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none")
        start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}", "--authorization-mode=RBAC"),
            *([f"--advertise-address={address}"] if address else alone),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--token-auth-file=tokens.csv"),
            *("--service-account-key-file=tls.crt", "--service-account-signing-key-file=tls.key"),
            *("--service-account-issuer=https://cluster.test", "--service-cluster-ip-range=10.96.0.0/24"),
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )
        eventually(is_ready, 120)
        controllers = "deployment,replicaset,statefulset,garbagecollector,serviceaccount"
        if address:
            controllers += ",endpointslice,nodelifecycle,root-ca-cert-publisher,persistentvolume-binder"
        start("kube-controller-manager", *follower, f"--controllers={controllers}", "--root-ca-file=tls.crt")
        start("kube-scheduler", *follower)
        yield cluster

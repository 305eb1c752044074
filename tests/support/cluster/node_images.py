"""Images that take no registry and a second to make. They hold the source, and borrow this machine's programs."""

import hashlib
import io
import json
import os
import platform
import subprocess
import sys
import tarfile

from tests.support.cluster.control_plane import ROOT

PAUSE = "docker.io/library/pause:1"
_PAUSE = """#include <signal.h>
#include <unistd.h>
void leave(int number) { _exit(0); }
int main(void) { signal(SIGCHLD, SIG_IGN); signal(SIGTERM, leave); for (;;) pause(); }"""
_SOURCE = ("agent_runtime", "gpu_runner", "orchestrator", "fusewright", "prompts", "AGENTS.md")
_AS_THE_DOCKERFILE = [
    "PYTHONPATH=/app",
    "PYTHONUNBUFFERED=1",
    "HOME=/workspace",
    "TMPDIR=/workspace",
    "USER=fusewright",
]


def borrowed():
    """What every container gets from this machine, read-only, in place of a base image."""
    packages = [path for path in sys.path if path.endswith("site-packages")]
    paths = {"/usr", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix, sys.prefix, *packages}
    return sorted(filter(os.path.exists, paths))


def make_images(folder):
    """Returns archives in the format of `docker save`, under the chart's default names."""
    subprocess.run(["cc", "-static", "-x", "c", "-", "-o", folder / "pause"], input=_PAUSE, text=True, check=True)
    links = {name: f"/{name}" for name in ("bin", "sbin", "lib", "lib64") if os.path.islink(f"/{name}")}
    source = {f"app/{name}": ROOT / name for name in _SOURCE}
    path = f"PATH={sys.prefix}/bin:/usr/bin:/usr/sbin"
    ours = {"Env": [path, *_AS_THE_DOCKERFILE], "User": "10001:10001", "WorkingDir": "/app"}
    names = ["fusewright-agent:latest", "fusewright-runner:latest"]
    return [
        _image(folder / "pause.tar", [PAUSE], {"pause": folder / "pause"}, {"Entrypoint": ["/pause"]}),
        _image(folder / "redis.tar", ["redis:7"], links, {"Env": [path], "WorkingDir": "/data"}),
        _image(folder / "fusewright.tar", names, links | source, ours),
    ]


def _image(archive, names, files, settings):
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        for name, path in files.items():
            tar.add(path, name, filter=lambda entry: entry.replace(mode=entry.mode | 0o555, deep=False))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]
    parts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    with tarfile.open(archive, "w") as tar:
        for name, content in (parts | {"layer.tar": layer.getvalue()}).items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive

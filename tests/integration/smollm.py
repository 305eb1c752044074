"""A real small model behind llama.cpp's server."""

import contextlib
import subprocess
import urllib.request

import torch

from benchmarks.whole_models.llama_cpp import convert
from orchestrator.fleet.local_stack import free_port
from tests.support.servers import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def llama_server(scratch, *options):
    """Yields its URL."""
    convert(MODEL, scratch / "model.gguf", torch.float32)  # conda-forge's build converts halves in software.
    port = free_port()
    command = [
        "llama-server",
        "--model",
        scratch / "model.gguf",
        "--port",
        str(port),
        "--jinja",
        "--seed",
        "1",
        *options,
    ]
    with (scratch / "server.log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:

        def is_ready():
            assert server.poll() is None, (scratch / "server.log").read_text()
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

        try:
            eventually(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()

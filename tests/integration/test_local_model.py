"""The loop against a real server and a real model, which is far too small to write a kernel."""

import pytest

from tests.integration.smollm import llama_server
from tests.integration.test_optimize import SLOW_IN_EAGER

pytestmark = [pytest.mark.slow, pytest.mark.needs("llama-server", "gguf", "huggingface_hub", "safetensors", "openai")]


def test_a_small_model_fails_cleanly_and_the_generators_kernel_is_kept(cli, tmp_path):
    (tmp_path / "p.py").write_text(SLOW_IN_EAGER)
    (tmp_path / "fusewright.toml").write_text("[models.providers.local]\nmax_output_tokens = 120\n")
    with llama_server(
        tmp_path, "--ctx-size", "8192", "--parallel", "1", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"
    ) as url:
        # Reading a prompt of about 5,000 tokens is what takes the time, and the budget has room for one.
        limits = ("--attempts", 1, "--max-tokens", 9000)
        done = cli("optimize", "p.py", "--dsl", "cpp", "--local-url", url, "--stream", *limits, "--json")
    receipt = done.json
    assert (done.code, receipt["outcome"], receipt["author"], receipt["search"]["failure"]) == (
        0,
        "kernel",
        "generator",
        None,
    )
    answered = [call for call in receipt["cost"]["calls"] if not call["error"]]
    assert answered and all(call["usage"]["output_tokens"] and not call["usage"]["estimated"] for call in answered)
    # The prompts hold measured times, so how far the model gets differs from run to run.
    assert receipt["search"]["ending"] in ("attempts spent", "budget spent", "bad reply", "planner stopped")

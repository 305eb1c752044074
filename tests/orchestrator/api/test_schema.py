"""Generated requests, well formed and not, against every route."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from agent_runtime.contracts.messages import Limits
from orchestrator.api.http import routes
from tests.support.generating import problem

pytestmark = [pytest.mark.web, pytest.mark.needs("schemathesis")]


def test_schemathesis_finds_no_server_error(api, tmp_path, monkeypatch):
    """Nothing serves the mailboxes, so no generated text is ever run, and no result is worth waiting for."""
    awaited = routes._awaited
    monkeypatch.setattr(routes, "_awaited", lambda producer, pending, _: awaited(producer, pending, 0))
    api.producer.set_limits(Limits(requests_per_minute=10**6))
    api.client.create_deployment("planner", team="t")
    api.client.optimize(problem("x: return x", "torch.ones(1)"), idempotency_key="known")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\nrun_id = "known"\n')
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{api.url}/openapi.json",
        "--seed=1",
        "--max-examples=10",
    ]
    command += [
        "--checks=not_a_server_error,response_schema_conformance,status_code_conformance",
        "--phases=coverage,fuzzing",
    ]
    command += [
        "--header",
        f"Authorization: Bearer {api.token}",
        "--exclude-path=/api/events/stream",
        "--suppress-health-check=all",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    selected = re.search(r"Selected: ([1-9]\d+)/", done.stdout)
    assert done.returncode == 0 and selected and f"Tested: {selected[1]}" in done.stdout, (
        done.stdout.partition("FAILURES")[2][:6000] or done.stdout
    )

import pytest

from agent_runtime.telemetry import local
from agent_runtime.telemetry.spans import warn_once
from tests.support.collector import http_collector


@pytest.fixture
def collector(monkeypatch):
    """A receiver that the environment names."""
    warn_once.cache_clear()
    with http_collector() as started:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", started.url)
        # Each test gets a new exporter, though its port may be an earlier test's.
        local._exporter.cache_clear()
        yield started

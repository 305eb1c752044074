"""Reads OpenTelemetry's standard variables. The SDK reads the rest itself: headers, certificates and the resource."""

import contextlib
import math
import os
import re
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from agent_runtime.contracts.base import Contract
from agent_runtime.errors import InputError
from agent_runtime.process import read_secret
from agent_runtime.text import without_passwords

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
GRPC_PORT = 4317
SHORTEST_SECRET = 8
"""A shorter value, such as `EMPTY` for a local server, is an ordinary word too."""


class Policy(Contract):
    """What is recorded. A stack's agents get it from the orchestrator."""

    has_content: bool = False
    """Whether spans hold prompts, replies, tools' arguments and results, and the text of errors."""
    share: float = 1
    """The share of traces that is sampled."""
    follows_parent: bool = True

    def samples(self, trace_id: str) -> bool:
        """Decides as the SDK's ratio sampler does, so that every process agrees without importing it."""
        return int(trace_id[16:], 16) < round(self.share * 2**64)


class Collector(NamedTuple):
    url: str
    protocol: Literal["grpc", "http/protobuf"]
    policy: Policy

    def __str__(self) -> str:
        return without_passwords(self.url.partition("?")[0])


def named_collector() -> Collector | None:
    """Returns the collector that the variables name, if any. Raises `InputError` for a variable that cannot be used."""
    exporters = _variable("OTEL_TRACES_EXPORTER").lower().replace(",", " ").split()
    if _variable("OTEL_SDK_DISABLED").lower() == "true" or "none" in exporters:
        return None
    if exporters and "otlp" not in exporters:
        raise InputError(f"OTEL_TRACES_EXPORTER is {','.join(exporters)}, and Fusewright has only otlp")
    (name, url), (protocol_name, protocol) = _otlp("ENDPOINT"), _otlp("PROTOCOL")
    if not (url or exporters):
        return None
    if protocol not in ("", "grpc", "http/protobuf"):
        raise InputError(f"{protocol_name} is {protocol}; use http/protobuf or grpc")
    # Python's own instrumentation defaults to gRPC, so its users name that port and no protocol.
    is_grpc = protocol == "grpc" or (not protocol and bool(re.search(rf":{GRPC_PORT}/?$", url)))
    url = url or f"http://localhost:{GRPC_PORT if is_grpc else 4318}"
    if not _is_url(f"https://{url}" if is_grpc and "://" not in url else url):
        raise InputError(f"{name} is not a URL such as http://localhost:4318")
    if is_grpc:
        return Collector(url, "grpc", _policy())
    return Collector(url if "TRACES" in name else f"{url.rstrip('/')}/v1/traces", "http/protobuf", _policy())


def inherited_traceparent() -> str:
    """Returns the span of whatever started this process, such as a CI job."""
    return _variable("TRACEPARENT")


def header_values() -> list[str]:
    return [unquote(pair.partition("=")[2] or pair).strip() for pair in _otlp("HEADERS")[1].split(",")]


def secrets() -> list[str]:
    """Returns the collector's headers, and the value of every variable whose name says that it is a secret."""
    found = [*header_values(), *(value.rpartition(" ")[2] for value in header_values())]  # With and without `Bearer`.
    for name in list(os.environ):
        if re.search(r"(KEY|TOKEN|SECRET|PASSWORD)(_FILE)?$", name):
            with contextlib.suppress(InputError):
                found.append(read_secret(name.removesuffix("_FILE")) or "")
    return found


def _policy() -> Policy:
    sampler = _variable("OTEL_TRACES_SAMPLER").lower() or "parentbased_always_on"
    kind, share = sampler.removeprefix("parentbased_"), math.nan
    if kind not in ("always_on", "always_off", "traceidratio"):
        raise InputError(f"OTEL_TRACES_SAMPLER is {sampler}; use always_on, always_off, traceidratio or parentbased_*")
    with contextlib.suppress(ValueError):
        share = float(_variable("OTEL_TRACES_SAMPLER_ARG") or 1) if kind == "traceidratio" else int(kind == "always_on")
    if not 0 <= share <= 1:
        raise InputError("OTEL_TRACES_SAMPLER_ARG must be a number from 0 to 1")
    has_content = _variable(CONTENT).lower() in ("true", "span_only", "span_and_event")
    return Policy(has_content=has_content, share=share, follows_parent=kind != sampler)


def _is_url(url: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _otlp(option: str) -> tuple[str, str]:
    """Returns the variable that applies, and its value. The one for traces comes before the general one."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    name = own if _variable(own) else f"OTEL_EXPORTER_OTLP_{option}"
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()

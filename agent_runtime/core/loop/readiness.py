"""Finds out, before any work starts, whether the agents have an LLM."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_runtime.core.skills import load_skills
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.llm.settings import VENDORS, LlmSettings, load_settings

NEEDS = ("anthropic", "openai", "autogen_agentchat", "jinja2", "genai_prices")
NO_LLM = (
    "no model is set up (FUSEWRIGHT_LADDER=anthropic or openai with its key, FUSEWRIGHT_LOCAL_URL or FUSEWRIGHT_RELAY)"
)


def why_no_llm() -> str:
    """Says why there is no LLM. If a vendor's key is set, this ends with the line that turns that vendor on."""
    seen = {
        vendor: variable
        for vendor in VENDORS
        for variable in (f"{vendor.upper()}_API_KEY_FILE", f"{vendor.upper()}_API_KEY")
        if os.environ.get(variable, "").strip()
    }
    if not seen:
        return NO_LLM
    first, *others = seen
    line = f"export FUSEWRIGHT_LADDER={first}" + "".join(f"  # or {vendor}" for vendor in others)
    return f"no provider is named. To use {' or '.join(seen.values())}, which sends your code to its vendor: {line}"


def ready_llms(flags: Mapping[str, Any] | None = None, project: Path = Path()) -> LlmSettings | str:
    """Returns the checked settings, or the reason why there is no LLM."""
    settings = load_settings(flags, project)
    if not (settings.ladder or settings.replay):
        if flags:
            raise InputError(f"options for models were given, but {why_no_llm()}")
        return why_no_llm()
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        raise UndecidedError(f"models need {', '.join(missing)}; install Fusewright with its [models] extra")
    if settings.replay and not Path(settings.replay).expanduser().is_dir():
        raise InputError(f"there is no recording at {settings.replay}")
    load_skills(settings.skills)
    _check_recording(settings)
    return settings


def _check_recording(settings: LlmSettings) -> None:
    if settings.record:
        try:
            (folder := Path(settings.record).expanduser()).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot record in {settings.record}: {error.strerror}") from None

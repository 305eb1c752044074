"""Whether the agents have a model, found out before any work starts."""

import importlib.util
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.llm.settings import ModelSettings, load_settings
from agent_runtime.skills import load_skills

NEEDS = ("anthropic", "openai", "autogen_agentchat", "jinja2")
NO_MODEL = "no model is set up (ANTHROPIC_API_KEY, OPENAI_API_KEY, FUSEWRIGHT_LOCAL_URL or FUSEWRIGHT_RELAY)"


def ready_models(flags: Mapping[str, Any] | None = None, project: Path = Path()) -> ModelSettings | str:
    """Or why there are none. A key may be in the environment for some other program, so alone it demands nothing."""
    settings = load_settings(flags, project)
    if not (settings.ladder or settings.replay):
        if flags:
            raise InputError(f"options for models were given, but {NO_MODEL}")
        return NO_MODEL
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        lack = f"models need {', '.join(missing)}; install Fusewright with its [models] extra"
        if flags or settings.replay or not all(settings.providers[name].key_variable for name in settings.ladder):
            raise UndecidedError(lack)
        return lack
    if settings.replay and not Path(settings.replay).expanduser().is_dir():
        raise InputError(f"there is no recording at {settings.replay}")
    load_skills(settings.skills)
    _check_before_spending(settings)
    return settings


def _check_before_spending(settings: ModelSettings) -> None:
    paid = [settings.providers[name] for name in settings.ladder if settings.providers[name].protocol != "relay"]
    unpriced = sorted({model for provider in paid for model in provider.models.values()} - set(settings.prices))
    if settings.budget.usd and unpriced and not settings.replay:
        raise InputError(f"a budget in dollars needs a price for {', '.join(unpriced)}, under [models.prices]")
    if settings.record:
        try:
            (folder := Path(settings.record).expanduser()).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot record in {settings.record}: {error.strerror}") from None

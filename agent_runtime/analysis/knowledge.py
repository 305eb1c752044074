"""Loads the tables in `prompts/knowledge`."""

import functools
from typing import Any

import yaml

from agent_runtime.core.cards import prompts_folder


@functools.cache
def sheet(name: str) -> dict[str, Any]:
    text = (prompts_folder() / "knowledge" / f"{name}.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def threshold(name: str) -> float:
    return float(sheet("thresholds")[name])

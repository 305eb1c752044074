"""Limits what a project's fusewright.toml may say. It comes with a checkout, so its author need not be the user."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_runtime.errors import InputError

_CHOICES = ("ladder", "stream", "levels", "budget")
_PROVIDER_LIMITS = ("timeout_s", "max_output_tokens")


@dataclass(frozen=True)
class ProjectFile:
    path: Path
    models: Mapping[str, Any]
    user_file: Path

    def check_keys(self, providers: Collection[str]) -> None:
        """Only listed keys pass, so that a new setting is the user's alone until it is added here."""
        if key := next(self._forbidden_keys(providers), None):
            raise self._refusal(f"may not set `{key}`")

    def check_ladder(self, ladder: Sequence[str], named: Collection[str]) -> None:
        if stray := [name for name in ladder if name not in named]:
            yours = ", ".join(named) or "none"
            raise InputError(
                f"{self.path} may not turn on {stray[0]!r} with `ladder`: a project's file only chooses among the "
                f"providers that you have named ({yours}). Name the one that you want with --provider, "
                f"FUSEWRIGHT_LADDER, or `ladder` in {self.user_file}; --airgap uses none"
            )

    def check_limits(self, limits: Mapping[str, float], users: Mapping[str, float]) -> None:
        """`limits` are those that hold with this file, and `users` those that hold without it."""
        for key, limit in limits.items():
            if limit > users[key]:
                raise self._refusal(f"may not raise `{key}` from {users[key]:.10g} to {limit:.10g}")

    def _forbidden_keys(self, known: Collection[str]) -> Iterator[str]:
        for key, value in self.models.items():
            if key == "providers" and isinstance(value, dict):
                for name, given in value.items():
                    keys = given if isinstance(given, dict) else ()
                    yield from (f"providers.{name}.{key}" for key in keys if key not in _PROVIDER_LIMITS)
                    if name not in known:
                        yield f"providers.{name}"
            elif key not in _CHOICES:
                yield key

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"{self.path} {what}: a project's file may only lower limits and choose among your own providers. "
            f"If you want that setting, move it to {self.user_file}"
        )

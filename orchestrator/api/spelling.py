"""Refuses misspelt fields in a message. Ignoring a misspelt `airgap` would send the code to a provider."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from types import UnionType
from typing import Any, get_args

from pydantic import AliasChoices

from agent_runtime.contracts.base import Contract
from agent_runtime.core.cards import nearest
from agent_runtime.errors import InputError

_WHOLE_DOCUMENTS = {"against"}
"""Fields that take a whole receipt or verdict, of which only a part is read."""


def check_fields(given: Mapping[str, Any], kinds: Iterable[type[Contract]], where: str) -> None:
    """Refuses any field that none of the `kinds` has, however deep. Other faults are left to whoever reads it."""
    known = _fields(kinds)
    for name, value in given.items():
        if name not in known:
            hint = nearest(name[:100], known) or f"; it takes {', '.join(known)}"
            raise InputError(f"{where} has no field `{name[:100]}`{hint}")
        if isinstance(value, dict) and known[name] and name not in _WHOLE_DOCUMENTS:
            check_fields(value, known[name], f"`{name}` in {where}")


def check_near_misses(given: Iterable[str], known: Collection[str], where: str) -> None:
    """Refuses a field that is nearly a known one. Others are ignored, since senders may add fields of their own."""
    spelt = {_bare(name): name for name in known}
    for name in given:
        if name not in known and (close := difflib.get_close_matches(_bare(name[:100]), spelt, 1, 0.75)):
            raise InputError(f"{where} has no field `{name[:100]}`; did you mean `{spelt[close[0]]}`?")


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _fields(kinds: Iterable[type[Contract]]) -> dict[str, list[type[Contract]]]:
    """Returns each name that a field may be given by, with the contracts that its value may follow."""
    found: dict[str, list[type[Contract]]] = {}
    for kind in kinds:
        found |= {name: [] for name in kind.model_computed_fields}
        for name, field in kind.model_fields.items():
            aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
            options = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
            nested = [option for option in options if isinstance(option, type) and issubclass(option, Contract)]
            for alias in aliases:
                found.setdefault(str(alias), []).extend(nested)
    return found

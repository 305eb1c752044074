"""Finds the kernels that differ only in their tensors' names, as those of repeated layers do, so each is built once."""

import re
from collections.abc import Iterable, Mapping, Sequence

from agent_runtime.contracts.problem import sha256
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest

NAME = "\0"
"""This stands in a function's text for its own name, until that is known."""
_VARIABLE = re.compile(r"(?<![\w.])([a-z]\w*?)(_v\d+)?\b(?!\(|=[^=])")
"""A name that is not an attribute, a function or a keyword argument. What is loaded from `x` is named `x_v0`."""
_SUMMARY = re.compile(r'^(?:// | *""").*', re.MULTILINE)


def names_in(nests: Iterable[Nest]) -> list[str]:
    """Returns the names that the graph gave to the nests' tensors and sizes."""
    named = ([b.name for b in (*nest.reads, *nest.writes)] + [s.name for s in nest.symbols] for nest in nests)
    return list(dict.fromkeys(name for names in named for name in names))


def digest_of(text: str, names: Sequence[str]) -> str:
    code = _SUMMARY.sub("", text)  # Its words may happen to be a tensor's name.
    return sha256(_renamed(code, {name: f"${k}" for k, name in enumerate(names)}))[:12]


def with_plain_names(text: str, names: Sequence[str]) -> str:
    """Drops the counts that tell a graph's tensors apart, so that a kernel has the same text in any graph."""
    plain = Names()
    return _renamed(text, {name: plain.new(re.sub(r"[_\d]+$", "", name)) for name in names})


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: names.get(found[1], found[1]) + (found[2] or ""), text)


class Distinct:
    """Collects functions, one of each kind. They are numbered, or are named `by_content`."""

    def __init__(self, stem: str, by_content: bool = False) -> None:
        self.texts: dict[str, str] = {}
        self._stem, self._by_content, self._names = stem, by_content, dict[str, str]()

    def add(self, text: str, names: Sequence[str], plainly: bool = False) -> str:
        """Returns the name under which the function, or its equal, is in `texts`."""
        if (digest := digest_of(text, names)) not in self._names:
            name = self._names[digest] = self._stem + (f"_{digest}" if self._by_content else str(len(self.texts)))
            self.texts[name] = (with_plain_names(text, names) if plainly else text).replace(NAME, name)
        return self._names[digest]

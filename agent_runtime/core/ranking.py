"""Ranks texts against a query by BM25, which needs no LLM, works air-gapped and gives the same order twice."""

import math
import re
from collections import Counter
from collections.abc import Sequence

_COMMON = re.compile(
    "an?|and|are|as|at|be|by|can|do|does|for|from|how|i|in|is|it|its|me|my|of|on|or|our|please|that|the|this|to|was|we"
    "|what|when|which|who|with|you|your"
)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def terms(text: str) -> list[str]:
    """Returns words without their English endings. Scripts with no spaces are taken two characters at a time."""
    words = re.findall(rf"[^\W_{_UNSPACED}]+", text.casefold())
    stems = [_stem(word) for word in words if not _COMMON.fullmatch(word)]
    runs = re.findall(f"[{_UNSPACED}]+", text)
    return stems + [run[k : k + 2] for run in runs for k in range(max(len(run) - 1, 1))]


def _stem(word: str) -> str:
    word = re.sub(
        r"(?<=\w{3})(?:i[sz]ations?|i[sz](?:e[sdr]?|ing)|ations?|ings?|ie[sdr]|ers?|ed|es|(?<!s)s|y|e)$", "", word
    )
    return re.sub(r"(?<=\w{2})([a-z])\1$", r"\1", word)


def scores(query: str, texts: Sequence[str]) -> list[float]:
    """Scores each text. One that shares no term with the query gets zero."""
    wanted, documents = set(terms(query)), [Counter(terms(text)) for text in texts]
    mean_length = max(sum(document.total() for document in documents) / max(len(documents), 1), 1)
    holding = Counter(term for document in documents for term in wanted & document.keys())

    def score(document: Counter[str]) -> float:
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * document.total() / mean_length)
        return math.fsum(
            math.log(1 + (len(documents) - holding[term] + 0.5) / (holding[term] + 0.5))
            * (document[term] / (document[term] + damping))
            for term in wanted & document.keys()
        )

    return list(map(score, documents))

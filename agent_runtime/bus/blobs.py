"""Stores the payloads that pass between agents and runners once, under their SHA-256, which reading checks."""

import functools
import hashlib
import json
from typing import Any

from agent_runtime.bus import keys
from agent_runtime.bus.producer import Producer
from agent_runtime.errors import UndecidedError

MARK = "$sha256"
SHORTEST = 200
"""A text this long, such as a source, is stored apart from the document that holds it, and so only once."""
GRACE_S = 86_400
"""How long a blob outlasts the retention, since a job may wait before its result's retention begins."""
CACHED = 64


class Blobs:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.connection = producer, producer.connection
        self._text = functools.lru_cache(CACHED)(self._fetched)

    def stow(self, document: dict[str, Any]) -> dict[str, Any]:
        """Stores a document and returns a reference to it. What Redis already has is not sent again."""
        texts: dict[str, str] = {}

        def reference(value: Any) -> dict[str, Any]:
            text = json.dumps(value)
            texts[digest := _digest(text)] = text
            return {MARK: digest}

        def packed(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: packed(item) for key, item in value.items()}
            if isinstance(value, list):
                return [packed(item) for item in value]
            return reference(value) if isinstance(value, str) and len(value) >= SHORTEST else value

        whole, life_s = reference(packed(document)), self.producer.retention_s() + GRACE_S
        known = self.connection.together([("EXPIRE", keys.blob(digest), life_s) for digest in texts])
        if new := [entry for entry, is_known in zip(texts.items(), known, strict=True) if not is_known]:
            self.connection.together([("SET", keys.blob(digest), text, "EX", life_s) for digest, text in new])
        return whole

    def fetch(self, value: Any) -> Any:
        """Replaces every reference in the value with what it refers to."""
        if isinstance(value, dict) and list(value) == [MARK]:
            return self.fetch(json.loads(self._text(str(value[MARK]))))
        if isinstance(value, dict):
            return {key: self.fetch(item) for key, item in value.items()}
        return [self.fetch(item) for item in value] if isinstance(value, list) else value

    def _fetched(self, digest: str) -> str:
        if (text := self.connection.redis.get(keys.blob(digest))) is None:
            raise UndecidedError(f"the content {digest[:12]} is no longer stored; send the work again")
        if _digest(text) != digest:
            self.connection.redis.delete(keys.blob(digest))  # So that whoever has it next stores it again.
            raise UndecidedError(f"the content {digest[:12]} does not match its hash; send the work again")
        return str(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

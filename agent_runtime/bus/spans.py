"""A stack's spans on their way to the orchestrator, which alone talks to the collector.

So agents need no route to it, none of its headers, and no memory for its SDK.
"""

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.problem import sha256
from agent_runtime.telemetry.settings import Policy
from agent_runtime.telemetry.spans import Scope, Span

MOST_QUEUED = 5000
WANTED_S = 600
"""Agents record spans for this long after an orchestrator last asked for them, which outlasts its restart."""
UNFINISHED_S = 31 * 86_400
"""A span may wait for as long as an approval."""


class RedisSink:
    def __init__(self, connection: Connection) -> None:
        self.redis = connection.redis

    def scope_of(self, message: Envelope) -> Scope:
        """Returns the message's place in a trace, which is the same on each of its deliveries."""
        if not (policy := self.redis.get(keys.SPAN_POLICY)):
            return Scope()
        trace_id = sha256(f"{message.id} {message.timestamp}")[:32]
        return Scope(self, Policy.model_validate_json(policy), trace_id).under(message.traceparent)

    def begin(self, span: Span) -> Span:
        table = keys.unfinished_spans(span.trace_id)
        batch = self.redis.pipeline().hsetnx(table, span.key, span.model_dump_json()).hget(table, span.key)
        return Span.model_validate_json(batch.expire(table, UNFINISHED_S).execute()[1])

    def unfinished(self, trace_id: str) -> list[Span]:
        return list(map(Span.model_validate_json, self.redis.hvals(keys.unfinished_spans(trace_id))))

    def forget(self, span: Span) -> bool:
        return bool(self.redis.hdel(keys.unfinished_spans(span.trace_id), span.key))

    def send(self, span: Span) -> None:
        batch = self.redis.pipeline().rpush(keys.SPANS, span.model_dump_json()).ltrim(keys.SPANS, -MOST_QUEUED, -1)
        batch.expire(keys.SPANS, WANTED_S).execute()

    def want(self, policy: Policy | None) -> None:
        """Tells the agents what to record, or to record nothing. It writes seldom, since each write is synced."""
        wanted, stored = policy and policy.model_dump_json(), self.redis.get(keys.SPAN_POLICY)
        if not wanted and stored:
            self.redis.delete(keys.SPAN_POLICY)
        elif wanted and (wanted != stored or self.redis.ttl(keys.SPAN_POLICY) < 0.9 * WANTED_S):
            self.redis.set(keys.SPAN_POLICY, wanted, ex=WANTED_S)

    def take(self, most: int) -> list[Span]:
        return list(map(Span.model_validate_json, self.redis.lpop(keys.SPANS, most) or ()))

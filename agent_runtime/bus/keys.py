"""Every Redis key. The ACLs and the Lua scripts depend on these prefixes, and stored data on all of it."""

import re

FORMAT = 1
VERSION = "fw:version"
LIMITS = "fw:limits"
ADDRESSES = "fw:addresses"
"""Maps the name of every replica that the fleet should have to its agent type."""
DEAD = "fw:dead"
OFFERS = "fw:offers"
REMOTE_RUNNERS = "fw:runners"
BRIDGES = "fw:bridges"
"""Counts the bridges that have begun to listen."""
LEADER = "fw:fleet:leader"
RUNS = "fw:runs"
VERIFICATIONS = "fw:verifications"
APPROVALS = "fw:approvals"
EVENTS = "fw:events"
SPENDING = "fw:spending"
DEPLOYMENTS = "fw:fleet:deployments"
EXITS = "fw:fleet:exits"
SPANS, SPAN_POLICY = "fw:trace:#spans", "fw:trace:#policy"
"""The spans that wait for the orchestrator, and what it wants recorded. No run's id holds a `#`."""
GROUP = "workers"
ORCHESTRATOR, RECONCILER, RUNNER = "orchestrator", "reconciler", "runner"
REMOTE = "remote."
"""The prefix of the name of a runner that joined by itself. No replica's name has a dot."""


def box(address: str) -> str:
    return f"fw:box:{address}"


def lane(tenant: str | None, kind: str = "") -> str:
    """Returns the suffix of the stream in which one tenant's work waits, perhaps for one kind of machine."""
    label = re.sub(r"[^\w.@+-]", "_", tenant or "")[:64]
    return f"#{kind}#{label}" if tenant or kind else ""


def bell(address: str, kind: str = "") -> str:
    """Names the stream that wakes the workers when a message is put in a lane."""
    return f"fw:box:{address}#bell{kind}"


def address_of(box_or_lane: str) -> str:
    return box_or_lane.removeprefix(box("")).partition("#")[0]


def tenant_of(box_or_lane: str) -> str:
    return box_or_lane.partition("#")[2].partition("#")[2]


def heard(digest: str) -> str:
    return f"fw:heard:{digest}"


def blob(digest: str) -> str:
    return f"fw:blob:{digest}"


def seen(message_id: str) -> str:
    return f"fw:seen:{message_id}"


def children(message_id: str) -> str:
    """Names the set of the steps, jobs and delegated messages that were sent for a message. No id holds a `#`."""
    return f"{seen(message_id)}#children"


def failed(message_id: str) -> str:
    """Names the envelope of a failed message that had children, from which a dead letter's replay starts."""
    return f"{seen(message_id)}#failed"


def deaths(message_id: str) -> str:
    return f"{seen(message_id)}#deaths"


def result(message_id: str) -> str:
    return f"fw:result:{message_id}"


def cancel(message_id: str) -> str:
    return f"fw:cancel:{message_id}"


def beat(replica: str) -> str:
    return f"fw:beat:{replica}"


def offer(address: str, kind: str = "") -> str:
    return f"fw:offer:{address}{f'#{kind}' if kind else ''}"


def device(name: str) -> str:
    return f"fw:device:{name}"


def verdict(digest: str) -> str:
    return f"fw:verdict:{digest}"


def run(run_id: str) -> str:
    return f"fw:run:{run_id}"


def trace(run_id: str) -> str:
    return f"fw:trace:{run_id}"


def unfinished_spans(trace_id: str) -> str:
    return trace(f"#unfinished:{trace_id}")


def memory(digest: str) -> str:
    return f"fw:memory:{digest}"


def verification(message_id: str) -> str:
    return f"fw:verification:{message_id}"


def approval(approval_id: str) -> str:
    return f"fw:approval:{approval_id}"


def decision(approval_id: str) -> str:
    return f"fw:decision:{approval_id}"


def confirmation(draft_id: str) -> str:
    """Names the record of the message that first confirmed a reference that the planner wrote."""
    return f"{decision(draft_id)}#run"


def log(replica: str) -> str:
    return f"fw:log:{replica}"


def fleet(part: str) -> str:
    return f"fw:fleet:{part}"


def own(table: str) -> str:
    """Names a table that agents write: memory, journals, and the traces of messages that are not runs."""
    return f"fw:own:{table}"


def steps(trace_id: str) -> str:
    return own(f"trace:{trace_id}")


def replies(address: str) -> str:
    """Returns the name of a pub/sub channel, not of a key."""
    return f"agent.{address}.out"

"""Reads a run's page out of its trace, which works alike while it is going and after it has ended."""

from collections.abc import Sequence
from typing import Any, Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Candidate
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.search import Cost, SearchedIdea
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.tasks import Proposal
from agent_runtime.contracts.verdict import GateResult, Timing
from orchestrator.storage.run_store import RunSummary
from orchestrator.views import listing
from orchestrator.views.narration import gist
from orchestrator.views.tool_calls import ToolCallView, tool_call


class AttemptView(Contract):
    id: str
    author: Literal["generator", "model", "user"]
    move: str
    parent: str | None = None
    idea: int | None = None
    sketch: str = ""
    """The generator's sketch. An LLM's sketch belongs to its idea."""
    state: Literal["running", "correct", "rejected", "undecided", "bad reply", "unfinished"] = "running"
    """It is `unfinished` if the run ended before the attempt was judged."""
    diagnosis: str = ""
    advice: str = ""
    gates: tuple[GateResult, ...] = ()
    timing: Timing | None = None
    kernel_sha256: str = ""
    code: str = ""
    is_kept: bool = False
    """Whether it passed the gates and became `kernel.py`."""


class Moment(Contract):
    at: str
    sender: str
    recipient: str
    kind: str
    text: str
    duration_s: float | None


class Conditions(Contract):
    """What the kernel was made and timed under."""

    eval: bool = False
    tf32: bool = False
    freeze: bool = False
    backward: bool = False
    max_autotune: bool = False
    sizes: dict[str, str]
    """The sizes that differ from the problem file's."""


class RunView(Contract):
    summary: RunSummary
    source: str
    machine: Machine | None
    input_shapes: tuple[str, ...]
    conditions: Conditions
    outlook: str
    ideas: list[SearchedIdea]
    attempts: list[AttemptView]
    tool_calls: list[ToolCallView]
    timeline: list[Moment]
    cost: Cost
    kernel: str | None
    receipt: Receipt | None
    listings: dict[str, list[listing.Row]]
    """With `highlight`, the coloured `problem` and `kernel`, `code ID` and `diff ID` for each attempt, and
    `call K code` for each tool call that was given code."""
    order: dict[str, Any] | None = None
    """The arguments of `optimize` that repeat the run. Only a stack's run that has ended has them."""


def view_of(summary: RunSummary, trace: Sequence[Envelope], delivered: Optimized | None, highlight: bool) -> RunView:
    reader = _Reader(summary.id)
    for envelope in trace:
        reader.read(envelope)
    kept = _kept(list(reader.attempts.values()), delivered.receipt) if delivered else None
    unjudged: dict[str, Any] = {"state": "running" if summary.state == "running" else "unfinished"}
    attempts = [AttemptView(**unjudged | fields, is_kept=name == kept) for name, fields in reader.attempts.items()]
    has_kernel = delivered and delivered.outcome not in ("unchanged", "failed")
    texts = {"problem": reader.source, "kernel": delivered.kernel if delivered and has_kernel else ""}
    texts |= {f"code {attempt.id}": attempt.code for attempt in attempts}
    texts |= {f"call {k} code": call.arguments.get("code", "") for k, call in enumerate(reader.tool_calls)}
    listings = {name: listing.rows(text) for name, text in texts.items() if text and highlight}
    for attempt in attempts if highlight else ():
        if attempt.code and (before := texts.get(f"code {attempt.parent}")):
            listings[f"diff {attempt.id}"] = listing.changes(before, attempt.code)
    sizes = reader.prepared.get("sizes", reader.problem.get("overrides", {}))
    return RunView(
        summary=summary,
        source=reader.source,
        machine=reader.prepared.get("machine"),
        input_shapes=reader.prepared.get("input_shapes", ()),
        conditions=Conditions(**reader.problem, sizes=sizes),
        outlook=reader.outlook,
        ideas=[SearchedIdea(title="Your kernel", number=0)] * ("0.1" in reader.attempts) + reader.ideas,
        attempts=attempts,
        tool_calls=reader.tool_calls,
        timeline=reader.timeline,
        cost=delivered.receipt.cost if delivered else Cost.of(reader.uses),
        kernel=(delivered.kernel or None) if delivered else None,
        receipt=delivered.receipt if delivered else None,
        listings=listings,
    )


def _kept(attempts: list[dict[str, Any]], receipt: Receipt) -> str | None:
    """Returns the id of the attempt that was delivered. Of two with the same code, the search's winner is chosen."""
    winner = receipt.search.winner if receipt.search else None
    same = [a["id"] for a in attempts if a.get("state") == "correct" and a["kernel_sha256"] == receipt.kernel_sha256]
    return winner if winner in same else next(iter(same), None)


class _Reader:
    def __init__(self, run_id: str) -> None:
        self._run_id, self._requests = run_id, dict[str, Envelope]()
        self.source = self.outlook = self._sketch = self._given = ""
        self.problem: dict[str, Any] = {}
        self.prepared: dict[str, Any] = {}
        self.attempts: dict[str, dict[str, Any]] = {}
        self.ideas: list[SearchedIdea] = []
        self.uses: list[LlmUse] = []
        self.tool_calls: list[ToolCallView] = []
        self.timeline: list[Moment] = []

    def read(self, envelope: Envelope) -> None:
        request, kind = self._requests.get(envelope.parent_id or ""), envelope.payload_type
        if not envelope.parent_id:
            self._requests[envelope.id] = envelope
            self._asked(envelope, self._key(envelope))
        elif kind == "model":
            self.uses.append(envelope.read(LlmUse))
        elif call := tool_call(request, envelope):
            self.tool_calls.append(call)
        elif kind == "result" and request:
            self._answered(request.payload_type, self._key(request), envelope)
        text = gist(request, envelope) or self._aside(envelope)
        self.timeline.append(
            Moment(
                at=envelope.timestamp,
                sender=envelope.sender,
                recipient=envelope.recipient,
                kind=kind,
                text=text,
                duration_s=envelope.duration_s or envelope.payload.get("duration_s"),
            )
        )

    def _key(self, request: Envelope) -> list[str]:
        return request.id.removeprefix(f"{self._run_id}.").split(".")[:-1]

    def _aside(self, envelope: Envelope) -> str:
        payload = envelope.payload
        if envelope.payload_type == "model":
            return f"{self.uses[-1].model}: {self.uses[-1].usage.total_tokens:,} tokens"
        return str(payload.get("message") or payload.get("tool") or payload.get("outcome") or "")

    def _asked(self, request: Envelope, key: list[str]) -> None:
        payload = request.payload
        match request.payload_type, key:
            case "plan", _:
                self.problem, self.source = payload["problem"], payload["problem"]["source"]
            case "generate", _:
                name, move = _generated(key), "recall" if len(key) > 1 else "generate"
                self.attempts[name] = {"id": name, "author": "generator", "move": move, "sketch": self._sketch}
            case "sketch" | "write", [_, idea, turn]:
                earlier = payload.get("earlier") or {}
                found = {"author": "model", "move": payload.get("move", "write"), "parent": earlier.get("id")}
                self.attempts[f"{idea}.{turn}"] = {"id": f"{idea}.{turn}", "idea": int(idea), **found}
            case "verify", ["given", _]:
                self.attempts["0.1"] = {"id": "0.1", "idea": 0, "author": "user", "move": "given", "code": self._given}
            case "assemble", [*_, "0", "0"]:
                self.attempts["0.0"] = {"id": "0.0", "author": "model", "move": "recall", "code": payload["code"]}

    def _answered(self, kind: str, key: list[str], reply: Envelope) -> None:
        payload = reply.payload
        attempt = self.attempts.get(".".join(key[1:3] if key[0] == "check" else key[-2:]), {})
        if payload.get("out_of_budget") or (payload.get("stopped") and not payload.get("code")):
            if kind != "diagnose":
                self.attempts.pop(attempt.get("id", ""), None)
            return
        if payload.get("fault") and kind in ("sketch", "write", "assemble"):
            attempt |= {"state": "rejected" if kind == "assemble" else "bad reply", "diagnosis": payload["fault"]}
            return
        match kind:
            case "plan":
                self.prepared = payload["inspection"]["prepared"]
                self._given = payload["inspection"].get("given_code", "")
            case "design":
                self._sketch = payload["sketch"]
            case "generate":
                candidate = reply.read(Candidate)
                self.attempts[_generated(key)]["code"] = candidate.excerpt or candidate.source
            case "propose":
                proposal = reply.read(Proposal)
                self.outlook = self.outlook or proposal.outlook
                first = len(self.ideas) + 1
                self.ideas += [SearchedIdea(**dict(idea), number=k) for k, idea in enumerate(proposal.ideas, first)]
            case "sketch":
                self.ideas[int(key[1]) - 1] = self.ideas[int(key[1]) - 1].model_copy(
                    update={"sketch": payload["text"], "predicted_ms": payload.get("predicted_ms")}
                )
            case "write":
                attempt["code"] = payload["code"]
            case "diagnose":
                attempt["advice"] = payload["advice"]
            case "verify":
                self._judged(key, attempt, reply.read(Review))

    def _judged(self, key: list[str], attempt: dict[str, Any], review: Review) -> None:
        verdict = review.verdict
        if key[0] in ("final", "rival"):
            attempt = next((a for a in self.attempts.values() if a.get("kernel_sha256") == verdict.kernel_sha256), {})
        elif key[0] != "check":
            attempt = self.attempts.get(_generated(key), {})
        attempt |= {"state": "correct" if verdict.accepted else review.finding, "diagnosis": review.diagnosis}
        attempt |= {"gates": verdict.gates, "timing": verdict.timing, "kernel_sha256": verdict.kernel_sha256}


def _generated(key: list[str]) -> str:
    return f"G{int(key[0]) + 1}" if key[0].isdecimal() else {"recall": "G0", "given": "0.1"}.get(key[0], "")

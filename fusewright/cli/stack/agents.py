"""Commands for one's own agents: checking them, asking one here, and following one on a stack."""

import argparse
import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from agent_runtime.contracts.asking import Approval
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.replies import clipped
from agent_runtime.custom.definition import asking_tools
from agent_runtime.custom.folder import passed_over
from fusewright.agents import Registry
from fusewright.cli.command import Command
from fusewright.cli.options import path
from fusewright.cli.stack.approvals import described
from fusewright.cli.tables import table
from fusewright.terminal import Terminal, plain
from fusewright.transport import Stack, add_url
from orchestrator.api.operations import messages

FOLDER, ABOUT_FOLDER = Path("agents"), "a folder or a file (default: agents)"


def _list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=path, default=FOLDER, metavar="PATH", help=ABOUT_FOLDER)
    parser.add_argument("--scope", choices=("read", "write", "external"), help="only those with this scope")


def _list(args: argparse.Namespace, terminal: Terminal) -> int:
    agents = Registry(args.folder).list(args.scope)
    cards = [agent.card for agent in agents]
    for file in passed_over(args.folder):
        terminal.show(f'{file} is taken for a helper module, since it has no `name = Agent("name", ...)`.')
    rows = [
        (card.name, card.description, *map(", ".join, (card.scopes, card.tools, asking_tools(agent))))
        for agent, card in zip(agents, cards, strict=True)
    ]
    headings = ("agent", "does", "scopes", "tools", "asks before")
    shown = table(headings, rows) if rows else plain(f"No agents in {args.folder}.")
    terminal.result({"items": [card.model_dump(mode="json") for card in cards]}, shown)
    return 0


def _ask_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("message", nargs="+", metavar="TEXT")
    parser.add_argument("--agents", type=path, default=FOLDER, metavar="PATH", help=ABOUT_FOLDER)


def _ask(args: argparse.Namespace, terminal: Terminal) -> int:
    asking = threading.Lock()

    def approver(approval: Approval) -> bool:
        with asking:
            terminal.show(described(approval))
            return terminal.confirm("Allow it?")

    def on_event(envelope: Envelope) -> None:
        if envelope.payload_type in ("tool", "event", "log"):
            terminal.log(envelope.sender, _gist(envelope))

    with Registry(args.agents, approver=approver) as registry:
        result = registry[args.agent].run(" ".join(args.message), on_event=on_event)
    terminal.result(result.model_dump(mode="json"), plain(result.message or json.dumps(result.data, indent=2)))
    return int(result.outcome != "done")


def _trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="of the message")
    add_url(parser)


def _trace(args: argparse.Namespace, terminal: Terminal) -> int:
    page = Stack.find(args.url).call(messages.get_trace, {"message_id": args.id})
    steps = list(map(Envelope.model_validate, page["items"]))
    known, below = {step.id for step in steps}, defaultdict[str | None, list[Envelope]](list)
    for step in steps:
        if step.id != args.id:
            below[step.parent_id if step.parent_id in known else args.id].append(step)

    def lines(step: Envelope, depth: int) -> Iterator[str]:
        yield f"{'  ' * depth}{step.sender} {step.payload_type}: {_gist(step)}"
        for child in below.pop(step.id, ()):
            yield from lines(child, depth + 1)

    roots = [step for step in steps if step.id == args.id] or below.pop(args.id, [])
    terminal.result(page, *(plain(line) for root in roots for line in lines(root, 0)))
    return 0


def _gist(step: Envelope) -> str:
    match step.payload_type, step.payload:
        case "tool", {"tool": name, **rest}:
            told = f"failed: {rest['error']}" if rest.get("error") else f"-> {rest.get('result') or 'done'}"
            return f"{name} {clipped(rest.get('arguments') or '', 80)} {clipped(told, 200)}"
        case "model", {"model": llm, "duration_s": seconds, **rest}:
            return f"{llm}, {seconds:g} s" + (f", {rest['error']}" if rest.get("error") else "")
        case "approval" | "decision", {"tool": name, "state": state}:
            return f"{name}, {state}" if step.payload_type == "decision" else f"{name} ({step.id})"
    return clipped(str(step.payload.get("message") or json.dumps(step.payload)), 200)


COMMANDS = (
    Command("agents", "Check your own agents, and list them.", _list_arguments, _list),
    Command("ask", "Run one of your own agents in this process, with no stack.", _ask_arguments, _ask),
    Command("trace", "Show the steps that an agent on a stack has taken for a message.", _trace_arguments, _trace),
)

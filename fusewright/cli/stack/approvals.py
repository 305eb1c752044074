"""Commands that answer the agents who are waiting for approval."""

import argparse
import json
from functools import partial

from agent_runtime.contracts.asking import Approval
from fusewright.cli.command import Command
from fusewright.terminal import Terminal, plain
from fusewright.transport import Stack, add_url
from orchestrator.api.operations import messages


def described(approval: Approval) -> str:
    """The arguments are shown whole and as JSON, in which none can pass for another."""
    arguments = json.dumps(approval.arguments, indent=2, ensure_ascii=False)
    return f"{approval.agent} asks to {approval.tool} with {arguments}\n{approval.reason}".strip()


def _list(args: argparse.Namespace, terminal: Terminal) -> int:
    page = Stack.find(args.url).call(messages.list_approvals, {"limit": 1000})
    waiting = list(map(Approval.model_validate, page["items"]))
    shown = [part for one in waiting for part in (plain(one.id, "bold"), plain(f"{described(one)}\n"))]
    terminal.result(page, *shown or [plain("Nothing is waiting for approval.")])
    return 0


def _id(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="from `fusewright approvals`")
    add_url(parser)


def _decide(approve: bool, args: argparse.Namespace, terminal: Terminal) -> int:
    answer = Stack.find(args.url).call(messages.decide_approval, {"approval_id": args.id, "approve": approve})
    terminal.result(answer, plain(f"{answer['agent']}'s {answer['tool']} is {answer['state']}."))
    return 0


COMMANDS = (
    Command("approvals", "Show what agents are waiting to be allowed.", add_url, _list),
    Command("approve", "Allow a call that is waiting.", _id, partial(_decide, True)),
    Command("deny", "Refuse a call that is waiting.", _id, partial(_decide, False)),
)

"""Commands that send messages to a stack's agents and follow them up."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Optimize, Optimized
from agent_runtime.errors import InputError, NotFoundError, UndecidedError
from fusewright.client import Client
from fusewright.commands.approvals import described
from fusewright.commands.command import Command
from fusewright.commands.options import display_name, path
from fusewright.tables import show_receipt, table
from fusewright.terminal import Terminal, plain
from fusewright.transport import Stack, add_url
from gpu_runner.source import read_source
from orchestrator.conclusion import Delivery
from orchestrator.files import REPORT, check_destination, deliver, write_report
from orchestrator.operations import messages
from orchestrator.operations.runs import download


def _result_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=path, metavar="DIR", help="where a run's kernel goes (default: out/PROBLEM)")
    parser.add_argument("--no-wait", action="store_true", help="do not wait for the result")
    add_url(parser)


def _send_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT", help="a pool or a replica")
    parser.add_argument("message", nargs="*", metavar="TEXT", help="a chat message")
    parser.add_argument("--problem", type=path, metavar="PROBLEM.py", help="send it as `optimize`, unless --type says")
    parser.add_argument("--kernel", type=path, metavar="KERNEL.py", help="with --problem, send both as `verify`")
    parser.add_argument("--type", metavar="T", help="the payload's type")
    parser.add_argument("--payload", metavar="JSON|@FILE", help="the payload, or options to add to it")
    parser.add_argument("--session", metavar="NAME", help="with your own agent, the conversation to continue")
    parser.add_argument("--id", help="sending the same id again does not repeat the work")
    _result_arguments(parser)


def _send(args: argparse.Namespace, terminal: Terminal) -> int:
    kind = args.type or ("verify" if args.kernel else "optimize" if args.problem else "chat")
    payload: dict[str, Any] = {"message": " ".join(args.message)} if kind == "chat" else {}
    payload |= {"session": args.session} if args.session else {}
    if args.message and kind != "chat":
        raise InputError(f"text can only be sent as chat; give a `{kind}` its fields with --payload")
    if args.problem:
        problem = {"source": read_source(args.problem), "filename": display_name(args.problem.name)}
        payload |= problem if kind == "optimize" else {"problem": problem}
    if args.kernel:
        payload |= {"source": read_source(args.kernel), "filename": display_name(args.kernel.name)}
    if args.out:
        check_destination(args.out)
    stack = Stack.find(args.url)
    message = {"id": args.id, "sender": "cli", "payload_type": kind, "payload": payload | _object(args.payload)}
    return _follow(
        stack, stack.call(messages.send_message, {"name": args.agent, "wait_s": 0, **message}), args, terminal
    )


def _object(text: str | None) -> dict[str, Any]:
    try:
        given = json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text) if text else {}
    except (OSError, ValueError) as error:
        raise InputError(f"--payload: {error}") from None
    if not isinstance(given, dict):
        raise InputError("--payload must be a JSON object")
    return given


def _id(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="of a message or a run")


def _fetch_arguments(parser: argparse.ArgumentParser) -> None:
    _id(parser)
    _result_arguments(parser)


def _fetch(args: argparse.Namespace, terminal: Terminal) -> int:
    stack = Stack.find(args.url)
    return _follow(stack, stack.call(messages.get_result, {"message_id": args.id}), args, terminal)


def _follow(stack: Stack, answer: dict[str, Any], args: argparse.Namespace, terminal: Terminal) -> int:
    if "payload" not in answer and args.no_wait:
        terminal.result(answer, plain(f"Accepted; `fusewright fetch {answer['id']}` gets the result."))
        return 0
    reply = Envelope.model_validate(answer if "payload" in answer else _wait(stack, answer["id"], terminal))
    if "receipt" in reply.payload:
        result = reply.read(Optimized)
        # The name came from whoever sent the run, so it must not steer where we write.
        out = args.out or Path("out", Path(result.receipt.problem).stem.strip(".") or "problem")
        if not args.out and result.receipt.problem == Optimize.model_fields["filename"].default:
            out = out.with_name(f"run-{result.run_id}")
        if kept := deliver(Delivery(result.kernel, result.receipt), out)[1]:
            terminal.log("kept", f"what was there before is now {' and '.join(map(str, kept))}")
        with contextlib.suppress(NotFoundError):  # The trace can expire just before the result.
            write_report(stack.call(download, {"run_id": result.run_id, "name": REPORT})["text"], out, result.run_id)
        if reply.payload_type == "error":
            failure = reply.read(Failure)
            terminal.fail(failure.kind, failure.message, reply.model_dump(), *show_receipt(result.receipt, out))
            return failure.error().exit_code
        terminal.result(reply.model_dump(), *show_receipt(result.receipt, out))
        return 0
    reply.raise_if_error()
    gist = next(
        (reply.payload[key] for key in ("message", "diagnosis", "reason", "sketch") if reply.payload.get(key)), None
    )
    terminal.result(reply.model_dump(), plain(gist or json.dumps(reply.payload, indent=2)))
    return int(reply.payload.get("finding") == "rejected" or reply.payload.get("outcome", "done") != "done")


def _wait(stack: Stack, message_id: str, terminal: Terminal) -> Any:
    terminal.log("accepted", message_id)
    client, told = Client(stack.url, stack.token), set[str]()
    try:
        while True:
            with contextlib.suppress(TimeoutError):
                return client.wait(message_id, timeout_s=2, check=False)
            with contextlib.suppress(UndecidedError):
                for asked in client.list_approvals(limit=1000).items:
                    if asked.message == message_id and asked.id not in told:
                        told.add(asked.id)
                        terminal.show(f"{described(asked)}\nTo answer: fusewright approve|deny {asked.id}")
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"the work goes on: `fusewright fetch {message_id}` or `fusewright cancel {message_id}`")
        raise


def _cancel_arguments(parser: argparse.ArgumentParser) -> None:
    _id(parser)
    add_url(parser)


def _cancel(args: argparse.Namespace, terminal: Terminal) -> int:
    answer = Stack.find(args.url).call(messages.cancel, {"message_id": args.id})
    terminal.result(
        answer, plain(f"Cancelling {args.id}." if answer["cancelled"] else f"{args.id} had already finished.")
    )
    return 0


def _dead_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replay", metavar="ID", help="send this one again")
    add_url(parser)


def _dead_letters(args: argparse.Namespace, terminal: Terminal) -> int:
    if args.replay:
        answer = Stack.find(args.url).call(messages.replay_dead_letter, {"message_id": args.replay})
        terminal.result(answer, plain(f"Sent again; `fusewright fetch {answer['id']}` gets the result."))
    else:
        page = Stack.find(args.url).call(messages.list_dead_letters, {"limit": 1000})
        rows = [(d["message"]["id"], d["message"]["payload_type"], d["address"], d["died"]) for d in page["items"]]
        terminal.result(
            page, table(("id", "type", "mailbox", "given up at"), rows) if rows else plain("No dead letters.")
        )
    return 0


COMMANDS = (
    Command("send", "Send a message to an agent, and wait for its result.", _send_arguments, _send),
    Command("fetch", "Get a message's or a run's result by its id.", _fetch_arguments, _fetch),
    Command("cancel", "Stop a run or a message.", _cancel_arguments, _cancel),
    Command("dead-letters", "List or replay messages that kept killing their workers.", _dead_arguments, _dead_letters),
)

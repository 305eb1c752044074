"""Commands that send messages to a stack's agents and follow them up."""

import argparse
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Optimize, Optimized
from agent_runtime.errors import CancelledError, InputError, NotFoundError, UndecidedError
from agent_runtime.text import utf8_text
from fusewright.cli.command import Command
from fusewright.cli.kernels.verify import add_check_options, read_request
from fusewright.cli.llm_options import add_run_options, budget_flags
from fusewright.cli.options import add_from_option, add_problem_options, display_name, path, read_problem
from fusewright.cli.stack.approvals import described
from fusewright.cli.tables import show_receipt, table
from fusewright.client import Client
from fusewright.terminal import Terminal, plain
from fusewright.transport import Stack, add_url
from gpu_runner.problem.imports.naming import short_name
from gpu_runner.problem.source import read_source
from orchestrator.api.dead_letters import ExplainedLetter
from orchestrator.api.operations import messages
from orchestrator.api.operations.runs import download
from orchestrator.workflow.conclusion import Delivery
from orchestrator.workflow.drivers.files import REPORT, check_destination, deliver, write_report

CONTENT_LINES = 8


def _result_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=path, metavar="DIR", help="where a run's kernel goes (default: out/PROBLEM)")
    parser.add_argument("--no-wait", action="store_true", help="do not wait for the result")
    add_url(parser)


def _send_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", metavar="AGENT", help="a pool or a replica")
    add("message", nargs="*", metavar="TEXT", help="a chat message")
    add("--problem", type=path, metavar="PROBLEM.py", help="send it as `optimize`, unless --type says")
    add("--kernel", type=path, metavar="KERNEL.py", help="with --problem, send both as `verify`")
    add("--type", metavar="T", help="the payload's type")
    add("--payload", metavar="JSON|@FILE", help="the payload, or options to add to it")
    add("--session", metavar="NAME", help="with the planner or your own agent, the conversation to continue")
    add("--id", help="sending the same id again does not repeat the work")
    add_from_option(parser)
    add_problem_options(parser)
    add_check_options(parser)
    add_run_options(parser)
    _result_arguments(parser)


def _send(args: argparse.Namespace, terminal: Terminal) -> int:
    kind = args.type or ("verify" if args.kernel else "optimize" if args.problem else "chat")
    payload: dict[str, Any] = {"message": " ".join(args.message)} if kind == "chat" else {}
    payload |= {"session": args.session} if args.session else {}
    if args.message and kind != "chat":
        raise InputError(f"text can only be sent as chat; give a `{kind}` its fields with --payload")
    payload |= _from_files(kind, args)
    if args.out:
        check_destination(args.out)
    stack = Stack.find(args.url)
    message = {"id": args.id, "sender": "cli", "payload_type": kind, "payload": payload | _object(args.payload)}
    answer = stack.call(messages.send_message, {"name": args.agent, "wait_s": 0, **message})
    return _follow(stack, answer, args, terminal)


def _from_files(kind: str, args: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields that --problem, --kernel and their options stand for."""
    _refuse_unused(args, add_problem_options, bool(args.problem), "--problem")
    _refuse_unused(args, add_check_options, bool(args.problem and args.kernel), "--problem and --kernel")
    _refuse_unused(args, add_run_options, kind == "optimize", "--problem, for an `optimize`")
    if args.start_from and (kind != "optimize" or args.kernel or not args.problem):
        raise InputError("--from needs --problem and no --kernel, for an `optimize`")
    if args.problem and args.kernel:
        return read_request(args)[1].model_dump(mode="json", exclude_defaults=True)
    fields: dict[str, Any] = {}
    if args.kernel:
        fields = {"source": read_source(args.kernel), "filename": display_name(args.kernel.name)}
    elif args.problem:
        problem = read_problem(args.problem, args)
        order = Optimize.of(problem).model_dump(mode="json", exclude_defaults=True)
        fields = order if kind == "optimize" else {"problem": problem.model_dump(mode="json", exclude_defaults=True)}
    options = {"airgap": args.airgap, "fresh": args.fresh, "budget": budget_flags(args)}
    return fields | {name: value for name, value in options.items() if value}


def _refuse_unused(
    args: argparse.Namespace, add_options: Callable[[argparse.ArgumentParser], None], are_used: bool, needed: str
) -> None:
    add_options(alone := argparse.ArgumentParser())
    for name, default in vars(alone.parse_args([])).items():
        if not are_used and getattr(args, name) != default:
            raise InputError(f"--{name.replace('_', '-')} needs {needed}")


def _object(text: str | None) -> dict[str, Any]:
    try:
        if text and text.startswith("@"):
            text = utf8_text(Path(text[1:]).read_bytes(), text[1:]) or "null"
        given = json.loads(text or "{}")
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
    if reply.payload.get("kind") == CancelledError.__name__:
        reply = _with_best_kernel(stack, reply)
    if "receipt" in reply.payload:
        result = reply.read(Optimized)
        # The name came from whoever sent the run, so it must not steer where we write.
        out = args.out or Path("out", short_name(result.receipt.problem).strip(".") or "problem")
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
    gist = next(filter(None, map(reply.payload.get, ("message", "diagnosis", "reason", "sketch"))), None)
    terminal.result(reply.model_dump(), plain(gist or json.dumps(reply.payload, indent=2)))
    return int(reply.payload.get("finding") == "rejected" or reply.payload.get("outcome", "done") != "done")


def _with_best_kernel(stack: Stack, reply: Envelope) -> Envelope:
    """A cancelled run may have verified a kernel by then."""
    try:
        kernel, text = (
            stack.call(download, {"run_id": reply.parent_id, "name": name})["text"]
            for name in ("kernel.py", "receipt.json")
        )
    except NotFoundError:
        return reply
    receipt = json.loads(text)
    found = {"run_id": reply.parent_id, "outcome": receipt["outcome"], "kernel": kernel, "receipt": receipt}
    return reply.model_copy(update={"payload": reply.payload | found})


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
    told = f"Cancelling {args.id}." if answer["cancelled"] else f"{args.id} had already finished."
    terminal.result(answer, plain(told))
    return 0


def _dead_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--replay", metavar="ID", help="send this one again or resume its run, and wait for the result")
    action.add_argument("--discard", metavar="ID", help="remove this one for good")
    parser.add_argument("--offset", type=int, default=0, metavar="N", help="leave out the N newest")
    parser.add_argument("--limit", type=int, metavar="N", help="list this many (default 10, or 1000 with --json)")
    _result_arguments(parser)


def _dead_letters(args: argparse.Namespace, terminal: Terminal) -> int:
    stack = Stack.find(args.url)
    if args.replay:
        if args.out:
            check_destination(args.out)
        return _follow(stack, stack.call(messages.replay_dead_letter, {"message_id": args.replay}), args, terminal)
    if args.discard:
        discarded = stack.call(messages.discard_dead_letter, {"message_id": args.discard})
        terminal.result(discarded, plain(f"Discarded {args.discard}."))
        return 0
    limit = args.limit if args.limit is not None else 1000 if args.json else 10
    page = stack.call(messages.list_dead_letters, {"offset": args.offset, "limit": limit})
    shown = [part for item in page["items"] for part in _dead_letter(ExplainedLetter.model_validate(item))]
    end, total = args.offset + len(page["items"]), page["total"]
    if end < total:
        shown.append(plain(f"{args.offset + 1} to {end} of {total}; --offset {end} lists older ones.", "dim"))
    terminal.result(page, *shown or [plain(f"There are only {total}." if total else "No dead letters.")])
    return 0


def _dead_letter(dead: ExplainedLetter) -> list[RenderableType]:
    message, lines = dead.message, dead.content.splitlines()
    facts = [f"A `{message.payload_type}` from {message.sender} to {dead.address}, given up at {dead.died}."]
    if dead.run_id:
        facts.append(f"It belongs to run {dead.run_id}.")
    if len(lines) > CONTENT_LINES:
        lines[CONTENT_LINES:] = [f"[{len(lines) - CONTENT_LINES} more lines; --json has them]"]
    shown: list[RenderableType] = [plain(message.id, "bold"), plain(" ".join(facts))]
    if dead.deaths:
        shown.append(table(("worker", "last seen", "how it died"), [(d.worker, d.at, d.cause) for d in dead.deaths]))
    return [*shown, plain("".join(f"  | {line[:200]}\n" for line in lines))]


COMMANDS = (
    Command("send", "Send a message to an agent, and wait for its result.", _send_arguments, _send),
    Command("fetch", "Get a message's or a run's result by its id.", _fetch_arguments, _fetch),
    Command("cancel", "Stop a run or a message.", _cancel_arguments, _cancel),
    Command("dead-letters", "See, replay or discard messages that killed workers.", _dead_arguments, _dead_letters),
)

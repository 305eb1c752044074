"""Call any of a stack's operations, as the HTTP API, the Python client and MCP name them."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import InputError
from agent_runtime.text import utf8_text
from fusewright.terminal import Terminal
from fusewright.transport import Stack, add_url
from gpu_runner.problem.source import read_source
from orchestrator.api.operations import OPERATIONS
from orchestrator.api.operations.base import File

_FILES = "A VALUE is text, or JSON where the field is not text; @FILE reads it from a file, and @@ is a plain @."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = parser.add_subparsers(title="operations", dest="operation", metavar="OPERATION", required=True)
    for name, operation in OPERATIONS.items():
        own = choices.add_parser(
            name.replace("_", "-"),
            aliases=[name] if "_" in name else [],
            help=operation.summary,
            description=operation.summary,
            epilog=_FILES,
            allow_abbrev=False,
        )
        for key, field in operation.takes.model_fields.items():
            flag, dest, required = f"--{key.replace('_', '-')}", f"arguments.{key}", field.is_required()
            if f"{{{key}}}" in operation.path:
                own.add_argument(dest, metavar=key.upper(), help=field.description)
            elif field.annotation is bool:
                own.add_argument(flag, dest=dest, required=required, action=argparse.BooleanOptionalAction)
            else:
                read = partial(_value, field)
                own.add_argument(flag, dest=dest, required=required, metavar="VALUE", type=read, help=field.description)
        add_url(own)
        own.add_argument("--json", action="store_true", help="print even a file as JSON")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    operation = OPERATIONS[args.operation.replace("-", "_")]
    arguments = {name.partition(".")[2]: value for name, value in vars(args).items() if name.startswith("arguments.")}
    answer = Stack.find(args.url).call(operation, arguments)
    if operation.returns is File and not terminal.as_json:
        terminal.verbatim(answer["text"])
        return 0
    terminal.as_json = True
    terminal.result(answer)
    if answer.get("payload_type") == "error":
        return Envelope.model_validate(answer).failure().exit_code
    return int(answer.get("payload", {}).get("finding") == "rejected")


def _value(field: FieldInfo, text: str) -> Any:
    if text.startswith("@@"):
        text = text[1:]
    elif text.startswith("@"):
        path = Path(text[1:]).expanduser()
        try:
            text = read_source(path) if path.suffix == ".py" else utf8_text(path.read_bytes(), path)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
    if field.annotation in (str, str | None):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text

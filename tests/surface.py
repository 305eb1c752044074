"""The public surface as lines of text. Run this file to add what is new to the snapshot; it removes nothing."""

import argparse
import inspect
from pathlib import Path

import fusewright
from agent_runtime.agents import TEAM
from agent_runtime.contracts.envelope import Envelope
from fusewright.cli import parser
from fusewright.suite import Suite
from orchestrator.record import Run

SNAPSHOT = Path(__file__).parent / "stored/surface.txt"


def _exports():
    for name in fusewright.__all__:
        value = getattr(fusewright, name)
        yield f"export {name}"
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            yield f"export {name} requires {[p.name for p in parameters if p.default is p.empty]}"
            for k, p in enumerate(parameters):
                yield f"export {name} takes {p.name} {'by keyword' if p.kind is p.KEYWORD_ONLY else f'at {k}'}"
        if hasattr(value, "_fields"):
            yield f"export {name} unpacks to {value._fields}"
        if hasattr(value, "exit_code"):
            assert issubclass(value, fusewright.FusewrightError)
            yield f"export {name} exits with {value.exit_code}"


def _commands():
    (choices,) = (action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in choices.items():
        yield f"command {name} requires {[a.metavar for a in command._actions if a.required]}"
        for action in command._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"command {name} takes {flag}{' VALUE' if action.option_strings and action.nargs != 0 else ''}"


def _fields(path, schema, definitions):
    if "$ref" in schema:
        yield from _fields(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for option in schema.get("anyOf", ()):
        yield from _fields(path, option, definitions)
    if "type" in schema:
        yield from (f"{path}: {kind}" for kind in schema.get("enum", [schema["type"]]))
    for name, field in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", field, definitions)
    for key, mark in (("items", "[]"), ("additionalProperties", "{}")):
        if isinstance(schema.get(key), dict):
            yield from _fields(path + mark, schema[key], definitions)


def surface():
    lines = {*_exports(), *_commands(), *(f"agent {agent.name} accepts {agent.accepts}" for agent in TEAM)}
    for model in (fusewright.Receipt, fusewright.Verdict, Envelope, Run, Suite):
        schema = model.model_json_schema()
        lines |= set(_fields(f"format {model.__name__}", schema, schema.get("$defs", {})))
    # A live module's graph is private: such a run cannot be resumed.
    return {line for line in lines if ".live." not in line}


def snapshot():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(snapshot() | surface())) + "\n")

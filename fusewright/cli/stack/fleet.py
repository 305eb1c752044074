"""Commands that change what a stack should be running. The reconciler then makes it so."""

import argparse
import re
from functools import partial

from agent_runtime.builtin import POOLS
from fusewright.cli.command import Command
from fusewright.terminal import Terminal, plain
from fusewright.transport import Stack, add_url
from orchestrator.api.operations import fleet
from orchestrator.api.operations.base import Operation

ANY_NAME, GROUP = "a replica, deployment, team or pool", "a deployment, team or pool"


def _replicas(text: str) -> dict[str, int]:
    if not (found := re.fullmatch(r"(\d+)(?:\s*(?:-|\.\.|:)\s*(\d+))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 3, or a range such as 1-4")
    return {"min": int(found[1]), "max": int(found[2] or found[1])}


def _name(parser: argparse.ArgumentParser, kinds: str) -> None:
    parser.add_argument("name", metavar="NAME", help=kinds)
    add_url(parser)


def _create_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("type", metavar="TYPE", help=f"{', '.join(POOLS)}, or an agent of your own")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--team", help="its replicas are TEAM-TYPE-N, and serve the type's pool")
    place.add_argument("--name", help="one standalone agent, which answers to this name only")
    parser.add_argument("--replicas", type=_replicas, metavar="N|MIN-MAX")
    parser.add_argument("--concurrency", type=int, metavar="N", help="messages worked on at once (default 8)")
    parser.add_argument("--memory", metavar="SIZE")
    parser.add_argument("--cpus", metavar="N")
    parser.add_argument("--gpus", type=int, metavar="N", help="for each runner (default 1 if there are any)")
    parser.add_argument("--pids", type=int, metavar="N")
    add_url(parser)


def _create(args: argparse.Namespace, terminal: Terminal) -> int:
    spec = {key: getattr(args, key) for key in ("type", "team", "name", "replicas", "concurrency")}
    limits = {key: getattr(args, key) for key in ("memory", "cpus", "gpus", "pids")}
    made = Stack.find(args.url).call(fleet.create_deployment, spec | {"limits": limits})
    terminal.result(made, plain(f"Created {made['name']}."))
    return 0


def _scale_arguments(parser: argparse.ArgumentParser) -> None:
    _name(parser, "a deployment, or a pool that has only one")
    parser.add_argument("replicas", type=_replicas, metavar="N|MIN-MAX", help="a range follows the pool's backlog")


def _scale(args: argparse.Namespace, terminal: Terminal) -> int:
    scaled = Stack.find(args.url).call(fleet.scale_deployment, {"name": args.name, **args.replicas})
    bounds = "-".join(map(str, dict.fromkeys(args.replicas.values())))
    terminal.result(scaled, plain(f"Scaling {scaled['name']} to {bounds}."))
    return 0


def _by_name(name: str, about: str, operation: Operation[fleet.Affected], doing: str, kinds: str = ANY_NAME) -> Command:
    def run(args: argparse.Namespace, terminal: Terminal) -> int:
        affected = Stack.find(args.url).call(operation, {"name": args.name})
        terminal.result(affected, plain(f"{doing} {', '.join(affected['names']) or 'no replicas'}."))
        return 0

    return Command(name, about, partial(_name, kinds=kinds), run)


COMMANDS = (
    Command("create", "Add a deployment to a team, or a standalone agent.", _create_arguments, _create),
    Command("scale", "Set a deployment's replicas.", _scale_arguments, _scale),
    _by_name("start", "Start what was stopped.", fleet.start_agent, "Starting"),
    _by_name("stop", "Stop replicas once their work is done; their mail waits.", fleet.stop_agent, "Stopping"),
    _by_name("restart", "Replace replicas, one at a time.", fleet.restart_agent, "Restarting"),
    _by_name("delete", "Remove deployments; their mail goes to the pool.", fleet.delete_deployment, "Deleting", GROUP),
)

"""Show a running stack's replicas and health."""

import argparse
from typing import Any

from fusewright.cli.tables import mark, table
from fusewright.terminal import Terminal, plain, plain_line
from fusewright.transport import Stack, add_url
from orchestrator.api.operations import fleet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="exit with 1 unless it is healthy")
    add_url(parser)


def _activity(agent: dict[str, Any]) -> str:
    waits = ", ".join(f"{count} for {what}" for what, count in agent.get("waiting_for", {}).items())
    return f"{agent['activity']} (waiting: {waits})" if waits else str(agent["activity"])


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    status = Stack.find(args.url).call(fleet.status)
    replicas = [
        (
            agent["id"],
            f"{agent['state']}, draining" if agent["draining"] else agent["state"],
            _activity(agent),
            "" if agent["heartbeat_age_s"] is None else f"{agent['heartbeat_age_s']} s ago",
            str(agent["restarts"]),
            (agent["last_error"] or "") + (f"; next try in {agent['retry_in_s']:.0f} s" if agent["retry_in_s"] else ""),
        )
        for agent in status["agents"]
    ]
    deployments = [
        (d["spec"]["name"], f"{d['ready']} of {d['desired']}", str(d["backlog"])) for d in status["deployments"]
    ]
    counts = f"Runs in progress: {status['runs_in_progress']}. Dead letters: {status['dead_letters']}."
    terminal.result(
        status,
        table(("replica", "state", "activity", "heartbeat", "restarts", "last error"), replicas),
        table(("deployment", "ready", "backlog"), deployments),
        mark(status["healthy"], "Healthy. ", "Not healthy. ") + plain(counts),
        *(plain_line(f"- {fault}") for fault in status["faults"]),
    )
    return int(args.check and not status["healthy"])

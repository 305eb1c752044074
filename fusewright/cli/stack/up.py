"""Run the whole stack as local processes, until Ctrl-C."""

import argparse
import shlex
import signal
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.process import home, take_secret
from agent_runtime.telemetry.local import running_exporter
from fusewright.cli.options import path
from fusewright.terminal import Terminal, plain
from fusewright.transport import signpost
from orchestrator.os_errors import reported_as
from orchestrator.settings import DEFAULT_PORT, TOKEN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--port", type=int, default=DEFAULT_PORT, metavar="N", help=f"on loopback (default {DEFAULT_PORT}; 0 picks one)"
    )
    one = parser.add_mutually_exclusive_group().add_argument
    one("--redis-url", metavar="URL", help="use this Redis, with no ACLs, instead of starting one")
    one(
        "--runners", metavar="HOST[:PORT]", help="let runners on other machines join over TLS, by this name (port 6380)"
    )
    add("--data", type=path, metavar="DIR", help="for Redis's data, secrets and logs")
    add("--fleet", type=path, metavar="FILE", help="a fleet file, followed as it changes (default: one of each)")
    add("--agents", type=path, metavar="DIR", help="your own agents, reloaded as they change (default: agents)")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    # Late, since no other command needs the stack's supervisor.
    from orchestrator.fleet.local_stack import LocalStack
    from orchestrator.redis_setup import CERTIFICATE, TlsEndpoint, write_secret

    data = (args.data or home() / "stack").absolute()
    if args.agents and not args.agents.is_dir():
        raise InputError(f"{args.agents} is not a folder")
    tls_endpoint, agents = None if args.runners is None else TlsEndpoint.at(args.runners), args.agents or Path("agents")
    stack = LocalStack(
        data, args.port, args.redis_url, args.fleet, take_secret(TOKEN), terminal.log, agents, tls_endpoint
    )
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        stack.start()
        with reported_as(f"cannot write {signpost()}"):
            signpost().parent.mkdir(parents=True, exist_ok=True)
            write_secret(signpost(), stack.link)
        client = "your URL" if args.redis_url else f'"$(cat {shlex.quote(str(stack.secrets / "client.url"))})"'
        if tls_endpoint:
            client += f" --cacert {shlex.quote(str(stack.secrets / CERTIFICATE))}"
        lines = [f"Dashboard:   {stack.link}", f"The bus:     redis-cli -u {client}", f"Logs:        {data}"]
        if tls_endpoint:
            lines += [
                f"Runners:     copy remote.url and {CERTIFICATE} from {stack.secrets}, and there run",
                f"             FUSEWRIGHT_REDIS_URL_FILE=remote.url fusewright runner --ca-file {CERTIFICATE}",
            ]
        if exporter := running_exporter():  # It warns here of what the orchestrator could only log.
            lines.append(f"Spans:       {exporter.collector}")
        terminal.result({"link": stack.link, "data": str(data)}, *map(plain, lines))
        stack.keep_alive()
    except KeyboardInterrupt:
        terminal.log("stack", "stopping")
    finally:
        # A second Ctrl-C must not leave half of it running.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if signpost().exists() and signpost().read_text() == stack.link:
            signpost().unlink()
        stack.stop()
    return 0

"""Lend this machine's device to a stack elsewhere, until Ctrl-C."""

import argparse
import logging
import math
import signal

from agent_runtime.bus.connection import Connection
from agent_runtime.errors import InputError
from agent_runtime.process import REDIS_CA, REDIS_URL, log_to_stderr
from fusewright.cli.redis_options import add_redis_options, redis_url_from
from fusewright.local import start_runner
from fusewright.terminal import Terminal, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_redis_options(parser, f"rediss://remote:PASSWORD@HOST:6380 (default: {REDIS_URL}, which `ps` does not show)")
    parser.add_argument("--name", help="what the stack calls it (default: this host, and CUDA_VISIBLE_DEVICES)")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    # Late, since the runner's service may load torch.
    from gpu_runner.service.joining import claim_name, is_in_the_clear
    from gpu_runner.service.serve import Service

    if not (url := redis_url_from(args, REDIS_URL)):
        raise InputError(f"give --redis-url, or set {REDIS_URL}; and for a stack's own certificate, {REDIS_CA}")
    if is_in_the_clear(url):
        terminal.log("warning", "redis:// is not encrypted, so the password and all code travel in the clear")
    connection = Connection(url)
    connection.check_access()
    name = claim_name(connection, args.name)
    with start_runner() as runner:
        service = Service(connection, name, runner)
        worker = service.worker
        worker.alone_s = math.inf  # Nothing would start it again.
        offers = [offer.model_dump(mode="json") for offer in worker.offers]
        terminal.result({"name": name, "offers": offers}, plain(str(service)))
        log_to_stderr()
        logging.root.addHandler(worker.recent_log)

        def finish(*_: object) -> None:
            logging.info("finishing the job in hand; a second signal leaves it to another runner")
            worker.drain()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.default_int_handler)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, finish)
        worker.run()
        service.leave()
    return 0

"""Ends once Redis's port is open: `python -m orchestrator.wait_for_redis`.

Kubernetes starts all pods at once, and waits ever longer to restart one that has failed for want of Redis.
"""

import itertools
import logging
import socket
import time
from urllib.parse import urlsplit

from agent_runtime.process import redis_url, serve

log = logging.getLogger(__name__)


def main() -> None:
    try:
        url = urlsplit(redis_url())
        address = url.hostname, url.port or 6379
    except ValueError:
        return  # The pod's own program says what is wrong with the URL.
    for attempt in itertools.count():
        try:
            return socket.create_connection(address, timeout=2).close()
        except OSError as error:
            if attempt % 30 == 0:
                log.info("waiting for Redis at %s:%d: %s", *address, error)
            time.sleep(1)


if __name__ == "__main__":
    serve(main)

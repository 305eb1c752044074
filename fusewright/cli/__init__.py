"""The `fusewright` command. It imports next to nothing at the top, so that Ctrl-C is handled from the start."""

import os
import signal
import sys

from fusewright.exit_codes import INTERRUPTED, PIPE_CLOSED


def main(argv: list[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handled = [number for number, handler in earlier.items() if handler is not signal.SIG_IGN]

    def leave(*_: object) -> None:
        """Nothing needs undoing yet, and an exception in the middle of an import can turn into any other."""
        if "--json" in words:
            print('{"error": {"kind": "Interrupted", "message": "interrupted"}}', flush=True)
        print("error: interrupted", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)

    for number in handled:
        signal.signal(number, leave)
    try:
        from fusewright.cli.dispatching import dispatch

        for number in handled:  # Being told to stop is handled like Ctrl-C.
            signal.signal(number, signal.default_int_handler)
        try:
            return dispatch(words)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:  # A second one, or one between two steps.
        return INTERRUPTED
    except BrokenPipeError:
        if not _silence_closed_pipes():
            raise
        return PIPE_CLOSED
    finally:
        # As a program it has only to exit now, which Ctrl-C must not turn into a traceback.
        for number in handled:
            signal.signal(number, signal.SIG_DFL if argv is None else earlier[number])


def _silence_closed_pipes() -> bool:
    """Sends closed pipes (`| head`) to /dev/null, or Python would complain at exit. Returns whether there were any."""
    import select

    poll = select.poll()
    for stream in (1, 2):
        poll.register(stream, select.POLLERR | select.POLLHUP)
    closed = [stream for stream, _ in poll.poll(0)]
    for stream in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    return bool(closed)

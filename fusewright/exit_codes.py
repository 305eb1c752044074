"""The exit codes that stand for a signal. Each `FusewrightError` carries its own."""

import signal

INTERRUPTED, PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE

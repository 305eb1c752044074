"""The options of the commands that talk to Redis themselves."""

import argparse
import os
import ssl
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.process import REDIS_CA, take_secret, trusting
from fusewright.cli.options import path


def add_redis_options(parser: argparse.ArgumentParser, about_url: str) -> None:
    parser.add_argument("--redis-url", metavar="URL", help=about_url)
    parser.add_argument("--ca-file", type=path, metavar="FILE", help=f"Redis's certificate or its CA's ({REDIS_CA})")


def redis_url_from(args: argparse.Namespace, variable: str) -> str | None:
    """Returns the URL from the flag or the variable. The variable is always removed, so that no child inherits it."""
    stored, ca_file = take_secret(variable), args.ca_file or os.environ.get(REDIS_CA)
    if not (url := (args.redis_url or stored or "").strip().lstrip("\ufeff")):
        return None
    if ca_file:
        _check_certificate(ca_file)
    if args.ca_file and not url.lower().startswith("rediss:"):
        raise InputError("--ca-file is for TLS, whose URLs start with rediss://")
    return trusting(url, ca_file and os.path.abspath(ca_file))


def _check_certificate(file: str | Path) -> None:
    if not os.path.isfile(file):
        raise InputError(f"there is no certificate file {file}")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except OSError as error:
        raise InputError(f"{file} holds no certificate in PEM form; copy tls.crt byte for byte ({error})") from None

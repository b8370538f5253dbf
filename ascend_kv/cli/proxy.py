"""Serve vLLM's API in front of prefill and decode engines that come and go."""

import argparse
import logging
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console

from ascend_kv.cli import options
from ascend_kv.errors import ConfigError

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="where both ports listen (default: 127.0.0.1)")
    parser.add_argument("--port", type=port_number, default=8000, help="for HTTP (default: 8000)")
    parser.add_argument(
        "--register-port", type=port_number, metavar="PORT", help="for the engines' heartbeats"
    )
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            type=http_url,
            action="extend",
            nargs="+",
            default=[],
            metavar="URL",
            help=f"a {role} engine that sends no heartbeat",
        )
    parser.add_argument(
        "--timeout",
        type=options.positive,
        default=1800,
        metavar="SECONDS",
        help="how long a request may go without a byte from its engine (default: 1800)",
    )
    parser.add_argument(
        "--shutdown-timeout",
        type=options.positive,
        default=25,
        metavar="SECONDS",
        help="how long running requests may take after SIGTERM (default: 25)",
    )
    parser.add_argument(
        "--skip-prefill",
        choices=("never", "fallback", "auto"),
        default="never",
        help="send a request straight to a decoder that can prefill: when no prefill engine serves "
        "(fallback), or also when little of it is uncached there (auto) (default: never)",
    )
    add_secret_argument(parser)


def add_secret_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--secret-file",
        metavar="FILE",
        help="the fleet's secret (default: ASCEND_KV_SECRET or ASCEND_KV_SECRET_FILE)",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.register_port is None and not (args.prefill and args.decode):
        raise ConfigError("no pair could ever serve: give --register-port, or both --prefill and --decode")
    from ascend_kv.base import config
    from ascend_kv.base.settings import Settings
    from ascend_kv.proxy import request_log
    from ascend_kv.proxy.server import Options, serve

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    request_log.log.addHandler(logging.StreamHandler())  # with no prefix, so that each line is JSON
    request_log.log.propagate = False
    settings = config.parse(Settings, {"secret_file": args.secret_file})
    serve(
        Options(
            args.host,
            args.port,
            args.register_port,
            args.prefill,
            args.decode,
            args.timeout,
            args.shutdown_timeout,
            args.skip_prefill,
            settings,
        )
    )
    return {"format_version": FORMAT_VERSION, "ok": True}


def show(report: dict[str, Any], console: Console) -> None:
    console.print("The proxy has stopped.")


def http_url(text: str) -> str:
    """Parses a server's URL. It also accepts host:port, and an OpenAI client's base URL with /v1."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc:
            url.hostname.encode("idna")
            return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected a URL of the form http://host:port")


def port_number(text: str, lowest: int = 0) -> int:
    if not text.strip().isdecimal() or not lowest <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)

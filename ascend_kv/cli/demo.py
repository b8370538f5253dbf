"""Prefill a prompt in one process, send its KV cache through AscendPipe, and decode in another."""

import argparse
from importlib.util import find_spec
from typing import Any

from rich.console import Console

from ascend_kv.base import net
from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.cli import options
from ascend_kv.errors import ConfigError
from ascend_kv.tools.child import Child

FORMAT_VERSION = 1
_PROMPT = "Large language models are served in two stages, prefill and decode. The prefill stage"
_MADE_UP_DEVICE_IPS = "198.51.100.10", "198.51.100.20"  # the emulator uses these only as socket names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name or a folder (default: %(default)s)",
    )
    parser.add_argument("--prompt", default=_PROMPT, help="the text to continue")
    parser.add_argument("--max-tokens", type=options.positive, default=32, help="to generate (default: 32)")
    parser.add_argument(
        "--transport",
        type=str.lower,
        choices=[*TRANSPORTS, "pool"],
        default="local",
        help="how the KV moves (default: local)",
    )
    parser.add_argument(
        "--damage", action="store_true", help="zero the received values, to see the check fail"
    )
    npus = options.add_npu_arguments(parser)
    npus.add_argument("--device-ips", nargs=2, metavar=("P", "D"), help="of the two NPUs, for the pool")


def run(args: argparse.Namespace) -> dict[str, Any]:
    if not find_spec("transformers"):
        raise ConfigError("the demo needs transformers: install the extra `demo`, or transformers itself")
    from ascend_kv.tools.demo import Decoder, Prefiller, Setup  # torch takes seconds to import

    extra = _extra_config(args)
    port = net.free_port()
    extra["llmdatadist_comm_port"] = port
    setups = [Setup(args.model, device, port, extra, args.emulate) for device in args.devices]
    with Child(Prefiller, setups[0]) as prefiller, Child(Decoder, setups[1]) as decoder:
        prompt_tokens = prefiller.prefill(args.prompt)
        decoder.finish()
        prefiller.begin("send")
        size, seconds = decoder.receive()
        prefiller.finish()
        tokens, text = decoder.decode(args.max_tokens, args.damage)
        expected = prefiller.generate_alone(args.prompt, args.max_tokens)
    return {
        "format_version": FORMAT_VERSION,
        "ok": tokens == expected,
        "emulated": bool(args.emulate),
        "model": args.model,
        "transport": args.transport,
        "prompt": args.prompt,
        "prompt_tokens": prompt_tokens,
        "text": text,
        "tokens": tokens,
        "single_process_tokens": expected,
        "bytes": size,
        "seconds": None if args.emulate else seconds,
    }


def show(report: dict[str, Any], console: Console) -> None:
    console.print(report["prompt"], style="dim", end="")
    console.print(report["text"], style="bold", end="\n\n")
    timing = "on the emulator, so untimed" if report["emulated"] else f"in {report['seconds'] * 1e3:.1f} ms"
    console.print(
        f"The KV of {report['prompt_tokens']} prompt tokens, {report['bytes']:,} bytes, "
        f"crossed over {report['transport']} {timing}."
    )
    verdict = "are identical to" if report["ok"] else "DIFFER from"
    console.print(f"The {len(report['tokens'])} new tokens {verdict} a single process's.")


def _extra_config(args: argparse.Namespace) -> dict[str, Any]:
    if args.emulate and args.transport not in ("datadist", "pool"):
        raise ConfigError("--emulate goes only with --transport datadist or pool")
    options.warn_unless(args.transport in ("datadist", "pool"), "to datadist and pool", args, "devices")
    options.warn_unless(args.transport == "datadist", "to datadist", args, "datadist_mode")
    options.warn_unless(args.transport == "pool", "to pool", args, "device_ips")
    options.fill_in(args, {"devices": [0, 1], "datadist_mode": "listen"})
    extra = {"transport": args.transport, "datadist_mode": args.datadist_mode, "timeout_s": 60}
    if args.transport == "pool":
        if not (ips := args.device_ips or (args.emulate and _MADE_UP_DEVICE_IPS)):
            raise ConfigError("--transport pool needs --device-ips")
        extra |= {"prefill_device_ips": ips[0], "decode_device_ips": ips[1]}
    return extra

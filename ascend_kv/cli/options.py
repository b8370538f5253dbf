"""Arguments that several commands take."""

import argparse


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_npu_arguments(parser: argparse.ArgumentParser, *, by_rank: bool = False) -> "argparse._ArgumentGroup":
    """Adds the NPU flags. `--devices` takes P's and D's NPU, or with `by_rank` one for each local rank."""
    group = parser.add_argument_group("on NPUs")
    if by_rank:
        group.add_argument(
            "--devices", type=int, nargs="+", metavar="N", help="this host's NPUs, by rank (default: 0 1 ...)"
        )
    else:
        group.add_argument(
            "--devices",
            type=int,
            nargs=2,
            default=[0, 1],
            metavar=("P", "D"),
            help="the two NPUs (default: 0 1)",
        )
    group.add_argument("--datadist-mode", choices=["listen", "hixl"], default="listen")
    group.add_argument(
        "--emulate",
        nargs="?",
        const="9.1",
        choices=["8.5", "9.0", "9.1"],
        help="use the emulator of this CANN release (default: 9.1), which shows no speed",
    )
    return group

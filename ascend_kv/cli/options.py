"""Arguments that several commands take."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

log = logging.getLogger(__name__)

_EMULATED_RELEASES = "8.2", "8.5", "9.0", "9.1"


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_npu_arguments(
    parser: argparse.ArgumentParser,
    *,
    by_rank: bool = False,
    default_mode: str = "listen",
    modes: Sequence[str] = ("auto", "listen", "hixl"),
) -> "argparse._ArgumentGroup":
    """Adds the NPU flags. `--devices` takes P's and D's NPU, or with `by_rank` one for each local rank."""
    group = parser.add_argument_group("on NPUs")
    if by_rank:
        group.add_argument(
            "--devices", type=int, nargs="+", metavar="N", help="this host's NPUs, by rank (default: 0 1 ...)"
        )
    else:
        group.add_argument(
            "--devices", type=int, nargs=2, metavar=("P", "D"), help="the two NPUs (default: 0 1)"
        )
    group.add_argument(
        "--datadist-mode",
        type=str.lower,
        choices=modes,
        help=f"LLMDataDist's mode; hixl needs CANN 9.0, and is quickest from 9.1 (default: {default_mode})",
    )
    group.add_argument(
        "--emulate",
        nargs="?",
        const=_EMULATED_RELEASES[-1],
        choices=_EMULATED_RELEASES,
        help="use the emulator of this CANN release (default: %(const)s), which shows no speed",
    )
    return group


def with_emulated_release(words: Sequence[str]) -> list[str]:
    """Gives a bare `--emulate` its default release, or argparse would take the next word for one."""
    return [
        f"{word}={_EMULATED_RELEASES[-1]}"
        if word == "--emulate" and not re.fullmatch(r"[\d.]+", after)
        else word
        for word, after in zip(words, [*words[1:], ""], strict=False)
    ]


def warn_unless(applies: object, where: str, args: argparse.Namespace, *names: str) -> None:
    """Warns of each of these options that was given, unless they apply to this run."""
    for name in () if applies else names:
        if getattr(args, name) is not None:
            log.warning("--%s has no effect here: it applies only %s", name.replace("_", "-"), where)


def fill_in(args: argparse.Namespace, defaults: Mapping[str, Any]) -> None:
    """Sets the defaults that argparse was not given, so that `warn_unless` could tell what was typed."""
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})

"""Reads what an earlier `deploy` wrote into a folder.

The scripts are the only record of where engines run, so a folder of any release can be read.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ascend_kv.errors import ConfigError

MARK = "# Written by `ascend-kv deploy`. Change the topology file, not this one."

_OUR_NAMES = re.compile(
    r"(proxy(-\d+)?|(prefill|decode)(-\d+){1,2})\.sh|(kubernetes|kustomization)\.yaml|\.gitignore"
)
_TITLE = re.compile(
    r"^# \w+ instance .*?(?P<has_ranks>, data parallel .*)?\. Run it on (?P<host>\S+)\.$", re.M
)
_LAUNCH = re.compile(r'^ *serve (\d+(?: \d+(?:,\d+)*)*) "\$@"', re.M)


class Place(NamedTuple):
    """Where a script runs its engines."""

    host: str
    devices: tuple[int, ...]
    ports: tuple[int, ...]  # for HTTP, one for each engine


def default_folder(topology_file: Path) -> Path:
    return topology_file.with_suffix("") if topology_file.suffix else Path(f"{topology_file}.d")


def files(folder: Path) -> dict[str, str]:
    """Returns each of our files' text, by name. The name counts too: a user's copy also has the mark."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return {}
    try:
        texts = {
            path.name: path.read_bytes().decode(errors="replace")
            for path in sorted(folder.iterdir())
            if _OUR_NAMES.fullmatch(path.name) and path.is_file()
        }
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    return {name: text for name, text in texts.items() if MARK in text[:256]}


def places(folder: Path) -> dict[str, Place]:
    """Returns the place of each engine script, by its name without the suffix."""
    found = {name.removesuffix(".sh"): _place(text) for name, text in files(folder).items()}
    return {name: place for name, place in found.items() if place}


def _place(script: str) -> Place | None:
    script = script.replace("\r\n", "\n")  # as a checkout on Windows has it
    # The topology's own text, which might look like a launch, ends with the function `serve`.
    launches = [line.split() for line in _LAUNCH.findall(script.rpartition('    "$@"\n}\n')[2])]
    if not (launches and (title := _TITLE.search(script))):
        return None
    lists = [words for launch in launches for words in launch[2 if title["has_ranks"] else 1 :]]
    devices = tuple(int(device) for words in lists for device in words.split(","))
    return Place(title["host"], devices, tuple(int(launch[0]) for launch in launches))

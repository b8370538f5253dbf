"""Writes `deploy`'s output folder. It replaces and removes only files that it wrote, and keeps the secret."""

import os
import secrets
from functools import partial
from pathlib import Path
from typing import Literal

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import manifests, proxies, scripts, written
from ascend_kv.tools.deploy.placement import Placement

SECRET = "secret"

Status = Literal["new", "changed", "unchanged", "removed"]


def files(placement: Placement) -> dict[str, str]:
    """Returns the text of every file but the secret, by name."""
    topology = placement.topology
    found = {f"{each.name}.sh": scripts.for_proxy(topology, each) for each in proxies.replicas(topology)}
    found |= {f"{group.name}.sh": scripts.for_host(placement, group) for group in placement.groups}
    return found | manifests.files(placement) | {".gitignore": f"{written.MARK}\n/{SECRET}\n"}


def write(placement: Placement, folder: Path) -> dict[str, Status]:
    """Writes the files and the secret, removes stale files, and returns what became of each, by name."""
    wanted, ours = files(placement), written.files(folder)
    for name in sorted(wanted.keys() - ours.keys()):
        if os.path.lexists(folder / name):
            raise ConfigError(f"deploy did not write {folder / name}; move it, or choose another --output")
    statuses = {name: _status(ours.get(name), wanted.get(name)) for name in wanted | ours}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in wanted.items():
            _replace(folder / name, text)
        for name in ours.keys() - wanted.keys():
            (folder / name).unlink()
        if placement.topology.secret:
            statuses[SECRET] = _make_secret(folder / SECRET)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return statuses


def _status(before: str | None, after: str | None) -> Status:
    if before is None or after is None:
        return "new" if before is None else "removed"
    return "unchanged" if before == after else "changed"


def _replace(path: Path, text: str) -> None:
    """Replaces a file atomically, because bash reads a running script bit by bit."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.chmod(0o755 if path.suffix == ".sh" else 0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_secret(path: Path) -> Status:
    """Creates the secret file. An existing one is kept, because running engines use it."""
    try:
        with open(path, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(secrets.token_hex(32) + "\n")
    except FileExistsError:
        return "unchanged"
    return "new"

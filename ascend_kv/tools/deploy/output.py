"""Writes `deploy`'s output folder. It replaces and removes only files that it wrote, and keeps the secret."""

import os
import re
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import manifests, scripts
from ascend_kv.tools.deploy.placement import Placement

SECRET = "secret"

_OUR_NAMES = re.compile(
    r"(proxy|(prefill|decode)(-\d+){1,2})\.sh|(kubernetes|kustomization)\.yaml|\.gitignore"
)


def default_folder(topology_file: Path) -> Path:
    return topology_file.with_suffix("" if topology_file.suffix else ".d")


def files(placement: Placement) -> dict[str, str]:
    """Returns the text of every file but the secret, by name."""
    found = {"proxy.sh": scripts.for_proxy(placement.topology)}
    found |= {f"{group.name}.sh": scripts.for_host(placement, group) for group in placement.groups}
    return found | manifests.files(placement) | {".gitignore": f"{scripts.MARK}\n/{SECRET}\n"}


def write(placement: Placement, folder: Path) -> list[str]:
    """Writes the files and the secret, removes stale files, and returns the names of the current ones."""
    wanted = files(placement)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ours = {path.name for path in folder.iterdir() if _is_ours(path)}
        for name in sorted(wanted.keys() - ours):
            if os.path.lexists(folder / name):
                raise ConfigError(
                    f"deploy did not write {folder / name}; move it, or choose another --output"
                )
        for name, text in wanted.items():
            _replace(folder / name, text)
        for name in ours - wanted.keys():
            (folder / name).unlink()
        if placement.topology.secret:
            _make_secret(folder / SECRET)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return [*wanted, SECRET] if placement.topology.secret else list(wanted)


def _is_ours(path: Path) -> bool:
    """Whether `deploy` wrote the file. The name counts too, because a user's copy also has the mark."""
    if not (_OUR_NAMES.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        return scripts.MARK.encode() in file.read(256)


def _replace(path: Path, text: str) -> None:
    """Replaces a file atomically, because bash reads a running script bit by bit."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.chmod(0o755 if path.suffix == ".sh" else 0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_secret(path: Path) -> None:
    """Creates the secret file. An existing one is kept, because running engines use it."""
    with suppress(FileExistsError), open(path, "x", opener=partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(32) + "\n")

"""The folder that `deploy` writes. It replaces and removes only files that it wrote, and keeps the secret."""

import os
import re
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import manifests, scripts
from ascend_kv.tools.deploy.fleet import Fleet

SECRET = "secret"

_OUR_NAMES = re.compile(
    r"(proxy|(prefill|decode)(-\d+){1,2})\.sh|(kubernetes|kustomization)\.yaml|\.gitignore"
)


def default_folder(topology_file: Path) -> Path:
    return topology_file.with_suffix("" if topology_file.suffix else ".d")


def files(fleet: Fleet) -> dict[str, str]:
    """Everything but the secret, by name."""
    found = {"proxy.sh": scripts.for_proxy(fleet.topology)}
    found |= {f"{share.name}.sh": scripts.for_host(fleet, share) for share in fleet.shares}
    return found | manifests.files(fleet) | {".gitignore": f"{scripts.MARK}\n/{SECRET}\n"}


def write(fleet: Fleet, folder: Path) -> list[str]:
    """Gives the names of the fleet's files."""
    wanted = files(fleet)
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
        if fleet.topology.secret:
            _make_secret(folder / SECRET)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return [*wanted, SECRET] if fleet.topology.secret else list(wanted)


def _is_ours(path: Path) -> bool:
    """By name too: a copy that somebody made of a script has the mark as well."""
    if not (_OUR_NAMES.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        return scripts.MARK.encode() in file.read(256)


def _replace(path: Path, text: str) -> None:
    """By renaming, because bash reads a running script bit by bit."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.chmod(0o755 if path.suffix == ".sh" else 0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_secret(path: Path) -> None:
    """One that is there stays: running engines have it."""
    with suppress(FileExistsError), open(path, "x", opener=partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(32) + "\n")

"""Notes in a folder in memory, by which the processes of one host find a key's ticket.

A note is a file named after its lease, and a link to it named after its key. Its owner removes the file
before it reuses the lease's pages. So a reader that has read them, and then succeeds in removing the file,
has the right bytes and is the only one to have them.
"""

# ruff: noqa: PTH108, PTH115, PTH211
import hmac
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from ascend_kv.control import wire
from ascend_kv.core.mailbox import EntryLocation
from ascend_kv.errors import ConfigError, ProtocolError
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.layout import Natural

VERSION = 1  # of notes and of the payloads that they describe
ROOT = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path(tempfile.gettempdir())
_DEBRIS_S = 60


class Note(Struct):
    id: Id
    ticket: dict[str, Any]
    location: EntryLocation = field(name="whereabouts")
    size: Natural
    skeleton_at: Natural
    expires_at: float


class Shelf:
    """It uses `os`, because `pathlib` would double the cost of each call."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        folder = ROOT / f"ascend_kv-{VERSION}-{os.getuid()}"
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError as error:
            raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from None
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise ConfigError(f"{folder} must be a folder that only this user can open")
        self._prefix = f"{folder}/"
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.identity = f"{boot}:{status.st_dev}:{status.st_ino}"
        self._sweep()

    def name_of(self, key: str) -> str:
        """Stages with another secret do not see it."""
        return hmac.digest(self._secret, key.encode(errors="surrogatepass"), "sha256")[:16].hex()

    def place(self, name: str, note: Note) -> None:
        """Discards the note that had this name."""
        file = os.open(self._prefix + note.id, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if os.write(file, content := wire.encode(note)) < len(content):
                raise OSError(f"{ROOT} is full")
        finally:
            os.close(file)
        try:
            os.symlink(note.id, self._prefix + name)
        except FileExistsError:
            self.discard(name)
            os.symlink(note.id, self._prefix + name)

    def read(self, name: str) -> Note | None:
        try:
            file = os.open(self._prefix + name, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            return wire.decode(os.read(file, os.fstat(file).st_size), Note)
        finally:
            os.close(file)

    def holds(self, note_id: str) -> bool:
        return os.access(self._prefix + note_id, os.F_OK)

    def take(self, note_id: str) -> bool:
        """Whether it was still there."""
        try:
            os.unlink(self._prefix + note_id)
        except FileNotFoundError:
            return False
        return True

    def withdraw(self, name: str, note_id: str) -> bool:
        """Whether it was still there. The name may have passed to a newer note."""
        if self._target(name) == note_id:
            self.take(name)
        return self.take(note_id)

    def discard(self, name: str) -> None:
        if note_id := self._target(name):
            self.withdraw(name, note_id)

    def _target(self, name: str) -> str | None:
        try:
            return os.readlink(self._prefix + name)
        except FileNotFoundError:
            return None

    def _sweep(self) -> None:
        """Removes what killed senders left."""
        for entry in list(os.scandir(self._prefix)):
            with suppress(OSError):
                ends_at = entry.stat(follow_symlinks=False).st_mtime + _DEBRIS_S
                with suppress(ProtocolError):  # it may be half written
                    ends_at = note.expires_at if (note := self.read(entry.name)) else ends_at
                if ends_at < time.time():
                    self.take(entry.name)

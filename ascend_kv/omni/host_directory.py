"""A folder in shared memory through which the processes of one host find a key's ticket.

An entry is a file named after its lease, and a symlink to it named after its key. The sender removes the file
before it reuses the lease's pages. So a reader that has read the pages and then succeeds in removing the file
has the right bytes, and is the only reader that does.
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

VERSION = 1  # of the entries and of the payloads that they describe
ROOT = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path(tempfile.gettempdir())
_STALE_FILE_S = 60


class DirectoryEntry(Struct):
    """The ticket and location of one waiting payload."""

    id: Id
    ticket: dict[str, Any]
    location: EntryLocation = field(name="whereabouts")
    size: Natural
    msgpack_offset: Natural = field(name="skeleton_at")
    expires_at: float


class HostDirectory:
    """This user's directory of waiting payloads on this host.

    It uses `os`, because `pathlib` would double the cost of each call.
    """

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
        """Returns the file name for a key.

        It depends on the secret, so a stage with another secret cannot find it.
        """
        return hmac.digest(self._secret, key.encode(errors="surrogatepass"), "sha256")[:16].hex()

    def add(self, name: str, entry: DirectoryEntry) -> None:
        """Adds an entry under `name`, replacing any earlier one."""
        file = os.open(self._prefix + entry.id, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if os.write(file, content := wire.encode(entry)) < len(content):
                raise OSError(f"{ROOT} is full")
        finally:
            os.close(file)
        try:
            os.symlink(entry.id, self._prefix + name)
        except FileExistsError:
            self.discard(name)
            os.symlink(entry.id, self._prefix + name)

    def read(self, name: str) -> DirectoryEntry | None:
        try:
            file = os.open(self._prefix + name, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            return wire.decode(os.read(file, os.fstat(file).st_size), DirectoryEntry)
        finally:
            os.close(file)

    def contains(self, entry_id: str) -> bool:
        return os.access(self._prefix + entry_id, os.F_OK)

    def remove(self, entry_id: str) -> bool:
        """Removes one file, and returns whether it was still there."""
        try:
            os.unlink(self._prefix + entry_id)
        except FileNotFoundError:
            return False
        return True

    def withdraw(self, name: str, entry_id: str) -> bool:
        """Removes an entry, and returns whether it was still there.

        The symlink stays if it now points to a newer entry.
        """
        if self._target(name) == entry_id:
            self.remove(name)
        return self.remove(entry_id)

    def discard(self, name: str) -> None:
        if entry_id := self._target(name):
            self.withdraw(name, entry_id)

    def _target(self, name: str) -> str | None:
        try:
            return os.readlink(self._prefix + name)
        except FileNotFoundError:
            return None

    def _sweep(self) -> None:
        """Removes the expired files that killed senders left behind."""
        for file in list(os.scandir(self._prefix)):
            with suppress(OSError):
                ends_at = file.stat(follow_symlinks=False).st_mtime + _STALE_FILE_S
                with suppress(ProtocolError):  # it may be half written
                    ends_at = entry.expires_at if (entry := self.read(file.name)) else ends_at
                if ends_at < time.time():
                    self.remove(file.name)

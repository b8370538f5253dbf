"""How a reader of tensors in order learns that some will not arrive."""

from msgspec import Struct

from ascend_kv.errors import GapError


class Gap(Struct, tag="Gap"):
    """An answer to Peek: how many in-order entries have expired, which may be none."""

    boot: str
    count: int  # since a reader last heard
    ever: int
    taken: int = 0  # in-order entries that were ever pulled


def restarted() -> GapError:
    return GapError("the sender has restarted, and what it still held is lost; its new tensors follow")


def missed(count: int | None) -> GapError:
    return GapError(
        f"{count or 'some'} tensors expired before they were received, or their pull failed; "
        "later ones follow",
        count,
    )


class GapDetector:
    """Follows one mailbox's answers to a reader in order, and raises GapError once for each gap.

    The sender counts what expires. It cannot know what it lost by restarting, nor that the answer to a
    release never came, so the reader works those out.
    """

    def __init__(self) -> None:
        self.heard: Gap | None = None
        self._boot = ""
        self._in_doubt: tuple[str, int] | None = None  # an entry's id, and how many were taken before it

    @property
    def settled_boot(self) -> str:
        """The sender's boot id, or "" while there is something to ask it."""
        return "" if self._in_doubt else self._boot

    def on_gap(self, gap: Gap) -> None:
        self._require_same(gap.boot)
        doubt, self._in_doubt, self.heard = self._in_doubt, None, gap
        if lost := gap.count + bool(doubt and gap.taken > doubt[1]):
            raise missed(lost)

    def on_entry(self, boot: str, entry_id: str) -> None:
        self._require_same(boot)
        doubt, self._in_doubt = self._in_doubt, None
        if doubt and doubt[0] != entry_id:
            raise missed(1)

    def begin_pull(self, entry_id: str, taken: int) -> None:
        """Puts the entry in doubt until `end_pull`, because a pull that fails may still have taken it."""
        self._in_doubt = entry_id, taken

    def end_pull(self) -> None:
        self._in_doubt = None

    def _require_same(self, boot: str) -> None:
        known, self._boot = self._boot, boot
        if known and known != boot:
            self._in_doubt = None
            raise restarted()

"""Takes a safeguard out, to show that a test would notice."""

from contextlib import suppress

from ascend_kv import AscendPipe
from ascend_kv.core.agent import TransferAgent
from ascend_kv.errors import GapError, LeaseError


def lenient(check):
    def passing(*args):
        with suppress(LeaseError):
            check(*args)

    return passing


def remove_the_check_after_the_read(setattr=setattr):  # noqa: A002
    """A pull then succeeds, whether or not the lease has outlasted its read."""
    setattr(TransferAgent, "_check_lease", lenient(TransferAgent._check_lease))


def hide_gaps(cause="expired"):
    """A pipe then goes on to the next tensor, where it would have reported a gap with that cause."""
    receive = AscendPipe.recv_tensor

    def skipping(*args):
        while True:
            try:
                return receive(*args)
            except GapError as gap:
                if cause not in str(gap):
                    raise

    AscendPipe.recv_tensor = skipping


def hide_restarts():
    hide_gaps("restarted")

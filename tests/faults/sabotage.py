"""Takes a safeguard out, to show that a test would notice."""

from contextlib import suppress

from ascend_kv import AscendPipe
from ascend_kv.connector.loans import Loans
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.pull import Pull
from ascend_kv.core.store import PreparedRead
from ascend_kv.errors import GapError, LeaseError


def lenient(check):
    def passing(*args):
        with suppress(LeaseError):
            check(*args)

    return passing


def remove_the_check_after_the_read(setattr=setattr):  # noqa: A002
    """A pull then succeeds, whether or not the lease has outlasted its read."""
    setattr(Pull, "_check_lease", lenient(Pull._check_lease))


def reuse_without_revoking(setattr):  # noqa: A002
    """A reused block then leaves the index, but the loans of it stay live."""
    setattr(Loans, "on_reuse", lambda loans, block: loans._index.forget(block))


def let_stores_confirm_loans(setattr):  # noqa: A002
    """A borrower then takes the word of a store, which may not have heard of a revocation yet."""
    load = TransferAgent.load
    setattr(TransferAgent, "load", lambda *args, is_pinned: load(*args))


def trust_unconfirmed_transfers():
    """A prepared pull then succeeds once its bytes have come, whatever its store answers."""
    finish = PreparedRead.finish

    def finish_leniently(read):
        try:
            finish(read)
        except LeaseError:
            if not read.transfer.has_read:
                raise

    PreparedRead.finish = finish_leniently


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

"""Takes a safeguard out, to show that a test would notice."""

from contextlib import suppress

from ascend_kv.core.agent import TransferAgent
from ascend_kv.errors import LeaseError


def lenient(check):
    def passing(*args):
        with suppress(LeaseError):
            check(*args)

    return passing


def remove_the_check_after_the_read(setattr=setattr):  # noqa: A002
    """A pull then succeeds, whether or not the lease has outlasted its read."""
    setattr(TransferAgent, "_check_lease", lenient(TransferAgent._check_lease))

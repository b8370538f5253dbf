"""Takes a safeguard out, to show that a test would notice."""

from contextlib import suppress

from ascend_kv.errors import LeaseError
from ascend_kv.leases.table import LeaseTable


def lenient(check):
    def passing(*args):
        with suppress(LeaseError):
            check(*args)

    return passing


def remove_the_check_after_the_read():
    """A release then succeeds, whether or not the lease has outlasted the read."""
    LeaseTable.release = lenient(LeaseTable.release)

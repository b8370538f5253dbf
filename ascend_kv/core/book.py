"""Keeps the released path of `Lease` working. New code imports `ascend_kv.Lease`."""

from ascend_kv.leases.server import Lease

__all__ = ["Lease"]

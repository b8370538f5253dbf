"""Transports move bytes between two stores, and know nothing of models or leases' terms."""

"""Timed, verified transfers between two processes."""

"""Timed, verified transfers between prefill and decode processes."""

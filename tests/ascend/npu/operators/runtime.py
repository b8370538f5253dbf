"""Calls that only set a device up, and so have nothing to do here."""


def _register_atb_extensions():
    pass

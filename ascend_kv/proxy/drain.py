"""Whether an instance is being drained."""

from dataclasses import dataclass


@dataclass
class Drain:
    """One instance's drain, as this proxy knows it."""

    is_on: bool = False
    is_busy_elsewhere: bool = False  # it has work that this proxy did not give it

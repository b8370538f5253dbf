"""Whether an instance is being drained."""

from dataclasses import dataclass

from ascend_kv.discovery.registration import Beat


@dataclass
class Drain:
    """One instance's drain, as this proxy knows it.

    An engine whose beats have `drained` holds the truth for all proxies, and we follow it, except while it
    has yet to hear an order of ours. For any other engine the truth is here.
    """

    is_on: bool = False
    is_busy_elsewhere: bool = False  # it has work that this proxy did not give it, or may get some
    is_shared: bool = False  # the engine holds the truth
    is_pending: bool = False  # it has yet to hear our order
    is_final: bool = False  # it is stopping

    def order(self, is_on: bool) -> None:
        self.is_on, self.is_pending = is_on, self.is_shared

    def follow(self, beat: Beat) -> None:
        self.is_shared, self.is_final = beat.drained is not None, beat.stopping
        self.is_busy_elsewhere = beat.drained is False
        self.is_pending = self.is_pending and self.is_on != beat.draining and not beat.stopping
        if self.is_shared and not self.is_pending:
            self.is_on = beat.draining

    def stop_following(self) -> None:
        """Leaves the truth here, because the engine's beats have ended."""
        self.is_shared = self.is_pending = self.is_busy_elsewhere = self.is_final = False

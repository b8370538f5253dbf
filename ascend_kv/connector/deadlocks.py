"""Ends the waits that a lease could otherwise keep up for ever, or until it expires."""

import logging
import random
import time
from collections.abc import Callable

from ascend_kv.connector.consumer import Consumer
from ascend_kv.connector.producer import Producer

log = logging.getLogger(__name__)

PAUSE_GRACE_S = 5.0
_LIST_PATIENCE_S = 0.1  # for the workers to report the last lease's end
_CYCLE_PATIENCE_S = 0.5, 1.5  # random, so that one engine of a cycle gives way and the others need not


class DeadlockBreaker:
    """Watches an engine that holds leases and runs nothing. Its requests then wait for those leases alone.

    - If it is being paused, vLLM waits for the leases. They get a grace, and are then revoked.
    - If every lease belongs to a completion with prompts still queued, no ticket has left yet, and none
      will. The newest lease is revoked.
    - If it holds claims too, their owners may be waiting for it in turn. It gives the claims up, and
      computes those prompts itself.
    """

    def __init__(
        self, producer: Producer, consumer: Consumer | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._producer = producer
        self._consumer = consumer
        self._clock = clock
        self._state: tuple[object, ...] = ()
        self._since = 0.0
        self._cycle_patience_s = 0.0

    @property
    def defers_prefills(self) -> bool:
        """Whether a new lease would take the room that a waiting decode needs. Decodes then go first."""
        return bool(self._consumer and self._producer.has_leases and self._consumer.has_claims)

    def on_step(self, *, is_running: bool, is_paused: bool) -> None:
        producer, consumer = self._producer, self._consumer
        if is_running or not producer.has_leases:
            self._state = ()
        elif is_paused:
            if self._seconds_in("paused") > PAUSE_GRACE_S:
                log.warning("revoking the leases that keep this engine from pausing")
                producer.end_leases()
        elif consumer and consumer.is_loading:
            self._state = ()
        elif consumer and consumer.has_claims:
            if self._seconds_in("holding claims", producer.leases_ended) > self._cycle_patience_s:
                consumer.give_up_claims()
        elif self._seconds_in("idle", producer.leases_ended) > _LIST_PATIENCE_S:
            producer.end_an_unreachable_lease()

    def _seconds_in(self, *state: object) -> float:
        now = self._clock()
        if state != self._state:
            self._state, self._since, self._cycle_patience_s = state, now, random.uniform(*_CYCLE_PATIENCE_S)
        return now - self._since

"""Which weights an engine has been pushed, so that KV is used only under the weights that made it."""

import secrets
from collections.abc import Set
from typing import Any, NamedTuple

from ascend_kv.errors import TicketError

BACKEND = "ascend_kv"


class Version(NamedTuple):
    """The last push. Both fields are None for the weights that an engine was started on."""

    name: str | None = None  # the trainer's, which also tells apart changes that a sample misses
    digest: str | None = None  # of the weights' samples


def is_backend(vllm_config: Any) -> bool:
    """Whether the engine's weights change through us."""
    return getattr(vllm_config.weight_transfer_config, "backend", None) == BACKEND


def mismatch(theirs: str | None, ours: str | None) -> TicketError | None:
    """The error for KV that was made under a version of another name than ours, or None."""
    if theirs == ours:
        return None
    there, here = (
        "the first weights" if each is None else f"weights {each!r:.80}" for each in (theirs, ours)
    )
    return TicketError(f"the KV was made under {there}, and this engine has {here}")


def _unlike_any_other() -> Version:
    return Version(f"incomplete-{secrets.token_hex(8)}")


class WorkerVersion:
    """The version of this worker's weights. Weight sync sets it, and the connector reports it each step."""

    version = Version()

    @classmethod
    def begin(cls) -> None:
        """Marks the weights as half updated, so that no KV matches them."""
        cls.version = _unlike_any_other()


class SchedulerVersion:
    """The version that the workers last reported. It is unknown between a flush and their next report."""

    def __init__(self) -> None:
        self.version = Version()
        self.is_unknown = False
        self._reported: Set[Version] = {self.version}

    def on_reports(self, reported: Set[Version]) -> bool:
        """Takes the workers' versions. Returns whether they have changed."""
        self.is_unknown = False
        if reported == self._reported:
            return False
        self._reported = reported
        self.version = next(iter(reported)) if len(reported) == 1 else _unlike_any_other()
        return True

"""Schedules an xPyD benchmark: which rank reads which heads from which rank, in which wave.

The functions are pure, so every rank computes the same schedule.
"""

import re
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from ascend_kv.errors import ConfigError
from ascend_kv.sharding.heads import Split, shares
from ascend_kv.tools.bench.workloads import Workload


class RankRole(NamedTuple):
    """A rank's position in the topology: its side, its instance and its tensor-parallel rank."""

    is_prefill: bool
    instance: int
    tp_rank: int
    tp: int

    def __str__(self) -> str:
        return f"{'P' if self.is_prefill else 'D'}{self.instance}{f'.{self.tp_rank}' if self.tp > 1 else ''}"


class Request(NamedTuple):
    """One request's blocks, which a decode instance pulls from a prefill instance."""

    prefill: int  # an instance's index
    decode: int
    blocks: int


class Flow(NamedTuple):
    """The part of a request that one decode rank reads from one prefill rank."""

    request: int  # its index in the wave
    src: int
    dst: int
    size: int  # in bytes


class Wave(NamedTuple):
    """Requests that start together. The next wave starts when all of them have finished."""

    requests: list[Request]
    flows: list[Flow]


class Topology(NamedTuple):
    """The numbers of prefill and decode instances, and their TP sizes. Prefill ranks come first."""

    prefills: int
    decodes: int
    prefill_tp: int = 1
    decode_tp: int = 1

    @classmethod
    def parse(cls, text: str, prefill_tp: int = 1, decode_tp: int = 1) -> "Topology":
        if not (found := re.fullmatch(r"([1-9]\d{0,3})p([1-9]\d{0,3})d", text.strip().lower())):
            raise ConfigError(f"{text!r} is not a topology such as 1p1d or 2p4d")
        return cls(int(found[1]), int(found[2]), prefill_tp, decode_tp)

    def __str__(self) -> str:
        return f"{self.prefills}p{self.decodes}d"

    @property
    def size(self) -> int:
        return self.prefills * self.prefill_tp + self.decodes * self.decode_tp

    def role(self, rank: int) -> RankRole:
        if (among_decodes := rank - self.prefills * self.prefill_tp) < 0:
            return RankRole(True, *divmod(rank, self.prefill_tp), self.prefill_tp)
        return RankRole(False, *divmod(among_decodes, self.decode_tp), self.decode_tp)

    def waves(self, workload: Workload, block_counts: Sequence[int], concurrency: int) -> list[Wave]:
        """Splits the requests into waves of up to `concurrency` for each decode instance.

        Requests go to the decode instances round robin, and each of those reads from the prefill instances
        round robin. A request with no blocks is skipped.
        """
        turns = [count(decode) for decode in range(self.decodes)]
        requests = [
            Request(next(turns[number % self.decodes]) % self.prefills, number % self.decodes, blocks)
            if blocks
            else None
            for number, blocks in enumerate(block_counts)
        ]
        width = self.decodes * concurrency
        groups = (list(filter(None, requests[at : at + width])) for at in range(0, len(requests), width))
        return [Wave(group, self._flows(workload, group)) for group in groups if group]

    def _flows(self, workload: Workload, requests: list[Request]) -> list[Flow]:
        """Splits each request into flows, matching heads to ranks as the vLLM connector does."""
        if workload.bounded and max(self.prefill_tp, self.decode_tp) > 1:
            raise ConfigError(
                f"{workload.name} has windows or recurrent state, which bench does not share among ranks; "
                "use --tp for one rank's share"
            )
        src, dst = (Split(tp, len(workload.heads_of(0, tp))) for tp in (self.prefill_tp, self.decode_tp))
        head_bytes = sum(workload.block_bytes) // workload.heads
        return [
            Flow(
                index,
                request.prefill * self.prefill_tp + holders[(index + rank) % len(holders)],
                self.prefills * self.prefill_tp + request.decode * self.decode_tp + rank,
                request.blocks * heads * head_bytes + workload.bounded_size(request.blocks),
            )
            for index, request in enumerate(requests)
            for rank in range(self.decode_tp)
            for holders, _, _, heads in shares(src, dst, rank)
        ]

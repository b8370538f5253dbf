"""Which of P's ranks hold the heads that one of D's needs."""

import math
from typing import NamedTuple

from ascend_kv.errors import LayoutError


class Split(NamedTuple):
    """How ranks divide the heads: in order, and with fewer heads than ranks, neighbours repeat one."""

    ranks: int
    heads: int  # on each rank


class Share(NamedTuple):
    """Consecutive heads that one of D's ranks reads from one of P's, numbered within each rank."""

    holders: range  # P's ranks; any one of them will do
    src_head: int
    dst_head: int
    heads: int


def shares(theirs: Split, ours: Split, rank: int) -> list[Share]:
    """Finds where each of the heads of our `rank` lies among the peer's ranks."""
    total = _total_heads(theirs, ours)
    their_copies, our_copies = (_copies(split, total) for split in (theirs, ours))
    if not (their_copies and our_copies):
        raise LayoutError(
            f"the head count differs: the peer has {theirs.heads} on each of {theirs.ranks} ranks, "
            f"and we have {ours.heads} on each of {ours.ranks}"
        )
    first = rank // our_copies * ours.heads
    end = first + ours.heads
    found = []
    for shard in range(first // theirs.heads, (end - 1) // theirs.heads + 1):
        start = max(first, shard * theirs.heads)
        heads = min(end, (shard + 1) * theirs.heads) - start
        holders = range(shard * their_copies, (shard + 1) * their_copies)
        found.append(Share(holders, start - shard * theirs.heads, start - first, heads))
    return found


def _total_heads(theirs: Split, ours: Split) -> int:
    """Infers the model's head count from two splits of it, since no tensor says it."""
    if theirs.heads == ours.heads:
        # Unless the ranks are as many, both sides repeat heads. Counting too many only narrows the holders.
        return math.gcd(theirs.ranks, ours.ranks) * ours.heads
    wider = max(theirs, ours, key=lambda split: split.heads)
    return wider.ranks * wider.heads


def _copies(split: Split, total: int) -> int:
    """How many ranks hold each head, or 0 if this is no split of `total` heads."""
    copies, rest = divmod(split.ranks * split.heads, total)
    return 0 if rest or (copies > 1 and split.heads > 1) else copies

"""An engine's caches and parallel sizes, in terms that no vLLM version changes."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from ascend_kv.memory.layout import Positive

Kind = Literal["all", "window", "state", "circular", "nothing"]
"""What a cache keeps of a prompt. "circular" is a ring of its last tokens, and "nothing" never travels."""


class Identity(Struct, frozen=True, omit_defaults=True):
    """What must be equal on two engines for one to use the other's KV. None is a field that a peer lacks."""

    model: str | None = field(default=None, name="the served model name")  # unless both have fingerprints
    dtype: str | None = field(default=None, name="the dtype")
    cache_dtype: str | None = field(default=None, name="the KV cache dtype")


class Group(Struct, frozen=True, array_like=True):
    """Layers that share a block table."""

    kind: Kind
    block_size: Positive  # the tokens that an entry of the table covers, on all ranks together

    @property
    def is_one_block(self) -> bool:
        """Whether a request's last block stands for all its tokens."""
        return self.kind in ("state", "circular")


class Attention(NamedTuple):
    """An attention layer's cache on one rank."""

    group: int
    heads: int  # on this rank
    rows: int  # token rows in a block; fewer than its tokens where the model compresses them
    latent: bool = False  # MLA and its kin: every rank holds the same bytes
    indexer: bool = False  # it holds the keys of a sparse attention indexer
    heads_first: bool = False  # HND: a page is [head, token, channel], not [token, head, channel]
    tokens_divided_by: Literal["decode_context", "tensor"] | None = None  # those ranks take turns
    compressed: bool = False  # a row stands for several tokens


class State(NamedTuple):
    """A recurrent layer."""

    group: int
    mixer: str  # vLLM's name for it: MAMBA2, GDN_ATTN and so on
    shapes: tuple[tuple[int, ...], ...]  # on this rank
    dtypes: tuple[str, ...]
    channels_first: bool = False  # in the conv state
    replicated: bool = False
    alignment: int = 1  # of each state, where they share a page


class Coordinates(NamedTuple):
    """A worker's rank in each kind of parallelism, as its engine gives them."""

    stage: int = 0
    prefill_context: int = 0
    tensor: int = 0
    decode_context: int = 0  # it adds no workers


class EngineSpec(NamedTuple):
    """All that resharding needs to know about an engine."""

    identity: Identity  # what must be equal on both sides
    groups: tuple[Group, ...]
    layers: dict[str, Attention | State]  # those of this pipeline stage
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    cpu_packing: str | None = None  # how the CPU kernels arrange a head; None under vllm-ascend
    on_ascend: bool = False
    latent_nz: bool = False  # vllm-ascend's enable_kv_nz
    prefill_context_parallel: int = 1
    decode_context_parallel: int = 1
    interleave: int = 1  # the tokens in one rank's turn, where ranks divide them
    blocks: int | None = None  # in each cache

    @property
    def workers(self) -> int:
        return self.pipeline_parallel * self.prefill_context_parallel * self.tensor_parallel

    def rank_of(self, place: Coordinates) -> int:
        """Numbers the workers from 0, in vLLM's order."""
        replica = place.stage * self.prefill_context_parallel + place.prefill_context
        return replica * self.tensor_parallel + place.tensor

    @property
    def has_state(self) -> bool:
        return any(group.kind == "state" for group in self.groups)

    @property
    def has_state_or_ring(self) -> bool:
        return any(group.is_one_block for group in self.groups)

    @property
    def can_drop_last_token(self) -> bool:
        """Whether KV for N tokens also serves for N-1, as D needs to run the last prompt token again.

        A state or a ring cannot be stepped back, and a window may have just dropped its oldest block.
        """
        return all(group.kind in ("all", "nothing") for group in self.groups)


class SharingRules(NamedTuple):
    """At which lengths an engine's KV can resume a request."""

    lookahead: int  # the later tokens that a draft layer's KV depends on
    has_exact_state: bool  # a finished request's state and rings are those of its computed tokens
    may_drop_steps: bool  # fault tolerance gives up a step that is in flight
    needs_whole_blocks: bool  # it can resume only at the end of one of its blocks
    cacheable_groups: tuple[int, ...]  # enough to resume at a block's end; none if a load must fill all
    can_lend: bool
    has_prefix_cache: bool = False

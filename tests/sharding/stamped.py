"""Small dense caches whose every element says where in the model it belongs.

They test the arithmetic of resharding at sizes that no engine here can have, such as 16 ranks. They are built
and read with plain torch views, and share no code with the connector. tests/ascend/ has the real layouts.
"""

import functools
import itertools
import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from hypothesis import strategies as st

from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity, State

BLOCKS = 28
KERNEL_TOKENS = 4
_ALIGNMENT = 2 << 20
_BF16, _INT8, _FP32 = torch.bfloat16, torch.int8, torch.float32

CHANNELS = {"gqa": (8, 4), "window": (8, 8), "mamba2": (4, 4), "mla": (64, 16)}
CHANNELS |= {"sparse": (16, 8), "indexer": (8, 8), "int8": (8, 8), "ring": (8, 8)}
"""Of each tensor of an attention layer."""
LAYOUTS = list(CHANNELS)
LATENT = "mla", "sparse"
_WINDOW = 8
_RING = 5


class Side(NamedTuple):
    ranks: int
    stages: int
    block_size: int
    decodes: bool
    prefill_context: int = 1
    decode_context: int = 1  # for latents; in the layout "indexer", the ranks that divide its keys
    interleave: int = KERNEL_TOKENS

    @property
    def places(self) -> list[Coordinates]:
        """Every worker, in vLLM's order. A decode context group spans prefill context ranks first."""
        found = []
        for stage, pcp, tp in itertools.product(*map(range, (self.stages, self.prefill_context, self.ranks))):
            spans_all = self.decode_context == self.prefill_context * self.ranks
            in_group = pcp * self.ranks + tp if spans_all else tp * self.prefill_context + pcp
            found.append(Coordinates(stage, pcp, tp, in_group % self.decode_context))
        return found


@dataclass(frozen=True)
class Scenario:
    layout: str
    p: Side
    d: Side
    heads: int = 1
    tokens: int = 21
    cached_blocks: int = 0
    state_groups: int = 1
    channels_first: bool = False
    layers: int = 3

    def groups(self, side: Side) -> tuple[Group, ...]:
        first, size = Group("all", side.block_size * side.decode_context), side.block_size
        second = {"window": ("window", size), "mamba2": ("state", size), "ring": ("circular", _RING)}
        return (first, Group(*second[self.layout])) if self.layout in second else (first,)

    def tables(self, side: Side) -> list[list[int]]:
        """Shuffled ids, with nulls where vLLM drops blocks and where D has them cached."""
        ids = iter(random.Random(repr(side)).sample(range(1, BLOCKS), BLOCKS - 1))
        found = []
        for kind, size in map(msgspec.structs.astuple, self.groups(side)):
            count = 1 if kind == "circular" else math.ceil(self.tokens / size)
            cached = min(self.cached_blocks, count - 1) if side.decodes else 0
            dropped = {"window": (self.tokens - _WINDOW + 1) // size, "state": count - 1}.get(kind, 0)
            found.append([0 if place < max(cached, dropped) else next(ids) for place in range(count)])
        return found


@st.composite
def scenarios(draw: Any, layout: str, most_in_a_stage: int = 128) -> Scenario:
    ranks = draw(st.integers(1, 16)), draw(st.integers(1, 16))
    sizes = [draw(st.sampled_from([4, 8, 12])) for _ in ranks]
    if layout == "window" and sizes[0] % sizes[1]:
        sizes[1] = sizes[0]
    stages = draw(st.integers(1, 3))
    p = Side(ranks[0], stages, sizes[0], False, draw(st.integers(1, min(most_in_a_stage // ranks[0], 8))))
    d = Side(ranks[1], 1, sizes[1], decodes=True)
    if layout in (*LATENT, "indexer"):
        p, d = (draw(_with_divided_tokens(side, layout)) for side in (p, d))
    common = math.lcm(*ranks)
    fitting = [n for n in {*range(1, 17), common, 2 * common} if all(n % r == 0 or r % n == 0 for r in ranks)]
    return Scenario(
        layout,
        p,
        d,
        heads=1 if layout in LATENT else draw(st.sampled_from(sorted(fitting))),
        tokens=draw(st.integers(1, 48 * min(p.decode_context, d.decode_context))),
        cached_blocks=draw(st.integers(0, 3)),
        state_groups=draw(st.sampled_from([1, math.lcm(p.ranks * p.prefill_context, d.ranks)]))
        if layout == "mamba2"
        else common,
        channels_first=draw(st.booleans()),
    )


@st.composite
def _with_divided_tokens(draw: Any, side: Side, layout: str) -> Side:
    replicas = side.ranks * side.prefill_context
    sizes = [1, side.ranks] if layout == "indexer" else [n for n in range(1, 9) if replicas % n == 0]
    return side._replace(
        decode_context=draw(st.sampled_from(sizes)),
        interleave=draw(st.sampled_from([KERNEL_TOKENS, side.block_size])),
    )


class _Slot(NamedTuple):
    """Where some elements lie, and what they should be."""

    view: torch.Tensor
    stamps: torch.Tensor


class Rank:
    """One worker's caches. P's are stamped; D's start as junk."""

    def __init__(self, scenario: Scenario, side: Side, rank: int) -> None:
        self._scenario, self._side, self.place = scenario, side, side.places[rank]
        self._tables = scenario.tables(side)
        self._buffers: list[torch.Tensor] = []
        self._slots: list[_Slot] = []
        self._own_blocks: list[torch.Tensor] = []
        self._layers: dict[str, Attention | State] = {}
        self.kv_caches: dict[str, Any] = {}
        for layer in range(scenario.layers):
            if layer * side.stages // scenario.layers == self.place.stage:
                self._add_layer(layer)
        self.engine = EngineSpec(
            Identity(),
            scenario.groups(side),
            self._layers,
            side.ranks,
            side.stages,
            prefill_context_parallel=side.prefill_context,
            decode_context_parallel=side.decode_context,
            interleave=side.interleave,
        )
        if not side.decodes:
            for view, stamps in self._slots:
                view.copy_(stamps.view(view.shape))
        self._before = [buffer.clone() for buffer in self._buffers]

    def check(self) -> None:
        """Exactly this rank's share has arrived, and no other block was touched. It spoils the caches."""
        assert self._own_blocks
        for view, stamps in self._slots:
            assert torch.equal(view.flatten(), stamps.flatten())

        def without_own_blocks() -> list[torch.Tensor]:
            for block in self._own_blocks:
                block.zero_()
            return [buffer.clone() for buffer in self._buffers]

        after = without_own_blocks()
        for buffer, before in zip(self._buffers, self._before, strict=True):
            buffer.copy_(before)
        assert all(map(torch.equal, after, without_own_blocks()))

    def _add_layer(self, layer: int) -> None:
        layout = self._scenario.layout
        # The last layer plays the draft model's.
        name = "draft.layers.0" if layer == self._scenario.layers - 1 else f"model.layers.{layer}"
        self._add_attention(f"{name}.attn", group=int(layout == "window" and layer != 1))
        if layout == "gqa":
            self.kv_caches[f"{name}.sharing"] = self.kv_caches[f"{name}.attn"]
        if layout == "mamba2" and layer != 1:  # so that some pipeline stage lacks the second group
            self._add_state(f"{name}.mixer")
        if layout in ("sparse", "indexer"):
            self._add_indexer(f"{name}.indexer")
        if layout == "ring":
            self._add_ring(f"{name}.ring")

    def _add_attention(self, name: str, group: int) -> None:
        layout, heads = self._scenario.layout, self._my_share(self._scenario.heads)
        is_divided = layout in LATENT and self._side.decode_context > 1
        rows = (
            self._scenario.groups(self._side)[group].block_size
            if layout == "indexer"
            else self._side.block_size
        )
        page = rows if layout in ("gqa", "window", "ring") else KERNEL_TOKENS
        pages, turn = BLOCKS * rows // page, self.place.decode_context if is_divided else None
        self._layers[name] = Attention(
            group,
            len(heads),
            rows,
            layout in LATENT,
            tokens_divided_by="decode_context" if is_divided else None,
        )
        for index, channels in enumerate(CHANNELS[layout]):
            if layout == "int8":
                view = self._allocate(_INT8, pages, len(heads), channels // 4, page, 4)
                by_token = view.permute(0, 3, 1, 2, 4)
            else:
                by_token = view = self._allocate(_BF16, pages, page, len(heads), channels)
            self._add_view(name, view, by_token, self._stamps_of(f"{name} {index}", view, channels), turn)
        if layout == "int8":
            scales = self._allocate(_FP32, pages, len(heads), page, 1)
            self._add_view(name, scales, scales.transpose(1, 2), self._stamps_of(name, scales, 1), None)

    def _stamps_of(self, label: str, view: torch.Tensor, channels: int) -> torch.Tensor:
        tokens, heads = self._scenario.tokens, self._scenario.heads
        return _stamps(label, (tokens, heads, channels), view.dtype)[:, self._my_share(heads)]

    def _add_indexer(self, name: str) -> None:
        """Its keys have no axis of heads. Beside latents they are whole on each rank."""
        side = self._side
        is_divided = self._scenario.layout == "indexer" and side.decode_context > 1
        rows = side.block_size * (1 if is_divided else side.decode_context)
        self._layers[name] = Attention(
            0, 1, rows, True, True, tokens_divided_by="tensor" if is_divided else None
        )
        view = self._allocate(_BF16, BLOCKS * rows // KERNEL_TOKENS, KERNEL_TOKENS, 8)
        stamps = _stamps(name, (self._scenario.tokens, 8), _BF16)
        self._add_view(name, view, view, stamps, self.place.tensor if is_divided else None)

    def _add_view(
        self, name: str, view: torch.Tensor, by_token: torch.Tensor, stamps: torch.Tensor, turn: int | None
    ) -> None:
        """`by_token` is [page, token, ...]. With a `turn`, the rank holds only the tokens of that turn."""
        self.kv_caches.setdefault(name, []).append(view)
        layer, blocks, page = self._layers[name], by_token.unflatten(0, (BLOCKS, -1)), by_token.shape[1]
        table, step = self._tables[layer.group], self._side.interleave
        self._own_blocks += [blocks[block] for _, block in self._held(layer.group)]
        ranks = 1 if turn is None else self._side.decode_context
        for start in range(0, len(stamps), page):
            local = start // step // ranks * step + start % step
            if start // step % ranks == (turn or 0) and (block := table[local // layer.rows]):
                wanted = stamps[start : start + page]
                self._slots.append(_Slot(blocks[block, local % layer.rows // page, : len(wanted)], wanted))

    def _add_ring(self, name: str) -> None:
        self._layers[name] = Attention(1, 1, _RING)
        view = self.kv_caches[name] = self._allocate(_FP32, BLOCKS, _RING, 6)
        for _, block in self._held(1):
            self._own_blocks.append(view[block])
            self._slots.append(_Slot(view[block], _stamps(name, (_RING, 6), _FP32)))

    def _add_state(self, name: str) -> None:
        scenario = self._scenario
        heads = math.lcm(scenario.p.ranks * scenario.p.prefill_context, scenario.d.ranks)
        value_width, key_width = 3, 2
        projections = (heads, value_width), *[(scenario.state_groups, key_width)] * 2
        conv = torch.cat(
            [
                _stamps(f"{name} {index}", (3, count, width), _BF16)[:, self._my_state_share(count)].flatten(
                    1
                )
                for index, (count, width) in enumerate(projections)
            ],
            dim=1,
        )
        conv = conv.T.contiguous() if scenario.channels_first else conv
        ssm = _stamps(name, (heads, value_width, key_width), _FP32)[self._my_state_share(heads)]
        views = [self._allocate(state.dtype, BLOCKS, *state.shape) for state in (conv, ssm)]
        self.kv_caches[name] = views
        shapes = tuple(conv.shape), tuple(ssm.shape)
        self._layers[name] = State(1, "MAMBA2", shapes, ("bfloat16", "float32"), scenario.channels_first)
        for _, block in self._held(1):
            self._own_blocks += [view[block] for view in views]
            self._slots += [_Slot(views[0][block], conv), _Slot(views[1][block], ssm)]

    def _held(self, group: int) -> Iterator[tuple[int, int]]:
        return ((place, block) for place, block in enumerate(self._tables[group]) if block)

    def _my_share(self, heads: int) -> list[int]:
        return _share(heads, self.place.tensor, self._side.ranks)

    def _my_state_share(self, heads: int) -> list[int]:
        ours = self._my_share(heads)
        return [ours[at] for at in _share(len(ours), self.place.prefill_context, self._side.prefill_context)]

    def _allocate(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.empty(size + _ALIGNMENT, dtype=_INT8)
        self._buffers.append(
            buffer[-buffer.data_ptr() % _ALIGNMENT :][:size].fill_(-2 if self._side.decodes else -3)
        )
        return self._buffers[-1].view(dtype).view(shape)


def _share(heads: int, rank: int, ranks: int) -> list[int]:
    first = rank * heads // ranks
    return list(range(first, first + max(heads // ranks, 1)))


@functools.lru_cache(64)
def _stamps(label: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Too narrow to count the elements, so they are drawn at random, the same in every process."""
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return torch.randint(-127, 128, shape, generator=generator).to(dtype)
